# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters"]
table = "mla_bmm"  # a bundled name, or the path of your own table
num_tokens = 64  # sequences decoding on this GPU, one token each
num_heads = 128  # heads on this GPU; DeepSeek-V3 has 128 in all
op_name = "mla_gen_pre"  # the product before attention, or "mla_gen_post" for the one after
bmm_dtype = "float16"  # precision of the weights; "bf16" means the same

# %%
import pandas as pd

import kernelscale as ks
from kernelscale import plots
from kernelscale.dtypes import precision
from kernelscale.publish import sections
from kernelscale.publish.chapter import open_chapter
from kernelscale.publish.phrases import against, amount, exercise, listed, times
from kernelscale.publish.prose import code, count, duration, number, percent, say, show_figure
from kernelscale.publish.thumb import show_thumb

chapter = open_chapter(
    table, "mla_bmm", num_tokens=num_tokens, num_heads=num_heads, op_name=op_name, bmm_dtype=bmm_dtype
)
rows, shape, ideal = chapter.rows, chapter.shape, chapter.roofline()
heads, dtype = shape["num_heads"], shape["bmm_dtype"]
products = sorted(rows.op_name.unique(), reverse=True)
fp8 = chapter.pairs({"bmm_dtype": "float16"}, {"bmm_dtype": "fp8"})
slower = int((fp8.ratio > 1).sum())
title = f"An MLA matrix product takes {chapter.headline()} at {count(num_tokens, 'token')}"
if len(fp8):
    verdict, cases = ("slower", slower) if slower > len(fp8) / 2 else ("faster", (fp8.ratio < 1).sum())
    title = f"MLA's matrix products: FP8 is {verdict} in {count(cases)} of {count(len(fp8), 'shape')}"

# %%
say(f"""
    # {title}

    FP8 halves the size of a weight. Does it halve the time of a matrix product? This is the simplest kernel
    in the book, and a good place to see what that depends on.

    DeepSeek-V3's *multi-head latent attention* (MLA) caches one 512-wide vector per token, shared by all
    heads, in place of each head's keys and values. Expanding the whole cache at every step would waste the
    saving, so decoding moves the query instead. Before attention, each head multiplies its 128-wide query up
    to 512. After attention, it multiplies the result back down to 128. Every head has its own matrix, so
    each step is a *batched* matrix product (BMM).

    ## What was timed?

    One of the two products: `mla_gen_pre` or `mla_gen_post`. A layer needs both. An FP8 row also includes
    converting the 16-bit input to FP8. [The MLA decode table](mla_decode.ipynb) already holds both products,
    so never add these times to it.
""")
sections.show_source(chapter)

# %%
weight_bytes = 128 * 512 * precision(dtype).stored_bytes
say(f"""
    ## How long should it take?

    Take {code(shape["op_name"])} with {count(heads, "head")} and {count(num_tokens, "token")}. One head's
    matrix is 128 × 512 weights, or {amount(weight_bytes, "B")} in {code(dtype)}. For each head, a token moves
    128 + 512 values of 2 bytes and costs 2 × 128 × 512 FLOPs.
""")
sections.show_roofline(chapter)
intensity, ridge = 2 * 128 * 512 / (2 * (128 + 512)), ideal.tflops / ideal.tb_per_s
outcome = "no batch is large enough to make" if intensity < ridge else "a large enough batch makes"
limit = f"At its peak rates the GPU needs {count(ridge)}, so **{outcome} arithmetic the limit**."
say(f"""
    A larger batch spreads the cost of the weights, but every token brings its own input and output. The
    product can therefore never do more than {count(intensity)} FLOPs per byte.
    {limit if chapter.model.device else ""}
""")

# %%
own = chapter.kernel_rows
left, right = plots.figure(2, sharey=True)
plots.curves(own, "num_heads", x="num_tokens", ax=left)
plots.curves(own, "num_heads", x="bytes", ax=right).get_legend().remove()
ends = pd.Series([max(own.bytes.min(), own.latency.min() * ideal.tb_per_s * 1e9), own.bytes.max()])
right.plot(ends, ends / ideal.tb_per_s / 1e9, "k--", linewidth=1)
show_figure(
    left,
    f"The same measurements against tokens (left) and against bytes (right). The dashed line is "
    f"{ideal.tb_per_s:.3g} TB/s.",
    "Latency for each head count, against tokens and against bytes moved, on log axes.",
)
floor_ms = own.latency.quantile(0.1)
best = own.loc[(own.bytes / own.latency).idxmax()]
say(f"""
    On the right, bytes alone stand in for both tokens and heads. Notice the floor of about
    {duration(floor_ms)}: {percent((own.latency < 2 * floor_ms).mean())} of these rows take less than twice
    that. In that time the memory could deliver {amount(floor_ms * ideal.tb_per_s * 1e9, "B")}, so a product
    much smaller is paying for the launch and little else.

    The best rate is {number(best.bytes / best.latency / 1e9)} TB/s, at {amount(best.bytes, "B")}. The
    benchmark reuses its buffers, so shapes that fit in the GPU's L2 cache may look better here than they
    would inside a model.
""")

# %% [markdown]
# ## Does FP8 help at my shape?

# %%
if len(fp8):
    for ax, (product, pairs) in zip(
        pd.Series(plots.figure(fp8.op_name.nunique(), sharey=True)), fp8.groupby("op_name"), strict=True
    ):
        plots.curves(pairs, "num_heads", x="num_tokens", y="ratio", ax=ax).axhline(1, color="black", lw=0.8)
        ax.set(title=plots.plain(product), ylabel="FP8 time / 16-bit time")
    sections.share_legend(ax)
    show_figure(
        ax,
        "FP8 against 16 bits on the same shape. Above the black line, FP8 is slower.",
        "The ratio of FP8 latency to 16-bit latency against tokens, for each product and head count.",
    )
    wide, narrow = ({"bmm_dtype": one} for one in ("float16", "fp8"))
    saved = 1 - chapter.roofline(**narrow).bytes / chapter.roofline(**wide).bytes
    say(f"""
        FP8 is slower in **{count(slower)} of {count(len(fp8), "pair")}**. In the median it takes
        {against(fp8.ratio.median())} 16 bits. At our shape it takes {chapter.quote(**narrow)} against
        {chapter.quote(**wide)}.

        The counts cap what FP8 could win. Only the weights shrink, which at our shape saves
        {percent(saved)} of the bytes, and less as the batch grows. Inputs and outputs stay 16 bits wide, and
        converting the input is one more pass over it.
    """)
    largest = fp8[fp8.first_ms >= fp8.groupby("op_name").first_ms.transform("quantile", 0.9)]
    penalty = largest.groupby("op_name").ratio.median()
    if penalty.get("mla_gen_post", 0) > penalty.get("mla_gen_pre", float("inf")) > 1:
        say(f"""
            One clue points at that conversion. The two products move the same bytes, but `mla_gen_post` has
            four times as much input to convert. On the slowest tenth of shapes its FP8 penalty is
            {times(penalty["mla_gen_post"])}, against {times(penalty["mla_gen_pre"])} for `mla_gen_pre`. The
            table does not time the conversion alone, so this remains a guess.
        """)
else:
    say("The table has no shape in both FP8 and 16 bits, so it cannot say.")

# %% [markdown]
# To check a batch size that you care about, change it in the shape:

# %% tags=["show-input"]
print(ks.estimate(table, **shape | {"num_tokens": 300}))

# %% [markdown]
# ## Which law fits?

# %%
sections.show_baseline(chapter)

# %% [markdown]
# A floor followed by a slope of one is the case that a straight line handles worst: it splits the difference
# and is wrong at both ends. The law has a term for each. Two of its terms are constants, `launch` and
# `first_wave`; the second can hide behind other work, so the two are hard to tell apart. So are `math`
# and `token_traffic`, which both grow as tokens times heads: read their shares as a fit, not as a profile.

# %%
sections.show_fitted_law(chapter)
sections.show_worked(chapter)

# %% [markdown]
# ## Where does the law fail?

# %%
sections.show_failures(chapter, "num_tokens", "num_heads")
ratio = rows.latency / rows.groupby([column for column in shape if column != "num_tokens"]).latency.shift()
if rows.latency[ratio < 0.9].max() < 3 * floor_ms:
    say(f"""
        Some of that is the measurement. In {count((ratio < 0.9).sum())} of the table's
        {count(ratio.count(), "step")} to a larger batch, latency *falls* by over 10%, and all of them end at
        or below {duration(rows.latency[ratio < 0.9].max())}. We take that for jitter in the launch, which no
        law should follow.
    """)

# %% [markdown]
# ## What to remember
#
# Count bytes, not FLOPs, and do not assume that a narrower format is a faster one.

# %%
same = rows[rows.bmm_dtype == dtype]
show_thumb(
    same,
    {"bytes": (same.bytes, "byte")},
    f"{listed(map(code, products))} in {code(dtype)}, up to {count(same.num_tokens.max(), 'token')} and "
    f"{count(same.num_heads.max(), 'head')}, with bytes = heads × ({count(weight_bytes)} + 1,280 × tokens)",
    overlap=True,
)

# %%
fewer = max(heads // 8, 1)
exercise(
    1,
    f"You split the layer so that a GPU has {count(fewer, 'head')} instead of {count(heads)}, with the same "
    "batch. How much faster is the product?",
    f"""
    Bytes fall by {times(heads / fewer)}, to {amount(chapter.roofline(num_heads=fewer).bytes, "B")}. The time
    goes from {chapter.quote()} to {chapter.quote(num_heads=fewer)}, a gain of
    {times(chapter.time_ms() / chapter.time_ms(num_heads=fewer))}. No split can take it far below the floor of
    {duration(floor_ms)}.
    """,
)
even = round(weight_bytes / 1280)
exercise(
    2,
    "At what batch size do the tokens move as many bytes as the weights? Does it depend on the heads?",
    f"""
    Per head, the weights are {count(weight_bytes)} bytes and a token is 1,280, so they match at
    {count(even, "token")} whatever the number of heads. There the product takes
    {chapter.quote(num_tokens=even)}, against {chapter.quote(num_tokens=1)} for a single token.
    """,
)
