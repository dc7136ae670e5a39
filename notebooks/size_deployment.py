# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Size a deployment
#
# Which GPU, framework, precision and split serves your load within your latency targets, how many GPUs does
# it take, and what does it cost? This recipe searches them all, and says how far to trust the winner.
# [The planner](../book/planner.md) answers the same in the browser, for a list of models.

# %% tags=["parameters", "needs-collection", "show-input"]
model = "Qwen/Qwen3-32B"  # a name in the collection, or the path of a config.json
rate = 20.0  # requests a second, at your peak
isl = 4096  # tokens in the mean prompt
osl = 512  # tokens in the mean output
ttft_ms = 1000.0  # the slowest acceptable mean time to the first token
tpot_ms = 30.0  # the slowest acceptable mean time per output token
prices = {"h200_sxm": 3.0, "b200_sxm": 5.0}  # dollars an hour, made up
frameworks = ["vllm"]  # any of vllm, sglang and trtllm

# %% [markdown]
# ## Search
#
# On each GPU with a price, each split is tried alone and behind prefill workers. The first search of a
# GPU and framework takes some seconds, to fit its tables.

# %% tags=["show-input"]
import kernelscale as ks

load = {"rate": rate, "isl": isl, "osl": osl}
targets = {"ttft_ms": ttft_ms, "tpot_ms": tpot_ms}
rows = ks.size(model, **load, **targets, prices=prices, framework=frameworks)
best = rows.iloc[0]

# %%
import numpy as np

from kernelscale import plots
from kernelscale.publish.prose import count, duration, folded, number, say, show_figure, show_table, text
from kernelscale.serving.sizing.space import describe_deployment

if not best.feasible:
    raise ks.KernelscaleError(f"Nothing meets the targets. Of the nearest, on {best.gpu}: {best.reason}")
good = rows[rows.feasible]
shown = good[(good.index < 6) | ~good.duplicated(["gpu", "framework", "dtype"])]
names = [
    f"{row.gpu}, {row.framework}, {row['dtype']}\n{describe_deployment(row)}" for _, row in shown.iterrows()
]
per_gpu = good.dollars_per_million_tokens / good.gpus if prices else 1
dollars = (shown.gpus * per_gpu).astype(float)[shown.index]
all_slow = (good.gpus_high * per_gpu).astype(float)
slow = all_slow[shown.index]
right = 1.1 * np.nanmax([*slow, 1.5 * dollars.max()])

ax = plots.figure(height=0.8 + 0.4 * len(shown))
ax.hlines(names, dollars, slow.fillna(right), color=plots.colour("overhead"))
ax.plot(dollars, names, "o", markersize=6)
ax.axvline(np.fmin(all_slow.min(), right), color="black", linestyle="--", linewidth=0.8)
ax.set(xlabel="Dollars for a million output tokens" if prices else "GPUs", xlim=(0, right))
ax.set_ylim(len(shown) - 0.5, -0.5)
show_figure(
    ax,
    "The first six, and the best of each GPU, framework and precision. A dot is the estimate, and its line "
    "runs to the slow end of the interval. A dot up to the dashes cannot be told from the best.",
    "The cost of each deployment as a dot, with a line to its cost at the slow end, cheapest at the top.",
)
cost = f", at {number(best.dollars_per_million_tokens, 2)} dollars for a million tokens" if prices else ""
at_worst = (
    f"takes {count(best.gpus_high, 'GPU')}" if np.isfinite(slow.iloc[0]) else "misses a target at any size"
)
say(f"""
    The best of {count(len(rows), "candidate")} is **{count(best.gpus)} × {best.gpu}** under {best.framework}
    in {text(best["dtype"])}, as {describe_deployment(best)}{cost}. At the slow end it {at_worst}.
    We cannot tell it from {count(good.is_tied.sum() - 1, "other")}.
""")

# %% [markdown]
# Ask for the slow end's GPUs until you have measured. Among ties, take the one that is simplest to run, or
# that needs no other checkpoint.
#
# ## Look at the winner
#
# A row is an ordinary estimate, so its columns are the arguments of `estimate_serving`. Raise the rate on the
# same GPUs to see how much room is left.

# %% tags=["show-input"]
deployment = best[["gpu", "framework", "tp", "ep", "dp", "workers"]].to_dict()
if best.prefill_workers:
    deployment |= best.filter(like="prefill_").to_dict()
if not best.is_own_dtype:
    deployment["dtype"] = best["dtype"]

rates = [rate / 2, rate, best.goodput, 1.1 * best.goodput]
loaded = ks.sweep_serving(model, isl=isl, osl=osl, rate=rates, **deployment)

# %%
titles = {"rate": "Requests a second", "ttft_ms": "TTFT", "tpot_ms": "TPOT"}
show_table(
    loaded[list(titles)].rename(columns=titles),
    "At half the rate, at the rate, at its goodput (the most within the targets), and a tenth past that.",
    formats={"TTFT": lambda ms: duration(ms) if np.isfinite(ms) else "overloaded", "TPOT": duration},
)
folded("What the estimate assumes", "\n".join(f"- {text(note)}" for note in best.notes.splitlines()))

# %% [markdown]
# The targets are on means, and the count leaves nothing for a failed worker or a peak above `rate`.
#
# ## Why did the others lose?
#
# Every candidate stays in the frame. One that cannot serve the load at any size has a `reason`.

# %% tags=["show-input"]
losers = rows.loc[~rows.feasible, ["gpu", "dtype", "tp", "dp", "reason"]]

# %%
if losers.empty:
    say("Here every candidate can, given enough GPUs: they lose on cost alone.")
else:
    show_table(losers, index=False, max_rows=5)

# %% [markdown]
# ## On the command line
#
# ```sh
# kernelscale size Qwen/Qwen3-32B --rate 20 --isl 4096 --osl 512 \
#     --ttft-ms 1000 --tpot-ms 30 --price h200_sxm=3 --price b200_sxm=5
# ```
#
# It takes the workload's other options too, such as `--prefix-tokens`, and
# [your own calibration](check_benchmark.ipynb). [The reference](../book/reference/serving.md#sizing) says
# what is searched.
