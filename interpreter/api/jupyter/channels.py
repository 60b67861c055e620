"""The WebSocket that carries a Jupyter kernel's channels."""

import asyncio

from pydantic import Field
from tornado.websocket import WebSocketClosedError

from interpreter.api.base_handlers import SERVICE_RESTART, SocketHandler
from interpreter.api.jupyter import framing
from interpreter.api.jupyter.handler import JupyterErrorMixin
from interpreter.api.jupyter.scope import JupyterScope
from interpreter.api.request_body import parse_query
from interpreter.api.route_handler import query_arguments
from interpreter.api.routing import LenientModel
from interpreter.common import limits
from interpreter.errors import RequestError
from interpreter.sessions.jupyter.outbound_messages import OutboundMessage, notice
from interpreter.sessions.jupyter_connection import JupyterConnection
from interpreter.sessions.messages import Message

PATH = "/api/kernels/{kernel_id}/channels"
_NORMAL_CLOSURE, _INVALID_DATA, _TRY_AGAIN_LATER = 1000, 1007, 1013
_MAX_CLOSE_REASON_BYTES = 120
_BUFFERS_DROPPED_NOTICE = "A widget's binary data was left out, as Jupyter's gateway client cannot carry it."


class ChannelsQuery(LenientModel):
    """The socket's query. `session_id` is Jupyter's name for the client, not one of our sessions."""

    session_id: str | None = Field(None, max_length=limits.MAX_JUPYTER_ID_BYTES)


class ChannelsSocket(JupyterErrorMixin, SocketHandler):
    """The handler that passes messages between a WebSocket and a `JupyterConnection`."""

    route_name = f"WebSocket {PATH}"

    def initialize(self) -> None:
        self._kernel_connection: JupyterConnection | None = None
        self._has_warned_of_buffers = False

    @property
    def max_message_size(self) -> int:
        return limits.MAX_JUPYTER_MESSAGE_BYTES

    async def find_subject(self) -> None:
        self._scope = JupyterScope(self.services, self.principal, self.path_kwargs["pinned"])
        self._kernel = await self._scope.kernel(self.path_kwargs["kernel_id"])
        self._client_id = parse_query(ChannelsQuery, query_arguments(self)).session_id

    async def get(self, *args: str, **kwargs: str) -> None:
        with self._kernel.session.log.subscription():
            try:
                await super().get(*args, **kwargs)
            finally:
                if self._kernel_connection:
                    self._kernel_connection.disconnect()

    def select_subprotocol(self, subprotocols: list[str]) -> str | None:
        return framing.V1 if framing.V1 in subprotocols else None

    def open(self, *_: str, **__: str) -> None:
        self.set_nodelay(True)
        self._is_v1 = self.selected_subprotocol == framing.V1
        # The gateway client's two sockets send Tornado's User-Agent or none. Either stops reading
        # after one binary frame.
        agent = self.request.headers.get("User-Agent", "Tornado")
        self._is_gateway = self._kernel.session.record.has_gateway_client and agent.startswith("Tornado")
        self._kernel_connection = JupyterConnection(
            self.services.sessions,
            self.principal,
            *self._kernel,
            self._client_id,
            owns_session=self._scope.owns_session(self._kernel),
        )
        self._sender = asyncio.create_task(self._send_messages(self._kernel_connection))

    async def _send_messages(self, connection: JupyterConnection) -> None:
        """Send the kernel's messages until the connection ends, then close the socket."""
        with self.closing_on_fault():
            while message := await connection.next_message():
                try:
                    await self._send(message)
                except WebSocketClosedError:
                    connection.give_back(message)
                    return
            if connection.has_fallen_behind:
                self.close(_TRY_AGAIN_LATER, "This client fell too far behind.")
            elif connection.was_closed_for_move:
                self.close(SERVICE_RESTART, "The kernel is moving to another node. Connect again.")
            else:
                self.close(_NORMAL_CLOSURE)

    async def _send(self, message: OutboundMessage) -> None:
        if self._is_v1:
            await self.write_message(framing.encode_v1(message), binary=True)
        elif self._is_gateway and message.parts[4:]:
            await self._send_without_buffers(message)
        else:
            await self.write_message(*framing.encode_legacy(message))

    async def _send_without_buffers(self, message: OutboundMessage) -> None:
        """Send a message without its binary buffers, and warn the client the first time."""
        stripped = Message.decode(message.parts[:4])
        if isinstance(data := stripped.content.get("data"), dict):
            data["buffer_paths"] = []
        await self._send(OutboundMessage.of(self._kernel.id, message.channel, stripped))
        if not self._has_warned_of_buffers:
            self._has_warned_of_buffers = True
            await self._send(
                OutboundMessage.of(
                    self._kernel.id, "iopub", notice(_BUFFERS_DROPPED_NOTICE, stripped.parent_header)
                )
            )

    async def on_message(self, message: str | bytes) -> None:
        assert self._kernel_connection is not None
        with self.closing_on_fault():
            try:
                self.require_valid_token()
                await self._kernel_connection.receive(*framing.decode(message, is_v1=self._is_v1))
            except RequestError as error:
                reason = error.message.encode()[:_MAX_CLOSE_REASON_BYTES].decode(errors="ignore")
                self.close(_INVALID_DATA, reason)
