"""Turns gVisor's points into events: processes started, files opened and connections attempted. No I/O."""

import os
import socket
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from interpreter.sandbox.runsc.trace.image_paths import Place
from interpreter.sandbox.runsc.trace.points import EXEC_NUMBERS, OPEN_NUMBERS, Point

Event = dict[str, Any]
SUPERVISOR_PID = 1
_MAX_PATH_BYTES, _MAX_ARGV_BYTES, _MAX_ARGUMENTS = 1024, 2048, 100
_CURRENT_FOLDER = -100
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_HARMLESS = frozenset(f"/dev/{name}" for name in ("null", "zero", "random", "urandom"))
_FORK_TO_EXEC_S, _EXEC_S = 3, 3
# Far above any session's limit on processes, so only a Sentry that lies can reach it.
_MAX_TRACKED = 10_000


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _absolute(call: Any) -> str:
    folder = call.context.cwd if call.fd == _CURRENT_FOLDER or not call.fd_path else call.fd_path
    return _text(os.path.join(folder, call.pathname))


def _event(kind: str, context: Any, **fields: Any) -> Event:
    event = {"type": kind, "time": min(max(context.time_ns, 0) / 1e9, 10**11), "pid": context.pid, **fields}
    if len(event.get("path") or "") > _MAX_PATH_BYTES:
        event |= {"path": event["path"][:_MAX_PATH_BYTES], "caveat": event.get("caveat") or "truncated"}
    return event


def _argv(arguments: Sequence[bytes]) -> Event:
    kept, room = [], _MAX_ARGV_BYTES
    for argument in arguments[:_MAX_ARGUMENTS]:
        if room > 0:
            kept.append(_text(argument[:room])[:room])
        room -= len(argument)
    return {"argv": kept, **({"caveat": "truncated"} if room < 0 or len(kept) < len(arguments) else {})}


def _address(raw: bytes) -> Event | None:
    """Read a `sockaddr`. Return None for one that only undoes a connection, or talks to gVisor itself."""
    family, port = struct.unpack("=H", raw[:2].ljust(2, b"\0"))[0], int.from_bytes(raw[2:4])
    if family == socket.AF_INET and len(raw) >= 8:
        return {"address": socket.inet_ntop(family, raw[4:8]), "port": port}
    if family == socket.AF_INET6 and len(raw) >= 24:
        return {"address": socket.inet_ntop(family, raw[8:24]), "port": port}
    if family == socket.AF_UNIX:
        name = raw[2:110]
        return {"path": _text(name.partition(b"\0")[0] or b"@" + name[1:].rstrip(b"\0"))}
    return None if raw and family in (socket.AF_UNSPEC, socket.AF_NETLINK) else {"caveat": "unreadable"}


@dataclass
class _Call:
    """A thread's latest call, as far as its points have come."""

    raw: Any
    arguments: Any = None
    has_succeeded: bool = False


class EventMaker:
    """Follows the points of one sandbox. What the supervisor itself does gives no events."""

    def __init__(self, locate: Callable[[str], Place], emit: Callable[[Event], None]) -> None:
        self._locate, self._emit = locate, emit
        self._opens: dict[int, _Call] = {}
        self._execs: dict[int, _Call] = {}
        self._forks: dict[int, Event] = {}
        """The processes that have not yet run a program. Most do at once, and then get one event for both."""
        self._supervisors_forks: set[int] = set()

    def take(self, point: Point) -> None:
        message = point.message
        match point.name:
            case "RawCall" if message.sysno in EXEC_NUMBERS:
                self._on_raw_exec(message)
            case "ExecCall" if call := self._execs.get(message.context.tid):
                call.arguments = message
            case "Exec":
                self._execs.pop(message.context.tid, None)
                self._started(message.context, path=_text(message.path) or None, **_argv(message.argv))
            case "Clone" if message.child_pid != message.context.pid:
                self._on_fork(message)
            case "TaskExit":
                self._on_exit(message.context)
            case _ if message.context.pid == SUPERVISOR_PID or message.context.pid in self._supervisors_forks:
                pass
            case "RawCall" if message.sysno in OPEN_NUMBERS:
                self._on_raw_open(message)
            case "OpenCall" if call := self._opens.get(message.context.tid):
                self._on_open(call, message)
            case "ConnectCall" if address := _address(message.address):
                self._emit(_event("connection_attempted", message.context, **address))
        if (
            len(self._opens) + len(self._execs) + len(self._forks) + len(self._supervisors_forks)
            > _MAX_TRACKED
        ):
            self.settle(float("inf"))
            self._opens.clear()
            self._supervisors_forks.clear()

    def settle(self, now: float, *, all_forks: bool = False) -> None:
        """Give the events that have waited long enough for a point that would complete them."""
        for tid in [
            tid for tid, call in self._execs.items() if now - call.raw.context.time_ns / 1e9 > _EXEC_S
        ]:
            self._settle_exec(tid)
        for pid in [
            p for p, fork in self._forks.items() if all_forks or now - fork["time"] > _FORK_TO_EXEC_S
        ]:
            self._settle_fork(pid)

    # Processes

    def _on_fork(self, clone: Any) -> None:
        parent, child = clone.context.pid, clone.child_pid
        self._settle_fork(child)
        self._supervisors_forks.discard(child)
        if parent == SUPERVISOR_PID or parent in self._supervisors_forks:
            self._supervisors_forks.add(child)
        fork = _event("process_started", clone.context, parent_pid=parent, caveat="forked")
        self._forks[child] = fork | {"pid": child}

    def _settle_fork(self, pid: int) -> None:
        if (fork := self._forks.pop(pid, None)) and pid not in self._supervisors_forks:
            self._emit(fork)

    def _started(self, context: Any, **fields: Any) -> None:
        self._supervisors_forks.discard(context.pid)
        fork = self._forks.pop(context.pid, {})
        self._emit(_event("process_started", context, parent_pid=fork.get("parent_pid"), **fields))

    def _on_raw_exec(self, raw: Any) -> None:
        if not raw.HasField("exit"):
            self._supervisors_forks.discard(raw.context.pid)
            self._settle_exec(raw.context.tid)
            self._execs[raw.context.tid] = _Call(raw)
        elif raw.exit.errno:
            self._execs.pop(raw.context.tid, None)

    def _settle_exec(self, tid: int) -> None:
        """Report a call that gVisor has not said the end of, unless it can only have failed.

        A current gVisor says nothing of a failure, nor of a success that it cannot put in UTF-8.
        """
        if (call := self._execs.pop(tid, None)) is None:
            return
        if call.arguments is None:
            self._started(call.raw.context, caveat="unreadable")
        elif (place := self._locate(_absolute(call.arguments))).kind != "missing":
            fields = _argv(call.arguments.argv) | {"caveat": "unconfirmed"}
            self._started(call.raw.context, path=place.path, **fields)

    def _on_exit(self, context: Any) -> None:
        self._opens.pop(context.tid, None)
        self._settle_exec(context.tid)
        self._settle_fork(context.tid)
        self._supervisors_forks.discard(context.tid)

    # Files

    def _on_raw_open(self, raw: Any) -> None:
        if not raw.HasField("exit"):
            self._opens[raw.context.tid] = _Call(raw)
        elif (call := self._opens.get(raw.context.tid)) and not raw.exit.errno:
            call.has_succeeded = True
            if call.arguments is None:
                self._emit(_event("file_opened", raw.context, caveat="unreadable"))
            else:
                self._opened(call.arguments, _absolute(call.arguments))

    def _on_open(self, call: _Call, message: Any) -> None:
        """Take the name at the call's start, and again at its end: another thread can change it."""
        if not message.HasField("exit"):
            call.arguments = message
        elif call.has_succeeded and call.arguments is None:
            self._opened(message, _text(message.pathname))
        elif call.has_succeeded and call.arguments.pathname != message.pathname:
            self._opened(message, _text(message.pathname), caveat="changed")

    def _opened(self, call: Any, path: str, **caveat: str) -> None:
        access = "write" if call.flags & _WRITES else "list" if call.flags & os.O_DIRECTORY else "read"
        place = self._locate(path) if path.startswith("/") else Place("outside", path)
        # Only root can write in the image, or find a file where the image has none.
        if caveat or ((access == "write" or place.kind != "image") and place.path not in _HARMLESS):
            self._emit(_event("file_opened", call.context, path=place.path, access=access, **caveat))
