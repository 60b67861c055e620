"""Handles to a cell or a command that has been started. The job goes on whether or not anyone holds one."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from interpreter.client.function_calls import CallAnswerer
from interpreter.client.functions import Function, split_functions
from interpreter.client.responses import parse
from interpreter.client.results import Command, Event, Execution
from interpreter.common.limits import MAX_STDIN_BYTES

if TYPE_CHECKING:
    from interpreter.client.connection import Connection

Result = TypeVar("Result", Execution, Command)


class AsyncJob(Generic[Result]):
    """A handle to a started cell or command. Iterating over it gives its events."""

    def __init__(self, connection: "Connection", accepted: Result) -> None:
        self._connection, self.id = connection, accepted.id
        self._model: type[Result] = type(accepted)
        kind = "executions" if isinstance(accepted, Execution) else "commands"
        self._path = f"/v1/sessions/{accepted.session_id}/{kind}/{accepted.id}"

    def events(self, after: int = 0) -> AsyncGenerator[Event, None]:
        """Yield the job's events until it ends, from its start or after the `seq` given."""
        return self._connection.events(Event, self._path, after)

    def __aiter__(self) -> AsyncGenerator[Event, None]:
        return self.events()

    async def result(self, *, wait: bool = True) -> Result:
        """Return the result once the job ends or asks for input, or with `wait=False` as it stands."""
        return await self._connection.get(self._model, self._path, wait=str(wait).lower())

    def _abandon(self) -> None:
        """Stop what this process does for the job."""

    async def cancel(self) -> Result:
        """Cancel the job, whether it is queued or running, and return its result."""
        self._abandon()
        return parse(
            self._model, await self._connection.send("POST", f"{self._path}/cancel", is_repeatable=True)
        )


async def events_cancelling_on_exit(job: AsyncJob[Result]) -> AsyncGenerator[Event, None]:
    """Yield a job's events, and cancel the job if the caller stops before their end."""
    has_finished = False
    try:
        async with aclosing(job.events()) as events:
            async for event in events:
                has_finished = event.type.endswith("finished")
                yield event
    finally:
        if not has_finished:
            job._abandon()
            await job._connection.post_cancel(f"{job._path}/cancel")


async def result_cancelling_on_exit(job: AsyncJob[Result]) -> Result:
    """Wait for a job's result. If the caller is cancelled, so is the job."""
    try:
        return await job.result()
    except asyncio.CancelledError:
        job._abandon()
        await job._connection.post_cancel(f"{job._path}/cancel")
        raise


async def result_after_approval(connection: "Connection", first: Result) -> Result:
    """Return `first`, or wait for the job's result if the server answered early, as it needs an approver."""
    if first.status != "awaiting_approval":
        return first
    return await result_cancelling_on_exit(AsyncJob(connection, first))


class AsyncCell(AsyncJob[Execution]):
    """A handle to a cell that has been started.

    It answers the cell's function calls while you wait for its result or follow its events.
    """

    def __init__(
        self,
        connection: "Connection",
        accepted: Execution,
        functions: Mapping[str, Function] = {},
        *,
        is_new: bool = False,
    ) -> None:
        super().__init__(connection, accepted)
        self._answerer = CallAnswerer(connection, accepted, functions, is_new=is_new) if functions else None

    def events(self, after: int = 0) -> AsyncGenerator[Event, None]:
        """Yield the cell's events until it ends, from its start or after the `seq` given."""
        events = super().events(after)
        return self._answerer.follow(events, after) if self._answerer else events

    async def result(self, *, wait: bool = True) -> Execution:
        """Return the result once the cell ends or needs your answer, or with `wait=False` as it stands."""
        if wait and (answerer := self._answerer):
            async with aclosing(self.events()) as events:
                async for event in events:
                    called = (event.model_extra or {})["name"] if event.type == "function_call" else None
                    if event.type == "input_request" or (called and called not in answerer.functions):
                        # The event may be an old one, which has its answer.
                        view = await super().result(wait=False)
                        if view.input_request or any(
                            call.name not in answerer.functions for call in view.function_calls
                        ):
                            return view
        return await super().result(wait=wait)

    def _abandon(self) -> None:
        if self._answerer:
            self._answerer.abandon()

    async def answer_function(self, call_id: str, value: object = None, *, error: str | None = None) -> None:
        """Answer one of the result's `function_calls` yourself, with a value or an error's message."""
        body = {"id": call_id, "value": value, "error": error, "wait": False}
        await self._connection.send("POST", f"{self._path}/function-results", body)

    async def answer(self, value: str) -> None:
        """Answer `input()` or `getpass()`."""
        await self._connection.send("POST", f"{self._path}/input", {"value": value, "wait": False})


async def start_cell(connection: "Connection", path: str, body: dict[str, Any]) -> AsyncCell:
    """Send a cell, and return its handle at once. `body` may hold callables as its `functions`."""
    declarations, handlers = split_functions(body.pop("functions", None) or ())
    body |= {"wait": False} | ({"functions": declarations} if declarations else {})
    accepted = parse(Execution, await connection.post_idempotent(path, body))
    return AsyncCell(connection, accepted, handlers, is_new=True)


async def run_cell(connection: "Connection", path: str, body: dict[str, Any]) -> Execution:
    """Send a cell, answer its function calls, and return its result."""
    if functions := body.pop("functions", None):
        cell = await start_cell(connection, path, body | {"functions": functions})
        return await result_cancelling_on_exit(cell)
    return await result_after_approval(
        connection, parse(Execution, await connection.post_idempotent(path, body))
    )


class AsyncProcess(AsyncJob[Command]):
    """A handle to a command that has been started."""

    async def feed(self, data: str | bytes = b"", *, close: bool = False) -> None:
        """Write to the command's stdin, if it was started with `keep_stdin_open`."""
        encoded = data.encode() if isinstance(data, str) else data
        for start in range(0, len(encoded) or 1, MAX_STDIN_BYTES):
            query = "?close=true" if close and start + MAX_STDIN_BYTES >= len(encoded) else ""
            await self._connection.send(
                "POST", f"{self._path}/stdin{query}", encoded[start : start + MAX_STDIN_BYTES]
            )

    async def signal(self, name: str = "SIGTERM") -> None:
        """Send the command a signal, by its name."""
        await self._connection.send("POST", f"{self._path}/signal", {"signal": name})
