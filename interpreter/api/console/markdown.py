"""The route that renders a Markdown output as HTML, which is as untrusted as its source."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from pydantic import Field

from interpreter.api.routing import JsonReply, Routes, json_reply
from interpreter.common.limits import MAX_MARKDOWN_CHARS
from interpreter.models import Request

routes = Routes()
# A thread of its own, so that many slow texts delay nothing but each other.
_WORKER = ThreadPoolExecutor(1, "markdown")


class MarkdownRequest(Request):
    """The body of POST /console/markdown."""

    text: str = Field(max_length=MAX_MARKDOWN_CHARS)


def _as_html(text: str) -> str:
    """Render Markdown. Formulas stay TeX, in elements of the class `math`, for the browser to typeset."""
    from markdown_it import MarkdownIt
    from mdit_py_plugins.amsmath import amsmath_plugin
    from mdit_py_plugins.dollarmath import dollarmath_plugin

    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"]).use(amsmath_plugin)
    # Without digits beside them, so that "$5 or $10" stays text.
    parser.use(dollarmath_plugin, allow_labels=False, allow_digits=False, double_inline=True)
    return str(parser.render(text))


@routes.add("POST", "/console/markdown", "read", {200: dict})
async def render_markdown(body: MarkdownRequest) -> JsonReply:
    return json_reply(
        {"html": await asyncio.get_running_loop().run_in_executor(_WORKER, _as_html, body.text)}
    )
