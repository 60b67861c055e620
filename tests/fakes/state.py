"""All that a fake sandbox holds. It is plain data, so a checkpoint is a deep copy."""

import json
import time
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime

from interpreter.kernels.link.records import encode_record
from tests.fakes.files import Files

KILLED = -9


@dataclass
class Kernel:
    id: str
    language: str
    is_alive: bool = False
    has_state: bool = False
    ignores_interrupts: bool = False
    count: int = 0
    variables: dict = field(default_factory=dict)
    cell: object = None
    """The one that is running."""


class State:
    def __init__(self):
        self.session = None
        self.env = {}
        self.grace_s = 0
        self.budget = None
        self.files = Files()
        self.kernels = {}
        self.jobs = {}
        self.ended_jobs = set()
        self.journal = bytearray()
        self.acknowledged = 0
        self.lag_s = 0.0
        """How long it has spent as a checkpoint, where its time stands still."""

    def now(self):
        return time.monotonic() - self.lag_s

    def append(self, kind, parts=(), **fields):
        self.journal += encode_record({"type": kind, **fields}, parts)

    def publish(self, kernel, parent, kind, content, channel="iopub"):
        """Add a kernel's Jupyter message to the journal."""
        header = {
            "msg_id": uuid.uuid4().hex,
            "msg_type": kind,
            "session": "kernel",
            "username": "",
            "date": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "version": "5.3",
        }
        parts = [json.dumps(header).encode(), parent, b"{}", json.dumps(content).encode()]
        self.append("message", parts, kernel=kernel.id, channel=channel, dropped_bytes=0)

    def end_kernel(self, kernel, exit_code=KILLED, *, was_asked=False):
        """End a kernel's process, and with it the cell that it is running."""
        if not kernel.is_alive:
            return
        is_unseen = kernel.cell is None and not was_asked
        self.append(
            "kernel_exited",
            kernel=kernel.id,
            exit_code=exit_code,
            overrun=None,
            is_unreported_loss=is_unseen and kernel.has_state,
            is_unexpected=is_unseen,
        )
        if kernel.cell:
            kernel.cell.finish(exit_code=exit_code, was_forced=kernel.cell.was_forced)
        kernel.is_alive = kernel.has_state = kernel.ignores_interrupts = False
        kernel.count, kernel.variables = 0, {}
