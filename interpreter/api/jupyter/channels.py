"""A kernel's WebSocket."""

import asyncio
from functools import partial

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
from interpreter.sessions.jupyter.conversation import Conversation
from interpreter.sessions.jupyter.letters import Letter, notice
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
        self._conversation: Conversation | None = None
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
                if self._conversation:
                    self._conversation.leave()

    def select_subprotocol(self, subprotocols: list[str]) -> str | None:
        return framing.V1 if framing.V1 in subprotocols else None

    def open(self, *_: str, **__: str) -> None:
        self.set_nodelay(True)
        self._is_v1 = self.selected_subprotocol == framing.V1
        # The gateway client's two sockets name Tornado or nothing. One binary frame leaves either deaf.
        agent = self.request.headers.get("User-Agent", "Tornado")
        self._is_gateway = self._kernel.session.record.has_gateway_client and agent.startswith("Tornado")
        self._conversation = Conversation(
            self.principal, *self._kernel, self._client, partial(self._site.shut_down, self._kernel)
        )
        self._sending = asyncio.create_task(self._send_letters(self._conversation))

    async def _send_letters(self, conversation: Conversation) -> None:
        while letter := await conversation.next_letter():
            try:
                await self._send(letter)
            except WebSocketClosedError:
                conversation.give_back(letter)
                return
        if conversation.has_fallen_behind:
            self.close(_TRY_AGAIN_LATER, "This client fell too far behind.")
        else:
            self.close(_NORMAL_CLOSURE)

    async def _send(self, letter: Letter) -> None:
        if self._is_v1:
            await self.write_message(framing.encode_v1(letter), binary=True)
        elif self._is_gateway and letter.parts[4:]:
            await self._send_without_buffers(letter)
        else:
            await self.write_message(*framing.encode_legacy(letter))

    async def _send_without_buffers(self, letter: Letter) -> None:
        message = Message.decode(letter.parts[:4])
        if isinstance(data := message.content.get("data"), dict):
            data["buffer_paths"] = []
        await self._send(Letter.of(self._kernel.id, letter.channel, message))
        if not self._has_missed_buffers:
            self._has_missed_buffers = True
            await self._send(Letter.of(self._kernel.id, "iopub", notice(_NO_BUFFERS, message.parent_header)))

    async def on_message(self, message: str | bytes) -> None:
        assert self._conversation is not None
        try:
            self.require_valid_token()
            await self._conversation.receive(*framing.decode(message, is_v1=self._is_v1))
        except RequestError as error:
            self.close(_INVALID_DATA, error.message.encode()[:_MAX_CLOSE_REASON].decode(errors="ignore"))
        except Exception as error:
            self.log_exception(type(error), error, error.__traceback__)
            self.close(_SERVER_FAULT)
