"""The host's calls that open, watch and act on terminals."""

import asyncio

from ..link.channels import Channel
from .base import CallError, spawn
from .file_calls import Arguments
from .jobs import Services
from .terminals import Terminal


class TerminalCalls:
    """The part of `Service` that keeps the terminals. One that has ended stays, for its last output."""

    _services: Services
    _terminals: dict[str, Terminal]

    def _terminal(self, call: Arguments) -> Terminal:
        if (terminal := self._terminals.get(call["terminal"])) is None:
            raise CallError("terminal_unknown", "there is no such terminal")
        return terminal

    async def call_open_terminal(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        """Start a terminal, and close any other that the host does not list in `keep`."""
        for unlisted in self._terminals.keys() - {*call["keep"]}:
            spawn(self._terminals.pop(unlisted).close())
        terminal = self._terminals[call["terminal"]] = Terminal(self._services, call)
        return {"pid": terminal.leader.pid}

    async def call_watch_terminal(self, channel: Channel, call: Arguments, _: list[bytes]) -> None:
        terminal = self._terminal(call)
        channel.send_record({"result": {}})
        await terminal.stream(channel, call["position"])

    async def call_write_terminal(self, _: Channel, call: Arguments, parts: list[bytes]) -> Arguments:
        await self._terminal(call).write(parts[0])
        return {}

    async def call_resize_terminal(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        self._terminal(call).resize(call["rows"], call["cols"])
        return {}

    async def call_close_terminal(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        terminal = self._terminal(call)
        await asyncio.shield(spawn(terminal.close()))
        self._terminals.pop(terminal.id, None)
        return {"exit_code": terminal.leader.exit_code}
