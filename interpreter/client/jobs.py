"""Handles to a cell or a command that has been started. It goes on whether or not anyone holds one."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING, Generic, TypeVar

from interpreter.client.replies import parse
from interpreter.client.results import Command, Event, Execution
from interpreter.common.limits import MAX_STDIN_BYTES

if TYPE_CHECKING:
    from interpreter.client.connection import Connection

Result = TypeVar("Result", Execution, Command)


class AsyncJob(Generic[Result]):
    def __init__(self, connection: "Connection", accepted: Result) -> None:
        self._connection, self.id = connection, accepted.id
        self._model: type[Result] = type(accepted)
        kind = "executions" if isinstance(accepted, Execution) else "commands"
        self._path = f"/v1/sessions/{accepted.session_id}/{kind}/{accepted.id}"

    def events(self, after: int = 0) -> AsyncGenerator[Event, None]:
        """From its start, or after this `seq`, to its end."""
        return self._connection.events(Event, self._path, after)

    def __aiter__(self) -> AsyncGenerator[Event, None]:
        return self.events()

    async def result(self, *, wait: bool = True) -> Result:
        """Once it has ended or asks for input; or, with `wait=False`, as it stands."""
        return await self._connection.get(self._model, self._path, wait=str(wait).lower())

    async def cancel(self) -> Result:
        return parse(
            self._model, await self._connection.send("POST", f"{self._path}/cancel", is_repeatable=True)
        )


async def events_or_cancel(job: AsyncJob[Result]) -> AsyncGenerator[Event, None]:
    """Its events. Leaving before their end cancels it."""
    is_over = False
    try:
        async with aclosing(job.events()) as events:
            async for event in events:
                is_over = event.type.endswith("finished")
                yield event
    finally:
        if not is_over:
            await job._connection.call_off(f"{job._path}/cancel")


async def past_approval(connection: "Connection", first: Result) -> Result:
    """The server answers early when an approver is needed. If the caller is cancelled, so is the work."""
    if first.status != "awaiting_approval":
        return first
    job = AsyncJob(connection, first)
    try:
        return await job.result()
    except asyncio.CancelledError:
        await connection.call_off(f"{job._path}/cancel")
        raise


class AsyncCell(AsyncJob[Execution]):
    async def answer(self, value: str) -> None:
        """Answer `input()` or `getpass()`."""
        await self._connection.send("POST", f"{self._path}/input", {"value": value, "wait": False})


class AsyncProcess(AsyncJob[Command]):
    async def feed(self, data: str | bytes = b"", *, close: bool = False) -> None:
        """Write to its stdin, if it was started with `keep_stdin_open`."""
        encoded = data.encode() if isinstance(data, str) else data
        for start in range(0, len(encoded) or 1, MAX_STDIN_BYTES):
            query = "?close=true" if close and start + MAX_STDIN_BYTES >= len(encoded) else ""
            await self._connection.send(
                "POST", f"{self._path}/stdin{query}", encoded[start : start + MAX_STDIN_BYTES]
            )

    async def signal(self, name: str = "SIGTERM") -> None:
        await self._connection.send("POST", f"{self._path}/signal", {"signal": name})
