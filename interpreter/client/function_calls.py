"""Answers a cell's function calls as its events bring them, side by side."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from interpreter import models
from interpreter.client.functions import Function
from interpreter.client.results import Event
from interpreter.common import limits
from interpreter.errors import Conflict, Invalid, RequestError, TooLarge

if TYPE_CHECKING:
    from interpreter.client.connection import Connection

# As many as the server has pending at once.
_MAX_THREADS = 64


def _error_body(call_id: str, error: BaseException) -> bytes:
    message = f"{type(error).__name__}: {error}"[: limits.MAX_FUNCTION_ERROR_CHARS]
    return to_json({"id": call_id, "error": message.encode(errors="replace").decode(), "wait": False})


class CallAnswerer:
    """Calls the functions of one cell, each call once, and sends their results."""

    def __init__(
        self,
        connection: "Connection",
        cell: models.Execution,
        functions: Mapping[str, Function],
        *,
        is_new: bool,
    ) -> None:
        """`is_new` says that the cell has just been sent, so that no one has answered any of its calls."""
        self._connection, self.functions, self._is_new = connection, functions, is_new
        self._session_path = f"/v1/sessions/{cell.session_id}"
        self._path = f"{self._session_path}/executions/{cell.id}"
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "cellblock-function")
        self._begun: set[str] = set()
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._failure: RequestError | None = None

    async def follow(self, events: AsyncGenerator[Event, None], after: int) -> AsyncGenerator[Event, None]:
        """Pass the cell's events on, and answer the calls among them. Raise if an answer was refused."""
        async with aclosing(events):
            known_seq = 0 if self._is_new and not after else await self._begin_pending()
            async for event in events:
                fields = event.model_extra or {}
                if event.type == "function_call" and event.seq > known_seq:
                    self._begin(fields["id"], fields["name"], fields["arguments"])
                elif event.type == "function_result" and not fields["was_answered"]:
                    self.abandon(fields["id"])
                elif event.type == "gap":
                    known_seq = await self._begin_pending()
                elif event.type == "finished":
                    self.abandon()
                    if self._failure:
                        raise self._failure
                yield event

    async def _begin_pending(self) -> int:
        """Start on the pending calls. Return a `seq` up to which all other calls have their answers."""
        known_seq = (await self._connection.get(models.Session, self._session_path)).last_seq
        for call in (await self._connection.get(models.Execution, self._path)).function_calls:
            self._begin(call.id, call.name, call.arguments)
        return known_seq

    def _begin(self, call_id: str, name: str, arguments: dict[str, Any]) -> None:
        if call_id not in self._begun and name in self.functions:
            self._begun.add(call_id)
            self._tasks[call_id] = task = asyncio.create_task(self._answer(call_id, name, arguments))
            task.add_done_callback(lambda _: self._tasks.pop(call_id))

    def abandon(self, call_id: str | None = None) -> None:
        """Stop working on a call, or on all. A handler that runs in a thread goes on to its end."""
        for each, task in self._tasks.items():
            if call_id in (None, each):
                task.cancel()

    async def _answer(self, call_id: str, name: str, arguments: dict[str, Any]) -> None:
        try:
            value = await self.functions[name].answer(arguments, self._threads)
            body = b'{"id":%b,"wait":false,"value":%b}' % (to_json(call_id), value)
            if len(body) > limits.MAX_JSON_BYTES:
                raise ValueError(
                    f"its result has {len(value):,} bytes, and the limit is {limits.MAX_JSON_BYTES:,}"
                )
        except Exception as error:
            body = _error_body(call_id, error)
        try:
            await self._send(call_id, body)
        except RequestError as error:
            self._failure = error
            await self._connection.post_cancel(f"{self._path}/cancel")

    async def _send(self, call_id: str, body: bytes) -> None:
        """Send an answer. A value that the server refuses becomes the call's error."""
        path = f"{self._path}/function-results"
        try:
            await self._connection.send("POST", path, body, is_repeatable=True)
        except Conflict as error:
            # An earlier attempt arrived, or the code has stopped waiting.
            if error.code != "call_not_pending":
                raise
        except (Invalid, TooLarge) as error:
            await self._connection.send("POST", path, _error_body(call_id, error), is_repeatable=True)
