"""Stops an operation at a chosen point, or makes it fail. That is how a race test hits its race."""

import asyncio
from contextlib import asynccontextmanager

from tests.support.client import eventually

BACKEND_POINTS = {"start", "restore", "adopt", "remove", "checkpoint", "destroy", "discard", "collect"}
CALLS = {
    *("bind", "rebind", "warm_up", "is_quiet", "before_save", "pack", "unpack", "journal", "accept"),
    *("connect", "execute", "run_command", "stop", "answer", "feed", "signal", "forward", "variables"),
    *("start_kernel", "restart_kernel", "interrupt_kernel", "remove_kernel"),
    *("read_file", "write_file", "append_file", "move_file", "delete_file", "stat_file", "list_files"),
    *("make_folder", "resize", "note_baseline", "reset"),
}
# A kernel's process is starting; a job's code is about to run; its closing record is about to be written.
INNER_POINTS = {"kernel_launch", "job_start", "job_end"}
POINTS = BACKEND_POINTS | CALLS | INNER_POINTS


class Refusal(Exception):
    """A supervisor's refusal of a call. The host gets the code and the message."""

    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


class Hold:
    """Catches the next operation that comes to its point, and no later one."""

    def __init__(self, point, is_after=False, when=None):
        self.point, self.is_after, self.when = point, is_after, when
        self.call = None
        """The caught operation's arguments, with its sandbox's id as `sandbox`."""
        self._is_released, self._error = asyncio.Event(), None

    @property
    def is_reached(self):
        return self.call is not None

    async def reached(self):
        await eventually(lambda: self.is_reached, every_s=0.001)

    async def reached_by(self, work):
        """Begin the work, and return its task once it is held."""
        task = asyncio.ensure_future(work)
        await eventually(lambda: self.is_reached or task.done(), every_s=0.001)
        assert self.is_reached, f"it ended before it came to {self.point}: {task.result()}"
        return task

    def release(self):
        self._is_released.set()

    def fail(self, error):
        """Let it go, to raise this: `SandboxError` in the backend, or `Refusal` in the supervisor."""
        self._error = error
        self.release()

    async def catch(self, call):
        self.call = call
        await self._is_released.wait()
        if self._error:
            raise self._error


class Holds:
    def __init__(self):
        self.all = []
        self.passed = []
        """Every point that was come to, in order, as its name and the call."""

    def add(self, point, after=False, when=lambda call: True):
        assert point in POINTS, f"there is no point {point!r}"
        self.all.append(Hold(point, after, when))
        return self.all[-1]

    @asynccontextmanager
    async def around(self, point, call):
        self.passed.append((point, call))
        await self._wait(point, False, call)
        yield
        await self._wait(point, True, call)

    async def _wait(self, point, is_after, call):
        for hold in self.all:
            if (hold.point, hold.is_after, hold.is_reached) == (point, is_after, False) and hold.when(call):
                await hold.catch(call)
                return
