"""What every page owes a reader, and the theme's search and menu."""

import re
from functools import cache
from html import unescape
from urllib.parse import unquote, urlsplit

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

LINKS = "links => links.map(link => link.href)"
# The theme lets the article scroll sideways, which would hide an overflow from the window.
OVERFLOW = """() => Math.max(...[...document.querySelectorAll('html, .bd-article-container')]
    .map(box => box.scrollWidth - box.clientWidth))"""


@cache
def anchors(path):
    return {unescape(name) for name in re.findall(r'\s(?:id|name)="([^"]*)"', path.read_text("utf-8"))}


def is_broken(link, site, address):
    if not link.startswith(address):  # other sites are not ours to check, but a link out of the sub-path is
        return urlsplit(link).netloc == urlsplit(address).netloc or link.startswith("file:")
    parts = urlsplit(link.removeprefix(address))
    target, anchor = site / unquote(parts.path or "index.html"), unquote(parts.fragment)
    return not target.is_file() or bool(anchor and anchor not in anchors(target))


def faults(page, site, address):
    """What is wrong with the open page, once its maths is typeset and its folds are open."""
    if page.locator(".math").count():
        page.evaluate("async () => { await window.MathJax?.startup?.promise }")
    expect(page.locator("[aria-busy=true]")).to_have_count(0)
    page.locator("article details").evaluate_all("folds => folds.forEach(fold => { fold.open = true })")
    links = sorted(set(page.locator("a[href]").evaluate_all(LINKS)))
    # Sphinx falls back on the file's path as alt text.
    undescribed = page.locator("img:not([alt]), article img:is([alt=''], [alt$='.png'], [alt$='.svg'])")
    # MathJax draws a command that it does not know in red.
    bad_maths = page.locator(".math:not(:has(mjx-container)), mjx-merror, mjx-mtext[style*=red]")
    found = {
        "broken links": [link.removeprefix(address) for link in links if is_broken(link, site, address)],
        "images without alt text": undescribed.evaluate_all("images => images.map(image => image.src)"),
        "maths not rendered": bad_maths.all_text_contents(),
        "pixels too wide": page.evaluate(OVERFLOW),
    }
    return {fault: detail for fault, detail in found.items() if detail}


def test_the_page_is_sound_on_a_phone(phone, site, address, page_name):
    phone.goto(page_name)
    assert faults(phone, site, address) == {}


def test_planted_faults_are_all_found(phone, site, address, problems):
    phone.goto("book/explorer.html")
    planted = """<a href="absent.html">1</a> <a href="questions.html#absent">2</a>
        <a href="/notebooks/index.html">3</a> <img src="absent.png">
        <img src="/outside.png" alt="Outside the sub-path">
        <p class="math">x</p> <p style="width: 900px">Wide</p>"""
    with phone.expect_response("**/absent.png"), phone.expect_response("**/outside.png"):
        phone.locator("article.bd-article").evaluate("(box, html) => { box.innerHTML = html }", planted)
    with phone.expect_event("pageerror"):
        phone.add_script_tag(content="console.error('planted'); throw new Error('planted')")
    found = faults(phone, site, address)
    assert len(found) == 4
    assert (
        sum("absent" in link or link.endswith("/notebooks/index.html") for link in found["broken links"]) == 3
    )
    assert {problem.partition(":")[0] for problem in problems} == {"404", "outside", "console", "exception"}
    problems.clear()


def test_the_root_leads_to_the_front_page(desktop):
    desktop.goto("", wait_until="commit")
    desktop.wait_for_url("**/notebooks/index.html")


def test_maths_renders(desktop):
    desktop.goto("notebooks/moe.html")
    expect(desktop.locator(".math mjx-container").first).to_be_visible()


def test_search_finds_fp8(desktop):
    desktop.goto("notebooks/index.html")
    desktop.locator(".search-button__button:visible").first.click()
    desktop.keyboard.type("FP8")
    desktop.keyboard.press("Enter")
    desktop.wait_for_url("**/search.html?q=FP8")
    expect(desktop.locator("#search-results a[href*='notebooks/moe.html']").first).to_be_visible()


def test_the_mobile_menu_opens_and_leads_to_a_page(phone):
    phone.goto("notebooks/index.html")
    link = phone.locator(".bd-docs-nav").get_by_role("link", name="Explorer")
    expect(link).not_to_be_in_viewport()
    phone.locator(".primary-toggle:visible").tap()
    link.tap()
    phone.wait_for_url("**/book/explorer.html")
