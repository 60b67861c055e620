"""One run of a kernel: its process, its sockets and its output."""

import asyncio
import errno
import os
import signal
import socket
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from string import Template
from typing import Any

from .. import inband
from . import messages
from .base import WORKSPACE, CallError, spawn, wait_for_event
from .connection_file import ConnectionFile, new_key
from .jobs import Services
from .kernel_stdout import KernelStdout
from .messages import Message
from .output import OutputPipe, TextMerger
from .processes import kill_process_tree
from .shell_socket import ShellSocket
from .user import as_user
from .zmtp import Socket

_LAUNCHER = "/opt/cellblock/launch.py"
_MAX_UNSENT_BYTES = 8 << 20
_REMEMBERED_REQUESTS = 256
_START_UP_OUTPUT = 4000
_IOPUB_RETRY_S = 0.2
_TEXT_KINDS: dict[int, str] = {
    inband.PacketKind.RAW: "stdout",
    inband.PacketKind.STDOUT: "stdout",
    inband.PacketKind.STDERR: "stderr",
}


def _new_marker() -> bytes:
    """Return a random marker for in-band packets.

    It starts with 0xFF, which occurs in no UTF-8 text, so ordinary output is never held back as a possible
    marker.
    """
    return b"\xff" + os.urandom(7)


def _stdin(is_builtin: bool, print_buffer: int) -> tuple[int, socket.socket | None]:
    """Return a kernel's stdin and, for a built-in kernel, our end of it.

    That is its shell socket, on which its print buffer's descriptor comes first.
    """
    if not is_builtin:
        return os.open(os.devnull, os.O_RDONLY), None
    kernel_end, supervisor_end = socket.socketpair()
    socket.send_fds(supervisor_end, [b"."], [print_buffer])
    return kernel_end.detach(), supervisor_end


def _working_folder(folder: str) -> str:
    """Create a kernel's working folder if need be, check that the user can enter it, and return it."""
    try:
        with as_user():
            os.makedirs(folder, exist_ok=True)
            if not os.access(folder, os.X_OK, effective_ids=True):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        path = folder.removeprefix(f"{WORKSPACE}/")[:200]
        raise CallError("unusable_folder", f"Its cwd {path!r} cannot be used: {error.strerror}.") from None
    return folder


class KernelProcess:
    """A kernel's process, whose messages and output are written to the journal."""

    def __init__(
        self,
        services: Services,
        kernel_id: str,
        spec: Mapping[str, Any],
        on_message: Callable[[str, Message], None],
    ) -> None:
        """Start the process. Raise `CallError` for an unusable cwd, and else whatever `Popen` raises."""
        self._services, self.kernel_id, self._spec = services, kernel_id, spec
        self.is_builtin = _LAUNCHER in spec["argv"]
        """Whether it is a built-in kernel, which answers the supervisor's own control requests."""
        self._on_message = on_message
        cwd = _working_folder(services.launcher.folder(spec.get("cwd")))
        self._connection = ConnectionFile(spec["transport"])
        self._sockets: dict[str, Socket] = {}
        self._request_headers: OrderedDict[str, bytes] = OrderedDict()
        self._pending_replies: dict[str, asyncio.Future[Message]] = {}
        self._iopub_is_live = asyncio.Event()
        self._text = TextMerger(self._emit_text)
        self._assembler = messages.Assembler()
        self.is_ready = False
        self.is_stopping = False
        self.running_cell = ""
        """The id of the request that untagged output is attributed to."""
        self.start_up_output = ""

        marker = _new_marker()
        self._stdout = KernelStdout(marker, self._on_packet, self._wait_for_room)
        self._stderr = OutputPipe(
            lambda data: self._text.add("stderr", self.running_cell, data), self._wait_for_room
        )
        env = {k: Template(v).safe_substitute(services.launcher.environment) for k, v in spec["env"].items()}
        stdin, self._shell_end = _stdin(self.is_builtin, self._stdout.buffer_descriptor)
        try:
            self.child = services.launcher.start(
                [argument.replace("{connection_file}", self._connection.path) for argument in spec["argv"]],
                {**env, inband.MARKER_VARIABLE: marker.hex()},
                cwd,
                (stdin, self._stdout.writing, self._stderr.writing),
            )
        except BaseException:
            self._stdout.close_buffer()
            raise

    async def _wait_for_room(self) -> None:
        await self._services.journal.wait_for_room(lambda: self.is_stopping or not self.is_ready)

    async def connect(self) -> None:
        """Connect to the kernel, and wait until it answers and its output is known to arrive."""
        for name in ("shell", "control", "stdin", "iopub"):
            if name == "shell" and self._shell_end:
                self._sockets[name] = await ShellSocket.from_socket(self._shell_end)
            else:
                self._sockets[name] = await Socket.connect(
                    self._connection.address(name), subscriber=name == "iopub"
                )
            spawn(self._receive_loop(name, self._sockets[name]))
        await self.send_request("shell", "kernel_info_request", {})
        while not await wait_for_event(self._iopub_is_live, _IOPUB_RETRY_S):
            await self.send_request("shell", "kernel_info_request", {})
        self.drain()
        self.is_ready = True

    def send(self, channel: str, parts: Sequence[bytes]) -> None:
        """Sign and send a message, remembering its header as the parent of later output."""
        self._request_headers[messages.request_id(parts[0])] = parts[0]
        if self.running_cell in self._request_headers:
            self._request_headers.move_to_end(self.running_cell)
        if len(self._request_headers) > _REMEMBERED_REQUESTS:
            self._request_headers.popitem(last=False)
        self._sockets[channel].send(messages.to_wire(parts, self._connection.key.encode()))

    def forward(self, channel: str, parts: Sequence[bytes]) -> None:
        """Send a client's message, which unlike a cell may be sent while the kernel is busy."""
        if self._sockets[channel].unsent_bytes > _MAX_UNSENT_BYTES:
            raise CallError("kernel_busy", "It has too many messages waiting.")
        self.send(channel, parts)

    async def send_request(self, channel: str, message_type: str, content: Mapping[str, object]) -> Message:
        """Send a request of the supervisor's own and return the reply, which stays out of the journal."""
        parts = messages.compose(message_type, content)
        pending = messages.request_id(parts[0])
        self._pending_replies[pending] = asyncio.get_running_loop().create_future()
        try:
            self.send(channel, parts)
            return await self._pending_replies[pending]
        finally:
            del self._pending_replies[pending]

    async def reinitialize(self, env: Mapping[str, str], *, reseed: bool, is_unused: bool) -> None:
        """Give a cloned kernel a new signing key and environment and, if it is unused, a new marker.

        A used kernel cannot change its marker: it may have children that write it.
        """
        key, marker = new_key(), _new_marker() if is_unused else b""
        own_env = {name: value for name, value in env.items() if name not in self._spec["env"]}
        changes = {"key": key, "marker": marker.hex(), "env": own_env, "reseed": reseed}
        await self.send_request("control", "renew_request", changes)
        self._connection.change_key(key)
        if marker:
            self.drain()
            self._stdout.splitter = inband.Splitter(marker)

    def interrupt(self) -> None:
        if self._spec["interrupt_mode"] == "message":
            self.send("control", messages.compose("interrupt_request", {}))
        else:
            self.child.signal_group(signal.SIGINT)

    def kill(self) -> None:
        kill_process_tree(self.child.pid)

    def drain(self) -> None:
        """Read what the output pipes hold now, and write it to the journal."""
        self._stdout.drain()
        self._stderr.drain()
        self._text.flush()

    def end_cell_output(self) -> None:
        """Flush the running cell's last output. Call it when all of the cell's stdout has been read."""
        self._stderr.drain()
        self._text.finish(self.running_cell)
        self.running_cell = ""

    def clean_up(self) -> None:
        """Kill the process tree, flush its output, and remove its sockets and connection file."""
        self.kill()
        self.drain()
        self._stdout.close_buffer()
        self._text.add("stdout", self.running_cell, self._stdout.splitter.rest())
        self.end_cell_output()
        for connection in self._sockets.values():
            connection.close()
        self._connection.remove()

    async def _receive_loop(self, channel: str, connection: Socket) -> None:
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                frames, size = await connection.receive()
                await (
                    self._wait_for_room()
                    if channel == "iopub"
                    else self._services.journal.wait_for_room(lambda: True)
                )
                # What the code printed before it asked for input, or replied, comes first.
                self._stdout.drain()
                self._receive(channel, messages.from_wire(frames, size))

    def _on_packet(self, packet: inband.Packet) -> None:
        kind, tag, payload = packet
        if stream := _TEXT_KINDS.get(kind):
            self._text.add(stream, tag.decode(errors="replace") or self.running_cell, payload)
        elif kind == inband.PacketKind.MESSAGE_END:
            channel = "shell" if tag.startswith(inband.REPLY_TAG) else "iopub"
            self._receive(channel, self._assembler.finish(tag, payload))
        else:
            self._assembler.add(tag, payload)

    def _receive(self, channel: str, message: Message | None) -> None:
        """Route a kernel's message: to a pending `send_request`, into merged text, or to the journal."""
        if message is None:
            return
        if channel == "iopub" and message.parent_id in self._request_headers:
            self._iopub_is_live.set()
        if channel != "iopub" and (pending := self._pending_replies.get(message.parent_id)):
            if not pending.done():
                pending.set_result(message)
        elif message.type == "stream" and not message.dropped_bytes:
            content = message.content
            stream = "stderr" if content.get("name") == "stderr" else "stdout"
            self._text.add(stream, message.parent_id, str(content.get("text", "")).encode(errors="replace"))
        elif self.is_ready:
            if message.type == "error":
                self._stderr.drain()
            self._text.flush()
            self._on_message(channel, message)
            # Someone waits for these. A cell's reply can go with its `job_ended` entry.
            is_awaited = channel != "iopub" and message.type != "execute_reply"
            self._publish(channel, message.parts, message.dropped_bytes, now=is_awaited)

    def _emit_text(self, stream: str, owner: str, text: str) -> None:
        if self.is_ready:
            parent = self._request_headers.get(owner, b"{}")
            self._publish("iopub", messages.compose("stream", {"name": stream, "text": text}, parent))
        else:
            self.start_up_output = (self.start_up_output + text)[-_START_UP_OUTPUT:]

    def _publish(
        self, channel: str, parts: Sequence[bytes], dropped_bytes: int = 0, *, now: bool = False
    ) -> None:
        fields = {"type": "message", "kernel": self.kernel_id, "channel": channel}
        self._services.journal.append({**fields, "dropped_bytes": dropped_bytes}, parts, now=now)
