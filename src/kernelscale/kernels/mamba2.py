"""The four kernels at the core of a Mamba2 layer: convolution and state, in prefill and decode."""

from kernelscale.kernels.base import LAUNCH, Family, Number, Rule, Shape, Term, Work, smooth_max

PHASES = {
    "causal_conv1d_fn": "context",
    "mamba_chunk_scan_combined": "context",
    "causal_conv1d_update": "generation",
    "selective_state_update": "generation",
}


def _counts(s: Shape) -> dict[str, Number]:
    inner = s.nheads * s.head_dim
    channels, state = inner + 2 * s.n_groups * s.d_state, inner * s.d_state
    tokens = s.batch_size * s.seq_len
    fixed = {"launch": 1.0, "first_wave": 1.0}
    if s.kernel_source == "causal_conv1d_fn":
        return fixed | {
            "per_sequence": s.batch_size * channels,
            "token_traffic": 4 * tokens * channels,
            "math": 2 * s.d_conv * tokens * channels,
        }
    if s.kernel_source == "causal_conv1d_update":
        return fixed | {
            "state_traffic": 4 * s.d_conv * s.batch_size * channels,
            "math": 2 * s.d_conv * tokens * channels,
        }
    if s.kernel_source == "selective_state_update":
        return fixed | {"state_traffic": 4 * s.batch_size * state, "math": 5 * s.batch_size * state}
    chunks = s.batch_size * smooth_max(s.seq_len / s.chunk_size, 1.0)
    per_token = 2 * s.chunk_size * (s.d_state * s.n_groups + inner) + 4 * state
    return fixed | {
        "chunk_chain": chunks / s.batch_size,
        "token_traffic": 2 * tokens * (channels + inner + s.nheads),
        "state_traffic": 4 * chunks * state,
        "chunk_math": chunks * s.chunk_size * per_token,
    }


def _work(s: Shape) -> Work:
    counts = _counts(s)
    flops = counts.get("math", counts.get("chunk_math"))
    return Work(flops, counts.get("token_traffic", counts.get("state_traffic")))


def _is_decode(s: Shape) -> bool:
    return PHASES.get(s.kernel_source) == "generation"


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
        "C = D + 2·G·N, K = max(seq_len / Q, 1) chunks per sequence"
    ),
    terms=(
        LAUNCH,
        Term("first_wave", "overhead", "call", "1", "kernel", "latency"),
        Term("chunk_chain", "overhead", "chunk", "K", "kernel", "latency", extra=True),
        Term("per_sequence", "overhead", "channel", "B·C", "kernel", "latency", extra=True),
        Term("token_traffic", "memory", "byte", "4·T·C; scan: 2·T·(C + D + nheads)", "kernel", "work"),
        Term("state_traffic", "memory", "byte", "4·B·K·D·N; convolution: 4·B·d_conv·C", "kernel", "work"),
        Term("chunk_math", "compute", "FLOP", "B·K·Q·(2·Q·N·G + 2·Q·D + 4·N·D)", "kernel", "work"),
    ),
    counts=_counts,
    work=_work,
    coordinates=lambda s: (s.batch_size, s.nheads * s.head_dim, s.d_state, s.n_groups, s.chunk_size),
    load=lambda s: s.batch_size * s.seq_len * s.nheads * s.head_dim,
    sweep=lambda s: ("batch_size",) if _is_decode(s) else ("seq_len",),
)
