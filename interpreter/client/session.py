"""The SDK's calls on one session."""

import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Any, Self, Unpack
from urllib.parse import quote

from pydantic import RootModel

from interpreter import models
from interpreter.client import tool_calls, tool_formats
from interpreter.client.awaitable_context import awaitable_context
from interpreter.client.files import AsyncFiles
from interpreter.client.functions import Functions, split_functions
from interpreter.client.jobs import (
    AsyncCell,
    AsyncProcess,
    events_cancelling_on_exit,
    result_after_approval,
    run_cell,
    start_cell,
)
from interpreter.client.options import CellOptions, CommandOptions, ForkOptions, LimitOptions, Metadata
from interpreter.client.responses import parse
from interpreter.client.results import Command, Event, Execution
from interpreter.client.terminals import AsyncTerminals
from interpreter.errors import NotFound
from interpreter.models import Page

if TYPE_CHECKING:
    from interpreter.client.connection import Connection

Argv = str | Sequence[str | os.PathLike[str]]


def _argv(command: Argv) -> list[str]:
    return ["/bin/bash", "-c", command] if isinstance(command, str) else [os.fspath(word) for word in command]


class AsyncSession:
    """A handle to a session: a sandbox with its kernels, files and history.

    Leaving a `with` block deletes a session that was created with no name. Any other stays open.
    """

    def __init__(self, connection: "Connection", found: models.Session, *, is_ours: bool) -> None:
        self._connection, self._is_temporary = connection, is_ours and found.name is None
        self.id, self.name = found.id, found.name
        self._path = f"/v1/sessions/{found.id}"
        self.files = AsyncFiles(connection, self._path)
        self.terminals = AsyncTerminals(connection, self._path)

    def __repr__(self) -> str:
        return f"<Session {self.name or self.id}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._is_temporary:
            await self.delete()

    async def run(self, code: str, **options: Unpack[CellOptions]) -> Execution:
        """Run a cell to its end. An error in the code is a result, not an exception."""
        return await run_cell(self._connection, f"{self._path}/executions", {"code": code, **options})

    async def start(
        self, code: str, *, allow_input: bool = False, **options: Unpack[CellOptions]
    ) -> AsyncCell:
        """Queue a cell and return at once."""
        body = {"code": code, "allow_input": allow_input, **options}
        return await start_cell(self._connection, f"{self._path}/executions", body)

    async def stream(self, code: str, **options: Unpack[CellOptions]) -> AsyncGenerator[Event, None]:
        """Run a cell, and yield its events as they come. Leaving the loop early cancels the cell."""
        async with aclosing(events_cancelling_on_exit(await self.start(code, **options))) as events:
            async for event in events:
                yield event

    async def command(self, command: Argv, **options: Unpack[CommandOptions]) -> Command:
        """Run a process to its end. A string is for Bash; a list is passed as it is."""
        body = {"argv": _argv(command), **options}
        response = await self._connection.post_idempotent(f"{self._path}/commands", body)
        return await result_after_approval(self._connection, parse(Command, response))

    async def start_command(
        self, command: Argv, *, keep_stdin_open: bool = False, **options: Unpack[CommandOptions]
    ) -> AsyncProcess:
        """Start a process and return a handle to it at once."""
        body = {"argv": _argv(command), "keep_stdin_open": keep_stdin_open, "wait": False, **options}
        accepted = await self._connection.post_idempotent(f"{self._path}/commands", body)
        return AsyncProcess(self._connection, parse(Command, accepted))

    async def cell(self, execution_id: str, *, functions: Functions = ()) -> AsyncCell:
        """Return a handle to a cell that was started earlier, by any client. `functions` answer its calls."""
        path = f"{self._path}/executions/{quote(execution_id, safe='')}"
        found = await self._connection.get(Execution, path)
        return AsyncCell(self._connection, found, split_functions(functions)[1])

    async def process(self, command_id: str) -> AsyncProcess:
        """Return a handle to a command that was started earlier, by any client."""
        path = f"{self._path}/commands/{quote(command_id, safe='')}"
        return AsyncProcess(self._connection, await self._connection.get(Command, path))

    async def tools(self, vendor: tool_formats.Vendor) -> list[Any]:
        """Return tool definitions that describe this session, for the `tools` of a request to a model."""
        found = await self._connection.get(Page[models.Tool], f"{self._path}/tools")
        return [tool_formats.definition(tool, vendor) for tool in found.items]

    async def call_tool(self, name: str, arguments: object = None) -> models.ToolResult:
        """Run one tool call. What the model got wrong is a result with `is_error`, not an exception."""
        return await tool_calls.call(self._connection, self._path, name, arguments)

    def stream_tool(self, name: str, arguments: object = None) -> AsyncGenerator[tool_calls.ToolEvent, None]:
        """Run one tool call, and yield its events. The last has its `result`. Leaving early cancels it."""
        return tool_calls.stream(self._connection, self._path, name, arguments)

    async def call_tools(self, reply: object, *, on_event: tool_calls.OnEvent | None = None) -> list[Any]:
        """Run the tool calls in a model's reply, in order, and return the messages to append, if any.

        `on_event` is given each call's events as they come. It runs in the event loop, so it must not block.
        """
        results = []
        for call in list(tool_formats.find_calls(reply)):
            result = await tool_calls.call(self._connection, self._path, call.name, call.arguments, on_event)
            results.append((call, result))
        return tool_formats.messages(results)

    @awaitable_context
    async def fork(self, name: str | None = None, **options: Unpack[ForkOptions]) -> "AsyncSession":
        """Create a session with a copy of this one's variables, processes and files."""
        created = await self._connection.post_idempotent(f"{self._path}/fork", {"name": name, **options})
        return AsyncSession(self._connection, parse(models.Session, created), is_ours=True)

    async def snapshot(self, name: str | None = None) -> models.Snapshot:
        """Save the session's state as a snapshot, which new sessions can start from."""
        return parse(
            models.Snapshot, await self._connection.send("POST", f"{self._path}/snapshots", {"name": name})
        )

    async def port(self, port: int, ttl_s: float | None = None) -> models.PortLink:
        """Create a URL for an HTTP or WebSocket service that runs in the session."""
        body = {"port": port, "ttl_s": ttl_s}
        return parse(
            models.PortLink,
            await self._connection.send("POST", f"{self._path}/ports", body, is_repeatable=True),
        )

    async def info(self) -> models.Session:
        """Return the session's present state, limits and metadata."""
        return await self._connection.get(models.Session, self._path)

    async def share(self, *users: str, project: bool = False) -> models.Session:
        """Share a private session with these users, or with its whole `project`, and with no one else."""
        body = {"users": users, "project": project}
        return parse(
            models.Session,
            await self._connection.send("PUT", f"{self._path}/sharing", body, is_repeatable=True),
        )

    async def update(
        self,
        *,
        limits: LimitOptions | None = None,
        metadata: Metadata | None = None,
        allow_loss: bool = False,
    ) -> models.Session:
        """Change some limits, or replace the metadata. One that costs the variables needs `allow_loss`."""
        body = {"limits": limits or {}, "metadata": metadata, "allow_loss": allow_loss}
        return parse(
            models.Session, await self._connection.send("PATCH", self._path, body, is_repeatable=True)
        )

    async def history(self) -> list[Execution]:
        """List the session's executions, oldest first."""
        return await self._connection.get_all_pages(Page[Execution], f"{self._path}/executions")

    async def variables(self) -> list[models.Variable]:
        """List the first kernel's variables, each with its type and a preview."""
        return (await self._connection.get(Page[models.Variable], f"{self._path}/variables")).items

    async def notebook(self) -> dict[str, Any]:
        """Return the history as the JSON of an .ipynb file."""
        return (await self._connection.get(RootModel[dict[str, Any]], f"{self._path}/notebook")).root

    def events(self, after: int = 0) -> AsyncGenerator[Event, None]:
        """Yield all of the session's events, whichever client causes them, until it closes."""
        return self._connection.events(Event, f"{self._path}/events", after)

    async def interrupt(self) -> None:
        """Interrupt the running cell of every kernel, and return once they have ended."""
        await self._connection.send("POST", f"{self._path}/interrupt")

    async def restart(self) -> None:
        """Restart the first kernel, which loses its variables and queued cells. Files stay."""
        await self._connection.send("POST", f"{self._path}/restart")

    async def hibernate(self) -> None:
        """Save the session to disk and free its sandbox. Its next use wakes it."""
        await self._connection.send("POST", f"{self._path}/hibernate", is_repeatable=True)

    async def delete(self) -> None:
        """Delete the session with its files and history. It is no error if it is gone already."""
        with suppress(NotFound):
            await self._connection.send("DELETE", self._path, is_repeatable=True)
