# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters", "needs-collection"]
num_tokens = 256  # the batch at which Qwen3-235B's MoE layer is followed; a size that the tables measured
gpu = "h200_sxm"  # where the frameworks are compared; a GPU with tables of all three

# %%
import warnings

import numpy as np
import pandas as pd

import kernelscale as ks
from kernelscale import plots
from kernelscale.analysis.compare.changes import mean_ratio
from kernelscale.devices import find_device
from kernelscale.kernels import recognise
from kernelscale.measurements import select
from kernelscale.publish.phrases import FRAMEWORKS, TIE, against, exercise, listed, times
from kernelscale.publish.prose import (
    code,
    count,
    duration,
    number,
    percent,
    say,
    show_figure,
    show_table,
    text,
)
from kernelscale.tables.collection import entries, find_entry, version_order

KERNELS = {
    "moe": "MoE", "mla_decode": "MLA decode", "mla_bmm": "MLA BMM", "prefill_attention": "Prefill attention",
    "mamba2": "Mamba2",
}  # fmt: skip
QWEN = {"hidden_size": 4096, "inter_size": 1536, "num_experts": 128, "distribution": "power_law_1.01"}
TP8, EP8 = {"moe_tp_size": 8, "moe_ep_size": 1}, {"moe_tp_size": 1, "moe_ep_size": 8}
warnings.filterwarnings("ignore", ".*rows with another version", ks.KernelscaleWarning)  # said below

# Each bundled table against every table of its GPU and framework that is at least as new.
bundled, upgrades = {family: ks.load(family) for family in KERNELS}, {}
for family, rows in bundled.items():
    device, framework, version = rows[["device", "framework", "version"]].iloc[0]
    upgrades[family] = {
        entry.version: ks.compare(rows, entry.name)
        for entry in entries(gpu=find_device(device).name)
        if (entry.framework, entry.family) == (framework.lower(), family)
        and version_order(entry.version) >= version_order(version)
    }
newest = {family: list(found.values())[-1] for family, found in upgrades.items()}
# Shapes that both versions measured, under the old labels. A copied row says nothing about the new version.
shared = {family: found.shared[~found.shared.copied] for family, found in newest.items()}
old_moe, new_moe = bundled["moe"].version[0], list(upgrades["moe"])[-1]


def duel(family, one, other, rows=None):
    """The time of `one` over that of `other`, in each version, for shapes that are otherwise the same."""
    kind, rows = recognise(bundled[family]), shared[family] if rows is None else rows
    keys = [column for column in kind.text_columns + kind.number_columns if column not in one]
    top, bottom = (select(rows, side).set_index(keys)[["old_ms", "new_ms"]] for side in (one, other))
    return (top / bottom).dropna().set_axis(["old", "new"], axis=1)


def verdict(old, new):
    if abs(new - 1) < TIE:
        return "vanishes"
    kept = np.log(new) / np.log(old)
    return "reverses" if kept < 0 else "weakens" if kept < 0.5 else "holds"


def falls(column):
    """For each MoE curve under EP: does it fall by over 10% on the way to 8 tokens?"""
    rows = shared["moe"].query("moe_ep_size > 1 and num_tokens <= 8").sort_values("num_tokens")
    curve = [rows.curve, rows.moe_dtype, rows.distribution]
    return (rows[column] / rows[column].groupby(curve).shift() < 0.9).groupby(curve).any()


qwen = select(shared["moe"], QWEN)
ours = select(qwen, {"num_tokens": num_tokens})
attention = duel("prefill_attention", {"attn_dtype": "fp8"}, {"attn_dtype": "float16"})
backends = duel("mla_decode", {"kernel_source": "flashinfer"}, {"kernel_source": "fa3"})
duels = {
    "MoE: TP8 beats EP8 for Qwen3-235B in FP8": duel("moe", TP8, EP8, select(ours, {"moe_dtype": "fp8"})),
    "MoE: FP8 beats 16 bits": duel("moe", {"moe_dtype": "fp8"}, {"moe_dtype": "float16"}),
    "MoE: block FP8 beats 16 bits": duel("moe", {"moe_dtype": "fp8_block"}, {"moe_dtype": "float16"}),
    "MLA BMM: 16 bits beat FP8": duel("mla_bmm", {"bmm_dtype": "float16"}, {"bmm_dtype": "fp8"}),
    "Prefill: 16 bits beat FP8 up to 256 tokens": 1 / attention.query("isl <= 256"),
    "Prefill: FP8 beats 16 bits from 4,096 tokens": attention.query("isl >= 4096"),
    "MLA decode: FlashInfer beats FA3": backends,
    "MLA decode: FA3 wins at 128 heads, batch 64, length 4,096": 1
    / backends.query("num_heads == 128 and batch_size == 64 and isl == 4096"),
    "Mamba2: one prompt of 4,096 convolves faster than 64 of 64": duel(
        "mamba2", {"batch_size": 1, "seq_len": 4096}, {"batch_size": 64, "seq_len": 64}
    ),
}
split = next(iter(duels.values()))
verdicts = pd.DataFrame(
    {
        "Finding": finding, "Pairs": len(ratios), "Then": times(ratios.old.median()),
        "Now": times(ratios.new.median()),
        "Pairs won": "→".join(percent(won, 0) for won in (ratios < 1).mean()),
        "Verdict": verdict(*ratios.median()) if ratios.old.median() < 1 - TIE else "not found at first",
    }
    for finding, ratios in duels.items()
)  # fmt: skip
fell, fall = falls("old_ms"), falls("new_ms")
left = fall.mean() / fell.mean()
verdicts.loc[len(verdicts)] = [
    "MoE: under EP, more tokens can take less time", len(fell), percent(fell.mean()), percent(fall.mean()),
    None, "holds" if left >= 0.5 else "weakens" if left >= 0.1 else "vanishes",
]  # fmt: skip
changed = verdicts.Verdict.isin(["weakens", "vanishes", "reverses"]).sum()
held, flipped = ((verdicts.Verdict == word).sum() for word in ("holds", "reverses"))

# %%
say(f"""
    # After a framework upgrade, {held} of {len(verdicts)} findings hold and {flipped} reverse

    You measured, chose a layout and a precision, and then upgraded the framework. Is the choice still right?

    Each of the five bundled tables has a successor in the public collection: the same kernel on the same GPU,
    under a newer version. This chapter asks the earlier chapters' questions again. It needs the `upstream`
    extra.

    ## How much did the times move?

    `ks.compare` pairs the shapes that two tables share, across renamed kernels and labels.
""")

# %% tags=["show-input"]
# A name without a version means the newest.
change = ks.compare("mamba2", "gb200/trtllm/mamba2")
print(change.headline.replace(" (", "\n("))

# %%
moves = pd.DataFrame(
    {
        "Kernel": KERNELS[family],
        "From": f"{FRAMEWORKS[bundled[family].framework[0].lower()]} {bundled[family].version[0]}",
        "To": version, "Shapes": len(found.shared),
        "New / old": "a copy" if found.is_copy else times(found.ratio),
        "Middle 80%": None if found.is_copy
        else f"{found.overall.p10[0]:.2f}–{found.overall.p90[0]:.2f}",
        "Copied": found.shared.copied.mean(),
    }
    for family, versions in upgrades.items()
    for version, found in versions.items()
)  # fmt: skip
show_table(
    moves,
    "Time after the upgrade over time before, as a geometric mean. Below 1 is faster. Rows that carry "
    "another version's label than their table are left out.",
    formats={"Copied": percent},
)
wild = max(newest, key=lambda family: newest[family].overall.p90[0] / newest[family].overall.p10[0])
lost = listed(map(code, sorted(set(change.only_old.kernel_source) - set(change.shared.kernel_source))))
say(f"""
    A mean can hide a lot. The newest {KERNELS[wild]} table takes {times(newest[wild].ratio)} as long on
    average, while single shapes run from {times(newest[wild].overall.p10[0])} to
    {times(newest[wild].overall.p90[0])}, even without the extreme tenth at each end.

    Two things are not evidence. A *copy* has the same latencies as the old table, so it would confirm any
    finding; we drop copied rows. And a missing kernel confirms nothing either: Mamba2's row above covers only
    its convolution. {lost and f"The new table lacks {lost}, so their costs cannot be checked."}

    ## Which findings survive?

    Most findings say that one option beats another. For each, we divide the winner's time by the loser's and
    take the median, on exactly the same shapes in the bundled table and in the newest. A finding *holds* if
    at least half of the gap remains, on a log scale. It *weakens* if less does, *vanishes* if the options are
    within {percent(TIE, 0)}, and *reverses* if the loser now wins.
""")
show_table(
    verdicts[["Finding", "Verdict", "Then", "Now", "Pairs", "Pairs won"]],
    "Then and now: the old winner's time over the old loser's. A pair is one shape, timed with both options, "
    "and the last column is the old winner's share of them. The last row instead gives the share of curves "
    "that fall by over 10% on the way to 8 tokens. It holds if half of that share remains, and vanishes "
    "under a tenth.",
)
shifts = pd.Series({name: abs(np.log(r.new.median() / r.old.median())) for name, r in duels.items()})
say(f"""
    Read the sizes as well as the verdicts. A row with one pair rests on single timings, and a gap of a few
    percent is easy to overturn. The largest move is in “{shifts.idxmax()}”,
    by a factor of {number(np.exp(shifts.max()), 2)}.
""")

# %%
say("## TP or EP for Qwen3-235B, after the upgrade?")
history = {old_moe: select(bundled["moe"], QWEN)} | {
    version: select(found.shared, QWEN).rename(columns={"new_ms": "latency"})
    for version, found in upgrades["moe"].items()
}
panels = plots.figure(len(history), sharey=True, height=3.2)
layouts = []
for ax, (version, rows) in zip(panels, history.items(), strict=True):
    layouts.append({"vLLM": version})
    for dtype, precision in (("fp8", "FP8"), ("float16", "16 bits")):
        for name, sizes, line in (("TP8", TP8, "-"), ("EP8", EP8, "--")):
            curve = select(rows, sizes | {"moe_dtype": dtype}).set_index("num_tokens").latency.sort_index()
            ax.plot(curve.loc[:8192], line, color=plots.colour(dtype), label=f"{name}, {precision}")
            layouts[-1][f"{name}, {precision}"] = curve.get(num_tokens)
    ax.axvline(num_tokens, color="black", linewidth=0.8)
    plots.log_axes(ax).set(title=f"vLLM {version}", xlabel="Tokens")
panels[0].set_ylabel("Latency")
ax.figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=4)
show_figure(
    ax,
    f"The MoE layer of Qwen3-235B on eight H200s, as measured. "
    f"The upright line is {count(num_tokens, 'token')}.",
    "MoE latency against tokens for TP8 and EP8 in two precisions, with a panel for each vLLM version.",
)
layouts = pd.DataFrame(layouts).set_index("vLLM")
show_table(layouts, f"At {count(num_tokens, 'token')}.", formats=dict.fromkeys(layouts, duration))
now = layouts.loc[new_moe]
names = {
    version: listed(map(code, select(ks.load(name), QWEN | {"moe_dtype": "fp8"}).kernel_source.unique()))
    for version, name in ((old_moe, "moe"), (new_moe, f"h200_sxm/vllm/{new_moe}/moe"))
}
slowed = mean_ratio(select(shared["moe"], {"moe_dtype": "fp8"}))["ratio"]
say(f"""
    In FP8, TP8 took {against(split.old.item())} EP8 under vLLM {text(old_moe)}. Under {text(new_moe)} it
    takes {against(split.new.item())} EP8. In 16 bits, TP8 now takes
    {against(now["TP8, 16 bits"] / now["EP8, 16 bits"])} EP8, and the fastest of the four is
    **{now.idxmin()}**.

    Look at the precision before the split. Over all shared shapes, `fp8` takes {against(slowed)} it did. The
    table names another kernel for it: {names[new_moe]}, where it was {names[old_moe]}. We cannot tell from
    timings whether a server would be as slow, or only this benchmark's setup. Time it before you act on it.

    ### Did the kernel change, or the benchmark?

    Possibly both. Between these tables, the collector changed how it draws routing: it now caps an expert's
    load at the number of tokens, and spreads its rounding over the ranks. So {code(QWEN["distribution"])}
    names different routing in the two, and EP, which times the busiest rank, feels that most.

    The falls at tiny batches are a case in point. [The MoE chapter](moe.ipynb) blamed them on that rounding.
    They showed in {count(fell.sum())} of {count(len(fell), "curve")} and now show in {count(fall.sum())}.
    That is what a change of benchmark would do, with no change in vLLM at all.
""")

# %%
say(f"""
    ## How do frameworks differ on one GPU?

    Now hold the GPU fixed, at {code(gpu)}, and take each framework's newest full table. Only shapes that all
    three measured count.
""")
CASES = {
    "GEMM, 16 bits": ("gemm", {"gemm_dtype": "bf16"}),
    "GEMM, block FP8": ("gemm", {"gemm_dtype": "fp8_block"}),
    "MoE, 16 bits": ("moe", {"moe_dtype": "bf16"}),
    "MoE, block FP8": ("moe", {"moe_dtype": "fp8_block"}),
    "Prefill attention, 16 bits": ("prefill_attention", {"attn_dtype": "bf16", "kv_cache_dtype": "bf16"}),
    "Decode attention, 16 bits": ("decode_attention", {"attn_dtype": "bf16", "kv_cache_dtype": "bf16"}),
    "Decode attention, FP8 cache": ("decode_attention", {"attn_dtype": "bf16", "kv_cache_dtype": "fp8"}),
}
# A framework's very newest MoE table can be a small addition, so go by the version of its GEMM table.
stack = {name: find_entry(f"{gpu}/{name}/gemm").version for name in FRAMEWORKS}
base, *rivals = FRAMEWORKS
races, spreads = {}, []
for case, (family, labels) in CASES.items():
    tables = {name: f"{gpu}/{name}/{version}/{family}" for name, version in stack.items()}
    one, two = (ks.compare(tables[base], tables[name], **labels).shared for name in rivals)
    keys = list(one.columns[: one.columns.get_loc("kernel")])
    both = one.merge(two[keys].assign(other_ms=two.new_ms))
    if len(both):
        races[case] = both[["old_ms", "new_ms", "other_ms"]].set_axis(list(FRAMEWORKS.values()), axis=1)
        for name, column in zip(rivals, ("new_ms", "other_ms"), strict=True):
            ratios = both.assign(ratio=both[column] / both.old_ms)
            spreads.append({"case": case, "framework": FRAMEWORKS[name], **mean_ratio(ratios)})
spreads = pd.DataFrame(spreads)
ax = plots.figure()
ax.axvline(1, color="black", linewidth=0.8)
for shift, (name, colour) in enumerate(plots.palette(spreads.framework).items()):
    part, places = spreads[spreads.framework == name], np.arange(len(races)) + 0.3 * shift - 0.15
    ax.hlines(places, part.p10, part.p90, color=colour, linewidth=1.5)
    ax.plot(part.ratio, places, "os"[shift], color=colour, markersize=5, label=name)
ax.set_yticks(range(len(races)), list(races))
ax.invert_yaxis()
plots.legend(plots.log_axes(ax, x="ratio", y=None)).set_xlabel(
    f"Time over {FRAMEWORKS[base]}'s (left is faster)"
)
show_figure(
    ax,
    f"{text(listed(f'{FRAMEWORKS[name]} {version}' for name, version in stack.items()))}. Markers are "
    "geometric means, and bars hold the middle 80% of shapes.",
    "The time of vLLM and SGLang over that of TensorRT-LLM, for several kernels and precisions.",
)
wins = pd.DataFrame({case: ms.idxmin(axis=1).value_counts(normalize=True) for case, ms in races.items()}).T
wins = wins.reindex(columns=FRAMEWORKS.values()).fillna(0)
gaps = pd.Series({case: (ms.max(axis=1) / ms.min(axis=1)).median() for case, ms in races.items()})
show_table(
    wins.assign(**{"Slowest / fastest": gaps, "Shapes": list(map(len, races.values()))}).rename_axis(
        "Kernel"
    ),
    "The share of shapes on which each framework is the fastest, and the median gap between the three.",
    formats=dict.fromkeys(wins, percent) | {"Slowest / fastest": times},
)
leads = listed(f"{name} in {count(cases)}" for name, cases in wins.idxmax(axis=1).value_counts().items())
say(f"""
    The most frequent winner is {leads} of these rows. The frameworks are closest in
    “{gaps.idxmin()}”, at {times(gaps.min())}, and furthest apart in
    “{gaps.idxmax()}”, at {times(gaps.max())}.

    This does not rank the servers. Each framework has its own collector, which may time more or less
    of the work around the kernel; suspect that first where a gap is severalfold. And a server adds scheduling
    and communication, which these tables leave out.

    ## What to remember

    - A finding belongs to a version. Of {count(len(verdicts))} here, {count(changed)} weakened, vanished
      or reversed after an upgrade.
    - Compare by kernel and precision, not by the overall mean, and check for copies first.
    - Do not borrow another framework's table. On one GPU, the slowest of three typically takes
      {times(gaps.min())} to {times(gaps.max())} as long as the fastest, depending on the kernel.
""")

# %%
choice = layouts.loc[old_moe].idxmin()
exercise(
    1,
    f"Under vLLM {text(old_moe)} you chose the fastest of the four layouts above, and you keep it under "
    f"{text(new_moe)}. What does it cost not to look again?",
    f"""
    You chose {choice}, at {duration(layouts.loc[old_moe, choice])}. It now takes {duration(now[choice])}, and
    the best of the four takes {duration(now.min())}: a factor of {times(now[choice] / now.min())}.
    """,
)
stale = {family: (rows.old_ms / rows.new_ms - 1).abs().median() for family, rows in shared.items()}
rescaled = {family: (r.ratio.median() / r.ratio - 1).abs().median() for family, r in shared.items()}
exercise(
    2,
    "You keep estimating from the old tables. How wrong are you, and would one factor per table mend it?",
    "Median errors on the shared shapes. The factor is the median ratio of these same shapes, so the second "
    "figure is in sample.\n\n"
    + "\n".join(
        f"- {name}: {percent(stale[family])} as it stands, and {percent(rescaled[family])} rescaled."
        for family, name in KERNELS.items()
    ),
)
