# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # From timings to a law
#
# How do you turn [a table of timings](data.ipynb) into a formula that you can work by hand? We build one for
# the simplest kernel in the book: in DeepSeek-V3's attention, each head multiplies every token by a 128 × 512
# matrix of its own. The sums by hand are for the defaults, on an H200; the cells follow the parameters.

# %% tags=["parameters"]
table = "mla_bmm"  # a bundled name or a path; any table of the mla_bmm family
op_name = "mla_gen_pre"  # the GEMM before attention; mla_gen_post is the one after it
bmm_dtype = "float16"  # the precision
num_heads = 128  # heads on this GPU; DeepSeek-V3 has 128 in all
num_tokens = 300  # the decode batch

# %% tags=["show-input"]
import numpy as np
import pandas as pd
import seaborn as sns
import statsmodels.formula.api as smf
from scipy.optimize import least_squares

import kernelscale as ks
from kernelscale.measurements import prepare

measured = prepare(ks.load(table, family="mla_bmm"))

# %%
from contextlib import suppress

from kernelscale import plots
from kernelscale.analysis import baselines
from kernelscale.analysis.curves import nearest_shape
from kernelscale.labels import select
from kernelscale.publish.laws import show_law
from kernelscale.publish.phrases import exercise, tally
from kernelscale.publish.prose import count, duration, percent, say, show_figure, show_table
from kernelscale.publish.source import say_source

wanted = {"op_name": op_name, "bmm_dtype": bmm_dtype, "num_heads": num_heads, "num_tokens": num_tokens}
nearest = nearest_shape(measured.rows, wanted)
shape = nearest.shape
labels = {column: shape[column] for column in measured.family.labels}
say_source(measured, nearest.note)

# %% [markdown]
# ## First try: a power law
#
# The usual scaling law is $t = c \, T^a h^b$, for $T$ tokens and $h$ heads. It is a straight line on log
# axes, so ordinary regression finds it. An *error* is the gap between formula and measurement, as a share of
# the measurement. For now it is *in sample*: taken on the rows that were fitted.

# %% tags=["show-input"]
rows = select(measured.rows, labels)  # one operation, in one precision
formula = "np.log(latency) ~ np.log(num_tokens)"
if rows.num_heads.nunique() > 1:
    formula += " + np.log(num_heads)"
power = smf.ols(formula, rows).fit()
print(power.params.round(2).to_string())

# %% [markdown]
# One exponent has to serve all sizes. But a small call pays a fixed cost, a large one pays for every token,
# and the time is more like their *sum*. A power law can only multiply, so more data would not mend it.
#
# ## Count the work
#
# Start again from what the GPU has to do. It reads each head's matrix once, at $w$ bytes a weight. For each
# token and head it reads one vector and writes another, and does a multiply and an add for each weight:
#
# $$\text{bytes} = 128 \cdot 512 \, h \, w + 1280 \, T h \qquad \text{FLOPs} = 2 \cdot 128 \cdot 512 \, T h$$
#
# Our shape moves 66 MB, or 13.7 µs at 4.8 TB/s, and does 5.0 GFLOP, or 5.1 µs at 989 TFLOP/s. A GPU does both
# at once, and the slower sets the pace: that is the *roofline*. Keep its counts, but add a fixed time, let
# the data set the *coefficients*, and soften the maximum, because costs never overlap perfectly:
#
# $$t = \left(t_\text{fixed}^{\,p} + t_\text{memory}^{\,p} + t_\text{compute}^{\,p}\right)^{1/p}$$
#
# At $p = 1$ the three times add up, and as $p$ grows only the longest counts. The whole fit is a few lines.

# %% tags=["show-input"]
rows = rows.join(ks.work(rows))


def roofline_ms(logs):  # fitting logarithms keeps all four numbers positive
    fixed_ms, tb_per_s, tflops, p = np.exp(logs)
    memory_ms, compute_ms = rows.bytes / tb_per_s / 1e9, rows.flops / tflops / 1e9
    return (fixed_ms**p + memory_ms**p + compute_ms**p) ** (1 / p)


def fit_roofline(latency, scale=np.log, loss="soft_l1"):
    def residuals(logs):
        return scale(roofline_ms(logs)) - scale(latency)

    start = np.log([0.004, 2, 300, 2])
    bounds = np.log([[1e-5, 0.01, 1, 1], [1, 100, 1e5, 8]])
    best = least_squares(residuals, start, bounds=bounds, loss=loss, f_scale=0.05)
    return roofline_ms(best.x)


# %% tags=["show-input"]
fitted = {"Power law": np.exp(power.predict(rows))}
fitted["Smooth roofline"] = fit_roofline(rows.latency)
errors = (pd.DataFrame(fitted).div(rows.latency, axis=0) - 1).abs()

curve = rows.assign(**fitted).query("num_heads == @shape['num_heads']")
lines = curve.set_index("num_tokens")[list(fitted)]
ax = sns.lineplot(lines, dashes=False, ax=plots.figure())
sns.scatterplot(curve, x="num_tokens", y="latency", color="k", label="Measured", ax=ax)
plots.log_axes(ax).set(xlabel="Tokens", ylabel="Latency")
show_figure(ax, "Both are fitted to all head counts.", "Two fits, and measurements.")

# %%
say(f"""
    Over {count(len(rows), "row")}, the power law's median error is {percent(errors["Power law"].median())}.
    **With four numbers, the smooth roofline's is {percent(errors["Smooth roofline"].median())}.**
""")

# %% [markdown]
# ## Why logarithms, and a robust loss?
#
# Squared milliseconds would listen mostly to the slowest rows, while in logarithms a 10% residual counts the
# same everywhere. And `soft_l1` squares residuals only below about 5%, so a wild row has a limited pull. To
# see what each buys, triple every twentieth time, as a disturbed benchmark might, and score against the
# original.

# %% tags=["show-input"]
spoilt = rows.latency * np.where(np.arange(len(rows)) % 20 == 7, 3, 1)
refits = {
    "Squared times": fit_roofline(spoilt, lambda ms: ms / spoilt.median(), "linear"),
    "Squared logarithms": fit_roofline(spoilt, loss="linear"),
    "Logarithms, robust loss": fit_roofline(spoilt),
}
for name, refit_ms in refits.items():
    print(f"{name}: median error {(refit_ms / rows.latency - 1).abs().median():.1%}")

# %% [markdown]
# ## The package's law
#
# `kernelscale` fits the same way, with a few more terms for each family. Here weights and tokens get a
# bandwidth each, tokens that fit in the L2 cache get a cost of their own, and arithmetic is padded to a tile
# of 64 tokens. `launch` is always paid, while `first_wave` hides behind the work once there is enough. A weak
# pull towards plausible values settles what the rows leave open.

# %% tags=["show-input"]
model = ks.cached_fit(table)
show_law(model, **labels)

# %% [markdown]
# The ± is a *standard error*, from a weighted regression of the residuals, clustered by curve. It says how
# far a coefficient would move if the scatter were drawn afresh **and the formula were right**. It is not the
# error of an estimate: more rows shrink it, while the residuals stay.
#
# Nor is a fitted rate a measurement of the hardware. It is the cost of one more byte or FLOP, after the other
# terms have had their share. Here bytes and FLOPs both grow with tokens, so a fit can trade one for the
# other, and weights this small may come from the L2 cache. We call a rate *not identified*, and do not print
# it, when it is above the peak or smaller than its error. The formula still uses it.
#
# `explain` works our shape through the law. The last column adds up to the law's time.

# %% tags=["show-input"]
steps = model.explain(**shape).set_index("term")
names = {"alone_ms": "Time alone", "contribution_ms": "After overlap"}
formats = dict.fromkeys(names.values(), duration)
show_table(steps[list(names)].rename(columns=names), formats=formats)

# %% [markdown]
# ## From law to estimate
#
# The residuals are not all noise. Kernels switch tiles and outgrow caches, and neighbouring shapes miss
# alike. So an *estimate* is the law times a *correction*: a smooth function, a Gaussian process, fitted to
# the residuals. Past the last measurement the correction levels off, and the law sets the growth.

# %% tags=["show-input"]
ax = plots.sweep(model, shape, "num_tokens")
show_figure(ax, "The gap between the lines is the correction.", "Law and estimate.")
print(model.estimate(**shape))

# %% [markdown]
# The 90% interval comes from hiding rows, fitting again and seeing how far off they were. Every estimate also
# names its *basis*: `measured` if the table has the shape, `interpolated` between measured sizes,
# `extrapolated` outside them, and `transferred` for an architecture or split that the table lacks.
#
# ## Does it work on rows that it never saw?
#
# Hide every third size (`gaps`), the largest sizes (`beyond`), or each head count in turn (`unseen`). As one
# more rival, *nearest curve* draws lines between the measurements of the nearest head count.

# %% tags=["show-input"]
methods = {
    "Power law": {"method": baselines.power_law},
    "Nearest curve": {"method": baselines.interpolate},
    "Law alone": {"correction": False, "calibrate": False},
    "Estimate": {"calibrate": False},
}
kernel = select(measured.table, labels)
scores = pd.DataFrame(index=pd.Index(methods, name="Median error"))
for holdout in ["gaps", "beyond", "unseen"]:
    with suppress(ks.KernelscaleError):  # a small table cannot spare the rows
        trials = [ks.held_out(kernel, holdout, **how) for how in methods.values()]
        scores[holdout] = [trial.error.abs().median() for trial in trials]

# %%
if scores.empty:
    say("This kernel has too few rows to hide some and test on them.")
else:
    show_table(scores, formats=dict.fromkeys(scores, percent))
    say(f"The estimate has the least error in {tally(scores.idxmin() == 'Estimate')} of these hold-outs.")

# %% [markdown]
# We chose the law's terms while looking at the bundled table, so there even these errors flatter it.
# [Accuracy](accuracy.ipynb) scores tables that had no say.
#
# Every family in the book gets this treatment: count the work, fit the coefficients, correct, and say how
# sure. Now for our deployment, starting with the kernel that holds its weights: [the GEMM](gemm.ipynb).

# %%
exercise(
    1,
    "A GPU moves 4.8 TB/s and does 989 TFLOP/s. With enough tokens, is arithmetic this kernel's limit?",
    """
    No. With many tokens the weights no longer matter, and each token brings 2 · 128 · 512 FLOPs for 1,280
    bytes, or 102 a byte. That GPU can do 206 in the time that it moves one.
    """,
)
