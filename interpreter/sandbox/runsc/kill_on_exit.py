"""A way to have the host's kernel kill another process when this one ends, however it ends."""

import fcntl
import os
import signal


class KillOnExit:
    """A guard that kills a process when this one exits.

    It is a pipe that is never used. When either end closes, the other signals its owner: here, with SIGKILL.
    """

    def __init__(self, pid: int) -> None:
        self._ends = os.pipe()
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETOWN, pid)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def release(self) -> None:
        """Disarm the guard, leaving the process alive."""
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETFL, 0)
        for end in self._ends:
            os.close(end)
