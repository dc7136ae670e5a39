"""How well one GPU's table and 50 measurements predict another GPU: `python -m benchmarks.transfer`."""

import pandas as pd

from benchmarks.scoring import write
from kernelscale.experiments.transfer_trial import trial

FAMILIES = ("gemm", "moe", "decode_attention", "prefill_attention", "mla_bmm")
SEEDS = (0, 1, 2)
# Only these guided the method's design. No GPU that they predict is predicted in a test pair.
DESIGN = (("h100_sxm", "h200_sxm", "trtllm/1.3.0rc20"), ("h200_sxm", "b200_sxm", "trtllm/1.3.0rc20"))
TEST = (
    ("b200_sxm", "gb300", "sglang/0.5.14"),
    ("gb200", "b300_sxm", "vllm/0.24.0"),
    ("h100_sxm", "gb200", "vllm/0.24.0"),
    ("b300_sxm", "h100_sxm", "sglang/0.5.14"),
    ("h100_sxm", "rtx_pro_6000_server", "sglang/0.5.14"),
    ("h100_sxm", "l40s", "trtllm/1.3.0rc20"),
)


def main() -> None:
    """Write `transfer.csv`."""
    scores = []
    for source, target, stack in DESIGN + TEST:
        role = "design" if (source, target, stack) in DESIGN else "test"
        for family in FAMILIES:
            for seed in SEEDS:
                found = trial(f"{source}/{stack}/{family}", f"{target}/{stack}/{family}", seed=seed)
                about = {"role": role, "source": source, "target": target, "stack": stack, "family": family}
                scores.append(pd.DataFrame(about | {"seed": seed}, found.index).join(found))
                errors = ", ".join(f"{row.method} {row.mean:.1f}%" for row in found.itertuples())
                print(f"{source} to {target}, {family}, seed {seed}: {errors}", flush=True)
    write("transfer", pd.concat(scores))


if __name__ == "__main__":
    main()
