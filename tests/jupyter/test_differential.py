"""The same requests to a stock Jupyter Server and to Cellblock must give the same messages."""

import asyncio

import pytest

from tests.support.client import connect
from tests.support.jupyter import cell, channels
from tests.support.peers import STOCK_SERVER, peer

pytestmark = pytest.mark.every_backend

TARGET = """
def on_open(comm, _): comm.on_msg(lambda m: comm.send(m['content']['data'], buffers=m['buffers']))
get_ipython().kernel.comm_manager.register_target('echo', on_open)"""
CELLS = [
    cell("k = 7; k"),
    cell("print('é'); print(k)"),
    cell("import sys; print('e', file=sys.stderr)"),
    cell("1/0"),
    cell("raise ValueError(k)"),
    cell(""),
    cell("print('quiet'); k", silent=True),
    cell("k", store_history=False),
    cell("", silent=True, user_expressions={"good": "k * 2", "bad": "missing"}),
    cell("shown = display('a', display_id='d'); shown.update({'text/html': '<b>'}, raw=True)"),
    cell("from IPython.display import clear_output; clear_output(wait=True)"),
    cell("def documented():\n    'Words.'"),
    cell("class Plain:\n    'Words.'"),
    cell("%pdoc documented"),
    cell("get_ipython().set_next_input('next')"),
    cell("import asyncio; await asyncio.sleep(0, k)"),
    cell(TARGET),
]
QUESTIONS = [
    ("complete_request", {"code": "docum", "cursor_pos": 5}),
    ("inspect_request", {"code": "Plain", "cursor_pos": 1, "detail_level": 0}),
    ("is_complete_request", {"code": "if k:"}),
    ("history_request", {"hist_access_type": "tail", "n": 3, "output": False, "raw": True}),
    ("history_request", {"hist_access_type": "range", "start": 1, "stop": 3, "output": True, "raw": True}),
    ("comm_info_request", {}),
]


def comparable(exchange):
    """By channel, since Jupyter keeps no order between them. How text is cut into messages is free too."""
    by_channel = {}
    for message in exchange:
        kind, content, known = (
            message["header"]["msg_type"],
            message["content"],
            by_channel.setdefault(message["channel"], []),
        )
        if (
            kind == "stream"
            and known
            and known[-1]["type"] == "stream"
            and known[-1]["content"]["name"] == content["name"]
        ):
            known[-1]["content"]["text"] += content["text"]
            continue
        content = {name: value for name, value in content.items() if name != "engine_info"}
        parent = {
            name: value for name, value in message["parent_header"].items() if name not in ("msg_id", "date")
        }
        known.append(
            {"type": kind, "parent": parent, "content": content, "buffers": list(message.get("buffers", []))}
        )
    return by_channel


def shape(value):
    return (
        {key: shape(item) for key, item in value.items()} if isinstance(value, dict) else type(value).__name__
    )


async def converse(api, v1):
    started = await api.request("POST", "/api/sessions", {"path": "a.ipynb", "type": "notebook", "name": "a"})
    path, exchanges = f"/api/kernels/{started.json['kernel']['id']}", []
    async with channels(api, started.json["kernel"]["id"], client="same", v1=v1) as kernel:
        info = (await kernel.ask("kernel_info_request")).reply
        for content in CELLS:
            exchanges.append(await kernel.ask("execute_request", content))

        for stop_on_error in (True, False):
            failing = await kernel.submit("await asyncio.sleep(.5); 1/0", stop_on_error=stop_on_error)
            following = await kernel.submit("k")
            exchanges += [await kernel.finish(failing), await kernel.finish(following)]

        asking = await kernel.submit("input('city?')", allow_stdin=True)
        await kernel.child(asking, "input_request")
        await kernel.send("input_reply", {"value": "Oslo"}, "stdin")
        exchanges.append(await kernel.finish(asking))

        await kernel.send("comm_open", {"comm_id": "c", "target_name": "echo", "data": {}})
        echoed = await kernel.send("comm_msg", {"comm_id": "c", "data": {"n": 1}}, buffers=[b"\xff\0"])
        exchanges.append(await kernel.finish(echoed, has_reply=False))
        exchanges += [await kernel.ask(*question) for question in QUESTIONS]

        sleeping = await kernel.submit("import time; print(flush=True); time.sleep(60)")
        await kernel.child(sleeping, "stream")
        await asyncio.sleep(0.3)
        responses = [started, await api.request("POST", f"{path}/interrupt")]
        exchanges.append(await kernel.finish(sleeping))

    for method, target in [
        ("GET", path),
        ("GET", "/api/status"),
        ("DELETE", started.headers["Location"]),
        ("GET", path),
    ]:
        responses.append(await api.request(method, target))
    rest = [
        (r.status, r.body and (shape(r.json) if r.status < 400 else {"message", "reason"} <= set(r.json)))
        for r in responses
    ]
    return [sorted(info), *rest, *map(comparable, exchanges)]


@pytest.fixture
def stock(tmp_path):
    """A new one each time, as its kernels share their history."""
    with peer(STOCK_SERVER, tmp_path) as running:
        yield running


@pytest.mark.parametrize("v1", [pytest.param(False, marks=pytest.mark.thorough), True], ids=["legacy", "v1"])
@pytest.mark.thorough(on="docker")
async def test_messages_are_a_stock_servers_apart_from_ids_and_times(api, stock, v1):
    async with connect(stock) as stock_api:
        theirs, ours = await asyncio.gather(converse(stock_api, v1), converse(api, v1))
    for their_step, our_step in zip(theirs, ours, strict=True):
        assert our_step == their_step
