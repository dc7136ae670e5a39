# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Estimate one shape
#
# How long does one call take, and how sure is that? You need a table of measurements, and a *shape*: the
# sizes and labels of the call, under the table's [column names](../book/reference/tables.md). The default is
# an MoE layer of Qwen3-235B, sliced over eight GPUs, at a batch size that was never measured.

# %% tags=["parameters", "show-input"]
table = "moe"  # a bundled name, or the path of your own table
shape = {  # a column may be left out if the table has only one value for it
    "num_tokens": 300,
    "hidden_size": 4096,
    "inter_size": 1536,
    "topk": 8,
    "num_experts": 128,
    "moe_tp_size": 8,
    "moe_ep_size": 1,
    "moe_dtype": "fp8",
    "distribution": "power_law_1.01",
}
level = 0.99  # for a second interval, beside the usual 90%

# %% tags=["show-input"]
import kernelscale as ks

estimate = ks.estimate(table, **shape)
print(estimate)

# %%
from kernelscale.publish.prose import code, duration, percent, say

seen = f"The table measured {duration(estimate.measured_ms)}" if estimate.measured_ms else "Here it is `None`"
say(f"""
    The first call fits the table, which takes some seconds. Later calls, in any process, find it cached.

    ## Read the answer

    `latency_ms` is {duration(estimate.latency_ms)}, for one call, of one layer, on one GPU. `low_ms` and
    `high_ms` say that nine times in ten, the table's benchmark should time such a shape between
    {duration(estimate.low_ms)} and {duration(estimate.high_ms)}. They know nothing of how your server differs
    from that benchmark. `measured_ms` is the table's own time, if it has this shape. {seen}.

    `basis` says what the estimate rests on. Here it is {code(estimate.basis)}.

    | Basis | The table has | So |
    | :-- | :-- | :-- |
    | `measured` | this shape | see also `measured_ms` |
    | `interpolated` | sizes on both sides of it | use it |
    | `extrapolated` | only smaller sizes, or only larger | plan with the interval |
    | `transferred` | only other models or splits | measure before you commit |

    `bound` says which of the law's costs is largest. Here it is {code(estimate.bound)}. It is a reading of
    the fitted law, not a profile.

    | Bound | Most of the time goes to | Try |
    | :-- | :-- | :-- |
    | `overhead` | launches and other fixed costs | fewer, larger calls |
    | `memory` | moving bytes | fewer bytes, or more tokens for each weight read |
    | `compute` | arithmetic | less work on each GPU, or faster arithmetic |

    ## Ask for another level
""")

# %% tags=["show-input"]
other = ks.estimate(table, level=level, **shape)
print(other)

# %%
say(f"""
    The estimate stays. The interval now reaches {percent(other.high_ms / other.latency_ms - 1)} above it,
    where it reached {percent(estimate.high_ms / estimate.latency_ms - 1)}.
    [The accuracy chapter](accuracy.ipynb) tests how often intervals hold.

    ## Save the fit, and load it elsewhere

    A saved estimator is [one JSON file](../book/reference/saved_format.md), and needs no table beside it.
""")

# %% tags=["show-input"]
from pathlib import Path
from tempfile import TemporaryDirectory

with TemporaryDirectory() as folder:
    path = Path(folder, "model.json")
    ks.cached_fit(table).save(path)
    model = ks.Estimator.load(path)

print(model)
print(model.estimate(**shape))

# %% [markdown]
# ## On the command line
#
# `estimate` takes a table, or a saved estimator in its place. Add `--format json` for a program to read.
#
# ```console
# kernelscale fit moe -o model.json
# kernelscale estimate model.json num_tokens=300 hidden_size=4096 \
#     inter_size=1536 topk=8 num_experts=128 moe_tp_size=8 moe_ep_size=1 \
#     moe_dtype=fp8 distribution=power_law_1.01 --level 0.99
# ```
#
# For more than a few shapes, [sweep them in one call](many_shapes.ipynb).
