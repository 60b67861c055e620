"""One session."""

import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Any, Self, Unpack
from urllib.parse import quote

from pydantic import RootModel

from interpreter import models
from interpreter.client import vendors
from interpreter.client.files import AsyncFiles
from interpreter.client.jobs import AsyncCell, AsyncProcess, events_or_cancel, past_approval
from interpreter.client.opening import opening
from interpreter.client.options import CellOptions, CommandOptions, ForkOptions
from interpreter.client.replies import parse
from interpreter.client.results import Command, Event, Execution
from interpreter.errors import NotFound
from interpreter.models import Page

if TYPE_CHECKING:
    from interpreter.client.connection import Connection

Argv = str | Sequence[str | os.PathLike[str]]


def _argv(command: Argv) -> list[str]:
    return ["/bin/bash", "-c", command] if isinstance(command, str) else [os.fspath(word) for word in command]


class AsyncSession:
    """Leaving a `with` block deletes a session that was made with no name. Any other lives on."""

    def __init__(self, connection: "Connection", found: models.Session, *, is_ours: bool) -> None:
        self._connection, self._is_temporary = connection, is_ours and found.name is None
        self.id, self.name = found.id, found.name
        self._path = f"/v1/sessions/{found.id}"
        self.files = AsyncFiles(connection, self._path)

    def __repr__(self) -> str:
        return f"<Session {self.name or self.id}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._is_temporary:
            await self.delete()

    async def run(self, code: str, **options: Unpack[CellOptions]) -> Execution:
        """Run a cell to its end. An error in the code is a result, not an exception."""
        answer = await self._connection.send_once(f"{self._path}/executions", {"code": code, **options})
        return await past_approval(self._connection, parse(Execution, answer))

    async def start(
        self, code: str, *, allow_input: bool = False, **options: Unpack[CellOptions]
    ) -> AsyncCell:
        """Queue a cell and return at once."""
        body = {"code": code, "allow_input": allow_input, "wait": False, **options}
        accepted = await self._connection.send_once(f"{self._path}/executions", body)
        return AsyncCell(self._connection, parse(Execution, accepted))

    async def stream(self, code: str, **options: Unpack[CellOptions]) -> AsyncGenerator[Event, None]:
        """Run a cell, giving its events as they come. Leaving the loop early cancels it."""
        async with aclosing(events_or_cancel(await self.start(code, **options))) as events:
            async for event in events:
                yield event

    async def command(self, command: Argv, **options: Unpack[CommandOptions]) -> Command:
        """Run a process to its end. A string is for Bash; a list is passed as it is."""
        body = {"argv": _argv(command), **options}
        answer = await self._connection.send_once(f"{self._path}/commands", body)
        return await past_approval(self._connection, parse(Command, answer))

    async def start_command(
        self, command: Argv, *, keep_stdin_open: bool = False, **options: Unpack[CommandOptions]
    ) -> AsyncProcess:
        body = {"argv": _argv(command), "keep_stdin_open": keep_stdin_open, "wait": False, **options}
        accepted = await self._connection.send_once(f"{self._path}/commands", body)
        return AsyncProcess(self._connection, parse(Command, accepted))

    async def cell(self, execution_id: str) -> AsyncCell:
        """One that was started earlier, by anyone."""
        path = f"{self._path}/executions/{quote(execution_id, safe='')}"
        return AsyncCell(self._connection, await self._connection.get(Execution, path))

    async def process(self, command_id: str) -> AsyncProcess:
        """One that was started earlier, by anyone."""
        path = f"{self._path}/commands/{quote(command_id, safe='')}"
        return AsyncProcess(self._connection, await self._connection.get(Command, path))

    async def tools(self, vendor: vendors.Vendor) -> list[Any]:
        """Tool definitions that describe this session, for the `tools` of a request to a model."""
        found = await self._connection.get(Page[models.Tool], f"{self._path}/tools")
        return [vendors.definition(tool, vendor) for tool in found.items]

    async def call_tools(self, reply: object) -> list[Any]:
        """Carry out the tool calls in a model's reply, in order. Gives the messages to append, if any."""
        answered = []
        for call in list(vendors.calls_in(reply)):
            path = f"{self._path}/tools/{quote(call.name or '?', safe='', errors='replace')}"
            result = await self._connection.send_once(path, {} if call.arguments is None else call.arguments)
            answered.append((call, parse(models.ToolResult, result)))
        return vendors.messages(answered)

    @opening
    async def fork(self, name: str | None = None, **options: Unpack[ForkOptions]) -> "AsyncSession":
        """A new session with this one's variables, processes and files."""
        made = await self._connection.send_once(f"{self._path}/fork", {"name": name, **options})
        return AsyncSession(self._connection, parse(models.Session, made), is_ours=True)

    async def snapshot(self, name: str | None = None) -> models.Snapshot:
        return parse(
            models.Snapshot, await self._connection.send("POST", f"{self._path}/snapshots", {"name": name})
        )

    async def port(self, port: int, ttl_s: float | None = None) -> models.PortLink:
        """A URL for an HTTP or WebSocket service that runs in it."""
        body = {"port": port, "ttl_s": ttl_s}
        return parse(
            models.PortLink,
            await self._connection.send("POST", f"{self._path}/ports", body, is_repeatable=True),
        )

    async def info(self) -> models.Session:
        return await self._connection.get(models.Session, self._path)

    async def history(self) -> list[Execution]:
        return await self._connection.pages(Page[Execution], f"{self._path}/executions")

    async def variables(self) -> list[models.Variable]:
        return (await self._connection.get(Page[models.Variable], f"{self._path}/variables")).items

    async def notebook(self) -> dict[str, Any]:
        """The history, as the JSON of an .ipynb file."""
        return (await self._connection.get(RootModel[dict[str, Any]], f"{self._path}/notebook")).root

    def events(self, after: int = 0) -> AsyncGenerator[Event, None]:
        """All that happens in it, whoever causes it, until it closes."""
        return self._connection.events(Event, f"{self._path}/events", after)

    async def interrupt(self) -> None:
        await self._connection.send("POST", f"{self._path}/interrupt")

    async def restart(self) -> None:
        """Lose the variables and keep the files."""
        await self._connection.send("POST", f"{self._path}/restart")

    async def hibernate(self) -> None:
        """Its next use wakes it."""
        await self._connection.send("POST", f"{self._path}/hibernate", is_repeatable=True)

    async def delete(self) -> None:
        """With its files and history. It is no error if it is gone already."""
        with suppress(NotFound):
            await self._connection.send("DELETE", self._path, is_repeatable=True)
