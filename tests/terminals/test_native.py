"""Terminals through the native API, on real sandboxes."""

import asyncio
import hashlib

import aiohttp
import pytest

from interpreter.common import limits
from tests.support.client import eventually
from tests.terminals.screen import attached, has_process, shell


@pytest.mark.quick
@pytest.mark.every_backend
async def test_a_shell_has_a_real_tty_with_job_control_and_a_size(shared):
    async with shell(shared, cwd="/tmp", env={"WORD": "é x"}, rows=30, cols=100) as screen:
        facts = await screen.run(
            "id -u; pwd; echo $WORD $TERM $HTTPS_PROXY; stty size; test -t 0 && echo tty"
        )
        assert facts == "1000\n/tmp\né x xterm-256color http://127.0.0.1:3128\n30 100\ntty"

        await screen.type(
            """python -Sc 'import signal, time; signal.signal(28, lambda *_: print("RE" "SIZED"))"""
        )
        await screen.type("""; print("UP" "!"); time.sleep(600)'\r""")
        await screen.shows("UP!")
        resized = (await shared.request("PATCH", screen.path, {"rows": 40, "cols": 120})).expect(200)
        assert (resized["rows"], resized["cols"]) == (40, 120)
        await screen.shows("RESIZED")
        await screen.type("\x1a")
        await screen.shows(r"(?s)Stopped.*\$ ")
        assert await screen.run("stty size") == "40 120"
        assert {"type": "size", "rows": 40, "cols": 120} in screen.messages

        await screen.type("kill -9 %1; sh -c 'echo $((6 * 7)); exec sleep 600'\r")
        await screen.shows(r"42\r\n")
        await screen.socket.send_bytes(b"\x03")
        await screen.shows(r"\$ ")
        assert await screen.run("echo $?") == "130"

        await screen.type("exit 3\r")
        assert await screen.next("ended") == {"type": "ended", "end_reason": "exited", "exit_code": 3}
        assert (await screen.socket.receive()).data == 1000
    ended = await shared.get(screen.path)
    assert (ended["status"], ended["exit_code"]) == ("ended", 3)
    assert (await shared.request("POST", f"{screen.path}/input", {"data": "x"})).refusal == (
        409,
        "terminal_ended",
    )
    assert "history" not in str(await shared.get("/files"))


async def test_a_resize_holds_though_a_program_writes_back_the_size_that_it_had_read(shared):
    """Readline does that before each prompt, and twice at first. This waits for the resize in between."""
    program = """
import os, signal, termios
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
size = termios.tcgetwinsize(0)
print("read")
signal.sigwait([signal.SIGWINCH])
for written in (size, size, (7, 9)):
    termios.tcsetwinsize(0, written)
    input("written")
    print("now", termios.tcgetwinsize(0))"""
    terminal = await shared.post("/terminals", argv=["python", "-Sc", program])
    async with attached(shared, terminal) as screen:
        await screen.shows("read")
        (await shared.request("PATCH", f"/terminals/{terminal['id']}", {"rows": 33, "cols": 99})).expect(200)
        for size in ("33, 99", "33, 99", "7, 9"):
            await screen.shows("written")
            await screen.type("\r")
            assert (await screen.shows(r"now \((.*)\)"))[1] == size


async def test_clients_share_a_terminal_and_come_back_to_it(shared):
    async with shell(shared, name="work") as first:
        await first.run("echo before")
    seen = first.position
    (await shared.request("POST", "/terminals/work/input", {"data": "echo $((40 + 2))\r"})).expect(204)
    again = await shared.request("POST", "/terminals", {"name": "work"})
    assert again.expect(200)["id"] == first.terminal["id"]
    async with attached(shared, first.terminal) as whole, attached(shared, first.terminal, seen) as rest:
        await rest.shows("42")
        await whole.shows("(?s)<<before>>.*42")
        assert "before" not in rest.text and whole.messages[1]["is_replay"]
        await whole.type("nohup sleep 6001 >/dev/null & trap '' HUP; sleep 6002\r")
        await eventually(lambda: has_process(shared, "sleep 6002"))
        (await shared.request("DELETE", "/terminals/work")).expect(204)
        for screen in (whole, rest):
            assert (await screen.next("ended"))["end_reason"] == "deleted"
        assert whole.text == first.text + rest.text
    assert not await has_process(shared, "sleep 600[12]")
    assert (await shared.request("GET", "/terminals/work")).refusal == (404, "terminal_not_found")


async def test_a_program_that_has_exited_keeps_its_output(shared):
    body, key = {"argv": ["printf", r"caf\303\251 \377"]}, {"Idempotency-Key": "once"}
    terminal = (await shared.request("POST", "/terminals", body, headers=key)).expect(201)

    async def has_ended():
        return (await shared.get(f"/terminals/{terminal['id']}"))["exit_code"] == 0

    await eventually(has_ended)
    assert (await shared.request("POST", "/terminals", body, headers=key)).expect(200)["id"] == terminal["id"]
    async with attached(shared, terminal) as screen:
        await screen.next("ended")
    assert screen.text == "café \ufffd"


async def test_a_flood_reaches_a_reader_whole_and_only_its_end_is_kept(shared):
    program = "read -rs; for n in {1..30}; do printf '%099999d\\n' $n; done"
    terminal = await shared.post("/terminals", argv=["bash", "-c", f"stty -echo; echo go; {program}"])
    async with attached(shared, terminal) as screen:
        await screen.shows("go")
        await screen.type("\r")
        await screen.next("ended")
    assert screen.text == "go\r\n" + "".join(f"{n:099999d}\r\n" for n in range(1, 31))
    async with attached(shared, terminal) as late:
        await late.next("ended")
    assert late.text == screen.text[-limits.MIB :] and late.messages[1]["follows_gap"]


@pytest.mark.thorough
async def test_a_stalled_client_holds_up_the_program_but_no_other_client(box):
    program = "read; for n in {1..600}; do printf '%099999d\\n' $n; echo $n > count; done"
    terminal = await box.post("/terminals", argv=["bash", "-c", program])
    async with attached(box, terminal) as stalled:
        await stalled.type("\r")
        counts = [None]

        async def has_stopped():
            counts.append((await box.file("GET", "count")).body)
            return counts[-1].strip().isdigit() and counts[-1] == counts[-2]

        await eventually(has_stopped, every_s=2)
        assert int(counts[-1]) < 600
        assert await box.text("1 + 1") == "2"
        async with attached(box, terminal) as reader:
            assert (await reader.next("ended"))["exit_code"] == 0
        await stalled.next("ended")
    assert stalled.text.endswith("600\r\n") and any(m.get("follows_gap") for m in stalled.messages)


@pytest.mark.thorough
async def test_a_long_paste_arrives_whole_and_unread_input_is_bounded(box):
    pasted = "".join(f"line {n}\n" for n in range(60_000))
    program = f"stty raw -echo; echo go; head -c {len(pasted)} | md5sum; sleep 600"
    terminal = await box.post("/terminals", argv=["bash", "-c", program])
    async with attached(box, terminal) as screen:
        await screen.shows("go")
        await screen.type(pasted)
        await screen.shows(hashlib.md5(pasted.encode()).hexdigest())
        for _ in range(2):
            await screen.type("x" * limits.MAX_TERMINAL_INPUT_BYTES)
        assert (await screen.next("error"))["error"]["code"] == "terminal_input_full"
    await box.post("/hibernate")
    (await box.request("DELETE", f"/terminals/{terminal['id']}")).expect(204)


async def test_bad_requests_are_refused_with_their_cause(shared):
    before = await shared.get("/terminals")
    for body, code, words in (
        ({"argv": ["no-such-program"]}, "terminal_start_failed", "no-such-program: No such file"),
        ({"cwd": "missing"}, "terminal_start_failed", "/workspace/missing"),
        ({"argv": []}, "invalid_request", "argv"),
        ({"argv": ["a\0"]}, "invalid_request", "NUL"),
        ({"rows": 0}, "invalid_request", "rows"),
        ({"cols": 10**6}, "invalid_request", "cols"),
        ({"name": ".."}, "invalid_request", "name"),
    ):
        reply = await shared.request("POST", "/terminals", body)
        assert reply.refusal == (400, code) and words in reply.message
    assert await shared.get("/terminals") == before
    async with shell(shared) as screen:
        for message, code in (
            ("{", "malformed_json"),
            ('{"type": "resize", "rows": -1, "cols": 80}', "invalid_request"),
            ('{"type": "input", "data": 1}', "invalid_request"),
            (f'{{"type": "input", "data": "{"x" * (limits.MIB + 1)}"}}', "terminal_input_too_large"),
        ):
            await screen.socket.send_str(message)
            assert (await screen.next("error"))["error"]["code"] == code
        assert await screen.run("echo still") == "still"
        for terminal, after, status in (({"id": "none"}, 0, 404), (screen.terminal, -1, 400)):
            with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
                async with attached(shared, terminal, after):
                    pass
            assert refusal.value.status == status
    (await shared.request("DELETE", screen.path)).expect(204)


@pytest.mark.thorough
async def test_terminals_and_their_clients_are_limited(box):
    for _ in range(limits.KEPT_ENDED_TERMINALS + 3):
        async with attached(box, await box.post("/terminals", argv=["true"])) as screen:
            await screen.next("ended")
    replies = await asyncio.gather(
        *(box.request("POST", "/terminals", {"argv": ["cat"]}) for _ in range(limits.MAX_TERMINALS + 1))
    )
    assert [reply.refusal for reply in replies if reply.status != 201] == [(429, "too_many_terminals")]
    listed = (await box.get("/terminals"))["items"]
    assert len(listed) == limits.MAX_TERMINALS + limits.KEPT_ENDED_TERMINALS
    url = box.api.url(f"{box.path}/terminals/{listed[-1]['id']}")
    sockets = [await box.api.http.ws_connect(url) for _ in range(limits.MAX_TERMINAL_VIEWERS)]
    with pytest.raises(aiohttp.WSServerHandshakeError, match="429"):
        await box.api.http.ws_connect(url)
    for socket in sockets:
        await socket.close()
    async with attached(box, listed[-1]) as screen:
        await screen.next("size")


@pytest.mark.in_memory
async def test_a_supervisor_that_has_no_terminals_is_told_apart(box):
    assert (await box.request("POST", "/terminals", {})).refusal == (409, "session_too_old")
    assert (await box.get("/terminals"))["items"] == []
