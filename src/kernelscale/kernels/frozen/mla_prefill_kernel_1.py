"""Revision 1 of `mla_prefill_kernel`, which counted the expanded form for every kernel."""

from kernelscale.kernels.base import Family, Number, Shape, Term, Work


def _counts(s: Shape) -> dict[str, Number]:
    heads = s.batch_size * s.num_heads
    return {
        "launch": 1.0,
        "query_traffic": 1280 * heads * s.isl,
        "per_token": s.batch_size * s.isl,
        "first_wave": 1.0,
        "longest_row": s.isl,
        "attention_math": 320 * heads * s.isl * (s.isl + 1 + 2 * s.step),
        "per_head": heads,
    }


MLA_PREFILL_KERNEL_1 = Family(
    name="mla_prefill_kernel",
    title="MLA prefill kernel",
    labels=("kernel_source", "mla_dtype", "kv_cache_dtype"),
    dimensions=("batch_size", "isl", "num_heads"),
    settings={"step": 0},
    sizes=("isl", "batch_size"),
    architecture=("num_heads",),
    dtype="mla_dtype",
    ignored=("tp_size",),
    may_be_zero=("step",),
    symbols="B = batch_size, h = num_heads, S = isl",
    terms=(
        Term("launch", "overhead", "call", "1"),
        Term("query_traffic", "memory", "byte", "1,280·B·h·S"),
        Term("per_token", "memory", "token", "B·S", extra=True),
        Term("first_wave", "overhead", "call", "1", "attention", "latency"),
        Term("longest_row", "overhead", "token", "S", "attention", "latency", extra=True),
        Term("attention_math", "compute", "FLOP", "320·B·h·S·(S + 1)", "attention", "compute"),
        Term("per_head", "overhead", "head", "B·h", "attention", "compute", extra=True),
    ),
    counts=_counts,
    work=lambda s: Work(_counts(s)["attention_math"], _counts(s)["query_traffic"]),
    coordinates=lambda s: (s.batch_size, s.num_heads, s.batch_size * s.num_heads),
    load=lambda s: s.batch_size * s.num_heads * s.isl,
    beyond_factor=4,
)
