"""The kernel's WebSocket, when all goes well."""

import json

import pytest

from tests.support.client import eventually
from tests.support.jupyter import channels, request

pytestmark = pytest.mark.every_backend

ECHO_TARGET = """
def on_open(comm, _):
    comm.on_msg(lambda m: (print('heard'), comm.send(m['content']['data'], buffers=m['buffers'][::-1])))
get_ipython().kernel.comm_manager.register_target('echo', on_open)"""


@pytest.mark.quick
@pytest.mark.parametrize("v1", [False, True], ids=["legacy", "v1"])
async def test_comms_carry_buffers_both_ways(api, shared, v1):
    async with channels(api, shared.id, v1=v1) as kernel:
        assert bool(kernel.socket.protocol) == v1
        # No waiting in between: the order of sending must be enough.
        await kernel.submit(ECHO_TARGET)
        await kernel.send("comm_open", {"comm_id": f"c{v1}", "target_name": "echo", "data": {}})
        buffers = [bytes(range(256)) * 4000, b"", b"\xff"]
        sent = await kernel.send("comm_msg", {"comm_id": f"c{v1}", "data": {"é": 1}}, buffers=buffers)
        exchange = await kernel.finish(sent, has_reply=False)
        echo = await kernel.child(sent, "comm_msg")
        assert (echo["content"]["data"], echo["buffers"]) == ({"é": 1}, buffers[::-1])
        assert exchange.printed() == "heard\n"
        assert f"c{v1}" in (await kernel.ask("comm_info_request")).reply["comms"]
        await kernel.send("comm_close", {"comm_id": f"c{v1}"})
        assert f"c{v1}" not in (await kernel.ask("comm_info_request")).reply["comms"]


async def test_a_widget_follows_its_front_end_and_captures_by_the_clients_id(kernel):
    code = "import ipywidgets as w\nslider, out = w.IntSlider(), w.Output()\nwith out: pass\nslider.model_id"
    made = await kernel.run(code)
    states = [message["data"].get("state") for message in made.of("comm_msg")]
    assert {"msg_id": made[0]["parent_header"]["msg_id"]} in states
    for value in range(1, 31):
        update = {"method": "update", "state": {"value": value}, "buffer_paths": []}
        await kernel.send("comm_msg", {"comm_id": made.value.strip("'"), "data": update})
    assert (await kernel.run("slider.value")).value == "30"


async def test_a_running_cell_can_await_a_widget_with_others_queued(kernel):
    setup = "import asyncio, ipywidgets\nb, clicked = ipywidgets.Button(), asyncio.Event()\n"
    button = (await kernel.run(f"{setup}b.on_click(lambda _: clicked.set()); b.model_id")).value.strip("'")
    waiting, queued = await kernel.begin("await clicked.wait()"), await kernel.submit("7")
    await kernel.send(
        "comm_msg", {"comm_id": button, "data": {"method": "custom", "content": {"event": "click"}}}
    )
    assert (await kernel.finish(waiting)).reply["status"] == "ok"
    assert (await kernel.finish(queued)).value == "7"


@pytest.mark.quick
async def test_output_goes_to_all_and_replies_to_the_one_that_asked(api, shared, kernel):
    async with channels(api, shared.id, v1=True) as other:
        await other.ask("kernel_info_request")
        asked = await kernel.submit("print(input('city?'))", allow_stdin=True)
        assert (await kernel.child(asked, "input_request"))["content"]["prompt"] == "city?"
        await kernel.send("input_reply", {"value": "Oslo"}, "stdin")
        assert (await kernel.finish(asked)).printed() == "Oslo\n"
        completed = await kernel.send("complete_request", {"code": "zi", "cursor_pos": 2})
        assert "zip" in (await kernel.finish(completed)).reply["matches"]
        await other.finish(completed, has_reply=False)
        assert other.children(asked).printed() == "Oslo\n"
        assert {m["channel"] for m in other.children(asked) + other.children(completed)} == {"iopub"}


@pytest.mark.quick
async def test_each_front_door_sees_the_others_variables_and_cells(shared, kernel):
    await kernel.run("from_notebook = 7", user_expressions={"twice": "from_notebook * 2"})
    result = await shared.run("from_model = from_notebook + 1; print(from_model)")
    assert (await kernel.finish(result["id"], has_reply=False)).printed() == "8\n"
    assert (await kernel.run("from_model")).value == "8"
    last = (await shared.events())[-1]["execution_id"]
    logged = await shared.get(f"/executions/{last}")
    assert (logged["code"], logged["text"], logged["timeout_s"]) == ("from_model", "8", 3600)
    assert result["timeout_s"] == 300
    assert {"twice": "from_notebook * 2"} in [
        event.get("user_expressions") for event in await shared.events()
    ]


async def test_a_failure_aborts_only_its_own_clients_queue(api, shared, kernel):
    failing = await kernel.begin(
        "import os, time\nwhile not os.path.exists('/tmp/fail'): time.sleep(.01)\n1/0"
    )
    aborted = [await kernel.submit("ran = True") for _ in range(150)]
    await kernel.ask("kernel_info_request", channel="control")
    model = await shared.run("'ran' in dir()", wait=False)
    async with channels(api, shared.id) as other:
        spared = await other.submit("7")
        await other.ask("kernel_info_request", channel="control")
        await shared.upload("/tmp/fail", b"")
        assert (await other.finish(spared)).value == "7"
    assert (await kernel.finish(failing)).reply["ename"] == "ZeroDivisionError"
    assert {(await kernel.finish(sent)).reply["status"] for sent in aborted} == {"aborted"}
    assert (await shared.wait(model))["text"] == "False"


async def test_cancelling_a_queued_cell_aborts_those_behind_it_but_not_before(box, api):
    async with channels(api, box.id) as kernel:
        running = await kernel.begin("import os, time\nwhile not os.path.exists('go'): time.sleep(.01)")
        sent = [await kernel.submit(code) for code in "123"]

        async def all_listed():
            return (await box.get("/executions"))["items"][3:]

        await eventually(all_listed)
        await box.request("POST", f"/executions/{(await box.get('/executions'))['items'][2]['id']}/cancel")
        await box.upload("go", b"")
        statuses = [(await kernel.finish(request_id)).reply["status"] for request_id in (running, *sent)]
        assert statuses == ["ok", "ok", "error", "aborted"]


async def test_replies_keep_the_order_of_requests(kernel):
    sent = [await kernel.submit("import time; time.sleep(.1)"), await kernel.submit("zebra = 1")]
    sent.append(await kernel.send("complete_request", {"code": "zebr", "cursor_pos": 4}))
    assert (await kernel.finish(sent[-1])).reply["matches"] == ["zebra"]
    assert [m["parent_header"]["msg_id"] for m in kernel.received if m["channel"] == "shell"] == sent


async def test_output_and_the_reply_wait_for_a_client_that_comes_back(api, shared):
    async with channels(api, shared.id, client="returning") as kernel:
        wait = "import os, time\nwhile not os.path.exists('/tmp/left'): time.sleep(.01)"
        sent = await kernel.begin(f"{wait}\nfor n in range(30): print(n)")
        await kernel.ask("kernel_info_request", channel="control")
        early = kernel.children(sent).printed()

    async def has_left():
        return (await api.request("GET", f"/api/kernels/{shared.id}")).json["connections"] == 0

    await eventually(has_left)
    await shared.upload("/tmp/left", b"")
    await shared.text("'the cell has ended'")
    async with channels(api, shared.id, client="returning", v1=True) as kernel:
        rest = await kernel.finish(sent)
        assert early + rest.printed() == "begun\n" + "".join(f"{n}\n" for n in range(30))
        async with channels(api, shared.id, client="returning") as successor:
            assert (await successor.run("7")).value == "7"
            async for _ in kernel.socket:
                pass
            assert kernel.socket.close_code == 1000


@pytest.mark.parametrize("header", [{"date": ""}, {"date": 1.5e9}, {"version": None}, {"subshell_id": "x"}])
async def test_requests_as_clients_really_send_them(kernel, header):
    message = request("execute_request", {"code": "7"}, **header) | {"buffers": {}, "metadata": None}
    del message["channel"]
    for _ in range(2):
        kernel.received.clear()
        await kernel.socket.send_bytes(json.dumps(message).encode())
        exchange = await kernel.finish(message["header"]["msg_id"])
        assert exchange.value == "7"
    for received in exchange:
        assert (received["msg_id"], received["buffers"]) == (received["header"]["msg_id"], [])
        assert received["msg_type"] == received["header"]["msg_type"]
        assert received["header"]["session"] == exchange[0]["header"]["session"]


async def test_interrupt_restart_and_shutdown_by_message(api):
    started = (await api.request("POST", "/api/kernels")).expect(201)
    async with channels(api, started["id"]) as kernel:
        sleeping = await kernel.begin("k = 7; import time; time.sleep(600)")
        assert (await kernel.ask("interrupt_request", channel="control")).reply == {"status": "ok"}
        assert (await kernel.finish(sleeping)).reply["ename"] == "KeyboardInterrupt"
        assert (await kernel.run("k")).value == "7"
        assert (await kernel.ask("shutdown_request", {"restart": True}, "control")).reply["restart"]
        fresh = await kernel.run("'k' in dir()")
        assert (fresh.value, fresh.reply["execution_count"], fresh.printed("stderr")) == ("False", 1, "")
        assert (await kernel.ask("shutdown_request", {"restart": False}, "control")).reply["status"] == "ok"
        await kernel.state("dead")
        assert "restarting" not in str(kernel.received)
    assert (await api.request("GET", f"/v1/sessions/{started['id']}")).status == 404


async def test_a_stuck_callback_can_be_interrupted(api, shared, kernel):
    await kernel.run("import time\ndef stuck(*_): print(1); time.sleep(600)")
    await kernel.run("get_ipython().kernel.comm_manager.register_target('stuck', stuck)")
    sent = await kernel.send("comm_open", {"comm_id": "stuck", "target_name": "stuck", "data": {}})
    await kernel.child(sent, "stream")
    assert (await api.request("GET", f"/api/kernels/{shared.id}")).json["execution_state"] == "busy"
    assert (await api.request("POST", f"/api/kernels/{shared.id}/interrupt")).status == 204
    assert (await kernel.run("7")).value == "7"


async def test_help_is_a_page_in_a_notebook_and_an_output_for_a_model(shared, kernel):
    [page] = (await kernel.run("len?")).reply["payload"]
    assert "number of items" in page["data"]["text/plain"]
    assert "number of items" in await shared.text("len?")


async def test_bash_speaks_the_protocol_too(api, shared):
    started = (await api.request("POST", "/s/shared/api/kernels", {"name": "bash"})).expect(201)
    async with channels(api, started["id"], "/s/shared") as kernel:
        assert (await kernel.ask("kernel_info_request")).reply["language_info"]["name"] == "bash"
        assert (await kernel.run("k=7; echo $k")).printed() == "7\n"
        assert (await kernel.ask("complete_request", {"code": "ec", "cursor_pos": 2})).reply["status"] == "ok"
        assert (await kernel.run("false")).reply["ename"] == "ExitStatus"
    assert await shared.text("echo $k", language="bash") == "7"
