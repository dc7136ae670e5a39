"""Draw the README's figure. From the top of a checkout: .venv/bin/python book/readme_figure.py"""

from pathlib import Path

import kernelscale as ks
from kernelscale import plots

PANELS = {
    "Qwen3-235B's experts, FP8, TP8, on H200": (
        "moe",
        {
            "moe_dtype": "fp8", "distribution": "power_law_1.01", "hidden_size": 4096, "inter_size": 1536,
            "topk": 8, "num_experts": 128, "moe_tp_size": 8, "moe_ep_size": 1,
        },
    ),
    "Qwen3-32B's prefill attention, TP4, on B200": (
        "prefill_attention",
        {
            "attn_dtype": "bf16", "kv_cache_dtype": "bf16", "batch_size": 1, "num_heads": 16,
            "num_key_value_heads": 2,
        },
    ),
}  # fmt: skip

if __name__ == "__main__":
    left, right = plots.figure(2)
    for ax, (title, (table, shape)) in zip((left, right), PANELS.items(), strict=True):
        plots.sweep(ks.cached_fit(table), shape, beyond=8, ax=ax).set_title(title, fontsize=9)
    right.get_legend().remove()
    left.figure.savefig(Path(__file__).parent / "_static/readme.png", dpi=130, facecolor="white")
