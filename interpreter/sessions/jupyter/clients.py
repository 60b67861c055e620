"""A kernel's Jupyter clients, present or expected back, each known by the session_id that it gave."""

from interpreter.common import limits
from interpreter.errors import RequestError
from interpreter.sessions.jupyter.mailbox import Mailbox
from interpreter.sessions.jupyter.outbound_messages import (
    OutboundMessage,
    compose,
    error_content,
    reply_to,
    status,
)
from interpreter.sessions.messages import Json, Message
from interpreter.store.rows import UnreadMessage


class Clients:
    """The mailboxes of a kernel's clients."""

    def __init__(self, kernel_id: str) -> None:
        self._kernel_id = kernel_id
        self._mailboxes: dict[str, Mailbox] = {}
        self.open_sockets = 0
        """The connections that may still send a request, even if they no longer read a mailbox."""

    def __bool__(self) -> bool:
        return bool(self._mailboxes)

    @property
    def connections(self) -> int:
        return sum(mailbox.reader is not None for mailbox in self._mailboxes.values())

    @property
    def has_unread_messages(self) -> bool:
        return not all(mailbox.is_empty for mailbox in self._mailboxes.values())

    def mailbox(self, client: str) -> Mailbox:
        if client not in self._mailboxes or self._mailboxes[client].is_closed:
            self._mailboxes[client] = Mailbox(self._kernel_id)
        return self._mailboxes[client]

    def leave(self, client: str, *, may_return: bool) -> None:
        """Note that a client has disconnected. The mailboxes of the last few that may return are kept."""
        if (mailbox := self._mailboxes.pop(client, None)) and may_return:
            self._mailboxes[client] = mailbox
        departed = [name for name, mailbox in self._mailboxes.items() if mailbox.reader is None]
        for name in departed[: -limits.KEPT_MAILBOXES]:
            del self._mailboxes[name]

    def send(self, client: str, channel: str, message: Message) -> None:
        if mailbox := self._mailboxes.get(client):
            mailbox.put(OutboundMessage.of(self._kernel_id, channel, message))

    def publish(self, message: Message) -> None:
        if self._mailboxes:
            outbound = OutboundMessage.of(self._kernel_id, "iopub", message)
            for mailbox in self._mailboxes.values():
                mailbox.put(outbound)

    def answer(self, client: str, channel: str, request: Json, content: Json) -> None:
        """Reply to a request as the kernel would have."""
        self.send(client, "iopub", status("busy", request))
        self.send(client, channel, reply_to(request, content))
        self.send(client, "iopub", status("idle", request))

    def refuse(self, client: str, channel: str, request: Json, refusal: RequestError) -> None:
        """Answer a request with an error, so that the client does not wait for the kernel."""
        error = error_content(refusal.code, refusal.message)
        self.send(client, "iopub", status("busy", request))
        self.send(client, "iopub", compose("error", request, error))
        if request["msg_type"].endswith("_request") and channel in ("shell", "control"):
            count = {"execution_count": None} if request["msg_type"] == "execute_request" else {}
            self.send(client, channel, reply_to(request, {"status": "error", **count, **error}))
        self.send(client, "iopub", status("idle", request))

    def disconnect_all(self) -> None:
        """Have every connection close. The mailboxes stay, for the clients to come back to."""
        for mailbox in self._mailboxes.values():
            mailbox.set_reader(None)

    def unread(self) -> list[UnreadMessage]:
        return [
            UnreadMessage(self._kernel_id, client, message.channel, message.type, message.id, message.parts)
            for client, mailbox in self._mailboxes.items()
            for message in mailbox.unread
        ]

    def close(self) -> None:
        for mailbox in self._mailboxes.values():
            mailbox.close()
