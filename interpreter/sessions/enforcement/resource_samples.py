"""Puts a traced sandbox's memory and CPU over time into the audit log, many samples to a record."""

from datetime import datetime

from interpreter.sandbox.contract import Sandbox
from interpreter.sessions.state.log import SessionLog

_SAMPLES_PER_RECORD = 120


class ResourceSamples:
    """The samples of one session that have yet to be recorded. They are the host's own measurements."""

    def __init__(self, log: SessionLog) -> None:
        self._log = log
        self._last: tuple[str, datetime, int | None] | None = None
        self._samples: list[tuple[float, int, float | None]] = []

    def take(self, sandbox: Sandbox) -> None:
        """Add a sample, if the sandbox has been measured since the last."""
        usage, cpus = sandbox.usage(), None
        if self._last and self._last[0] == sandbox.id:
            _, measured_at, cpu_ms = self._last
            if (elapsed_s := (usage.measured_at - measured_at).total_seconds()) <= 0:
                return
            if usage.cpu_ms is not None and cpu_ms is not None:
                cpus = round((usage.cpu_ms - cpu_ms) / 1000 / elapsed_s, 2)
        self._last = sandbox.id, usage.measured_at, usage.cpu_ms
        self._samples.append((round(usage.measured_at.timestamp(), 2), usage.memory_mb, cpus))
        if len(self._samples) >= _SAMPLES_PER_RECORD:
            self.record()

    def record(self) -> None:
        if self._samples:
            self._log.audit("resources_sampled", samples=self._samples)
            self._samples = []

    def pause(self) -> None:
        """Record the samples so far. The next has no mean of CPUs, as that would be mostly of the pause."""
        self.record()
        self._last = None
