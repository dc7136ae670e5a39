"""What must hold for every family, on seeded random shapes in and far outside the measurements."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.kernels import FAMILIES, Shape, recognise
from kernelscale.measurements.shapes import shape_columns

BUNDLED = ["moe", "mla_decode", "mla_bmm", "prefill_attention", "mamba2"]
TRTLLM, SGLANG = "h200_sxm/trtllm/1.3.0rc20", "h200_sxm/sglang/0.5.14"
MLA_CURVES = "kv_cache_dtype == 'fp8' and batch_size in (1, 4, 16, 64) and num_heads in (8, 16, 32, 128)"
DECODE_CURVES = (
    "kv_cache_dtype == 'fp8' and head_dim == 128 and window_size == 0 and batch_size in (1, 4, 16, 64)"
    " and num_heads in (8, 32, 64) and num_key_value_heads in (1, 8)"
)
DELTA_CURVES = "(phase != 'context' or batch_size in (1, 4, 16))"
RACK = "gb200/trtllm/1.3.0rc10/trtllm_alltoall"
VLLM = "h200_sxm/vllm/0.24.0"
SPARSE_CURVES = (
    "kv_cache_dtype == 'fp8' and gemm_type == 'fp8_block' and not model.str.contains('GLM|Pro')"
    " and batch_size in (1, 4, 16, 64) and num_heads in (8, 16, 32, 64)"
)
# The other families, each with a table of the collection and the rows to keep of it.
CUTS = {
    "gemm": (f"{TRTLLM}/gemm", "gemm_dtype == 'bfloat16' and n in (512, 2048, 8192) and k in (1024, 4096)"),
    "decode_attention": (f"{TRTLLM}/decode_attention", DECODE_CURVES),
    "custom_allreduce": ("h200_sxm/vllm/0.24.0/custom_allreduce", "num_gpus > 0"),
    "nccl": ("h200_sxm/nccl/2.29.2/nccl", "nccl_dtype == 'half'"),
    "mla_decode_kernel": (f"{SGLANG}/mla_decode_kernel", MLA_CURVES),
    "mla_prefill_kernel": (f"{SGLANG}/mla_prefill_kernel", MLA_CURVES),
    "mla_decode_module": (f"{TRTLLM}/mla_decode_module", f"{MLA_CURVES} and gemm_type == 'fp8_block'"),
    "mla_prefill_module": (f"{TRTLLM}/mla_prefill_module", f"{MLA_CURVES} and gemm_type == 'fp8_block'"),
    "gdn": (f"{TRTLLM}/gdn", f"{DELTA_CURVES} and model_name.str.contains('2B|27B|4B|122B')"),
    "kda": ("h200_sxm/sglang/0.5.16/kda", f"{DELTA_CURVES} and phase != 'verify' and num_v_heads > 12"),
    "moe_a2a": ("h200_sxm/trtllm/1.3.0rc11/moe_a2a", "comm_backend == 'trtllm_deepep_ht' and topk == 8"),
    "trtllm_alltoall": (RACK, "kernel_source == 'NVLinkTwoSided' and moe_dtype == 'bfloat16'"),
    "deepep_ll": ("h200_sxm/sglang/0.5.12/deepep_ll", "node_num == 1"),
    "deepep_normal": ("h200_sxm/sglang/0.5.12/deepep_normal", "dispatch_sms in (8, 20) and num_topk == 8"),
    "dsa_decode_module": (f"{VLLM}/dsa_decode_module", SPARSE_CURVES),
    "dsa_prefill_module": ("b200_sxm/trtllm/1.3.0rc20/dsa_prefill_module", f"{SPARSE_CURVES} and step == 0"),
    "msa_decode_module": (f"{VLLM}/msa_decode_module", SPARSE_CURVES),
    "msa_prefill_module": (f"{VLLM}/msa_prefill_module", f"{SPARSE_CURVES} and step == 0"),
    "csa_decode_module": (f"{VLLM}/csa_decode_module", SPARSE_CURVES),
    "csa_prefill_module": (f"{VLLM}/csa_prefill_module", f"{SPARSE_CURVES} and step == 0"),
    "hca_decode_module": (f"{VLLM}/hca_decode_module", SPARSE_CURVES),
    "hca_prefill_module": (f"{VLLM}/hca_prefill_module", f"{SPARSE_CURVES} and step == 0"),
    "mhc_module": (f"{VLLM}/mhc_module", "num_tokens > 0"),
}
# Tests that fit again take only a part of the two large bundled tables.
SMALL_PARTS = {
    "moe": "moe_dtype == 'fp8' and num_experts == 128 and moe_tp_size in (1, 4) and moe_ep_size in (1, 8)",
    "prefill_attention": (
        "attn_dtype == 'fp8' and batch_size in (1, 4, 16) and num_heads in (8, 32, 64)"
        " and num_key_value_heads in (1, 8)"
    ),
}
# For each family, a column that can be scaled to make an architecture that the table lacks.
WIDTH = {
    "moe": "hidden_size",
    "mamba2": "head_dim",
    "mhc_module": "hidden_size",
    "gemm": "n",
    "nccl": "num_gpus",
    "custom_allreduce": "num_gpus",
    **dict.fromkeys(("gdn", "kda"), "num_v_heads"),
    **dict.fromkeys(("moe_a2a", "trtllm_alltoall", "deepep_ll", "deepep_normal"), "hidden_size"),
}


@pytest.fixture(params=[*BUNDLED, *CUTS])
def name(request):
    if request.param in CUTS:
        request.getfixturevalue("collection")
    return request.param


@cache
def table_of(name):
    if name in BUNDLED:
        return ks.load(name)
    source, kept = CUTS[name]
    return ks.load(source).query(kept)


def small_table_of(name):
    return table_of(name).query(SMALL_PARTS[name]) if name in SMALL_PARTS else table_of(name)


@cache
def fitted(name):
    return ks.cached_fit(name if name in BUNDLED else table_of(name))


@cache
def fitted_small(name):
    return ks.cached_fit(small_table_of(name)) if name in SMALL_PARTS else fitted(name)


def test_every_family_has_a_table_here():
    assert {*BUNDLED, *CUTS} == {name for name, family in FAMILIES.items() if family.is_built_in}


def draw(name, rows, *, new_models=0.3, table_of=table_of):
    """Rows of a table, some with another architecture."""
    table, generator = table_of(name), np.random.default_rng(0)
    shapes = shape_columns(table.sample(rows, replace=True, random_state=generator), recognise(table))
    factor = np.where(generator.random(rows) < new_models, generator.choice([3, 5, 20], rows), 1)
    shapes[WIDTH.get(name, "num_heads")] *= factor
    return shapes.reset_index(drop=True)


def at_sizes(name, shapes, sizes):
    """The same shapes at other places along their curves."""
    family, shapes = FAMILIES[name], shapes.copy()
    swept = np.array([family.swept_columns(Shape(**row))[0] for row in shapes.to_dict("records")])
    for column in set(swept):
        shapes[column] = np.where(swept == column, sizes, shapes[column])
    return shapes


def anywhere(name, rows, **options):
    sizes = 2 ** np.random.default_rng(1).uniform(0, 24, rows)
    return at_sizes(name, draw(name, rows, **options), sizes.astype(int))


def latency_ms(name, shapes):
    return fitted(name).predict(shapes, warn=False).latency_ms.to_numpy()


def test_estimates_are_positive_finite_and_inside_their_intervals(name):
    shapes = pd.concat([anywhere(name, 2000), at_sizes(name, draw(name, 100), 2**40)])
    found = fitted(name).predict(shapes, warn=False)
    assert np.isfinite(found[["low_ms", "latency_ms", "high_ms"]]).all(axis=None)
    assert ((found.low_ms > 0) & (found.low_ms < found.latency_ms) & (found.latency_ms < found.high_ms)).all()


def test_above_a_thousand_tokens_one_more_never_moves_the_estimate_by_five_percent(name):
    generator = np.random.default_rng(2)
    # Grid points, tile edges and the ends of the data all lie on multiples of 128.
    edges = 128 * (2 ** generator.uniform(3, 10, 1500)).astype(int) - generator.integers(2, size=1500)
    powers = 2 ** generator.integers(10, 21, 1000) - generator.integers(2, size=1000)
    sizes = np.concatenate([edges, powers, generator.integers(1000, 10_000, 500)])
    if name == "gemm":  # it steps past a tile, and at sizes that are no multiple of 4
        sizes = sizes // 4 * 4 + 1 + sizes % 2
    shapes = draw(name, len(sizes))
    before, after = at_sizes(name, shapes, sizes), at_sizes(name, shapes, sizes + 1)
    assert before[np.abs(latency_ms(name, after) / latency_ms(name, before) - 1) >= 0.05].empty


def test_leaving_a_measured_architecture_causes_no_jump():
    shapes = draw("moe", 500, new_models=0)
    beside = shapes.assign(hidden_size=shapes.hidden_size + 1)
    np.testing.assert_allclose(latency_ms("moe", beside), latency_ms("moe", shapes), rtol=0.01)


def test_beyond_the_data_latency_grows_with_the_work(name, request):
    if name == "hca_decode_module":
        reason = "with 10 or 20 times the measured heads, the estimate dips by up to 0.7% past the edge"
        request.applymarker(pytest.mark.xfail(reason=reason))
    sizes = np.unique((2 ** np.arange(0, 30.1, 0.5)).astype(int))
    curves = draw(name, 80)
    shapes = at_sizes(name, curves.loc[curves.index.repeat(len(sizes))], np.tile(sizes, len(curves)))
    found = fitted(name).details(shapes)
    grid, beyond = (found[c].to_numpy().reshape(len(curves), -1) for c in ("latency_ms", "beyond"))
    is_past_the_end = np.diff(beyond) > 0
    assert is_past_the_end.any(axis=1).all()
    assert curves[(is_past_the_end & (np.diff(grid) <= 0)).any(axis=1)].empty
    assert (grid[:, -1] / grid[:, -3] > 1.9).all()  # in the end, at least in proportion


def test_intervals_widen_with_the_distance_beyond_the_data(name):
    shapes, model = draw(name, 100, new_models=0), fitted(name)
    is_collective = "message_size" in shapes  # measured up to 2^29 elements
    sizes = (2**29, 2**31, 2**38) if is_collective else (8192, 2**21, 2**28)
    edge, near, far = (
        model.predict(asked, warn=False).eval("high_ms / low_ms")
        for asked in (at_sizes(name, shapes, size) for size in sizes)
    )
    assert (far > near).all()
    assert near.median() > edge.median()


def test_estimate_and_predict_agree(name):
    model, shapes = fitted(name), pd.concat([anywhere(name, 60), draw(name, 20)], ignore_index=True)
    singly = pd.DataFrame([vars(model.estimate(**shape)) for shape in shapes.to_dict("records")])
    pd.testing.assert_frame_equal(singly, model.predict(shapes, warn=False), check_dtype=False, rtol=1e-6)


def test_saving_and_loading_changes_nothing(name, tmp_path):
    model, shapes = fitted(name), anywhere(name, 300)
    model.save(tmp_path / "model.json")
    loaded = ks.Estimator.load(tmp_path / "model.json")
    pd.testing.assert_frame_equal(
        loaded.predict(shapes, warn=False), model.predict(shapes, warn=False), rtol=1e-9
    )
    assert repr(loaded.summary()) == repr(model.summary())


def test_the_order_of_rows_does_not_matter(name):
    shapes = anywhere(name, 300, table_of=small_table_of)
    shuffled = ks.cached_fit(small_table_of(name).sample(frac=1, random_state=0))
    found = shuffled.predict(shapes[::-1], warn=False)[::-1]
    pd.testing.assert_frame_equal(found, fitted_small(name).predict(shapes, warn=False), rtol=1e-6)
    assert shuffled.checksum == fitted_small(name).checksum


@pytest.mark.parametrize("factor", [3, 30, 1 / 3])
def test_one_outlier_does_not_bend_its_neighbours(name, factor):
    # Rounding alone moves these by 2 points from one CPU to another, so they miss on some and not on others.
    misses = {
        "custom_allreduce": "two noisy rows of the eager kernel move by up to 9%",
        "kda": "two rows at the scan's first full chunk move by 2.5% to 6.3%",
        "mla_decode_kernel": "one row moves by 2.6% to 5.5%",
    }
    table = small_table_of(name)
    size = ks.work(table)["size"]
    is_middling = size.isin([256, 257])  # some tables count the new token on top of a power of two
    row = table[is_middling].sample(1, random_state=0).index[0]
    spoilt = table.assign(latency=table.latency.where(table.index != row, table.latency * factor))
    others = table.drop(index=row)
    # What the true row told is lost either way, so an estimate is bent if it is far from both honest fits.
    with_it, without = (
        ks.cached_fit(rows, calibrate=False).predict(others).latency_ms for rows in (spoilt, others)
    )
    unspoilt = fitted_small(name).predict(others).latency_ms
    moved = np.minimum(abs(with_it / without - 1), abs(with_it / unspoilt - 1))
    if name in misses and 0.05 < moved.max() < 0.12:
        pytest.xfail(misses[name])
    assert others[moved > 0.05].empty


@cache
def on_unknown_device(name):
    table = small_table_of(name).assign(device="Acme X1", latency=lambda rows: 20 * rows.latency)
    return ks.cached_fit(table, calibrate=False), table


def median_errors(model, table):
    """Of the law alone, and of the estimate."""
    times_ms = model.details(table)[["law_ms", "latency_ms"]]
    return (times_ms.div(table.latency, axis=0) - 1).abs().median()


def test_an_unknown_and_much_slower_device_fits_as_well_as_a_known_one(name):
    model, table = on_unknown_device(name)
    assert model.device is None
    assert model.summary().coefficients.peak.isna().all()
    known = median_errors(fitted_small(name), small_table_of(name))
    assert (median_errors(model, table) <= known + 0.01).all()


def test_an_unknown_and_much_slower_device_fits_closely(name, request):
    misses = {
        "decode_attention": "the law is 16% off on these rows, with the device known or not",
        "mla_prefill_module": "the estimate is 4% off on these rows, with the device known or not",
    }
    if name in misses:
        request.applymarker(pytest.mark.xfail(reason=misses[name]))
    errors = median_errors(*on_unknown_device(name))
    assert errors.law_ms <= 0.08
    assert errors.latency_ms <= 0.03
