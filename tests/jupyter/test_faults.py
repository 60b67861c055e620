"""The kernel's WebSocket, when something breaks: no client is left waiting, and each is told why."""

import asyncio
import signal

import pytest

from tests.support.client import ending, eventually
from tests.support.jupyter import cell, channels

pytestmark = pytest.mark.every_backend

SLEEP = "import time; time.sleep(600)"


def assert_explained(exchange, name, words):
    [error] = exchange.of("error")
    assert (error["ename"], exchange.reply["status"]) == (name, "error")
    assert words in error["traceback"][0]
    assert [message["header"]["msg_type"] for message in exchange[-3:]] == [
        "error",
        exchange[-2]["msg_type"],
        "status",
    ]
    assert exchange.of("status") == [{"execution_state": "busy"}, {"execution_state": "idle"}]


async def test_a_kernels_death_ends_its_cell_its_queue_and_its_questions(api, box):
    async with channels(api, box.id) as kernel, channels(api, box.id) as other:
        dying = await kernel.begin(SLEEP, stop_on_error=False)
        queued = await kernel.submit("1")
        question = await other.send("is_complete_request", {"code": "1"})
        greeting = await other.send("kernel_info_request")
        for client in (kernel, other):
            await client.ask("kernel_info_request", channel="control")
        await box.command("pkill", "-KILL", "-f", "python_kernel")
        assert_explained(await kernel.finish(dying), "KernelExited", "SIGKILL")
        assert (await kernel.finish(queued)).reply["status"] == "aborted"
        assert_explained(await other.finish(question), "NoReply", "ended")
        assert (await other.finish(greeting)).reply["implementation"] == "ipython"
        await kernel.state("restarting")
        following = await kernel.run("7")
        assert (following.value, following.printed("stderr")) == ("7", "")
    told = await box.run("7")
    assert ending(told) == ("ok", None, True)
    assert "client's cell ended the kernel (kernel_exited)" in told["text"]


@pytest.mark.thorough(on="docker")
async def test_a_notebook_is_told_of_memory_of_idle_deaths_and_of_a_lost_sandbox(server, api, box):
    async with channels(api, box.id) as kernel:
        assert_explained(await kernel.run("block = b'x' * 2 * 10**9"), "OutOfMemory", "limit of 512 MB")
        await kernel.run("import os, threading; threading.Timer(.2, os._exit, [3]).start()")
        kernel.received.clear()
        await kernel.state("restarting")
        assert (await kernel.run("", silent=True)).printed("stderr") == ""
        assert "exited with code 3" in (await kernel.run("7")).printed("stderr")

        sleeping = await kernel.begin(SLEEP)
        server.signal_sandbox(box.id, signal.SIGKILL)
        assert_explained(await kernel.finish(sleeping), "SandboxLost", "variables and files are gone")

        sleeping, queued = await kernel.begin(SLEEP), await kernel.submit("1")
        await kernel.ask("kernel_info_request", channel="control")
        await box.request("DELETE")
        assert_explained(await kernel.finish(sleeping), "Killed", "closed (deleted)")
        assert_explained(await kernel.finish(queued), "Cancelled", "closed (deleted)")
        await kernel.state("dead")


@pytest.mark.thorough(on="docker")
async def test_limits_hold_for_a_notebook_and_its_cell_outlives_the_server(own_server):
    api = await own_server(max_execution_timeout_s=6, idle_timeout_s=3)
    tie = (await api.request("POST", "/api/sessions", {"path": "a.ipynb"})).expect(201)
    kernel_id = tie["kernel"]["id"]
    async with channels(api, kernel_id, client="lab") as kernel:
        await asyncio.sleep(4)
        timed_out = await kernel.run(f"k = 7; {SLEEP}")
        assert "time limit of 6 s" in timed_out.printed("stderr")
        running = await kernel.begin("time.sleep(1); print('while it was down'); k")
        queued = await kernel.submit("k + 1", user_expressions={"k": "k"})
        await eventually(lambda: len(api.server.query("SELECT id FROM jobs")) == 3)
        api.server.kill()
    await asyncio.to_thread(api.server.start)
    async with channels(api, kernel_id, client="lab") as kernel:
        assert (await api.request("GET", f"/api/sessions/{tie['id']}")).json["path"] == "a.ipynb"
        exchange = await kernel.finish(running)
        assert (exchange.printed().removeprefix("begun\n"), exchange.value) == ("while it was down\n", "7")
        assert (await kernel.finish(queued)).reply["user_expressions"]["k"]["data"] == {"text/plain": "7"}

    async def has_expired():
        return (await api.request("GET", f"/api/kernels/{kernel_id}")).status == 404

    await eventually(has_expired)
    assert api.server.errors() == []


@pytest.mark.thorough(on="docker")
async def test_a_stalled_client_gets_a_counted_gap_and_the_end(api, box):
    async with channels(api, box.id) as stalled:
        sent = await stalled.submit("for n in range(60): display(f'{n:1000000}')\nprint('last')")
        await eventually(lambda: api.server.query("SELECT id FROM jobs WHERE session_id = ?", box.id))
        assert await box.text("n") == "59"
        exchange = await stalled.finish(sent)
    gaps = [int(line.split()[0].lstrip("[")) for line in exchange.printed("stderr").splitlines()]
    assert gaps
    assert sum(gaps) + len(exchange.of("display_data")) + len(exchange.of("execute_input")) == 61
    assert (exchange.printed(), exchange.reply["status"]) == ("last\n", "ok")


async def test_an_oversized_output_is_explained(kernel):
    exchange = await kernel.run("display('x' * 17 * 2**20)")
    assert "Write it to a file" in exchange.printed("stderr")


@pytest.mark.parametrize(
    ("kind", "content", "channel", "name", "words"),
    [
        ("debug_request", {}, "control", "UnsupportedMessage", "debug_request"),
        ("made_up_request", {}, "shell", "UnsupportedMessage", "made_up_request"),
        ("execute_request", cell("1"), "control", "UnsupportedMessage", "control channel"),
        ("execute_request", {"code": 1}, "shell", "InvalidRequest", "code"),
        ("execute_request", cell("#" * 1_000_001), "shell", "InvalidRequest", "1000000 characters"),
        (
            "execute_request",
            cell("", user_expressions={"a": "1" * 200_000}),
            "shell",
            "RequestTooLarge",
            "bytes",
        ),
        ("complete_request", {}, "shell", "InvalidRequest", "code"),
    ],
    ids=range(7),
)
async def test_a_bad_request_is_answered_and_the_connection_goes_on(
    kernel, kind, content, channel, name, words
):
    assert_explained(await kernel.ask(kind, content, channel), name, words)
    assert (await kernel.run("7")).value == "7"


@pytest.mark.parametrize(
    ("frame", "words"),
    [("{", "invalid JSON"), ("[]", "no object"), ("{}", "msg_id"), (b"\xff" * 9, "count"), (b"", "count")],
)
@pytest.mark.parametrize("v1", [False, True])
async def test_a_malformed_frame_closes_only_its_connection(api, shared, kernel, frame, words, v1):
    async with channels(api, shared.id, v1=v1) as broken:
        await (broken.socket.send_str if isinstance(frame, str) else broken.socket.send_bytes)(frame)
        closing = await broken.socket.receive()
        assert closing.data == 1007
        assert words in closing.extra
    assert (await kernel.run("7")).value == "7"


async def test_forged_messages_arrive_as_sound_ones(kernel):
    code = r"""
wire = get_ipython().kernel.iopub_socket
header = b'{"msg_type": "forged", "msg_id": 5, "session": []}'
wire.send_multipart([b'<IDS|MSG>', b'', header, b'7', b'\xff', b'{}, "channel": "shell"'])"""
    await kernel.run(code)
    forged = await kernel.until(lambda message: message["msg_type"] == "forged")
    assert (forged["channel"], forged["content"], forged["parent_header"]) == ("iopub", {}, {})
    assert all(isinstance(value, str) for value in forged["header"].values())
