# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The cost of long context
#
# Every token that a model has read makes the next one dearer: it takes room in the cache, and time to look
# at. Recent models differ above all in how they escape that. This chapter times one layer of each kind on one
# GPU, and finds the length from which each escape pays.
#
# | Kind | What it keeps | What a new token reads |
# | :-- | :-- | :-- |
# | Full | Keys and values of every token | All of them |
# | Windowed | Those of the last few tokens | The window |
# | Latent (MLA) | One short vector for every token, shared by all heads | All of them |
# | Sparse (DSA) | The same, and a small key for an *indexer* | Every small key, then the best vectors |
# | Linear (gated DeltaNet) | A state of fixed size | The state |
#
# Only time and memory are compared. What a shortcut costs in the quality of answers is not measured here.

# %% tags=["parameters", "needs-collection"]
gpu = "h200_sxm"  # a GPU of the collection
framework = "vllm"  # vllm, sglang or trtllm
batch = 8  # sequences in a decode step
longest = 131072  # tokens in the longest context

# %% [markdown]
# ## Three pairs of layers
#
# Models differ in width too, so each shortcut is set beside the plainer layer of its own model, or of its
# predecessor. All are in 16 bits and whole on one GPU, with their projections.

# %% tags=["show-input"]
import numpy as np
import pandas as pd
import seaborn as sns
import statsmodels.formula.api as smf

from kernelscale import plots
from kernelscale.experiments.one_layer import time_layer

layers = pd.DataFrame(
    [
        ("gpt-oss", "full", "gpt-oss-120b", "attention"),
        ("gpt-oss", "windowed", "gpt-oss-120b", "windowed attention"),
        ("DeepSeek", "latent", "DeepSeek-V3", "latent attention"),
        ("DeepSeek", "sparse", "DeepSeek-V3.2", "sparse attention (DSA)"),
        ("Qwen3.5", "full", "Qwen3.5-397B-A17B", "attention"),
        ("Qwen3.5", "linear", "Qwen3.5-397B-A17B", "linear attention (GDN)"),
    ],
    columns=["pair", "layer", "model", "kind"],
)
stack = {"gpu": gpu, "framework": framework, "dtype": "bf16", "kv_dtype": "bf16"}
lengths = np.geomspace(256, longest, 19).round().astype(int)


def operations(**sizes):
    timed = {
        (row.pair, row.layer): time_layer(row.model, row.kind, **stack, **sizes)
        for row in layers.itertuples()
    }
    return pd.concat(timed, names=["pair", "layer"]).reset_index(["pair", "layer"])


decode = operations(sequences=batch, cached=lengths - 1).eval("tokens = cached + new")
prefill = operations(sequences=1, new=lengths).eval("tokens = new")
decode[["layer", "tokens", "operation", "total_ms", "basis"]].head(4)

# %%
from kernelscale.devices import find_device
from kernelscale.publish.phrases import amount, listed, times, wins_from
from kernelscale.publish.prose import count, duration, percent, say, show_figure, show_table, text

KEYS = ["pair", "layer", "tokens"]
COLOURS = plots.palette(layers.layer) | {"linear": plots.colour("compute")}
PLAIN = layers.groupby("pair", sort=False).layer.first()
SHORTCUT = layers.groupby("pair", sort=False).layer.last()

# %% [markdown]
# ## Bytes
#
# The cache follows from the model's config alone. It decides how many requests fit on a GPU.


# %% tags=["show-input"]
def draw(rows, column, unit, label):
    axes = plots.figure(3, height=3, sharey=True)
    for ax, (pair, own) in zip(axes, rows.groupby("pair", sort=False), strict=True):
        sns.lineplot(own, x="tokens", y=column, hue="layer", palette=COLOURS, ax=ax)
        plots.log_axes(ax, y=unit).set(title=pair, xlabel="Context", ylabel=label)
        ax.legend(loc="upper left")
    return ax


cache = decode.groupby(KEYS, sort=False).cache_bytes.first().reset_index()
show_figure(
    draw(cache, "cache_bytes", "number", "Cache (bytes)"),
    "The cache of one sequence in one layer, against its tokens of context.",
    "Full, latent and sparse layers grow. Windowed and linear ones stay level.",
)

# %%
held = cache.pivot_table("cache_bytes", "tokens", ["pair", "layer"], sort=False)
growth = (held.iloc[-1] - held.iloc[-2]) / (held.index[-1] - held.index[-2])
state_tokens = held["Qwen3.5", "linear"].iloc[-1] / growth["Qwen3.5", "full"]
say(f"""
    The linear layer's state is as large as {count(state_tokens, "token")} of its neighbour's cache, so it
    saves memory only past that length. The sparse layer saves none: its indexer makes the cache
    {percent(growth["DeepSeek", "sparse"] / growth["DeepSeek", "latent"] - 1)} larger.
""")

# %% [markdown]
# ## Time to decode
#
# A decode step reads the weights once, and then each sequence's cache. So expect a floor, and a straight rise
# once the caches outweigh the weights.


# %% tags=["show-input"]
steps = decode.groupby(KEYS, sort=False).total_ms.sum().reset_index()
show_figure(
    draw(steps, "total_ms", "time", "One decode step"),
    f"Estimated time of one layer in a decode step of {count(batch, 'sequence')}.",
    "Decode time against context, for each plain layer and its shortcut.",
)

# %% [markdown]
# The slope of that rise is the time for each cached token. Regress the longer contexts on their tokens, and
# set the slope beside the bytes that a token adds.


# %% tags=["show-input"]
def slope_ns(rows):
    return 1e6 * smf.ols("total_ms ~ tokens", rows).fit().params["tokens"] / batch


long = steps[steps.tokens >= longest / 8]
curves = long.groupby(["pair", "layer"], sort=False)[["tokens", "total_ms"]]
per_token = curves.apply(slope_ns).to_frame("ns")
per_token["bytes"] = growth

# %%
shown = per_token.assign(step=steps.groupby(["pair", "layer"]).total_ms.last(), cache=held.iloc[-1])
show_table(
    shown.set_axis(["Time a token", "Bytes a token", "Step", "Cache"], axis=1).rename_axis(
        ["Model", "Layer"]
    ),
    f"What each further token of context costs one layer, and the totals at {count(longest, 'token')}.",
    formats={
        "Time a token": lambda ns: f"{ns:z.2f} ns",
        "Step": duration,
        "Cache": lambda size: amount(size, "B"),
    },
)
rates = per_token.bytes / per_token.ns / 1000
say(f"""
    Qwen3.5's full layer reads its cache at {rates["Qwen3.5", "full"]:.1f} TB/s, where this GPU's peak is
    {find_device(gpu).memory_tb_per_s:g}. The latent layer reads its own at
    {rates["DeepSeek", "latent"]:.1f} TB/s. A token costs the sparse layer
    {percent(per_token.ns["DeepSeek", "sparse"] / per_token.ns["DeepSeek", "latent"])} of what it costs the
    latent one.
""")

# %% [markdown]
# A latent cache is small, but all heads do arithmetic on each of its bytes. With every head on one GPU, that
# arithmetic can set the pace in place of the memory. [The chapter on MLA decode](mla_decode.ipynb) shows
# where.
#
# ## Time to read a prompt
#
# In prefill every token looks at all before it, so full and latent attention grow with the square of the
# length. A window and a state keep the growth linear. A sparse layer's indexer still scores every pair, but
# cheaply.

# %% tags=["show-input"]
prompts = prefill.groupby(KEYS, sort=False).total_ms.sum().reset_index()
show_figure(
    draw(prompts, "total_ms", "time", "One prompt"),
    "Estimated time of one layer for one whole prompt.",
    "Prefill time against length, for each plain layer and its shortcut.",
)

# %% [markdown]
# ## The crossovers
#
# Divide each shortcut's time by that of its plain layer. The crossover is the first length tried from which
# the shortcut stays at least 5% ahead; a smaller lead is within the error of the estimates.


# %% tags=["show-input"]
def crossovers(totals):
    time_ms = totals.pivot_table("total_ms", "tokens", ["pair", "layer"])
    for pair in PLAIN.index:
        ratio = time_ms[pair, SHORTCUT[pair]] / time_ms[pair, PLAIN[pair]]
        yield (
            f"{SHORTCUT[pair]} against {PLAIN[pair]}",
            wins_from(ratio / 0.95),
            ratio.iloc[0],
            ratio.iloc[-1],
        )


phases = {"decode": steps, "prefill": prompts}
rows = [(phase, *row) for phase, totals in phases.items() for row in crossovers(totals)]
names = ["Phase", "Layers", "Ahead from", "At the shortest", "At the longest"]
crossing = pd.DataFrame(rows, columns=names)

# %%
show_table(
    crossing,
    f"The shortcut's time over the plain layer's, at {count(lengths[0])} and {count(longest, 'token')}. "
    "Below 1× it is faster. A dash means that it is not ahead at the longest length.",
    formats={"At the shortest": times, "At the longest": times},
)
worst = crossing.loc[crossing["At the shortest"].idxmax()]
best = crossing.loc[crossing["At the longest"].idxmin()]
say(f"""
    The largest gain is {best.Layers} in {best.Phase}, at {times(best["At the longest"])} the time. The worst
    start is {worst.Layers} in {worst.Phase}, at {times(worst["At the shortest"])}.
""")

# %% [markdown]
# ## How much of this was measured?
#
# Each time is an estimate from this stack's tables. Those stop at some length, and past it the law carries
# on. The shares below are of the time at the longest context, where the estimates are weakest.

# %%
ends = pd.concat({"decode": decode, "prefill": prefill}, names=["phase"]).query("tokens == @longest")
ends = ends.replace({"basis": {"measured": "interpolated"}})
by_basis = ends.pivot_table("total_ms", ["pair", "layer", "phase"], "basis", "sum", fill_value=0, sort=False)
by_basis = by_basis.filter(["interpolated", "extrapolated", "transferred", "analytic"])
shares = by_basis.div(by_basis.sum(axis=1), axis=0).rename(columns={"interpolated": "inside"})
show_table(
    shares.rename_axis(["Model", "Layer", "Phase"]),
    "What the times rest on: inside the data, past its sizes, at widths that it lacks, or on no table.",
    formats=dict.fromkeys(shares, lambda share: percent(share, 0)),
)
if stand_ins := sorted(set(ends.stand_in) - {""}):
    say(" ".join(map(text, stand_ins)))
floors = prompts.groupby(["pair", "layer"]).total_ms.first()
if len(slow := floors[floors > 3 * floors.median()]):
    say(f"""
        Doubt the short prompts of the {listed(slow.index.get_level_values("layer"))} layer. It takes up to
        {duration(slow.max())} for {count(lengths[0], "token")}, where the median layer takes
        {duration(floors.median())}. We put that down to the host launching its kernels one by one, which a
        server may hide. If so, its crossover in prefill comes earlier than shown.
    """)

# %% [markdown]
# ## What to remember
#
# - A window or a state bounds both memory and time. A model that mixes such layers with full ones grows only
#   by its full ones, so count those.
# - Latent attention shrinks the bytes, and sparse attention the time. Neither stops the cache from growing.
# - A shortcut has a cost of its own. Look up your usual length in the crossovers before you count on a gain.
#
# [The list of models](models.ipynb) says which layers each model has, and
# [the chapter on whole models](whole_model.ipynb) adds them up.
