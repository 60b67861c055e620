"""The trace points that are asked of gVisor, and the decoding of what it sends for them.

gVisor silently leaves out a point that has a string which is not UTF-8, and code chooses those strings. So
each system call is also traced raw, with numbers only, and what is missing between the raw points shows.
"""

import os
import struct
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

HANDSHAKE = b"\x08\x01"
"""The version of the protocol that we speak, which is 1."""

# name: number, for the calls that each machine has
_OPENS = {"x86_64": {"open": 2, "creat": 85, "openat": 257}, "aarch64": {"openat": 56}}[os.uname().machine]
_EXECS = {"x86_64": {"execve": 59, "execveat": 322}, "aarch64": {"execve": 221, "execveat": 281}}[
    os.uname().machine
]
OPEN_NUMBERS, EXEC_NUMBERS = frozenset(_OPENS.values()), frozenset(_EXECS.values())
_WHO = ["time", "thread_id", "group_id"]
# The header's size, the message's type, and how many points have been dropped.
_HEADER = struct.Struct("<HHI")

# The fields that we read of gVisor's messages, with their numbers. Text is read as bytes, which cannot fail.
_CALL = {"context": (1, "Context"), "exit": (2, "Exit"), "sysno": (3, "uint64")}
_AT_PATH = {**_CALL, "fd": (4, "int64"), "fd_path": (5, "bytes"), "pathname": (6, "bytes")}
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "Context": {"time_ns": (1, "int64"), "tid": (2, "int32"), "pid": (4, "int32"), "cwd": (8, "bytes")},
    "Exit": {"errno": (2, "int64")},
    "Clone": {"context": (1, "Context"), "child_pid": (4, "int32")},
    "Exec": {"context": (1, "Context"), "path": (2, "bytes"), "argv": (3, "bytes[]")},
    "TaskExit": {"context": (1, "Context")},
    "RawCall": {"context": (1, "Context"), "exit": (2, "Exit"), "sysno": (4, "uint64")},
    "OpenCall": {**_AT_PATH, "flags": (7, "uint32")},
    "ConnectCall": {**_CALL, "address": (6, "bytes")},
    "ExecCall": {**_AT_PATH, "argv": (7, "bytes[]")},
}
MESSAGE_TYPES = {
    2: "Clone",
    3: "Exec",
    5: "TaskExit",
    6: "RawCall",
    7: "OpenCall",
    10: "ConnectCall",
    11: "ExecCall",
}


def session_config(endpoint: str) -> dict[str, Any]:
    """Return the configuration of a trace session that sends to a socket."""

    def point(name: str, context: list[str] = _WHO, optional: list[str] | None = None) -> dict[str, Any]:
        return {"name": name, "context_fields": context, "optional_fields": optional or []}

    points = [
        point(name) for name in ("sentry/clone", "sentry/execve", "sentry/task_exit", "syscall/connect/enter")
    ]
    for name, number in (_OPENS | _EXECS).items():
        points += [point(f"syscall/sysno/{number}/{when}") for when in ("enter", "exit")]
        has_folder = name in ("openat", "execveat")
        points.append(point(f"syscall/{name}/enter", [*_WHO, "cwd"], ["fd_path"] * has_folder))
    points += [point(f"syscall/{name}/exit") for name in _OPENS]
    sink = {"endpoint": endpoint, "retries": 10**9, "backoff": "100us", "backoff_max": "5ms"}
    return {"name": "Default", "points": points, "sinks": [{"name": "remote", "config": sink}]}


def _build_classes() -> dict[str, Any]:
    file, kinds = (
        descriptor_pb2.FileDescriptorProto(name="trace.proto", syntax="proto3"),
        descriptor_pb2.FieldDescriptorProto,
    )
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            field = message.field.add(name=field_name, number=number)
            field.label = kinds.LABEL_REPEATED if kind.endswith("[]") else kinds.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.removesuffix('[]').upper()}")
    types = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString()).message_types_by_name
    return {name: message_factory.GetMessageClass(types[name]) for name in _MESSAGES}


CLASSES = _build_classes()


class Point(NamedTuple):
    """One message from gVisor."""

    name: str
    message: Any
    dropped_so_far: int


def decode(packet: bytes) -> Point | None:
    """Return a packet's point, or None if it is none that was asked for."""
    try:
        header_size, message_type, dropped = _HEADER.unpack_from(packet)
        name = MESSAGE_TYPES[message_type]
        return Point(name, CLASSES[name].FromString(packet[header_size:]), dropped)
    except (struct.error, KeyError, DecodeError):
        return None
