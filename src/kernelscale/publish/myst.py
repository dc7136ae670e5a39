"""Render the MyST Markdown that chapters use as HTML, without Sphinx."""

import re
from collections.abc import Sequence
from html import escape
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from mdit_py_plugins.colon_fence import colon_fence_plugin
from mdit_py_plugins.deflist import deflist_plugin
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.footnote import footnote_plugin
from mdit_py_plugins.myst_blocks import myst_block_plugin
from mdit_py_plugins.myst_role import myst_role_plugin

_ADMONITIONS = {"attention", "caution", "danger", "error", "hint", "important", "note", "tip", "warning"}
_OPTIONS = re.compile(r"\A(?::[\w-]+:.*\n)*")


def render(markdown: str) -> str:
    """Render a block of Markdown. Links to other pages of the book become plain text.

    >>> render("See [the laws](laws.ipynb).").strip()
    '<p>See <a>the laws</a>.</p>'
    """
    return str(_PARSER.render(markdown))


def render_inline(markdown: str) -> str:
    """Render one line of Markdown, with no paragraph around it."""
    return str(_PARSER.renderInline(markdown))


def _maths(tex: str, options: dict[str, Any]) -> str:
    return rf"\[{escape(tex)}\]" if options["display_mode"] else rf"\({escape(tex)}\)"


def _fence(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    token = tokens[index]
    directive = re.fullmatch(r"\{([\w:-]+)\}\s*(.*)", token.info.strip())
    if directive is None:
        return f"<pre><code>{escape(token.content)}</code></pre>\n"
    name, argument = directive.groups()
    body = _OPTIONS.sub("", token.content)
    if name in {"code", "code-block"}:
        return f"<pre><code>{escape(body)}</code></pre>\n"
    if name == "math":
        return f'<div class="math">{_maths(argument + body, {"display_mode": True})}</div>\n'
    if name in _ADMONITIONS or name == "seealso":
        body = f"{argument}\n{body}"  # these have a fixed title, and their text may start on the first line
        argument = "See also" if name == "seealso" else name.capitalize()
    title = render_inline(argument)
    if name in {"dropdown", "toggle"} or re.search(r"^:class:.*\bdropdown\b", token.content, re.MULTILINE):
        return f'<details class="folded"><summary>{title or "Show"}</summary>{render(body)}</details>\n'
    return f'<aside><p class="title">{title}</p>{render(body)}</aside>\n'


def _role(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    token = tokens[index]
    if token.meta["name"] == "math":
        return f'<span class="math">{_maths(token.content, {"display_mode": False})}</span>'
    return escape(re.sub(r"\s*<[^<>]*>$", "", token.content))  # the label of "label <target>"


def _link(renderer: Any, tokens: Sequence[Token], index: int, *rest: Any) -> str:
    if re.match(r"https?:|mailto:", str(tokens[index].attrs["href"])):
        return str(renderer.renderToken(tokens, index, *rest))
    return "<a>"


_PARSER = (
    MarkdownIt("commonmark")
    .enable("table")
    .use(colon_fence_plugin)
    .use(deflist_plugin)
    .use(dollarmath_plugin, double_inline=True, renderer=_maths)
    .use(footnote_plugin)
    .use(myst_block_plugin)
    .use(myst_role_plugin)
)
_PARSER.add_render_rule("fence", _fence)
_PARSER.add_render_rule("colon_fence", _fence)
_PARSER.add_render_rule("myst_role", _role)
_PARSER.add_render_rule("link_open", _link)
_PARSER.add_render_rule("myst_target", lambda *_: "")
_PARSER.add_render_rule("myst_line_comment", lambda *_: "")
