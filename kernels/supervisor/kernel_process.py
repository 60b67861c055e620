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
from .base import WORKSPACE, Refusal, happens, spawn
from .connection_file import ConnectionFile, new_key
from .jobs import Services
from .messages import Message
from .output import OutputPipe, TextMerger
from .processes import kill_family
from .shell_line import ShellLine
from .user import as_user
from .zmtp import Socket

_LAUNCHER = "/opt/cellblock/launch.py"
_MAX_UNSENT_BYTES = 8 << 20
_REMEMBERED_REQUESTS = 256
_START_UP_OUTPUT = 4000
_IOPUB_RETRY_S = 0.2
_TEXT_KINDS: dict[int, str] = {
    inband.Kind.RAW: "stdout",
    inband.Kind.STDOUT: "stdout",
    inband.Kind.STDERR: "stderr",
}


def _new_marker() -> bytes:
    """0xFF occurs in no UTF-8 text, so ordinary output is never held back as a possible marker."""
    return b"\xff" + os.urandom(7)


def _stdin(has_hooks: bool) -> tuple[int, socket.socket | None]:
    """Our own kernels find their shell line there. The other end is the second value."""
    if not has_hooks:
        return os.open(os.devnull, os.O_RDONLY), None
    theirs, ours = socket.socketpair()
    return theirs.detach(), ours


def _working_folder(path: str) -> str:
    folder = os.path.join(WORKSPACE, path)
    try:
        with as_user():
            os.makedirs(folder, exist_ok=True)
            if not os.access(folder, os.X_OK, effective_ids=True):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        raise Refusal(
            "unusable_folder", f"Its cwd {path[:200]!r} cannot be used: {error.strerror}."
        ) from None
    return folder


class KernelProcess:
    def __init__(
        self,
        services: Services,
        kernel_id: str,
        spec: Mapping[str, Any],
        on_message: Callable[[str, Message], None],
    ) -> None:
        """Starts the process, or raises `Refusal` or `OSError`."""
        self._services, self.kernel_id, self._spec = services, kernel_id, spec
        self.has_hooks = _LAUNCHER in spec["argv"]
        """It is one of ours, and answers the supervisor's own questions."""
        self._on_message = on_message
        cwd = _working_folder(spec.get("cwd") or "")
        self._connection = ConnectionFile(spec["transport"])
        self._sockets: dict[str, Socket] = {}
        self._requests: OrderedDict[str, bytes] = OrderedDict()
        self._questions: dict[str, asyncio.Future[Message]] = {}
        self._iopub_is_live = asyncio.Event()
        self._text = TextMerger(self._emit_text)
        self._assembler = messages.Assembler()
        self.is_ready = False
        self.is_stopping = False
        self.running_cell = ""
        """The request that output with no owner of its own belongs to."""
        self.start_up_output = ""

        marker = _new_marker()
        self._splitter = inband.Splitter(marker)
        self._stdout = OutputPipe(self._on_stdout, self._room)
        self._stderr = OutputPipe(lambda data: self._text.add("stderr", self.running_cell, data), self._room)
        env = {k: Template(v).safe_substitute(services.launcher.environment) for k, v in spec["env"].items()}
        stdin, self._shell_end = _stdin(self.has_hooks)
        self.child = services.launcher.start(
            [argument.replace("{connection_file}", self._connection.path) for argument in spec["argv"]],
            {**env, inband.MARKER_VARIABLE: marker.hex()},
            cwd,
            (stdin, self._stdout.writing, self._stderr.writing),
        )

    async def _room(self) -> None:
        await self._services.journal.room(lambda: self.is_stopping or not self.is_ready)

    async def connect(self) -> None:
        """Return once the kernel answers and its output is known to arrive."""
        for name in ("shell", "control", "stdin", "iopub"):
            if name == "shell" and self._shell_end:
                self._sockets[name] = await ShellLine.over(self._shell_end)
            else:
                self._sockets[name] = await Socket.connect(
                    self._connection.address(name), subscriber=name == "iopub"
                )
            spawn(self._follow(name, self._sockets[name]))
        await self.ask("shell", "kernel_info_request", {})
        while not await happens(self._iopub_is_live, _IOPUB_RETRY_S):
            await self.ask("shell", "kernel_info_request", {})
        self.drain()
        self.is_ready = True

    def send(self, channel: str, parts: Sequence[bytes]) -> None:
        self._requests[messages.request_id(parts[0])] = parts[0]
        if self.running_cell in self._requests:
            self._requests.move_to_end(self.running_cell)
        if len(self._requests) > _REMEMBERED_REQUESTS:
            self._requests.popitem(last=False)
        self._sockets[channel].send(messages.to_wire(parts, self._connection.key.encode()))

    def forward(self, channel: str, parts: Sequence[bytes]) -> None:
        """A client's message, which unlike a cell may be sent while the kernel is busy."""
        if self._sockets[channel].unsent_bytes > _MAX_UNSENT_BYTES:
            raise Refusal("kernel_busy", "It has too many messages waiting.")
        self.send(channel, parts)

    async def ask(self, channel: str, message_type: str, content: Mapping[str, object]) -> Message:
        """A request of the supervisor's own, whose reply stays out of the journal."""
        parts = messages.compose(message_type, content)
        question = messages.request_id(parts[0])
        self._questions[question] = asyncio.get_running_loop().create_future()
        try:
            self.send(channel, parts)
            return await self._questions[question]
        finally:
            del self._questions[question]

    async def renew(self, env: Mapping[str, str], *, reseed: bool, is_unused: bool) -> None:
        """Only an unused kernel can change its marker: a used one may have children that write it."""
        key, marker = new_key(), _new_marker() if is_unused else b""
        own_env = {name: value for name, value in env.items() if name not in self._spec["env"]}
        changes = {"key": key, "marker": marker.hex(), "env": own_env, "reseed": reseed}
        await self.ask("control", "renew_request", changes)
        self._connection.change_key(key)
        if marker:
            self.drain()
            self._splitter = inband.Splitter(marker)

    def interrupt(self) -> None:
        if self._spec["interrupt_mode"] == "message":
            self.send("control", messages.compose("interrupt_request", {}))
        else:
            self.child.signal_group(signal.SIGINT)

    def kill(self) -> None:
        kill_family(self.child.pid)

    def drain(self) -> None:
        self._stdout.drain()
        self._stderr.drain()
        self._text.flush()

    def end_cell_output(self) -> None:
        """Call when all that the cell wrote to stdout has been read."""
        self._stderr.drain()
        self._text.finish(self.running_cell)
        self.running_cell = ""

    def clean_up(self) -> None:
        self.kill()
        self.drain()
        self._text.add("stdout", self.running_cell, self._splitter.rest())
        self.end_cell_output()
        for connection in self._sockets.values():
            connection.close()
        self._connection.remove()

    async def _follow(self, channel: str, connection: Socket) -> None:
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                frames, size = await connection.receive()
                await (self._room() if channel == "iopub" else self._services.journal.room(lambda: True))
                # What the code printed before it asked for input, or replied, comes first.
                self._stdout.drain()
                self._receive(channel, messages.from_wire(frames, size))

    def _on_stdout(self, data: bytes) -> None:
        for kind, tag, payload in self._splitter.split(data):
            if stream := _TEXT_KINDS.get(kind):
                self._text.add(stream, tag.decode(errors="replace") or self.running_cell, payload)
            elif kind == inband.Kind.MESSAGE_END:
                channel = "shell" if tag.startswith(inband.REPLY_TAG) else "iopub"
                self._receive(channel, self._assembler.finish(tag, payload))
            else:
                self._assembler.add(tag, payload)

    def _receive(self, channel: str, message: Message | None) -> None:
        if message is None:
            return
        if channel == "iopub" and message.parent_id in self._requests:
            self._iopub_is_live.set()
        if channel != "iopub" and (question := self._questions.get(message.parent_id)):
            if not question.done():
                question.set_result(message)
        elif message.type == "stream" and not message.dropped_bytes:
            content = message.content
            stream = "stderr" if content.get("name") == "stderr" else "stdout"
            self._text.add(stream, message.parent_id, str(content.get("text", "")).encode(errors="replace"))
        elif self.is_ready:
            if message.type == "error":
                self._stderr.drain()
            self._text.flush()
            self._on_message(channel, message)
            # Someone waits for these. A cell's reply can go with its closing record.
            is_awaited = channel != "iopub" and message.type != "execute_reply"
            self._publish(channel, message.parts, message.dropped_bytes, now=is_awaited)

    def _emit_text(self, stream: str, owner: str, text: str) -> None:
        if self.is_ready:
            parent = self._requests.get(owner, b"{}")
            self._publish("iopub", messages.compose("stream", {"name": stream, "text": text}, parent))
        else:
            self.start_up_output = (self.start_up_output + text)[-_START_UP_OUTPUT:]

    def _publish(
        self, channel: str, parts: Sequence[bytes], dropped_bytes: int = 0, *, now: bool = False
    ) -> None:
        fields = {"type": "message", "kernel": self.kernel_id, "channel": channel}
        self._services.journal.append({**fields, "dropped_bytes": dropped_bytes}, parts, now=now)
