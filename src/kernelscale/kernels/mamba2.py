"""The four kernels at the core of a Mamba2 layer: convolution and state, in prefill and decode."""

import numpy as np

from kernelscale.kernels.base import LAUNCH, Family, Number, Rule, Shape, Term, Work

PHASES = {
    "causal_conv1d_fn": "context",
    "mamba_chunk_scan_combined": "context",
    "causal_conv1d_update": "generation",
    "selective_state_update": "generation",
}
CONVOLUTION_BLOCK = 1024  # tokens that a thread block covers in one pass


def _counts(s: Shape) -> dict[str, Number]:
    inner = s.nheads * s.head_dim
    channels = inner + 2 * s.n_groups * s.d_state
    state = inner * s.d_state
    tokens = s.batch_size * s.seq_len
    if s.kernel_source == "causal_conv1d_fn":
        passes = np.maximum(s.seq_len / CONVOLUTION_BLOCK, 1)
        return {
            "launch": 1.0,
            "chunk_chain": passes,
            "per_sequence": s.batch_size * channels,
            "passes": s.batch_size * channels * passes,
            "token_traffic": 4 * tokens * channels,
        }
    if _is_decode(s):
        kept = s.d_conv * channels if s.kernel_source == "causal_conv1d_update" else state
        return {"launch": 1.0, "first_wave": 1.0, "state_traffic": 4 * s.batch_size * kept}
    chain = np.maximum(s.seq_len / s.chunk_size, 1)
    padded = s.batch_size * chain * s.chunk_size
    return {
        "launch": 1.0,
        "first_wave": 1.0,
        "chunk_chain": chain,
        "token_traffic": 2 * tokens * (channels + inner + s.nheads),
        "chunk_math": padded * (2 * s.chunk_size * (s.d_state * s.n_groups + inner) + 4 * state),
    }


def _work(s: Shape) -> Work:
    counts = _counts(s)
    traffic = counts.get("token_traffic", counts.get("state_traffic"))
    if "chunk_math" in counts:
        return Work(counts["chunk_math"], traffic)
    flops_per_byte = {"causal_conv1d_fn": s.d_conv / 2, "causal_conv1d_update": 1 / 2}
    return Work(flops_per_byte.get(s.kernel_source, 5 / 4) * traffic, traffic)


def _is_decode(s: Shape) -> bool:
    return PHASES.get(s.kernel_source) == "generation"


def _coordinates(s: Shape) -> tuple[Number, ...]:
    is_scan = s.kernel_source == "mamba_chunk_scan_combined"
    return s.batch_size, s.nheads * s.head_dim, s.d_state, s.n_groups, s.chunk_size if is_scan else 1


MAMBA2 = Family(
    name="mamba2",
    title="Mamba2",
    labels=("kernel_source",),
    dimensions=("batch_size", "seq_len", "head_dim", "nheads", "d_state", "n_groups", "chunk_size", "d_conv"),
    sizes=("seq_len", "batch_size"),
    architecture=("nheads", "head_dim", "d_state", "n_groups", "chunk_size"),
    ignored=("d_model", "model_name"),
    derived={
        "phase": lambda s: PHASES.get(s.kernel_source),
        "seq_len": lambda s: 1.0 if _is_decode(s) else s.num_tokens / s.batch_size,
        "batch_size": lambda s: s.num_tokens / s.seq_len,
        "num_tokens": lambda s: s.batch_size * s.seq_len,
    },
    rules=(
        Rule(
            ("kernel_source",),
            lambda s: s.kernel_source in PHASES,
            f"kernel_source must name the kernel that was timed: {', '.join(PHASES)}",
        ),
        Rule(
            ("seq_len",),
            lambda s: (s.seq_len == 1) | (not _is_decode(s)),
            "a decode kernel handles one token per sequence; use seq_len=1, or a prefill kernel",
        ),
        Rule(
            ("n_groups", "nheads"),
            lambda s: s.nheads % s.n_groups == 0,
            "every group must serve the same number of heads; use an n_groups that divides nheads",
        ),
    ),
    symbols=(
        "B = batch_size, T = B·seq_len, D = nheads·head_dim, N = d_state, G = n_groups, Q = chunk_size, "
        "C = D + 2·G·N, K = max(seq_len / Q, 1) chunks per sequence, where the convolution has Q = 1,024"
    ),
    terms=(
        LAUNCH,
        Term("first_wave", "overhead", "call", "1", "kernel", "latency"),
        Term("chunk_chain", "overhead", "chunk", "K", "kernel", "latency", extra=True),
        Term("per_sequence", "overhead", "channel", "B·C", "kernel", "work", extra=True),
        Term("passes", "memory", "pass", "B·C·max(seq_len / 1,024, 1)", "kernel", "work"),
        Term("token_traffic", "memory", "byte", "4·T·C; scan: 2·T·(C + D + nheads)", "kernel", "work"),
        Term("state_traffic", "memory", "byte", "4·B·D·N; convolution: 4·B·d_conv·C", "kernel", "work"),
        Term("chunk_math", "compute", "FLOP", "B·K·Q·(2·Q·(N·G + D) + 4·N·D)", "kernel", "work"),
    ),
    counts=_counts,
    work=_work,
    coordinates=_coordinates,
    load=lambda s: s.batch_size * s.seq_len * s.nheads * s.head_dim,
    sweep=lambda s: ("batch_size",) if _is_decode(s) else ("seq_len",),
)
