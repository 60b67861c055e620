"""The base of the WebSockets that carry a terminal. Each protocol adds its own messages."""

import asyncio
from contextlib import ExitStack
from functools import partial

from interpreter.api.base_handlers import SERVICE_RESTART, SocketHandler
from interpreter.common import limits
from interpreter.errors import RequestError
from interpreter.models.terminals import TerminalSize
from interpreter.sessions.session import Session
from interpreter.sessions.terminals.viewer import TerminalEvent

_NORMAL_CLOSURE, _TRY_AGAIN_LATER = 1000, 1013


class TerminalSocket(SocketHandler):
    """Sends a terminal's events until it ends, and passes a client's requests on in order.

    A subclass calls `choose` from `find_subject`, and defines `send_event`, `send_refusal` and `receive`.
    """

    def choose(self, session: Session, id_or_name: str, after: int = 0, *, wake: bool = True) -> None:
        """Name the terminal that the socket is for, and the position to start from."""
        self._session, self._terminal_id = session, session.terminals.get(id_or_name).id
        self._attach = partial(session.terminals.attach, self.principal, self._terminal_id, after, wake=wake)

    async def get(self, *args: str, **kwargs: str) -> None:
        """Attach to the terminal and serve the socket. A refusal is the answer to the handshake."""
        async with self._attach() as viewer:
            with ExitStack() as self._cleanup:
                self._viewer = viewer
                await super().get(*args, **kwargs)

    def open(self, *_: str, **__: str) -> None:
        self.set_nodelay(True)
        self._cleanup.callback(asyncio.create_task(self._send_events()).cancel)

    async def send_event(self, event: TerminalEvent) -> None:
        raise NotImplementedError

    async def send_refusal(self, error: RequestError) -> None:
        """Tell the client why a message of its was refused, or why the socket is about to close."""
        raise NotImplementedError

    async def receive(self, message: str | bytes) -> None:
        """Carry out a client's message, with `type_in` or `resize`. Raise `RequestError` to refuse it."""
        raise NotImplementedError

    async def type_in(self, data: bytes) -> None:
        await self._session.terminals.write(self.principal, self._terminal_id, data)

    async def resize(self, size: TerminalSize) -> None:
        await self._session.terminals.resize(self.principal, self._terminal_id, size)

    async def _send_events(self) -> None:
        with self.closing_on_fault():
            try:
                async for event in self._viewer:
                    async with asyncio.timeout(limits.CLIENT_IDLE_TIMEOUT_S):
                        await self.send_event(event)
            except TimeoutError:
                # It would hold up the terminal's program for good.
                self._viewer.disconnect()
                self.close(_TRY_AGAIN_LATER, "This client has stopped reading.")
            except RequestError as error:
                await self.send_refusal(error)
                self.close(SERVICE_RESTART if error.retry_after_s else _NORMAL_CLOSURE, error.code)
            else:
                self.close(_NORMAL_CLOSURE, "the terminal has ended")

    async def on_message(self, message: str | bytes) -> None:
        with self.closing_on_fault():
            try:
                self.require_valid_token()
                await self.receive(message)
            except RequestError as error:
                await self.send_refusal(error)
