"""Everyday cells must give a Jupyter client what a stock ipykernel gives, or the docs must say why not."""

import asyncio
import json
import re
from pathlib import Path

import pytest

from tests.differential.cells import ALIKE, DIFFERENT
from tests.support.jupyter import channels

DOCS = Path(__file__).parents[2] / "docs/reference/kernel.md"
# Addresses, cells' file names, widgets' and requests' ids, and times.
VARYING = re.compile(r"0x[0-9a-f]{6,}|ipykernel_\d+|[0-9a-f-]{32,}(_\d+)*|[\d.]+(e\+\d+)? [nμm]?s\b")


def comparable(messages):
    """A cell's messages in order. Between two others, each stream counts as one text."""
    replies, listed, streams = [], [], {}
    for kind, content in messages:
        if kind == "execute_reply":
            replies.append({name: value for name, value in content.items() if name != "engine_info"})
        elif kind == "stream":
            streams[content["name"]] = streams.get(content["name"], "") + content["text"]
        elif kind not in ("status", "execute_input"):
            listed += [*sorted(streams.items()), (kind, content)]
            streams = {}
    whole = [*listed, *sorted(streams.items()), *replies]
    return json.loads(VARYING.sub("?", json.dumps(whole, ensure_ascii=False)))


def as_text(messages):
    return "".join(
        content["text"] if kind == "stream" else json.dumps(content.get("data", content))
        for kind, content in messages
        if kind in ("stream", "error", "display_data", "execute_result")
    )


async def on_stock(api, cells):
    box = await api.create()
    await box.upload("/tmp/cells.json", json.dumps(cells))
    await box.upload("/tmp/stock_runner.py", Path(__file__).with_name("stock_runner.py").read_bytes())
    ran = await box.command("python3", "/tmp/stock_runner.py", timeout_s=280)
    assert ran["exit_code"] == 0, (ran["stdout"][-300:], ran["stderr"][-2000:])
    by_cell = json.loads(await box.download("/tmp/stock.json"))
    return [[(message["type"], message["content"]) for message in messages] for messages in by_cell]


async def on_ours(api, cells):
    box, requests = await api.create(), []
    async with channels(api, box.id) as kernel:
        for code in cells:
            requests.append(await kernel.submit(code, stop_on_error=False))
            await kernel.finish(requests[-1])
    return [[(m["header"]["msg_type"], m["content"]) for m in kernel.children(each)] for each in requests]


@pytest.mark.thorough
@pytest.mark.timeout(300)
async def test_everyday_cells_give_what_a_stock_kernel_gives(api):
    cells = [*ALIKE, *(difference.code for difference in DIFFERENT)]
    stock, ours = await asyncio.gather(on_stock(api, cells), on_ours(api, cells))

    pairs = zip(ALIKE, map(comparable, stock), map(comparable, ours), strict=False)
    unlike = [f"{code}\n  stock: {theirs}\n  ours:  {own}" for code, theirs, own in pairs if theirs != own]
    assert not unlike, "\n\n".join(unlike)
    for difference, theirs, own in zip(DIFFERENT, stock[len(ALIKE) :], ours[len(ALIKE) :], strict=True):
        assert as_text(theirs) != as_text(own), difference
        assert difference.stock in as_text(theirs), difference
        assert difference.ours in as_text(own), difference


def test_each_difference_is_in_the_docs():
    assert [each.documented_as for each in DIFFERENT if each.documented_as not in DOCS.read_text()] == []
