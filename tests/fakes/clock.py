"""A clock that a test can move. Left alone, it runs as the real one does."""

import asyncio
import time
from contextlib import contextmanager

import pytest
import time_machine

from interpreter.policy.rate_limiter import RateLimiter

_SHORTEST_STEP_S = 0.05
_STEP_GROWTH = 0.05
# Bytes on a loopback socket show in the turn after they were sent.
_QUIET_TURNS = 3


class Clock:
    def __init__(self, loop, traveller):
        self._loop, self._traveller = loop, traveller
        self._real_monotonic, self._real_run_in_executor = time.monotonic, loop.run_in_executor
        self._ahead_s = 0.0
        self._stopped_at = None
        self._in_threads = set()

    def monotonic(self):
        return (self._stopped_at or self._real_monotonic()) + self._ahead_s

    def run_in_executor(self, *arguments):
        work = self._real_run_in_executor(*arguments)
        self._in_threads.add(work)
        work.add_done_callback(self._in_threads.discard)
        return work

    async def settle(self):
        """Wait until every task is waiting for a timer, a hold or the test.

        A request that was begun with `create_task` has by then gone as far as it can.
        """
        quiet_turns = 0
        while quiet_turns < _QUIET_TURNS:
            if self._in_threads:
                await asyncio.wait(self._in_threads)
                quiet_turns = 0
            await asyncio.sleep(0)
            # asyncio has no public way to ask whether anything else is ready to run.
            quiet_turns = 0 if self._loop._ready or self._in_threads else quiet_turns + 1

    async def advance(self, seconds):
        """Move the date, the monotonic clock and asyncio's timers on together.

        It goes in steps, and lets all settle between them: after one leap, a call would time out in the turn
        in which it was made. A timer fires late by at most a twentieth of the time passed so far.
        """
        passed_s = 0.0
        with self._stopped():
            await self.settle()
            while passed_s < seconds:
                step_s = min(max(_SHORTEST_STEP_S, passed_s * _STEP_GROWTH), seconds - passed_s + 1e-6)
                self.leap(step_s)
                passed_s += step_s
                await self.settle()

    @contextmanager
    def _stopped(self):
        """Keep real time from passing, so that a busy host or a slow disk makes nothing look slow."""
        self._stopped_at = self._real_monotonic()
        self._traveller.move_to(time.time(), tick=False)
        try:
            yield
        finally:
            self._ahead_s -= self._real_monotonic() - self._stopped_at
            self._stopped_at = None
            self._traveller.move_to(time.time(), tick=True)
            # It starts to tick when it is first read.
            time.time()

    def leap(self, seconds):
        """Move on at once, with nothing run in between, as for a server that is down or stalled."""
        self._ahead_s += seconds
        self._traveller.shift(seconds)


@contextmanager
def movable_clock():
    """Take over this process's clocks. `time.perf_counter` stays real, for the tests' own time limits."""
    loop = asyncio.get_running_loop()
    with time_machine.travel(time.time()) as traveller, pytest.MonkeyPatch.context() as patch:
        # It starts to tick when it is first read.
        time.time()
        clock = Clock(loop, traveller)
        patch.setattr(time, "monotonic", clock.monotonic)
        patch.setattr(loop, "run_in_executor", clock.run_in_executor)
        # A default argument was bound to the real function at import.
        patch.setattr(RateLimiter.__init__, "__defaults__", (clock.monotonic,))
        yield clock
