"""Carries out what one Jupyter client sends to one kernel."""

import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from interpreter.errors import Conflict, RequestError, Unavailable
from interpreter.policy.roles import Principal
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jupyter import requests
from interpreter.sessions.jupyter.letters import Letter, status
from interpreter.sessions.messages import Message
from interpreter.sessions.session import Session


class Conversation:
    def __init__(
        self,
        principal: Principal,
        session: Session,
        kernel_id: str,
        client: str | None,
        shut_down: Callable[[], Awaitable[None]],
    ) -> None:
        """A client that gives the same name again gets what it missed, and displaces its old connection."""
        self._session, self._kernel_id, self._shut_down = session, kernel_id, shut_down
        self._principal, self._may_return = principal, bool(client)
        self._client = client or secrets.token_hex(16)
        # Every reader sees the names in message headers, and must not displace a client by one.
        if not principal.may("run"):
            self._client = f"{principal.token_id}/{self._client}"
        self._relay = session.relays.of(kernel_id)
        self._clients = self._relay.clients
        self._mailbox = self._clients.mailbox(self._client)
        self._mailbox.hand_to(self)
        if session.record.state == "closed" or kernel_id not in session.record.kernels:
            session.relays.close(kernel_id)
        elif self._relay.is_busy:
            self._clients.send(self._client, "iopub", status("busy", {}))

    async def next_letter(self) -> Letter | None:
        return await self._mailbox.take(self)

    def give_back(self, letter: Letter) -> None:
        """It could not be sent, and waits for the client's next connection."""
        self._mailbox.put_back(letter)

    @property
    def has_fallen_behind(self) -> bool:
        return self._mailbox.has_overflowed

    def leave(self) -> None:
        if self._mailbox.reader is self:
            self._mailbox.hand_to(None)
            if not self._mailbox.is_closed:
                self._clients.leave(self._client, may_return=self._may_return)

    @contextmanager
    def _refusals(self, channel: str, request: Message) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            self._clients.refuse(self._client, channel, request.header, error)

    async def receive(self, channel: str, request: Message) -> None:
        """Raises only for a message that cannot even be refused. Await each before passing the next."""
        request = requests.with_sound_header(request)
        with self._refusals(channel, request):
            if request.type != "kernel_info_request":
                self._principal.require("run")
            match content := requests.check(channel, request):
                case requests.Cell():
                    await self._session.work.execute_for_jupyter(
                        self._principal, self._kernel_id, self._client, request, content
                    )
                case requests.Answer():
                    await self._answer(content.value)
                case requests.Comm():
                    await self._send_comm(request)
                case requests.Interrupt() | requests.Shutdown():
                    self._relay.run_errand(self._control(channel, request, content))
                case _:
                    self._relay.run_errand(self._ask(channel, request, self._relay.cells_of(self._client)))

    async def _answer(self, value: str) -> None:
        # One that comes too late is ignored, as a kernel would.
        with suppress(Conflict):
            for cell in self._session.kernels.executions(self._kernel_id)[:1]:
                await self._session.work.answer(cell, value)

    async def _send_comm(self, request: Message) -> None:
        """It goes ahead of queued cells: the running one may be awaiting a widget."""
        for cell in self._session.kernels.executions(self._kernel_id)[:1]:
            if not cell.stands_aside:
                await cell.delivery()
        await self._session.kernels.forward(self._kernel_id, "shell", request)

    async def _ask(self, channel: str, request: Message, earlier: list[Execution]) -> None:
        with self._refusals(channel, request):
            for cell in earlier if channel == "shell" else []:
                await cell.has_ended.wait()
            # Clients learn by kernel_info that a kernel is back, so that one is put to its successor.
            for _ in range(2 if request.type == "kernel_info_request" else 1):
                with self._relay.question(self._client, request.header) as question:
                    await self._session.kernels.forward(self._kernel_id, channel, request)
                    await question.is_over.wait()
                if question.was_answered:
                    return
            raise Unavailable("no_reply", "The kernel ended or failed before it had replied.")

    async def _control(self, channel: str, request: Message, content: requests.Content) -> None:
        kernels, reply = self._session.kernels, {"status": "ok"}
        with self._refusals(channel, request):
            if not isinstance(content, requests.Shutdown):
                await kernels.interrupt(self._kernel_id)
                self._clients.answer(self._client, channel, request.header, reply)
            elif content.restart:
                await kernels.restart(kernels.named(self._kernel_id), by_jupyter=True)
                self._clients.answer(self._client, channel, request.header, {**reply, "restart": True})
            else:
                self._clients.answer(self._client, channel, request.header, {**reply, "restart": False})
                await self._shut_down()
                self._mailbox.close()
