"""E2B's `pty`, with its Python SDK."""

import e2b
import pytest

from tests.agents.test_e2b import options
from tests.support.client import eventually

SIZE = e2b.PtySize(rows=10, cols=50)


def read_until(handle, text):
    screen = b""
    for _, _, data in handle:
        if text in (screen := screen + data):
            return screen
    raise AssertionError(f"It ended with {screen}")


async def test_a_terminal_is_resized_and_reattached_after_a_pause_and_in_a_fork(api):
    with e2b.Sandbox.create(**options(api.server)) as sandbox:
        pty = sandbox.pty
        terminal = pty.create(SIZE, cwd="/tmp", envs={"A": "é"}, timeout=0)
        pty.send_stdin(terminal.pid, b"kept=7; echo $A $PWD $TERM $(stty size) $$ $'\\xff'\n")
        read_until(terminal, f"é /tmp xterm-256color 10 50 {terminal.pid} ".encode() + b"\xff")
        assert [(found.pid, found.cmd) for found in sandbox.commands.list()] == [(terminal.pid, "/bin/bash")]
        terminal.disconnect()

        pty.resize(terminal.pid, e2b.PtySize(rows=20, cols=90))
        sandbox.pause()
        sandbox.connect()
        [twin] = sandbox.fork()
        for each, code in ((twin, 5), (sandbox, 6)):
            again, screen = each.pty.connect(terminal.pid), []
            each.pty.stream_input(terminal.pid, ["echo $kept $(stty size); ", f"exit {code}\n"])
            with pytest.raises(e2b.CommandExitException) as ended:
                again.wait(on_pty=screen.append)
            assert ended.value.exit_code == code
            assert b"10 50" in b"".join(screen) and b"7 20 90" in b"".join(screen)
        with pytest.raises(e2b.NotFoundException):
            pty.send_stdin(terminal.pid, b"x")


async def test_a_terminal_ends_when_killed_or_timed_out_and_a_guarded_project_has_none(tenant):
    with e2b.Sandbox.create(**options(tenant.operator.server, (await tenant.client()).token)) as sandbox:
        pty, commands = sandbox.pty, sandbox.commands
        terminal, command = pty.create(SIZE), commands.run("cat", background=True, stdin=True)
        for attempt, why in (
            (lambda: pty.resize(command.pid, SIZE), "Only a terminal"),
            (lambda: pty.send_stdin(command.pid, b"x"), "through commands"),
            (lambda: commands.send_stdin(terminal.pid, "x"), "through pty"),
            (lambda: commands.close_stdin(terminal.pid), "Ctrl-D"),
            (lambda: pty.create(e2b.PtySize(rows=0, cols=80)), "rows"),
            (lambda: pty.create(SIZE, cwd="missing"), "not a folder"),
        ):
            with pytest.raises(e2b.InvalidArgumentException, match=why):
                attempt()
        assert [command.kill(), terminal.kill(), terminal.kill()] == [True, True, False]
        with pytest.raises(e2b.CommandExitException):
            terminal.wait()

        with pytest.raises(e2b.SandboxException):
            pty.create(SIZE, timeout=0.5).wait()
        await eventually(lambda: not commands.list())
        assert (await tenant.audit("terminal_opened"))[0]["code"] == "/bin/bash -i -l"

        await tenant.set_policy(deny=["rm -rf"])
        with pytest.raises(e2b.SandboxException, match="keystrokes cannot be screened"):
            pty.create(SIZE)
