"""Keeps a sandbox under a session: starts one, adopts one, reads its journal, and notices its loss."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from interpreter.errors import Unavailable
from interpreter.sandbox.contract import Backend, HostDiskFull, Sandbox, SandboxError
from interpreter.sandbox.journal import Entry
from interpreter.sandbox.supervisor import Binding, LinkLost, Refused, Supervisor
from interpreter.sessions.jobs import Scope
from interpreter.store.database import disk_full
from interpreter.tasks import Background

logger = logging.getLogger(__name__)

_ENTRIES_PER_TURN = 32
_FAULTS = (SandboxError, LinkLost, Refused, TimeoutError)
UNRESPONSIVE = "it stopped answering"


@dataclass
class _Attachment:
    sandbox: Sandbox
    supervisor: Supervisor
    reader: asyncio.Task[None] | None = None


class SandboxKeeper:
    def __init__(
        self,
        scope: Scope,
        backend: Backend,
        background: Background,
        on_entry: Callable[[Entry], None],
        on_loss: Callable[[str], None],
    ) -> None:
        self._record, self._log, self._settings = scope.record, scope.log, scope.settings
        self._backend, self._background = backend, background
        self._on_entry, self._on_loss = on_entry, on_loss
        self._current: _Attachment | None = None
        self._starting: asyncio.Task[Supervisor] | None = None

    def memory_bytes(self) -> int:
        return self._current.sandbox.memory_bytes() if self._current else 0

    @property
    def live(self) -> Supervisor | None:
        return self._current.supervisor if self._current else None

    async def supervisor(self) -> Supervisor:
        """Starts a sandbox if there is none. One that was lost is replaced only here, when it is needed."""
        while self._current is None:
            self._record.require_open()
            if self._starting is None or self._starting.done():
                self._starting = self._background.spawn(self._start())
            starting = self._starting
            await asyncio.wait([starting])
            if not starting.cancelled():
                return starting.result()
        return self._current.supervisor

    async def _start(self) -> Supervisor:
        record = self._record
        try:
            sandbox = await self._backend.start(secrets.token_hex(8), record.image, record.limits)
            attachment, _ = await self._bind(sandbox, position=None)
        except HostDiskFull:
            raise disk_full() from None
        except _FAULTS as error:
            why = str(error) or UNRESPONSIVE
            logger.error("a sandbox could not start", extra={"session": record.id, "why": why})
            message = f"A sandbox could not be started: {why}. Try again, or run `cellblock doctor`."
            raise Unavailable("sandbox_start_failed", message, retry_after_s=5) from None
        record.sandbox_id, record.journal_position = sandbox.id, 0
        self._attach(attachment, journal_end=0)
        return attachment.supervisor

    async def adopt(self, sandbox_id: str) -> None:
        """Take over from a dead server. Returns once the entries written in between have been applied."""
        try:
            sandbox = await self._backend.adopt(sandbox_id)
            attachment, journal_end = await self._bind(sandbox, self._record.journal_position)
        except _FAULTS as error:
            await self._backend.remove(sandbox_id)
            self._report_loss(
                f"it could not be adopted when the server restarted, as {str(error) or UNRESPONSIVE}"
            )
            return
        logger.info("adopted a sandbox", extra={"session": self._record.id})
        caught_up = self._attach(attachment, journal_end)
        await asyncio.wait([caught_up], timeout=self._settings.unresponsive_s)

    async def _bind(self, sandbox: Sandbox, position: int | None) -> tuple[_Attachment, int]:
        settings, resuming = self._settings, position is not None
        attachment = _Attachment(
            sandbox, Supervisor(sandbox.pipe, resuming=resuming, patience_s=settings.unresponsive_s)
        )
        binding = Binding.within(
            self._record.limits,
            session=self._record.id,
            env=self._record.env,
            grace_s=settings.stop_grace_s,
            start_timeout_s=settings.unresponsive_s if resuming else settings.start_timeout_s,
            position=position or 0,
        )
        try:
            return attachment, await attachment.supervisor.bind(binding)
        except BaseException as error:
            if isinstance(error, LinkLost) and (obituary := sandbox.obituary()):
                error.args = (f"{error} ({obituary})",)
            self._background.spawn(_destroy(attachment))
            raise

    def _attach(self, attachment: _Attachment, journal_end: int) -> asyncio.Future[None]:
        caught_up: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._current = attachment
        attachment.reader = self._background.spawn(
            self._read_journal(attachment.supervisor, journal_end, caught_up)
        )
        attachment.reader.add_done_callback(lambda _: caught_up.cancel())
        return caught_up

    async def _read_journal(
        self, supervisor: Supervisor, journal_end: int, caught_up: asyncio.Future[None]
    ) -> None:
        journal = supervisor.journal
        try:
            while True:
                for _ in range(_ENTRIES_PER_TURN):
                    if journal.position >= journal_end and not caught_up.done():
                        caught_up.set_result(None)
                    self._on_entry(await supervisor.next_entry())
                    self._record.journal_position = journal.position
                    if journal.owes_acknowledgement:
                        # Reading no further until this is stored is what bounds the server's memory.
                        self._log.save()
                        await self._log.commit(patiently=True)
                        journal.acknowledge()
                # A flood must not keep other sessions from their turn.
                await asyncio.sleep(0)
        except LinkLost as error:
            self.abandon(supervisor, str(error))
        except Exception:
            logger.exception("a journal entry could not be applied", extra={"session": self._record.id})
            self.abandon(supervisor, "the server could not make sense of what it sent")

    def abandon(self, supervisor: Supervisor, why: str) -> None:
        """Give up on the sandbox that this supervisor belongs to, if it is still the session's."""
        if self._current and self._current.supervisor is supervisor:
            obituary = self._current.sandbox.obituary()
            if self._current.sandbox.reached_memory_cap():
                why = "it reached the host's memory cap, which very many small files can cause"
            self.release()
            self._report_loss(why, obituary)

    def _report_loss(self, why: str, obituary: str = "") -> None:
        logger.warning(
            "a sandbox was lost", extra={"session": self._record.id, "why": why, "detail": obituary}
        )
        self._record.sandbox_id = None
        self._on_loss(why)

    def release(self) -> None:
        """Destroy the sandbox, off the caller's path."""
        if self._starting:
            self._starting.cancel()
        if attachment := self._current:
            self._current = None
            if attachment.reader:
                attachment.reader.cancel()
            self._background.spawn(_destroy(attachment))


async def _destroy(attachment: _Attachment) -> None:
    await attachment.supervisor.close()
    await attachment.sandbox.destroy()
