"""The memory guard, which kills a process over the budget before the host's cap would kill the sandbox."""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from . import procfs, user
from .base import WORKSPACE
from .processes import Process, all_processes, read_process, send_signal

_MOUNTS = (WORKSPACE, "/tmp", "/dev/shm", "/run")
_CGROUP_USAGE = "/sys/fs/cgroup/memory/memory.usage_in_bytes"
_FASTEST_GROWTH_PER_CPU = 4 << 30  # bytes a second
_SHORTEST_INTERVAL_S = 0.01
_BUSY_INTERVAL_S = 0.04
_LONGEST_INTERVAL_S = 1.0
_DEATH_WAIT_S = 2.0
# How far past the limit an estimate must be, and how much it must have grown since the last one.
_ESTIMATE_MARGIN, _ESTIMATE_GROWTH = 16 << 20, 1 << 20


class Overrun(NamedTuple):
    """The report of a kill for memory: the process's name, the memory in use, and the limit."""

    process: str
    used_mb: int
    limit_mb: int


class Reading(NamedTuple):
    """The bytes in use that count towards the budget, in two ways.

    gVisor fills /proc/meminfo by a scan for pages that have been touched. Current releases then wait eight
    times as long as the scan took, which can be seconds. sysinfo(2) is never stale, but is a total of all
    kinds, including what has been freed and not yet given back to the host.
    """

    scanned: int
    estimated: int
    """With the pages added that only sysinfo knows of so far."""
    is_saturated: bool
    """Whether sysinfo has reached the total that the sandbox is shown, past which it does not count."""


def _force_scan() -> None:
    """Have gVisor scan now, as it does when a cgroup is asked. Docker's total is too high to need this."""
    with suppress(FileNotFoundError), open(_CGROUP_USAGE, "rb", buffering=0) as file:
        file.read(32)


class Peak:
    """The most memory in use while one job ran."""

    def __init__(self, used: int) -> None:
        self.used = used


class MemoryGuard:
    """A timer that polls memory use, tracks each job's peak, and kills a process past the limit."""

    def __init__(
        self,
        limit_mb: int,
        cpus: float,
        baselines: Callable[[], Mapping[int, int]],
        on_kill: Callable[[Process, list[Process], Overrun], None],
    ) -> None:
        self._baselines = baselines
        self._on_kill = on_kill
        self._meminfo = os.open(procfs.path("meminfo"), os.O_RDONLY)
        self._peaks: set[Peak] = set()
        self._dying = (0, 0.0)
        self._used = self._last_estimate = self._last_scanned = 0
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self.set_limit(limit_mb, cpus)

    def set_limit(self, limit_mb: int, cpus: float) -> None:
        """Take a budget, and check against it at once."""
        self._limit = limit_mb << 20
        self._fastest_growth = _FASTEST_GROWTH_PER_CPU * max(cpus, 1)
        self._check_after(0)

    def _check_after(self, delay_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(delay_s, self._check)

    def begin_peak(self) -> Peak:
        """Start tracking the peak of memory use, for one job."""
        peak = Peak(self._used)
        self._peaks.add(peak)
        if self._timer and self._timer.when() > self._loop.time() + _BUSY_INTERVAL_S:
            self._check_after(_BUSY_INTERVAL_S)
        return peak

    def end_peak(self, peak: Peak) -> int:
        """Stop tracking a peak, and return it in MB."""
        self._peaks.discard(peak)
        return peak.used >> 20

    def free_bytes(self) -> int:
        """Return how much more memory the session's processes may use."""
        return self._limit - self._measure().scanned

    def _measure(self) -> Reading:
        lines = (line.split() for line in os.pread(self._meminfo, 4096, 0).splitlines())
        sizes = {line[0]: int(line[1]) * 1024 for line in lines}
        # The C library answers these from sysinfo.
        free_pages = os.sysconf("SC_AVPHYS_PAGES")
        total = (os.sysconf("SC_PHYS_PAGES") - free_pages) * os.sysconf("SC_PAGE_SIZE")
        unscanned = max(0, total - (sizes[b"MemTotal:"] - sizes[b"MemFree:"]))
        # gVisor counts tmpfs as anonymous memory. Files in the mounts have limits of their own; the rest
        # of tmpfs (memfd, shared mappings, System V segments) is charged to the processes.
        mounts = map(os.statvfs, (*_MOUNTS, "/") if user.is_root() else _MOUNTS)
        in_files = sum((mount.f_blocks - mount.f_bfree) * mount.f_frsize for mount in mounts)
        anonymous, shared = sizes[b"AnonPages:"], sizes[b"Shmem:"]
        return Reading(
            scanned=anonymous - min(shared, in_files),
            estimated=anonymous + unscanned - min(shared + unscanned, in_files),
            is_saturated=not free_pages,
        )

    def _measure_anew(self) -> Reading:
        """Measure, and force a scan if the last may be stale and sysinfo can say no more."""
        reading = self._measure()
        if reading.is_saturated and reading.scanned <= self._last_scanned:
            _force_scan()
            reading = self._measure()
        self._last_scanned = reading.scanned
        return reading

    def _is_running_away(self, estimate: int) -> bool:
        """Return whether use is past the limit and still rising, so that the next scan would come too late.

        Memory that was only freed makes an estimate fall, and so never passes for that.
        """
        return self._last_estimate > self._limit and estimate >= max(
            self._limit + _ESTIMATE_MARGIN, self._last_estimate + _ESTIMATE_GROWTH
        )

    def _check(self) -> None:
        scanned, estimated, _ = self._measure_anew()
        self._used = estimated if self._is_running_away(estimated) else scanned
        self._last_estimate = estimated
        for peak in self._peaks:
            peak.used = max(peak.used, self._used)
        # Look again before the budget could have run out, and no sooner: an idle sandbox should be cheap.
        soonest_overrun = (self._limit - estimated) / self._fastest_growth
        longest = _BUSY_INTERVAL_S if self._peaks else _LONGEST_INTERVAL_S
        self._check_after(max(_SHORTEST_INTERVAL_S, min(soonest_overrun, longest)))
        if self._used > self._limit and not self._last_victim_is_dying():
            self._kill_offender()

    def _last_victim_is_dying(self) -> bool:
        pid, deadline = self._dying
        if time.monotonic() > deadline:
            return False
        if read_process(pid) is None:
            # Its memory may have been freed since the last reading, so that reading must not kill another.
            self._dying = (0, 0.0)
        return True

    def _kill_offender(self) -> None:
        """Kill the process that uses the most memory.

        A kernel is judged by its growth in the current cell, so a child that uses too much costs no
        variables.
        """
        baselines = self._baselines()
        if processes := all_processes():
            victim = max(
                processes, key=lambda process: process.resident_bytes - baselines.get(process.pid, 0)
            )
            self._on_kill(victim, processes, Overrun(victim.name, self._used >> 20, self._limit >> 20))
            send_signal(victim.pid, signal.SIGKILL)
            self._dying = (victim.pid, time.monotonic() + _DEATH_WAIT_S)
