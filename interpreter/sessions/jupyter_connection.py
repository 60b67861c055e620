"""One Jupyter client's connection to one kernel: carries out its requests, and hands it its messages."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from interpreter.errors import Conflict, RequestError, Unavailable
from interpreter.policy.roles import Principal
from interpreter.sessions import notes
from interpreter.sessions.execution.job_input import answer_prompt
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jupyter import requests
from interpreter.sessions.jupyter.outbound_messages import OutboundMessage, status
from interpreter.sessions.manager import SessionManager
from interpreter.sessions.messages import Message
from interpreter.sessions.session import Session

logger = logging.getLogger(__name__)


class JupyterConnection:
    """The core's side of a kernel WebSocket."""

    def __init__(
        self,
        manager: SessionManager,
        principal: Principal,
        session: Session,
        kernel_id: str,
        client: str | None,
        *,
        owns_session: bool,
    ) -> None:
        """Connect a client, which displaces its old connection and gets what it missed, if it has a name.

        With `owns_session`, a `shutdown_request` deletes the session. Otherwise it only disconnects.
        """
        self._manager, self._session, self._kernel_id = manager, session, kernel_id
        self._owns_session = owns_session
        self._principal, self._may_return = principal, bool(client)
        self._client = client or secrets.token_hex(16)
        # Every reader sees the names in message headers, and must not displace a client by one.
        if not principal.may("run"):
            self._client = f"{principal.token_id}/{self._client}"
        self._relay = session.jobs.relays.of(kernel_id)
        self._clients = self._relay.clients
        self._mailbox = self._clients.mailbox(self._client)
        self._mailbox.set_reader(None if session.log.move else self)
        self._clients.open_sockets += 1
        if session.record.state == "closed" or kernel_id not in session.record.kernels:
            session.jobs.relays.close(kernel_id)
        elif self._relay.is_busy:
            self._clients.send(self._client, "iopub", status("busy", {}))

    async def next_message(self) -> OutboundMessage | None:
        """Wait for the next message to send. Return None when the connection should close."""
        return await self._mailbox.take(self)

    def give_back(self, message: OutboundMessage) -> None:
        """Keep a message that could not be sent for the client's next connection."""
        self._mailbox.put_back(message)

    @property
    def has_fallen_behind(self) -> bool:
        return self._mailbox.has_overflowed

    @property
    def was_closed_for_move(self) -> bool:
        return self._mailbox.reader is None and not self._mailbox.is_closed

    def disconnect(self) -> None:
        self._clients.open_sockets -= 1
        if self._mailbox.reader is self:
            self._mailbox.set_reader(None)
            if not self._mailbox.is_closed:
                self._clients.leave(self._client, may_return=self._may_return)

    @contextmanager
    def _errors_as_replies(self, channel: str, request: Message) -> Iterator[None]:
        """Answer the request with an error if the block raises, so that the client never waits in vain."""
        try:
            yield
        except RequestError as error:
            self._clients.refuse(self._client, channel, request.header, error)
        except Exception:
            logger.exception("a Jupyter request failed unexpectedly", extra={"session": self._session.id})
            self._clients.refuse(
                self._client, channel, request.header, RequestError("internal_error", notes.SERVER_FAULT)
            )

    async def receive(self, channel: str, request: Message) -> None:
        """Carry out a client's message, one at a time. Raise only if it cannot even be refused."""
        request = requests.with_valid_header(request)
        with self._errors_as_replies(channel, request):
            if request.type != "kernel_info_request":
                self._principal.require("run")
            match content := requests.check(channel, request):
                case requests.Cell():
                    await self._session.submitter.execute_for_jupyter(
                        self._principal, self._kernel_id, self._client, request, content
                    )
                case requests.Answer():
                    await self._answer(content.value)
                case requests.Comm():
                    await self._send_comm(request)
                case requests.Interrupt() | requests.Shutdown():
                    self._relay.spawn_request(self._control(channel, request, content))
                case _:
                    earlier = self._session.jobs.sent_by(self._client, self._kernel_id)
                    self._relay.spawn_request(self._ask(channel, request, earlier))

    async def _answer(self, value: str) -> None:
        # One that comes too late is ignored, as a kernel would.
        with suppress(Conflict):
            for cell in self._session.jobs.in_kernel(self._kernel_id)[:1]:
                await answer_prompt(cell, value)

    async def _send_comm(self, request: Message) -> None:
        """Send a widget's message, ahead of queued cells: the running one may be waiting for it."""
        for cell in self._session.jobs.in_kernel(self._kernel_id)[:1]:
            if not cell.is_deferred:
                await cell.wait_until_delivered()
        await self._session.kernels.forward(self._kernel_id, "shell", request)

    async def _ask(self, channel: str, request: Message, earlier: list[Execution]) -> None:
        """Put a request such as a completion to the kernel. On the shell channel it waits for `earlier`."""
        with self._errors_as_replies(channel, request):
            for cell in earlier if channel == "shell" else []:
                await cell.has_ended.wait()
            # Clients learn by kernel_info that a kernel is back, so that one is put to its successor.
            for _ in range(2 if request.type == "kernel_info_request" else 1):
                with self._relay.expect_reply(self._client, request.header) as pending:
                    await self._session.kernels.forward(self._kernel_id, channel, request)
                    await pending.is_over.wait()
                if pending.reply:
                    return
            raise Unavailable("no_reply", "The kernel ended or failed before it had replied.")

    async def _control(self, channel: str, request: Message, content: requests.Content) -> None:
        """Carry out an interrupt, a restart or a shutdown, and reply in the kernel's stead."""
        kernels, reply = self._session.kernels, {"status": "ok"}
        with self._errors_as_replies(channel, request):
            if not isinstance(content, requests.Shutdown):
                await kernels.interrupt(self._kernel_id)
                self._clients.answer(self._client, channel, request.header, reply)
            elif content.restart:
                await kernels.restart(kernels.resolve(self._kernel_id), by_jupyter=True)
                self._clients.answer(self._client, channel, request.header, {**reply, "restart": True})
            else:
                self._clients.answer(self._client, channel, request.header, {**reply, "restart": False})
                if self._owns_session:
                    await self._manager.delete(self._principal, self._session)
                self._mailbox.close()
