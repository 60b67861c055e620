"""Relays a kernel's messages to its Jupyter clients: output to all, and a reply to the one that asked."""

import asyncio
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from interpreter.common import limits
from interpreter.common.tasks import Background
from interpreter.errors import TooMany
from interpreter.sessions import notes
from interpreter.sessions.jupyter.clients import Clients
from interpreter.sessions.jupyter.final_messages import CellProgress, EndedCell, final_messages
from interpreter.sessions.jupyter.outbound_messages import (
    OutboundMessage,
    compose,
    error_content,
    notice,
    reply_to,
    status,
)
from interpreter.sessions.messages import Json, Message
from interpreter.store.rows import UnreadMessage

# A handler that fails makes the kernel go idle with no reply.
_REPLY_WAIT_S = 5


@dataclass(eq=False)
class PendingRequest:
    """A request other than a cell, such as a completion, that waits for the kernel's reply."""

    client: str | None
    """The Jupyter client that gets the reply, if one asked."""
    header: Json
    reply: Message | None = None
    is_over: asyncio.Event = field(default_factory=asyncio.Event)


class Relay:
    """One kernel's clients, and the requests of theirs that it has yet to answer."""

    def __init__(self, kernel_id: str, background: Background) -> None:
        self._background = background
        self.clients = Clients(kernel_id)
        self._requests: list[PendingRequest] = []
        self._request_tasks = 0
        self._progress = CellProgress()
        self.is_busy = False
        """Whether the kernel says that it is busy. That covers code outside cells too."""

    def forward(self, channel: str, message: Message, dropped_bytes: int) -> None:
        """Pass on a kernel's message that does not belong to the running cell."""
        if channel == "iopub":
            self._publish(message, dropped_bytes, is_from_cell=False)
        elif channel != "stdin":
            self._forward_reply(channel, message, dropped_bytes)

    def forward_from_cell(
        self, channel: str, message: Message, dropped_bytes: int, stdin_client: str | None
    ) -> None:
        """Pass on a message of the running cell. Its reply and `idle` are held back for `finish_cell`."""
        if channel == "iopub":
            self._publish(message, dropped_bytes, is_from_cell=True)
        elif message.type == "execute_reply":
            self._progress.reply = message if "status" in message.content else None
        elif channel != "stdin":
            self._forward_reply(channel, message, dropped_bytes)
        elif stdin_client is not None:
            self.clients.send(stdin_client, channel, message)

    def _publish(self, message: Message, dropped_bytes: int, *, is_from_cell: bool) -> None:
        if message.type == "status":
            self._publish_status(message, is_from_cell=is_from_cell)
        elif dropped_bytes:
            self.clients.publish(notice(notes.too_large(dropped_bytes), message.parent_header))
        else:
            self.clients.publish(message)

    def _publish_status(self, message: Message, *, is_from_cell: bool) -> None:
        state = message.content.get("execution_state")
        if message.parent_header.get("session") == "supervisor" or state not in ("busy", "idle"):
            return
        # kernel_info may come on the control channel, while something else is running.
        if message.parent_header.get("msg_type") != "kernel_info_request":
            self.is_busy = state == "busy"
        if is_from_cell and state == "idle":
            self._progress.idle = message
            return
        if is_from_cell:
            self._progress.was_busy = True
        elif state == "idle" and (request := self._request_of(message)):
            asyncio.get_running_loop().call_later(_REPLY_WAIT_S, request.is_over.set)
        self.clients.publish(message)

    def _forward_reply(self, channel: str, reply: Message, dropped_bytes: int) -> None:
        if request := self._request_of(reply):
            if dropped_bytes:
                error = error_content("too_large", notes.too_large(dropped_bytes))
                reply = reply_to(request.header, {"status": "error", **error})
            request.reply = reply
            request.is_over.set()
            if request.client is not None:
                self.clients.send(request.client, channel, reply)

    def _request_of(self, message: Message) -> PendingRequest | None:
        still_open = (request for request in self._requests if not request.is_over.is_set())
        return next(
            (request for request in still_open if request.header["msg_id"] == message.parent_id), None
        )

    @contextmanager
    def expect_reply(self, client: str | None, header: Json) -> Iterator[PendingRequest]:
        """Route the kernel's reply to this request to its client, for as long as the block lasts."""
        self._requests.append(request := PendingRequest(client, header))
        try:
            yield request
        finally:
            self._requests.remove(request)

    def spawn_request(self, work: Coroutine[Any, Any, None]) -> None:
        """Serve a request in the background, so that it goes on if its connection drops."""
        if self._request_tasks >= limits.MAX_JUPYTER_REQUESTS:
            work.close()
            message = f"The kernel has {self._request_tasks} requests waiting. Try again."
            raise TooMany("too_many_requests", message)

        def on_done(_: object) -> None:
            self._request_tasks -= 1

        self._request_tasks += 1
        self._background.spawn(work).add_done_callback(on_done)

    def finish_cell(self, cell: EndedCell) -> bool:
        """Send a cell's reply and `idle`. Return whether the kernel itself had replied."""
        progress = CellProgress()
        if cell.model.started_at:
            progress, self._progress = self._progress, progress
        if self.clients and (cell.client is not None or cell.model.started_at):
            for channel, message in final_messages(cell, progress):
                if channel == "iopub":
                    self.clients.publish(message)
                elif cell.client is not None:
                    self.clients.send(cell.client, channel, message)
        return progress.reply is not None

    def drop_requests(self) -> None:
        """Stop waiting for replies, as the kernel's process is gone."""
        self.is_busy = False
        for request in self._requests:
            request.is_over.set()

    def announce(self, state: str) -> None:
        """Tell all clients of an `execution_state`."""
        self.clients.publish(status(state, {}))

    def announce_restart(self) -> None:
        """Tell of a requested restart as a kernel would. `restarting` would alarm front ends."""
        self.clients.publish(compose("shutdown_reply", {}, {"status": "ok", "restart": True}))
        self.announce("starting")
        self.announce("idle")

    def close(self) -> None:
        self.drop_requests()
        self.announce("dead")
        self.clients.close()


class Relays:
    """The relays of a session's kernels, each made on first use."""

    def __init__(self, background: Background) -> None:
        self._background = background
        self._relays: dict[str, Relay] = {}

    def of(self, kernel_id: str) -> Relay:
        if kernel_id not in self._relays:
            self._relays[kernel_id] = Relay(kernel_id, self._background)
        return self._relays[kernel_id]

    @property
    def has_connections(self) -> bool:
        return any(relay.clients.connections for relay in self._relays.values())

    @property
    def has_unread_messages(self) -> bool:
        """Whether a client that has left would find messages waiting if it came back."""
        return any(relay.clients.has_unread_messages for relay in self._relays.values())

    @property
    def clients(self) -> list[Clients]:
        return [relay.clients for relay in self._relays.values()]

    def deliver(self, unread: Iterable[UnreadMessage]) -> None:
        """Put the messages that another node could not deliver into their clients' mailboxes."""
        for kernel_id, client, channel, kind, message_id, parts in unread:
            self.of(kernel_id).clients.mailbox(client).put(OutboundMessage(channel, kind, message_id, parts))

    def close(self, kernel_id: str) -> None:
        if relay := self._relays.pop(kernel_id, None):
            relay.close()
