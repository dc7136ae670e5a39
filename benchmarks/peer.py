"""Put questions to AIConfigurator, with a table of our choosing as its only data."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import yaml
from aiconfigurator_core.sdk import operations
from aiconfigurator_core.sdk.common import FMHAQuantMode, GEMMQuantMode, KVCacheQuantMode, MoEQuantMode
from aiconfigurator_core.sdk.engine import EngineHandle, build_ops_json
from aiconfigurator_core.sdk.perf_database import get_database_view

from kernelscale.devices import find_device

SYSTEMS = Path(str(files("aiconfigurator_core"))) / "systems"
# From the strictest use of the table to the loosest. The first that answers counts.
MODES = ("SILICON", "HYBRID", "EMPIRICAL")
MODEL_HEADS = 128  # the peer's MLA module takes a split of DeepSeek-V3's heads, not a head count


class Question(NamedTuple):
    """One of the peer's operators, and the sizes at which to evaluate it."""

    operator: Any
    is_context: bool = True
    batch_size: int = 1
    length: int = 1
    tokens: int | None = None

    @property
    def sizes(self) -> dict[str, Any]:
        """The keyword arguments of `evaluate_ops_json`."""
        return {
            "is_context": self.is_context,
            "batch_size": self.batch_size,
            "s": self.length,
            "x": self.tokens,
        }


def _name(row: Any) -> tuple[str, int]:
    """An operator's name and its number of calls. In a list, operators of one name would be summed."""
    return f"row{row.Index}", 1


def _moe(row: Any) -> Question:
    layer = (row.hidden_size, row.inter_size, row.topk, row.num_experts, row.moe_tp_size, row.moe_ep_size)
    dtype, is_gated = MoEQuantMode[row.moe_dtype], "nongated" not in row.kernel_source
    operator = operations.MoE(*_name(row), *layer, dtype, row.distribution, 1, is_gated=is_gated)
    return Question(operator, tokens=row.num_tokens)


def _gemm(row: Any) -> Question:
    return Question(operations.GEMM(*_name(row), row.n, row.k, GEMMQuantMode[row.gemm_dtype]), tokens=row.m)


def _mla_bmm(row: Any) -> Question:
    is_pre = row.op_name == "mla_gen_pre"
    operator = operations.MLABmm(*_name(row), row.num_heads, GEMMQuantMode[row.bmm_dtype], is_pre)
    return Question(operator, False, row.num_tokens)


def _mamba2(row: Any) -> Question:
    layer = (row.d_model, row.nheads, row.head_dim, row.d_state, row.d_conv, row.n_groups, row.chunk_size)
    operator = operations.Mamba2Kernel(*_name(row), row.kernel_source, row.phase, *layer)
    return Question(operator, row.phase == "context", row.batch_size, row.seq_len)


def _mla_module(row: Any) -> Question:
    split, remainder = divmod(MODEL_HEADS, row.num_heads)
    if remainder:
        raise ValueError(f"{row.num_heads} heads are no split of {MODEL_HEADS}")
    dtypes = KVCacheQuantMode[row.kv_cache_dtype], FMHAQuantMode[row.mla_dtype]
    operator = operations.WideEPGenerationMLA(*_name(row), split, *dtypes, row.kernel_source)
    return Question(operator, False, row.batch_size, row.isl + row.step)


def _attention(row: Any) -> Question:
    heads = (*_name(row), row.num_heads, row.num_key_value_heads, KVCacheQuantMode[row.kv_cache_dtype])
    options = {"head_size": row.head_dim, "window_size": row.window_size, "lane_order": [row.kernel_source]}
    if row.op_name == "generation_attention":
        operator = operations.GenerationAttention(*heads, **options)
        return Question(operator, False, row.batch_size, row.isl + row.step)
    operator = operations.ContextAttention(*heads, FMHAQuantMode[row.attn_dtype], **options)
    return Question(operator, True, row.batch_size, row.isl)


# By the peer's name for a kind of table.
QUESTIONS: dict[str, Callable[[Any], Question]] = {
    "moe": _moe,
    "gemm": _gemm,
    "mla_bmm": _mla_bmm,
    "mamba2": _mamba2,
    "wideep_generation_mla": _mla_module,
    "context_attention": _attention,
    "generation_attention": _attention,
}


def kind_of(table: pd.DataFrame) -> str:
    """The peer's name for this kind of table."""
    marks = {"moe_dtype": "moe", "gemm_dtype": "gemm", "bmm_dtype": "mla_bmm", "d_state": "mamba2"}
    marks["mla_dtype"] = "wideep_generation_mla"
    kind = next((kind for column, kind in marks.items() if column in table), table.op_name.iloc[0])
    if kind not in QUESTIONS:
        raise ValueError(f"The adapter has no operator for {kind!r}. It knows {', '.join(QUESTIONS)}.")
    return kind


def in_peer_terms(table: pd.DataFrame) -> pd.DataFrame:
    """Older tables spell the 16-bit label differently, and have no attention window."""
    table = table.replace({column: {"float16": "bfloat16"} for column in table if column.endswith("_dtype")})
    return table.assign(window_size=0) if "attn_dtype" in table and "window_size" not in table else table


@contextmanager
def engines(train: pd.DataFrame) -> Iterator[list[EngineHandle]]:
    """One engine for each of `MODES`, none of which can see any table but `train`."""
    first = train.iloc[0]
    device, backend = find_device(first.device), first.framework.lower()
    if device is None:
        raise ValueError(f"The peer needs a GPU's peaks, and has none for {first.device!r}.")
    system = yaml.safe_load((SYSTEMS / f"{device.name}.yaml").read_text()) | {"data_dir": "data"}
    # Its attention operator adds modelled time for RoPE and the cache write, which the timings include.
    system["gpu"] |= {"mem_empirical_constant_latency": 0.0, "mem_bw_empirical_scaling_factor": 1e30}
    logging.getLogger("aiconfigurator_core").setLevel(logging.ERROR)  # our folder has no provenance file
    with TemporaryDirectory() as root:
        Path(root, f"{device.name}.yaml").write_text(yaml.safe_dump(system))
        folder = Path(root, "data", "kernels", backend, first.version)
        folder.mkdir(parents=True)
        in_peer_terms(train).to_parquet(folder / f"{kind_of(train)}_perf.parquet", index=False)
        alone = {"systems_paths": root, "shared_layer": False, "allow_unlisted_version": True}
        views = [
            get_database_view(device.name, backend, first.version, database_mode=m, **alone) for m in MODES
        ]
        yield [EngineHandle.for_database(view, systems_path=root) for view in views]


def predict(train: pd.DataFrame, shapes: pd.DataFrame) -> pd.DataFrame:
    """A method for `kernelscale.held_out`. NaN where the peer refuses, or ignores the table."""
    ask = QUESTIONS[kind_of(train)]
    with engines(train) as opened:
        latency_ms = [_answer(opened, ask, row) for row in in_peer_terms(shapes).itertuples()]
    return pd.DataFrame({"latency_ms": latency_ms}, index=shapes.index, dtype=float)


def _answer(opened: list[EngineHandle], ask: Callable[[Any], Question], row: Any) -> float:
    for engine in opened:
        with suppress(Exception):  # its refusals share no narrower type
            question = ask(row)
            [(_, latency_ms, _, source)] = engine.evaluate_ops_json(
                build_ops_json([question.operator]), **question.sizes
            )
            return np.nan if source == "sol" else latency_ms  # "sol" is its bare roofline
    return np.nan
