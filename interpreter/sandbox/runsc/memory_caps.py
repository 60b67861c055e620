"""Room in sandboxes' memory caps for checkpoints. The host charges a file on a tmpfs to its writer."""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from interpreter.sandbox.runsc.folder import SandboxFolder


class MemoryCaps:
    """Keeps each sandbox's cap at its own share, plus the checkpoints that it has written or is writing.

    Every method blocks.
    """

    def __init__(self, sandboxes: Path, staged_bytes: Callable[[str], int]) -> None:
        """`staged_bytes` gives the size of the checkpoints that a sandbox has written."""
        self._sandboxes, self._staged_bytes = sandboxes, staged_bytes
        self._writers: set[str] = set()
        self._too_high: set[str] = set()
        # Else a cap that was worked out before a checkpoint began could be set after.
        self._lock = threading.Lock()

    def begin_checkpoint(self, sandbox_id: str) -> None:
        """Make room for a whole copy of the sandbox. Raise `OSError` if that fails."""
        self._writers.add(sandbox_id)
        self.apply(sandbox_id)

    def end_checkpoint(self, sandbox_id: str) -> None:
        self._writers.discard(sandbox_id)
        self.lower(sandbox_id)

    def lower(self, sandbox_id: str) -> None:
        """Take back the room that is no longer needed. If it is still in use, leave that to `retry`."""
        # The sandbox may be on its way out.
        with suppress(OSError):
            self.apply(sandbox_id)

    def retry(self, sandbox_id: str) -> None:
        """Try again to lower a cap that had to stay high, as while a discarded checkpoint was still open."""
        if sandbox_id in self._too_high:
            self.lower(sandbox_id)

    def forget(self, sandbox_id: str) -> None:
        self._too_high.discard(sandbox_id)

    def apply(self, sandbox_id: str) -> None:
        """Set the cap that a sandbox should have now. Raise `OSError` if that fails."""
        with self._lock:
            self._too_high.discard(sandbox_id)
            metadata = SandboxFolder(self._sandboxes / sandbox_id).read_metadata()
            if metadata and metadata.cgroup:
                copies = 2 if sandbox_id in self._writers else 1
                size = metadata.caps.memory_bytes * copies + self._staged_bytes(sandbox_id)
                if not metadata.cgroup.set_memory_cap(size):
                    self._too_high.add(sandbox_id)
