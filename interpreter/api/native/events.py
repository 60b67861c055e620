"""A session's event log: as pages, as server-sent events, and over a WebSocket that also takes requests."""

import asyncio
import json
from contextlib import ExitStack, aclosing, suppress
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter
from tornado.websocket import WebSocketClosedError

from interpreter import models
from interpreter.api.base_handlers import as_request_error, error_body
from interpreter.api.native.sockets import NativeSocket
from interpreter.api.request_body import parse_json, parse_query
from interpreter.api.route_handler import query_arguments
from interpreter.api.routing import MAX_SEQ, EventStreamReply, JsonReply, Query, Reply, RequestHeaders, Routes
from interpreter.common import limits
from interpreter.errors import RequestError
from interpreter.models import (
    ExecutionRequest,
    FunctionResultRequest,
    Identifier,
    InputRequest,
    KernelChoice,
    Page,
    Request,
)
from interpreter.sessions.execution.job_input import answer_prompt
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.session import Session

routes = Routes()
PATH = "/v1/sessions/{session}/events"
_NORMAL_CLOSURE, _TRY_AGAIN_LATER = 1000, 1013


class EventsQuery(Query):
    """The query of the event log, for a page, a stream or a WebSocket."""

    after: int = Field(0, ge=0, le=MAX_SEQ)
    """The last seq already seen."""
    limit: int = Field(limits.MAX_PAGE_ITEMS, ge=1, le=limits.MAX_PAGE_ITEMS)


@routes.add("GET", PATH, "read", {200: Page[models.Event]}, events=True)
async def list_events(session: Session, query: EventsQuery, headers: RequestHeaders) -> Reply:
    """Page or stream the event log. The same URL takes a WebSocket."""
    after = headers.cursor(session.log, query.after)
    if headers.wants_events:
        return EventStreamReply(session.log, session.history.follow_all(after))
    page = await session.log.read(after, query.limit)
    cursor = str(page[-1].seq) if page and page[-1].seq < session.log.stored_seq else None
    return JsonReply(
        f'{{"items":[{",".join(event.json for event in page)}],"next":{json.dumps(cursor)}}}'.encode()
    )


class _SocketRequest(Request):
    """The base of requests on the socket. One that has a `request_id` is acknowledged."""

    request_id: Identifier | None = None


class _Execute(_SocketRequest, ExecutionRequest):
    """A request to run a cell."""

    type: Literal["execute"]
    idempotency_key: str | None = None


class _Interrupt(_SocketRequest, KernelChoice):
    """A request to interrupt a kernel."""

    type: Literal["interrupt"]


class _Input(_SocketRequest, InputRequest):
    """An answer to a cell's input prompt."""

    type: Literal["input"]
    execution_id: Identifier | None = None


class _FunctionResult(_SocketRequest, FunctionResultRequest):
    """An answer to a cell's function call."""

    type: Literal["function_result"]
    execution_id: Identifier


_Request = _Execute | _Interrupt | _Input | _FunctionResult
_REQUEST: TypeAdapter[_Request] = TypeAdapter(Annotated[_Request, Field(discriminator="type")])


class EventSocket(NativeSocket):
    """The WebSocket that sends a session's events, and takes cells, interrupts and answers."""

    route_name = f"WebSocket {PATH}"

    def initialize(self) -> None:
        self._cleanup = ExitStack()

    async def find_subject(self) -> None:
        query = parse_query(EventsQuery, query_arguments(self))
        self._session = await self.services.sessions.directory.find(
            self.principal, self.path_kwargs["session"]
        )
        self._after = RequestHeaders(self.request.headers).cursor(self._session.log, query.after)

    async def get(self, *args: str, **kwargs: str) -> None:
        with self._session.log.subscription(), self._cleanup:
            await super().get(*args, **kwargs)

    def open(self, *_: str, **__: str) -> None:
        self.set_nodelay(True)
        self._cleanup.callback(asyncio.create_task(self._send_events()).cancel)

    async def _send_events(self) -> None:
        """Send the log's events until the session closes, then close the socket."""
        with self.closing_on_fault():
            try:
                async with aclosing(self._session.history.follow_all(self._after)) as pages:
                    async for page in pages:
                        for event in page:
                            await self.write_message(event.json)
            except RequestError as error:
                await self._send_error(error, None)
                self.close(_TRY_AGAIN_LATER, error.code)
            else:
                self.close(_NORMAL_CLOSURE, "the session is closed")

    async def on_message(self, message: str | bytes) -> None:
        request_id = None
        with suppress(WebSocketClosedError):
            try:
                request = parse_json(
                    _REQUEST.validate_json, message.encode() if isinstance(message, str) else message
                )
                request_id = request.request_id
                execution_id = await self._handle_request(request)
            except Exception as error:
                self.log_exception(type(error), error, error.__traceback__)
                await self._send_error(as_request_error(error), request_id)
                return
            if request_id is not None:
                await self.write_message(
                    {"type": "accepted", "request_id": request_id, "execution_id": execution_id}
                )

    async def _handle_request(self, request: _Request) -> str | None:
        """Carry out a client's request, and return the id of its execution, if it has one."""
        session = self._session
        self.require_valid_token()
        self.services.access_control.count_request(self.principal).require("run")
        if isinstance(request, _Interrupt):
            await session.kernels.interrupt(request.kernel_id)
            return None
        if isinstance(request, _Execute):
            cell = ExecutionRequest(**request.model_dump(include={*ExecutionRequest.model_fields}))
            return (await session.submitter.execute(self.principal, cell, request.idempotency_key)).id
        if isinstance(request, _FunctionResult):
            execution = await session.history.find(Execution, request.execution_id)
            await session.submitter.answer_function(self.principal, execution, request)
            return execution.id
        if request.execution_id:
            execution = await session.history.find(Execution, request.execution_id)
        else:
            execution = session.kernels.asking_for_input()
        await answer_prompt(execution, request.value)
        return execution.id

    async def _send_error(self, error: RequestError, request_id: str | None) -> None:
        await self.write_message(
            {"type": "error", "request_id": request_id, **error_body(error).model_dump()}
        )
