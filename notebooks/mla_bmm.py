# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # MLA's batched GEMMs
#
# FP8 halves a weight, and eight GPUs divide the heads by eight. Does either make a small GEMM faster?
#
# DeepSeek-V3's *multi-head latent attention* (MLA) caches one 512-wide vector for each token, shared by all
# heads, in place of their keys and values. Expanding the whole cache at every step would waste the saving, so
# decoding moves the query instead. Every head has its own matrices, which makes each move a *batched* GEMM
# (BMM). The sums by hand are for 128 heads and 64 tokens in 16 bits; the cells follow the parameters.

# %% tags=["parameters"]
table = "mla_bmm"  # a bundled name, or the path of your own table
num_tokens = 64  # sequences decoding on this GPU, one token each
num_heads = 128  # heads on this GPU; DeepSeek-V3 has 128 in all
op_name = "mla_gen_pre"  # the GEMM before attention, or "mla_gen_post" for the one after
bmm_dtype = "float16"  # precision of the weights; "bf16" means the same

# %% [markdown]
# ## What was timed?
#
# | `op_name` | When | Each head multiplies | Width |
# | :-- | :-- | :-- | :-- |
# | `mla_gen_pre` | Before attention | Its query | 128 → 512 |
# | `mla_gen_post` | After it | Its result | 512 → 128 |
#
# A row is one of the two, and a layer needs both. An FP8 row includes converting the 16-bit input to FP8.
# [The MLA decode table](mla_decode.ipynb) already holds both GEMMs, so never add these times to it.

# %% tags=["show-input"]
import pandas as pd
import seaborn as sns
import statsmodels.formula.api as smf

import kernelscale as ks
from kernelscale.measurements import prepare

measured = prepare(ks.load(table, family="mla_bmm"))
rows = measured.rows  # each shape once, with its latency in ms
rows.head(2).T

# %%
from kernelscale import plots
from kernelscale.analysis.curves import nearest_shape
from kernelscale.labels import rows_like
from kernelscale.publish.laws import fold_law, implied_rate
from kernelscale.publish.phrases import exercise, tally, times
from kernelscale.publish.prose import count, duration, percent, say, show_figure
from kernelscale.publish.source import say_source

wanted = {"num_tokens": num_tokens, "num_heads": num_heads, "op_name": op_name, "bmm_dtype": bmm_dtype}
nearest = nearest_shape(rows, wanted)
shape = nearest.shape
say_source(measured, nearest.note)

# %% [markdown]
# ## Count bytes, not FLOPs
#
# A head's matrix holds 128 × 512 weights, so 128 heads hold 16.8 MB. In each head a token moves 128 + 512
# values of 2 bytes, and costs 2 × 128 × 512 FLOPs. However large the batch, that is at most 102 FLOPs a byte.
# An H200 needs 989 ÷ 4.8 = 206 before arithmetic sets the pace. So, unlike [a linear layer](gemm.ipynb), this
# GEMM should never become compute-bound there.
#
# If bytes are all that matter, the curves for all head counts will fall onto one.

# %% tags=["show-input"]
from kernelscale.dtypes import precision

own = rows_like(rows, pd.Series(shape).drop(["num_tokens", "num_heads"]))
width = precision(shape["bmm_dtype"]).stored_bytes
own = own.eval("weights_gb = num_heads * 128 * 512 * @width / 1e9")
own = own.eval("tokens_gb = num_heads * num_tokens * (128 + 512) * 2 / 1e9")
own = own.eval("moved = 1e9 * (weights_gb + tokens_gb)")

style = {"hue": "num_heads", "palette": plots.palette(own.num_heads), "marker": "o"}
left, right = plots.figure(2, sharey=True)
sns.lineplot(own, x="num_tokens", y="latency", ax=left, **style)
sns.lineplot(own, x="moved", y="latency", legend=False, ax=right, **style)
plots.legend(plots.log_axes(left), "Heads").set(xlabel="Tokens", ylabel="Latency")
plots.log_axes(right, x="number").set(xlabel="Bytes moved")
show_figure(left, "The same rows, twice.", "Latency against tokens, and against bytes.")

# %% [markdown]
# Look for a floor, where a call pays for its launch and little else, and then a slope of one. A regression
# gives the floor as its intercept, and can cost the two kinds of byte apart.

# %% tags=["show-input"]
if can_regress := len(own) > 10 and own.num_heads.nunique() > 1:
    formula = "latency ~ weights_gb + tokens_gb"
    fit = smf.wls(formula, own, weights=own.latency**-2).fit()  # relative errors
    print(fit.summary().tables[1])

# %%
if can_regress:
    floor_ms = fit.params.Intercept
    say(f"""
        The floor is **{duration(floor_ms)}**, and {percent((own.latency < 2 * floor_ms).mean())} of these
        rows take less than twice that. The rate for the tokens' bytes is
        **{implied_rate(fit, "tokens_gb", "byte", measured.device)}**, and that for the weights' is
        {implied_rate(fit, "weights_gb", "byte", measured.device)}.
    """)
else:
    say(f"These {count(len(own), 'row')} cannot tell the weights' cost from the floor.")

# %% [markdown]
# A rate above the GPU's peak is reported as not identified. Here it would be no surprise. The weights are few
# enough to be read while the launch is still being paid for, and the benchmark reuses its buffers, so they
# may never leave the L2 cache. Inside a model, where other layers push them out, they may cost more.
#
# ## A law with a knee
#
# A sum of floor and bytes bends too gently. Our [law](laws.ipynb) lets part of the floor overlap with the
# traffic. It also knows the size of the GPU's L2 cache: the benchmark's tokens stay there while they fit, and
# the time steps up when they no longer do. The *estimate* adds a local correction.

# %% tags=["show-input"]
model = ks.cached_fit(table)
ax = plots.sweep(model, shape, "num_tokens")
show_figure(ax, "The law and the estimate.", "Both follow the floor and the rise.")
print(model.estimate(**shape))

# %%
from kernelscale.publish.results import record_estimate

record_estimate(model, shape)
error = (model.details(rows).law_ms / rows.latency - 1).abs()
say(f"""
    That is the estimate for {count(num_tokens, "token")}. In sample, the law alone misses the median row by
    {percent(error.median())}.
""")
fold_law(model, **shape)

# %% [markdown]
# Near the floor, a larger batch is sometimes timed as faster. [The audit](audit.ipynb) takes that for jitter
# in the launch, which no law should follow.
#
# ## Does FP8 help?
#
# Only the weights shrink. Inputs and outputs stay 16 bits wide, so FP8 saves 31% of our example's bytes, and
# less as the batch grows. Against that, converting the input is one more pass over it. Put both precisions of
# each shape side by side, and divide.

# %% tags=["show-input"]
from kernelscale.analysis.pairs import paired

pairs = paired(rows, {"bmm_dtype": "fp8"}, {"bmm_dtype": "bf16"})
if len(pairs):
    ax = plots.figure(height=3)
    sns.lineplot(pairs, x="num_tokens", y="ratio", hue="op_name", estimator="median",
                 errorbar=("pi", 100), marker="o", ax=ax)  # fmt: skip
    plots.log_axes(ax, y="ratio").axhline(1, color="black", linewidth=0.8)
    plots.legend(ax).set(xlabel="Tokens", ylabel="Speed-up from FP8")
    caption = "Below the black line, FP8 loses. Bands span all head counts."
    show_figure(ax, caption, "The speed-up from FP8 against tokens, for each GEMM.")

# %%
if len(pairs):
    say(f"""
        FP8 is slower in **{tally(pairs.ratio < 1)} shapes**. In the median it is
        {times(pairs.ratio.median())} as fast as 16 bits.
    """)
else:
    say("The table has no shape in both FP8 and 16 bits, so it cannot say.")

# %% [markdown]
# The two GEMMs move the same bytes, but `mla_gen_post` has four times as much input to convert. Where it is
# the lower curve, that points to the conversion. No table times that step alone, so this remains a guess.
#
# ## What carries over?
#
# `make bench` takes two ratios in every table of this kernel in [the collection](collection.ipynb): FP8
# against 16 bits, and 16 heads, or one GPU of eight, against all 128. Each dot is one table's median,
# whatever the parameters above.

# %% tags=["show-input"]
from kernelscale.experiments.scorecard import published

counted = published("findings_mla_bmm")
fp8 = counted.query("finding == 'fp8 over 16 bits'")
split = counted.query("finding == '16 heads over 128'")
top, bottom = plots.figure(rows=2, height=4.2, sharex=True)
plots.ratios(fp8, y="case", hue="framework", ax=top).set(title="FP8", ylabel="Tokens")
plots.ratios(split, y="case", hue="framework", ax=bottom)
bottom.set(title="An eighth of the heads", xlabel="Speed-up", ylabel="Tokens")
show_figure(top, "Right of the line is faster.", "A dot for each table and batch.")

# %%
from kernelscale.publish.phrases import TIE

middling = fp8[fp8.case == "128 to 512"].ratio
gains = split.groupby("case").ratio
say(f"""
    - **At 128 to 512 tokens, FP8 wins in {tally(middling > 1 + TIE)} tables.** It loses in
      {(middling < 1 - TIE).sum()}, and is within {percent(TIE, 0)} of 16 bits in the rest.
    - Up to 32 tokens, an eighth of the heads is less than twice as fast in
      {tally(gains.get_group("up to 32") < 2)} tables. From 4,096 on, it is
      {times(gains.median()["from 4,096"])} as fast in the median.
    - Between the two, the GPU decides: {times(gains.min()["128 to 512"])} to
      {times(gains.max()["128 to 512"])}.
""")

# %% [markdown]
# A tie need not be an FP8 kernel that keeps up. On data-centre Blackwell GPUs, TensorRT-LLM's
# `fp8_block_scaling_bmm_out` can run a plain `torch.bmm` on weights that were converted back to 16 bits.
#
# So keep these small matrices in 16 bits unless your own table says otherwise, and at a small batch expect
# little from splitting them.
# [FP8](fp8.ipynb) shows the kernels in which it does pay.

# %%
even = round(128 * 512 * width / 1280)
one_ms, even_ms = (model.estimate(**shape | {"num_tokens": n}).latency_ms for n in (1, even))
exercise(
    1,
    "At what batch do the tokens move as many bytes as the weights? Does it depend on the heads?",
    f"""
    In one head, the weights are {count(128 * 512 * width)} bytes and a token is 1,280. They match at
    {count(even, "token")}, whatever the heads. The estimate there is {duration(even_ms)}, against
    {duration(one_ms)} for a single token.
    """,
)
