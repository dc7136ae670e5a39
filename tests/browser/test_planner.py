"""The planner as a reader uses it, checked against pandas on the frontiers and against `ks.size`."""

import random
import shlex
from urllib.parse import urlencode

import numpy as np
import pandas as pd
import pytest
from browser_tools import GPUS
from planner_files import read_frontiers, write_models
from playwright.sync_api import expect

import kernelscale as ks
from kernelscale.publish.phrases import FRAMEWORKS
from kernelscale.serving.sizing.fleet import MAX_WORKERS

pytestmark = pytest.mark.browser

PAGE = "book/planner.html"
ROWS = read_frontiers()
MODELS = sorted(ROWS.model.unique())
SMALL = next(model for model in MODELS if "Llama-3.1-8B" in model)
CELL = ["model", "workload", "ttft_ms", "tpot_ms"]
# Changes the address as Back does, which is much quicker than opening the page again.
GO = "query => { history.pushState(null, '', query); dispatchEvent(new PopStateEvent('popstate')) }"
TABLE = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"


def settle(page):
    expect(page.locator(".planner")).to_have_attribute("aria-busy", "false")


def visit(page, url=PAGE):
    page.goto(url)
    settle(page)


def query(model, workload, ttft_ms, tpot_ms, rate, prices):
    asked = {
        "model": model,
        "workload": workload,
        "ttft": f"{ttft_ms:g}",
        "tpot": f"{tpot_ms:g}",
        "rate": rate,
    }
    return "?" + urlencode(asked | {f"price.{gpu}": price for gpu, price in prices.items()})


def read_number(text):
    return float(text.lstrip("$").replace(",", ""))


def deployment(row):
    def split(prefix):
        sizes = {name: row[prefix + name] for name in ("tp", "ep", "dp")}
        return " ".join(f"{name.upper()}{size}" for name, size in sizes.items() if size > 1) or "TP1"

    prefill = f" + {row.prefill_workers:,.0f} × {split('prefill_')} prefill" if row.prefill_workers else ""
    return f"{row.workers:,.0f} × {split('')}{prefill}"


def sized(cell, rate, prices):
    """The best row of each GPU, cheapest first; those without a price last."""
    rows = ROWS[(ROWS[CELL] == list(cell)).all(axis=1)].astype({"gpu": str})
    decoder, prefiller = rows.tp.astype(int) * rows.dp, rows.prefill_tp.astype(int) * rows.prefill_dp
    workers = np.ceil(rate / rows.worker_rate)
    prefill_workers = np.ceil(rate / rows.prefill_rate).fillna(0)
    slow_prefill_gpus = (np.ceil(rate / rows.slow_prefill_rate) * prefiller).where(prefiller > 0, 0)
    slow_gpus = np.ceil(rate / rows.slow_worker_rate) * decoder + slow_prefill_gpus
    rows = rows.assign(
        workers=workers,
        prefill_workers=prefill_workers,
        gpus=workers * decoder + prefill_workers * prefiller,
        slow_gpus=slow_gpus.mask(rate <= rows.slow_alone_rate, decoder).fillna(np.inf),
        goodput=np.fmin(workers * rows.worker_rate, prefill_workers * rows.prefill_rate),
        price=rows.gpu.map(prices or dict.fromkeys(GPUS, 1)),
        order=rows.gpu.map([*GPUS].index),
    )
    rows["safe_cost"] = (rows.slow_gpus * rows.price).min()
    bests = rows.sort_values(["gpus", "goodput"], ascending=[True, False]).drop_duplicates("gpu")
    bests = bests.assign(cost=bests.gpus * bests.price, spare=bests.goodput.where(bests.price.notna()))
    return bests.sort_values(["cost", "spare", "order"], ascending=[True, False, True])


def assert_table(page, bests, rate, prices):
    shown = page.locator(".planner tbody tr:not(.unable)").evaluate_all(TABLE)
    assert page.locator(".unable").count() == len(GPUS) - len(bests)
    for place, (cells, (_, row)) in enumerate(zip(shown, bests.iterrows(), strict=True)):
        is_tied = place > 0 and row.cost <= row.safe_cost
        assert cells[0] == GPUS[row.gpu] + (" *" if is_tied else "")
        assert cells[1].startswith(FRAMEWORKS[row.framework])
        assert cells[1].endswith(f": {deployment(row)}")
        assert cells[2:4] == [f"{row.gpus:,.0f}", f"{row.slow_gpus:,.0f}".replace("inf", "None")]
        if row.gpu in prices:
            assert read_number(cells[4]) == pytest.approx(row.cost / (3600 * rate * row.osl) * 1e6, rel=5e-3)
        else:
            assert cells[4:] == (["No price"] if prices else [])


def assert_answer(page, bests):
    if bests.cost.isna().all():
        assert "meets these targets" in page.locator(".headline").text_content()
        return
    best = bests.iloc[0]
    assert page.locator(".headline").text_content() == f"{best.gpus:,.0f} × {GPUS[best.gpu]}"
    assert read_number(page.locator(".goodput dd").text_content()) == pytest.approx(best.goodput, rel=5e-3)
    shares = [f"{share:g}%" for share in best.filter(like="share_") if share > 0]
    assert page.locator(".parts b").all_text_contents() == shares
    said = page.locator(".answer").text_content()
    assert best.doubts in said
    assert ("command stops at" in said) == (max(best.workers, best.prefill_workers) > MAX_WORKERS)
    assert ("needs a checkpoint" in said) != best.is_own_dtype


def assert_frontier(page, cell):
    rows = ROWS[(ROWS[CELL[:3]] == list(cell[:3])).all(axis=1)]
    assert page.locator(".frontier .dot").count() == len(rows.drop_duplicates(["gpu", "tpot_ms"]))
    most = rows[rows.tpot_ms == cell[3]].groupby("gpu", observed=True).tokens_per_s_per_gpu.max()
    shown = dict(zip(GPUS.values(), page.locator(".throughputs b").all_text_contents(), strict=True))
    tokens = {gpu: read_number(shown[name]) for gpu, name in GPUS.items() if shown[name] != "cannot"}
    assert tokens == pytest.approx(most.to_dict(), rel=5e-3)


@pytest.mark.parametrize("model", MODELS)
def test_the_page_shows_what_pandas_gives(desktop, model):
    visit(desktop)
    chance = random.Random(model)
    cells = [*ROWS.loc[ROWS.model == model, CELL].drop_duplicates().itertuples(index=False)]
    for rate in (0.1, 0.7, 3, 20, 55.5, 400, 10000):
        cell = chance.choice(cells)
        priced = chance.sample([*GPUS], chance.choice([0, 1, 2, 4]))
        prices = {gpu: chance.randrange(150, 900) / 100 for gpu in priced}
        desktop.evaluate(GO, query(*cell, rate, prices))
        settle(desktop)
        assert desktop.locator(".notice").text_content() == ""
        bests = sized(cell, rate, prices)
        assert_table(desktop, bests, rate, prices)
        assert_answer(desktop, bests)
        assert_frontier(desktop, cell)


def shown_command(page, position):
    """The model and the flags of a command on the page."""
    _, _, model, *words = shlex.split(page.locator(".planner code").nth(position).text_content())
    return model, {
        flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)
    }


@pytest.mark.usefixtures("collection")
@pytest.mark.parametrize(("workload", "rate"), [("chat", 5), ("chat", 300), ("long prompt", 20)])
def test_the_commands_shown_give_the_answer_shown(desktop, workload, rate):
    visit(
        desktop, f"{PAGE}?{urlencode({'model': SMALL, 'workload': workload, 'rate': rate})}&price.h200_sxm=3"
    )
    model, flags = shown_command(desktop, 0)
    assert flags.pop("price") == "h200_sxm=3"
    asked = {name: int(value) for name, value in flags.items()}
    best = ks.size(model, prices={"h200_sxm": 3}, **asked).iloc[0]
    # The frontiers come from another CPU, whose fits differ a little. That can tip a count, or a near tie.
    gpus = int(desktop.locator(".headline").text_content().removesuffix(" × H200"))
    slack = 0.05
    assert gpus == pytest.approx(best.gpus, rel=slack)
    assert int(desktop.locator(".slow dd").text_content()) == pytest.approx(best.gpus_high, rel=slack)
    dollars = read_number(desktop.locator(".per-million dd").text_content())
    assert dollars == pytest.approx(best.dollars_per_million_tokens, rel=slack)

    model, flags = shown_command(desktop, 1)
    detail = ks.estimate_serving(model, **{name: int(v) if v.isdigit() else v for name, v in flags.items()})
    assert desktop.locator(".answer .deployment").text_content() == deployment(pd.Series(detail.settings))
    assert detail.ttft_ms <= (1 + slack) * asked["ttft_ms"]
    assert detail.tpot_ms <= (1 + slack) * asked["tpot_ms"]


@pytest.mark.parametrize(
    ("can_meet", "advice"),
    [
        ("tpot_ms >= 15", ["TPOT to 15 ms"]),
        ("tpot_ms >= 15 or ttft_ms >= 1000", ["TTFT to 1,000 ms", "TPOT to 15 ms"]),
        ("tpot_ms >= 15 and ttft_ms >= 1000", ["TTFT to 1,000 ms and TPOT to 15 ms"]),
    ],
)
def test_targets_that_nothing_meets_can_be_loosened_as_advised(desktop, tmp_path, can_meet, advice):
    write_models(ROWS[ROWS.model == SMALL].query(f"gpu != 'h100_sxm' and ({can_meet})"), tmp_path)
    desktop.route("**/models/*.js", lambda route: route.fulfill(path=next(tmp_path.iterdir())))
    visit(desktop, PAGE + query(SMALL, "chat", 300, 7, 5, {}))
    expect(desktop.locator(".headline")).to_have_text("Nothing meets these targets")
    buttons = desktop.locator(".answer button")
    expect(buttons).to_have_text([f"Loosen {words}" for words in advice])
    expect(desktop.locator(".unable", has_text="H200")).to_contain_text(f"Loosen {', or '.join(advice)}.")
    expect(desktop.locator(".unable", has_text="H100")).to_contain_text("or any looser ones")
    buttons.first.click()
    expect(desktop.locator(".headline")).to_contain_text("×")
    expect(desktop.locator(".unable")).to_have_count(1)


@pytest.mark.parametrize(
    ("name", "typed"),
    [("Requests a second", text) for text in ("0.05", "10001", "", "<b>x</b>")]
    + [("Price of H200", text) for text in ("0", "-3", "2,5")],
)
def test_a_bad_rate_or_price_is_refused(desktop, name, typed):
    visit(desktop)
    field = desktop.get_by_role("textbox", name=name)
    field.fill(typed)
    field.press("Enter")
    expect(desktop.locator(".notice")).to_contain_text(f"“{typed}” is not a number from")
    expect(desktop.locator(".answer")).to_be_hidden()
    expect(field).to_have_attribute("aria-invalid", "true")
    field.fill("2.5")
    field.press("Enter")
    expect(desktop.locator(".answer")).to_be_visible()
    expect(desktop.locator(".notice")).to_be_empty()


def test_a_bad_address_falls_back_and_says_so(desktop):
    visit(desktop, f"{PAGE}?model=constructor&tpot=31&price.a100=1")
    for said in ("there is no “constructor”", "“31”, so this shows 30 ms", "no setting “price.a100”"):
        expect(desktop.locator(".notice")).to_contain_text(said)
    expect(desktop.locator(".answer")).to_be_visible()


def test_the_address_holds_the_choice_and_back_undoes_it(desktop):
    visit(desktop)
    results, price = desktop.locator(".planner .main"), desktop.get_by_role("textbox", name="Price of B200")
    first = results.text_content()
    desktop.get_by_role("combobox", name="Workload").select_option("long prompt")
    second = results.text_content()
    price.fill("4.25")
    price.press("Enter")
    third = results.text_content()
    assert "Only the GPUs with a price are ranked" in third
    assert len({first, second, third}) == 3
    desktop.reload()
    expect(price).to_have_value("4.25")
    expect(results).to_have_text(third)
    for text in (second, first):
        desktop.go_back()
        expect(results).to_have_text(text)
    expect(price).to_have_value("")


def test_it_works_by_keyboard_alone(desktop):
    visit(desktop)
    desktop.get_by_role("combobox", name="Workload").focus()
    for key in (
        "Tab",
        "7",
        "5",
        "Tab",
        "ArrowDown",
        "Tab",
        "Tab",
        "Tab",
        "3",
        "Tab",
        "Tab",
        "Tab",
        "ArrowLeft",
    ):
        desktop.keyboard.press(key)
    expect(desktop.get_by_role("slider")).to_be_focused()
    _, flags = shown_command(desktop, 0)
    assert (flags["rate"], flags["price"]) == ("75", "h200_sxm=3")
    assert float(flags["ttft_ms"]) == ROWS.ttft_ms[ROWS.ttft_ms > 2000].min()
    assert float(flags["tpot_ms"]) == ROWS.tpot_ms[ROWS.tpot_ms > 30].min()
    desktop.context.grant_permissions(["clipboard-read", "clipboard-write"])
    for key in ("Tab", "Enter"):
        desktop.keyboard.press(key)
    expect(desktop.get_by_text("Copied.")).to_be_visible()
    assert desktop.evaluate("navigator.clipboard.readText()") == desktop.locator(".call").first.text_content()


def test_it_fits_a_phone_and_a_tap_sets_the_target(phone, cut_menus):
    visit(phone, f"{PAGE}?rate=10000&workload=long+prompt" + "".join(f"&price.{gpu}=3.5" for gpu in GPUS))
    assert cut_menus(phone) == []
    assert phone.locator(".planner").evaluate("box => box.scrollWidth - box.clientWidth") == 0
    phone.get_by_role("slider").tap(position={"x": 52, "y": 100})
    expect(phone.get_by_role("combobox", name="TPOT")).to_have_value(f"{ROWS.tpot_ms.max():g}")


def test_a_failed_load_can_be_retried_and_keeps_the_link(desktop, problems):
    link = f"{PAGE}?rate=7&price.h100_sxm=2"
    desktop.route("**/models/*.js", lambda route: route.abort(), times=1)
    visit(desktop, link)
    expect(desktop.locator(".notice")).to_contain_text("did not load")
    desktop.get_by_role("button", name="Try again").click()
    expect(desktop.locator(".headline")).to_contain_text("H100")
    assert desktop.url.endswith(link)
    problems[:] = [one for one in problems if "/models/" not in one and "ERR_FAILED" not in one]


def test_it_works_from_a_file_and_loads_only_the_model_in_view(desktop, site):
    visit(desktop, (site / PAGE).as_uri())
    desktop.get_by_role("combobox", name="TPOT").select_option(index=5)
    expect(desktop.locator(".headline")).to_be_visible()
    assert "tpot=" in desktop.url
    expect(desktop.locator("script[src*='/models/']")).to_have_count(1)
