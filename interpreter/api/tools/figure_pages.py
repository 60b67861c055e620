"""Saves a cell's interactive figures as web pages in the sandbox's /tmp, so that a user can get a link."""

import asyncio
from contextlib import suppress
from itertools import islice

from interpreter import models
from interpreter.common import limits
from interpreter.errors import RequestError
from interpreter.policy.roles import Principal
from interpreter.sessions.files import Files
from interpreter.sessions.messages import Json
from interpreter.sessions.results import figures
from interpreter.sessions.results.displays import image_type


async def save(principal: Principal, execution: models.Execution, files: Files) -> list[tuple[str, int]]:
    """Save the figures that have no picture, and return each page's path and size."""
    bundles = (output.get("data", {}) for output in execution.outputs)
    wanted = (data for data in bundles if not image_type(data) and figures.has_page(data))
    saved = []
    for number, data in enumerate(islice(wanted, limits.MAX_TOOL_FIGURE_PAGES), 1):
        path = f"/tmp/figures/{execution.id}/figure-{number}.html"
        # The result already says what to do without a link.
        with suppress(RequestError):
            if page := await asyncio.to_thread(_page, data):
                saved.append((path, (await files.write_bytes(principal, path, page.encode())).size))
    return saved


def _page(data: Json) -> str | None:
    if figures.PLOTLY not in data:
        return f'<!doctype html>\n<meta charset="utf-8">\n{data["text/html"]}'
    # Imported late, as few servers need it.
    from plotly.io import to_html

    # Any JSON can claim to be a figure.
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        # Its script is 5 MB, which every page would take of the session's disk.
        return str(to_html(data[figures.PLOTLY], include_plotlyjs="cdn", validate=False))
    return None
