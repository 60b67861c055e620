"""Terminals through the SDK."""

import asyncio
import re

import pytest

from interpreter import AsyncClient, Forbidden, Gone, Invalid, NotFound, Terminal
from tests.support.server import TOKEN


def test_a_program_is_driven_and_found_again(session):
    with session.terminals.open(["python", "-Sq"], name="repl", rows=10) as terminal:
        assert isinstance(terminal, Terminal) and terminal.read_until(">>> ").endswith(">>> ")
        terminal.resize(20, 90)
        terminal.write("import os; print(*os.get_terminal_size())\r")
        terminal.read_until(re.compile(r"90 20\s"))
        with pytest.raises(TimeoutError, match="did not show 'never'"):
            terminal.read_until("never", timeout_s=0.05)
        terminal.write("6 * 7\r")
        assert "90 20" not in terminal.read_until("42")
    with session.terminals.get("repl") as again:
        again.write("os._exit(4)\r")
        assert again.wait() == 4 and again.info().status == "ended"
        with pytest.raises(EOFError):
            again.read_until("never")
        assert "90 20" in "".join(again) and again.read() == ""

    with session.terminals.open("echo $WORD; sleep 600", env={"WORD": "hello"}) as unnamed:
        unnamed.read_until("hello")
    assert unnamed.id not in [found.id for found in session.terminals.list()]
    with pytest.raises(NotFound, match="no terminal"):
        unnamed.read_until("more")
    with pytest.raises(Invalid, match="no-such-program"):
        session.terminals.open(["no-such-program"])


@pytest.mark.thorough
async def test_reading_goes_on_after_the_servers_death_and_a_refusal_has_its_reason(own_server):
    api = await own_server()
    async with AsyncClient(api.server.url, TOKEN) as client, client.session() as session:
        async with session.terminals.open("for n in {1..200}; do echo $n; sleep .02; done") as terminal:
            text = await terminal.read_until("3\r\n")
            api.server.kill()
            starting = asyncio.create_task(asyncio.to_thread(api.server.start))
            text += "".join([piece async for piece in terminal])
            await starting
        assert text.split() == [str(n) for n in range(1, 201)]

        shell = await session.terminals.open()
        await client.admin.set_policy("default", {"allow_terminals": False})
        with pytest.raises(Forbidden, match="turns terminals off"):
            await shell.read()
        await client.admin.set_policy("default", {})
        shell = await session.terminals.open()
        await shell.read_until("$ ")
        await session.delete()
        with pytest.raises((Gone, NotFound)):
            await shell.read()
