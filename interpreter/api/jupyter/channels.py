"""A kernel's WebSocket."""

import asyncio

from pydantic import Field
from tornado.websocket import WebSocketClosedError

from interpreter.api.base import SocketHandler
from interpreter.api.bodies import parse_query
from interpreter.api.handler import query_arguments
from interpreter.api.jupyter import framing
from interpreter.api.jupyter.handler import JupyterErrors
from interpreter.api.jupyter.site import Site
from interpreter.api.routing import Lenient
from interpreter.common import limits
from interpreter.errors import RequestError
from interpreter.sessions.jupyter.outbound_messages import OutboundMessage, notice
from interpreter.sessions.jupyter_connection import JupyterConnection
from interpreter.sessions.messages import Message

PATH = "/api/kernels/{kernel_id}/channels"
_NORMAL_CLOSURE, _INVALID_DATA, _SERVER_FAULT, _TRY_AGAIN_LATER = 1000, 1007, 1011, 1013
_MAX_CLOSE_REASON = 120
_NO_BUFFERS = "A widget's binary data was left out, as Jupyter's gateway client cannot carry it."


class ChannelsQuery(Lenient):
    session_id: str | None = Field(None, max_length=limits.MAX_JUPYTER_ID_BYTES)


class ChannelsSocket(JupyterErrors, SocketHandler):
    route_name = f"WebSocket {PATH}"

    def initialize(self) -> None:
        self._jupyter: JupyterConnection | None = None
        self._has_missed_buffers = False

    @property
    def max_message_size(self) -> int:
        return limits.MAX_JUPYTER_MESSAGE_BYTES

    def prepare(self) -> None:
        self.principal = self.authenticate()
        self._site = Site(self.services, self.principal, self.path_kwargs["pinned"])
        self._kernel = self._site.kernel(self.path_kwargs["kernel_id"])
        self._client = parse_query(ChannelsQuery, query_arguments(self)).session_id

    async def get(self, *args: str, **kwargs: str) -> None:
        with self._kernel.session.log.subscription():
            try:
                await super().get(*args, **kwargs)
            finally:
                if self._jupyter:
                    self._jupyter.disconnect()

    def select_subprotocol(self, subprotocols: list[str]) -> str | None:
        return framing.V1 if framing.V1 in subprotocols else None

    def open(self, *_: str, **__: str) -> None:
        self.set_nodelay(True)
        self._is_v1 = self.selected_subprotocol == framing.V1
        # The gateway client's two sockets name Tornado or nothing. One binary frame leaves either deaf.
        agent = self.request.headers.get("User-Agent", "Tornado")
        self._is_gateway = self._kernel.session.record.has_gateway_client and agent.startswith("Tornado")
        self._jupyter = JupyterConnection(
            self.services.sessions,
            self.principal,
            *self._kernel,
            self._client,
            owns_session=self._site.owns(self._kernel),
        )
        self._sending = asyncio.create_task(self._send_messages(self._jupyter))

    async def _send_messages(self, connection: JupyterConnection) -> None:
        while outbound := await connection.next_message():
            try:
                await self._send(outbound)
            except WebSocketClosedError:
                connection.give_back(outbound)
                return
        if connection.has_fallen_behind:
            self.close(_TRY_AGAIN_LATER, "This client fell too far behind.")
        else:
            self.close(_NORMAL_CLOSURE)

    async def _send(self, outbound: OutboundMessage) -> None:
        if self._is_v1:
            await self.write_message(framing.encode_v1(outbound), binary=True)
        elif self._is_gateway and outbound.parts[4:]:
            await self._send_without_buffers(outbound)
        else:
            await self.write_message(*framing.encode_legacy(outbound))

    async def _send_without_buffers(self, outbound: OutboundMessage) -> None:
        message = Message.decode(outbound.parts[:4])
        if isinstance(data := message.content.get("data"), dict):
            data["buffer_paths"] = []
        await self._send(OutboundMessage.of(self._kernel.id, outbound.channel, message))
        if not self._has_missed_buffers:
            self._has_missed_buffers = True
            await self._send(
                OutboundMessage.of(self._kernel.id, "iopub", notice(_NO_BUFFERS, message.parent_header))
            )

    async def on_message(self, message: str | bytes) -> None:
        assert self._jupyter is not None
        try:
            self.require_valid_token()
            await self._jupyter.receive(*framing.decode(message, is_v1=self._is_v1))
        except RequestError as error:
            self.close(_INVALID_DATA, error.message.encode()[:_MAX_CLOSE_REASON].decode(errors="ignore"))
        except Exception as error:
            self.log_exception(type(error), error, error.__traceback__)
            self.close(_SERVER_FAULT)
