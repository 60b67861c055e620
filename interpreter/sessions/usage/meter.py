"""Counts usage in memory, and stores it every few seconds. No cell waits for that."""

import asyncio
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field

from interpreter.common.tasks import Background
from interpreter.errors import RequestError
from interpreter.models.base import looks_like_id
from interpreter.observability import telemetry
from interpreter.sessions.provisioning.connected_sandbox import ConnectedSandbox
from interpreter.sessions.state.record import SessionRecord
from interpreter.store.rows import UsageTotals
from interpreter.store.usage import Account, Entry, UsageTables

_EVERY_S = 5
_MEASURE_STORAGE_EVERY_S = 60
_EXACT_FOR_S = 6 * 3600


class _Reading(BaseModel):
    """How far a sandbox has been counted."""

    time: float
    cpu_ms: int
    memory_mb: int


class _Progress(BaseModel):
    """What a server stores with each write, so that the next goes on counting the sandboxes it adopts."""

    format: Literal[1] = 1
    write_id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    readings: dict[str, _Reading] = Field(default_factory=dict)


@dataclass
class _Metered:
    account: Account
    connected: ConnectedSandbox
    reading: _Reading


def _labels(account: Account) -> Account:
    """Return an account's labels in the metrics. Only signed-in users are few enough to have their own."""
    return account[0], account[1] if looks_like_id(account[1]) else ""


class UsageMeter:
    """A server's count of usage. All that a session uses counts for whoever made it."""

    def __init__(self, tables: UsageTables, writer: str) -> None:
        """`writer` tells this server's progress from that of a cluster's other nodes."""
        self._tables, self._writer = tables, writer
        self._sandboxes: dict[str, _Metered] = {}
        self._earlier: dict[str, _Reading] = {}
        self._counted: dict[tuple[Account, int], UsageTotals] = {}
        self._unconfirmed: tuple[str, list[Entry]] | None = None
        """A write that failed, and may yet have been stored. It is repeated as it is."""
        self._writing = asyncio.Lock()

    async def load(self) -> None:
        """Read where an earlier server stopped counting. Call it before any sandbox is adopted."""
        if stored := await self._tables.progress(self._writer):
            self._earlier = _Progress.model_validate_json(stored).readings

    def start(self, background: Background) -> list[asyncio.Task[None]]:
        """Start the loops. Cancel the tasks to stop them."""
        return [
            background.repeat("usage", self.store_if_possible, every_s=_EVERY_S),
            background.repeat("usage_history", self._keep_history, every_s=_MEASURE_STORAGE_EVERY_S),
        ]

    def count(self, record: SessionRecord, *, executions: int = 0, egress_bytes: int = 0) -> None:
        used = UsageTotals(executions=executions, egress_bytes=egress_bytes)
        self._add((record.project_id, record.account), time.time(), used)

    def _add(self, account: Account, at: float, used: UsageTotals) -> None:
        if any(used):
            key = account, int(at)
            self._counted[key] = self._counted.get(key, UsageTotals()).plus(used)

    def track(self, record: SessionRecord, connected: ConnectedSandbox) -> None:
        """Count a sandbox's CPU and memory from now until it is destroyed. Safe to repeat."""
        if (sandbox := connected.sandbox).id not in self._sandboxes:
            usage = sandbox.usage()
            first = _Reading(time=time.time(), cpu_ms=usage.cpu_ms or 0, memory_mb=usage.memory_mb)
            account = record.project_id, record.account
            self._sandboxes[sandbox.id] = _Metered(account, connected, self._earlier.pop(sandbox.id, first))

    def _sample(self) -> None:
        for sandbox_id, metered in list(self._sandboxes.items()):
            connected, last = metered.connected, metered.reading
            usage, at = connected.sandbox.usage(), max(connected.destroyed_at or time.time(), last.time)
            metered.reading = _Reading(
                time=at, cpu_ms=max(usage.cpu_ms or 0, last.cpu_ms), memory_mb=usage.memory_mb
            )
            memory_mb_ms = round((last.memory_mb + usage.memory_mb) / 2 * (at - last.time) * 1000)
            self._add(metered.account, at, UsageTotals(metered.reading.cpu_ms - last.cpu_ms, memory_mb_ms))
            if connected.destroyed_at:
                del self._sandboxes[sandbox_id]

    def _take_counted(self) -> tuple[str, list[Entry]] | None:
        entries = [Entry(account, second, used) for (account, second), used in self._counted.items()]
        self._counted = {}
        for account, _, used in entries:
            labels = _labels(account)
            telemetry.USED_CPU.labels(*labels).inc(used.cpu_ms / 1000)
            telemetry.USED_MEMORY.labels(*labels).inc(used.memory_mb_ms / 1000)
            telemetry.USED_EXECUTIONS.labels(*labels).inc(used.executions)
            telemetry.USED_EGRESS.labels(*labels).inc(used.egress_bytes)
        progress = _Progress(readings={key: metered.reading for key, metered in self._sandboxes.items()})
        return (progress.model_dump_json(), entries) if entries else None

    async def store(self) -> None:
        """Store all that has been used until now."""
        async with self._writing:
            self._sample()
            if self._unconfirmed:
                await self._tables.add(self._writer, *self._unconfirmed)
            if unconfirmed := self._take_counted():
                self._unconfirmed = unconfirmed
                await self._tables.add(self._writer, *unconfirmed)
            self._unconfirmed = None

    async def store_if_possible(self) -> None:
        """Store, or else keep the counts for the next time. A full disk is reported by others."""
        with suppress(RequestError):
            await self.store()

    async def measure_storage(self) -> None:
        saved: dict[Account, int] = {}
        for account, size in (await self._tables.measure_saved_bytes(int(time.time()))).items():
            saved[_labels(account)] = saved.get(_labels(account), 0) + size
        telemetry.SAVED_BYTES.clear()
        for labels, size in saved.items():
            telemetry.SAVED_BYTES.labels(*labels).set(size)

    async def _keep_history(self) -> None:
        with suppress(RequestError):
            await self.measure_storage()
            await self._tables.thin(int(time.time()) - _EXACT_FOR_S)
