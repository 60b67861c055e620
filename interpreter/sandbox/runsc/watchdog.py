"""A process that pauses a node's sandboxes when its lease runs out, as a stopped or dead server could not.

The deadline is in a file beside the sandboxes' folder, so that a restarted server can put it off in time.
"""

import fcntl
import os
import select
import signal
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from interpreter.sandbox.runsc.folder import SandboxFolder

_FORMAT = 1
_CONTENTS = struct.Struct("=Hqd")  # format, the server's process id, the deadline
# Past the deadline, a sandbox that was starting may come up late.
_REPEAT_S = 0.25


def _deadline_file(sandboxes: Path) -> Path:
    return sandboxes.with_name("lease-deadline")


def signal_all(sandboxes: Path, number: int, is_wanted: Callable[[], bool] = lambda: True) -> None:
    """Signal every sandbox's Sentry. The lock keeps a late pause from undoing a thaw. Blocking."""
    with _deadline_file(sandboxes).open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for path in sandboxes.iterdir() if is_wanted() else ():
            SandboxFolder(path).signal_sentry(number)


class Watchdog:
    """The server's handle on the process."""

    def __init__(self, sandboxes: Path) -> None:
        self._sandboxes = sandboxes
        self._descriptor = os.open(_deadline_file(sandboxes), os.O_WRONLY | os.O_CREAT, 0o600)
        self._process: subprocess.Popen[bytes] | None = None

    def set_deadline(self, deadline: float) -> None:
        os.pwrite(self._descriptor, _CONTENTS.pack(_FORMAT, os.getpid(), deadline), 0)
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, self._sandboxes, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )


def _watch(sandboxes: Path, server: int) -> None:
    """Run until the server has ended, and either its sandboxes are paused or another server has them."""

    def read() -> tuple[int, float]:
        _, writer, deadline = _CONTENTS.unpack(_deadline_file(sandboxes).read_bytes())
        return writer, deadline - time.clock_gettime(time.CLOCK_BOOTTIME)

    is_orphan = False
    while True:
        writer, left_s = read()
        if left_s <= 0:
            signal_all(sandboxes, signal.SIGSTOP, lambda: read()[1] <= 0)
        if is_orphan and (left_s <= 0 or writer != server or not any(sandboxes.iterdir())):
            return
        # The sleep's own clock stands still while the machine is suspended.
        pause_s = min(left_s, 1) if left_s > 0 else _REPEAT_S
        is_orphan |= bool(select.select([] if is_orphan else [sys.stdin], [], [], pause_s)[0])


if __name__ == "__main__":
    _watch(Path(sys.argv[1]), int(sys.argv[2]))
