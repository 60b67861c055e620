"""Takes a session's state out of its sandbox: as a copy, for a snapshot, or to hibernate."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from typing import Any, Literal

from interpreter.common.tasks import first_of
from interpreter.errors import Conflict, RequestError, Unavailable
from interpreter.sessions.attachment import FAULTS, Attachment, Copy, reason
from interpreter.sessions.facilities import Facilities
from interpreter.sessions.gate import Gate, NeverFree, Use
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job, Scope
from interpreter.sessions.keeper import SandboxKeeper
from interpreter.sessions.record import Likeness, Saved, now
from interpreter.sessions.saving.vault import new_name

logger = logging.getLogger(__name__)
Occasion = Literal["request", "idle", "memory_pressure", "shutdown"]


class Saver:
    def __init__(
        self,
        scope: Scope,
        facilities: Facilities,
        keeper: SandboxKeeper,
        gate: Gate,
        unfinished: Callable[[], list[Job[Any]]],
    ) -> None:
        self._record, self._log, self._settings = scope.record, scope.log, scope.settings
        self._facilities, self._vault = facilities, facilities.vault
        self._keeper, self._gate, self._unfinished = keeper, gate, unfinished
        self._latest: tuple[Copy, float, int] | None = None
        self._is_saving = False

    @asynccontextmanager
    async def _turn(self, use: Use, *, after_cells: bool = True) -> AsyncIterator[None]:
        """It comes after the cells that were sent before it."""
        wait_s = self._settings.busy_wait_s
        deadline = time.monotonic() + wait_s
        cells = [job for job in self._unfinished() if after_cells and isinstance(job, Execution)]
        cells = [cell for cell in cells if not cell.stands_aside]
        try:
            for cell in cells:
                await first_of(cell.has_ended, within_s=deadline - time.monotonic())
                if not cell.has_ended.is_set():
                    raise NeverFree
            async with AsyncExitStack() as inside:
                while not await self._try_to_enter(inside, use, deadline):
                    pass
                self._record.require_open()
                yield
        except NeverFree:
            work = next((f"the {job.kind} {job.id}" for job in self._unfinished()), "a file transfer")
            message = (
                f"The session was still busy after {wait_s:g} s, with {work}. "
                "Wait for that or cancel it, then try again."
            )
            raise Conflict("session_busy", message, retry_after_s=1) from None

    async def _try_to_enter(self, inside: AsyncExitStack, use: Use, deadline: float) -> bool:
        """Another save is waited out, however long it takes."""
        try:
            await inside.enter_async_context(
                self._gate.enter(use, within_s=max(deadline - time.monotonic(), 0.1))
            )
        except NeverFree:
            if not self._is_saving:
                raise
            return False
        return True

    @contextmanager
    def _faults(self) -> Iterator[None]:
        self._is_saving = True
        try:
            yield
        except FAULTS as error:
            self._record.require_open()
            logger.warning(
                "a session could not be saved", extra={"session": self._record.id, "why": reason(error)}
            )
            after = "It goes on running." if self._keeper.current else "Its sandbox was lost."
            message = f"The session's state could not be saved: {reason(error)}. {after}"
            raise Unavailable("save_failed", message, retry_after_s=5) from None
        finally:
            self._is_saving = False

    async def _checkpoint(self, attachment: Attachment) -> Copy:
        return Copy(await attachment.checkpoint(), self._record.imprint, self._facilities.background)

    async def copy(self) -> Copy:
        """The caller is inside the gate, and must let go of the copy."""
        with self._faults(), ExitStack() as undo:
            attachment = await self._keeper.attachment()
            async with self._facilities.admission.saves, self._keeper.paused(attachment):
                copy = undo.enter_context(await self._checkpoint(attachment))
            return copy.share()

    @asynccontextmanager
    async def present_state(self) -> AsyncIterator[tuple[Copy | Saved, Likeness]]:
        """For a fork. Forks that are asked for together share one copy."""
        asked_at = time.monotonic()
        with ExitStack() as held:
            async with self._turn("copy"):
                source: Copy | Saved
                if saved := self._record.saved:
                    source = saved
                    held.enter_context(self._keeper.held_until_stored(saved))
                else:
                    source = held.enter_context(self._shared_copy(asked_at) or await self._new_shared_copy())
                likeness = self._record.likeness()
                self._record.last_activity = now()
            yield source, likeness

    def _shared_copy(self, asked_at: float) -> Copy | None:
        if self._latest:
            copy, made_at, uses = self._latest
            if copy.holders and made_at > asked_at and uses == self._keeper.uses:
                return copy.share()
        return None

    async def _new_shared_copy(self) -> Copy:
        copy = await self.copy()
        self._latest = (copy, time.monotonic(), self._keeper.uses)
        return copy

    @asynccontextmanager
    async def snapshot(self) -> AsyncIterator[tuple[Saved, Likeness]]:
        """The blobs are kept until the context ends, by when the caller has recorded them."""
        self._require_storable()
        names = new_name("memory"), new_name("files")
        with ExitStack() as held:
            async with self._turn("copy"):
                held.enter_context(
                    self._keeper.held_until_stored(self._record.saved, *names, self._record.template)
                )
                if (saved := self._record.saved) is None:
                    with self._faults():
                        attachment = await self._keeper.attachment()
                        async with self._facilities.admission.saves:
                            files = await self._store_files(attachment, names[1])
                            with ExitStack() as staged:
                                async with self._keeper.paused(attachment):
                                    copy = staged.enter_context(await self._checkpoint(attachment))
                                saved = await self._add_memory(files, copy, names[0])
                likeness = self._record.likeness()
                self._record.last_activity = now()
            yield saved, likeness

    def _require_storable(self) -> None:
        if self._record.is_ephemeral:
            raise Conflict(
                "ephemeral_session", "An ephemeral session is never written to disk. It can be forked."
            )

    async def _store_files(self, attachment: Attachment, name: str) -> Saved:
        size, left_out = await self._vault.store_files(
            name, attachment.supervisor, self._record.limits.disk_mb
        )
        return Saved(files=name, files_left_out=left_out, stored_bytes=size)

    async def _add_memory(self, files: Saved, copy: Copy, name: str) -> Saved:
        size, template = await self._vault.store_memory(name, copy.checkpoint, copy.imprint.template)
        return files.model_copy(
            update={
                "memory": name,
                "origin": copy.checkpoint.origin,
                "imprint": copy.imprint.model_copy(update={"template": template}),
                "memory_bytes": copy.memory_bytes,
                "stored_bytes": files.stored_bytes + size,
            }
        )

    async def hibernate(self, occasion: Occasion, still_wanted: Callable[[], bool] = lambda: True) -> None:
        """At shutdown, work that is under way is saved with the rest."""
        self._require_storable()
        async with self._turn("sole", after_cells=occasion != "shutdown"):
            if self._record.state == "hibernated" or not still_wanted():
                return
            with self._faults():
                if occasion == "shutdown" and self._keeper.current and not self._facilities.saves_memory:
                    await self._insure_files()
                    return
                await self._save_and_vacate()
            self._log.append(
                "session",
                state="hibernated",
                change="hibernated",
                reason=occasion,
                saves_memory=self._facilities.saves_memory,
            )
            logger.info("session hibernated", extra={"session": self._record.id, "reason": occasion})

    async def _insure_files(self) -> None:
        """The sandbox runs on, so as to keep its variables. It may be gone before the next server comes."""
        name = new_name("files")
        with self._keeper.held_until_stored(None, name):
            async with self._facilities.admission.saves:
                self._record.saved = await self._store_files(await self._keeper.attachment(), name)
            self._log.save()
            await self._log.commit()
            await self._facilities.store.flush()

    async def _save_and_vacate(self) -> None:
        if self._log.failure:
            raise self._log.failure.with_traceback(None)
        if self._keeper.current is None:
            await self._record_hibernation(None)
            return
        attachment, names = await self._keeper.attachment(), (new_name("memory"), new_name("files"))
        with self._keeper.held_until_stored(None, *names, self._record.template):
            async with self._facilities.admission.saves:
                files = await self._store_files(attachment, names[1])
                if not self._facilities.saves_memory:
                    await self._record_hibernation(files)
                    return
                async with self._keeper.paused(attachment):
                    with await self._checkpoint(attachment) as copy:
                        attachment.freeze()
                        saved = await self._add_memory(files, copy, names[0])
                    await self._record_hibernation(saved)

    async def _record_hibernation(self, saved: Saved | None) -> None:
        """The sandbox is kept until this would survive a power cut."""
        record = self._record
        record.require_open()
        sandbox_id = record.sandbox_id
        record.state, record.saved, record.sandbox_id = "hibernated", saved, None
        try:
            self._log.save()
            await self._log.commit()
            await self._facilities.store.flush()
        except (RequestError, asyncio.CancelledError):
            if record.state == "hibernated":
                record.state, record.saved, record.sandbox_id = "running", None, sandbox_id
                self._log.save()
            raise
        record.require_open()
        self._keeper.vacate()
