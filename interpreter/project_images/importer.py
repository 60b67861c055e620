"""Runs the projects' pulls and uploads, a few at a time, and stores how each has ended."""

import asyncio
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from datetime import timedelta
from functools import partial

from interpreter import models
from interpreter.common import limits
from interpreter.common.clock import now
from interpreter.common.tasks import Background, in_thread
from interpreter.common.turns import Turns
from interpreter.errors import Conflict, RequestError, TooMany, Unavailable
from interpreter.policy.audited_store import AuditedStore
from interpreter.project_images.catalog import ProjectImageCatalog
from interpreter.project_images.documents import IMAGE_KIND, IMPORT_KIND, StoredImage, StoredImport
from interpreter.project_images.job import ImportJob, Upload, client_error
from interpreter.project_images.sharing import ImageSharing
from interpreter.sandbox.images.library import ImageLibrary
from interpreter.sandbox.images.tracking import Tracker
from interpreter.store import audit_chain

logger = logging.getLogger(__name__)
INTERRUPTED = models.ErrorDetail(
    code="import_interrupted", message="The server stopped during the import. Send it again."
)


def _shutting_down() -> Unavailable:
    return Unavailable("shutting_down", INTERRUPTED.message, retry_after_s=5)


def _no_turn(waited_s: float) -> TooMany:
    return TooMany("too_many_imports", f"The import waited {waited_s:,.0f} s for others to end. Try again.")


class Importer:
    """This server's imports, and the records of every node's."""

    def __init__(
        self, store: AuditedStore, catalog: ProjectImageCatalog, sharing: ImageSharing, background: Background
    ) -> None:
        self._store, self._catalog, self._sharing, self._background = store, catalog, sharing, background
        self.jobs: dict[str, ImportJob] = {}
        self.records: dict[str, StoredImport] = {}
        self._turns = Turns(limits.PROJECT_IMPORTS_AT_ONCE, ceiling=limits.IMPORTS_AT_ONCE, refusal=_no_turn)
        # Threads of its own, as an import keeps one for minutes.
        self._threads = ThreadPoolExecutor(limits.IMPORTS_AT_ONCE, "image-import")
        self._starting: str | None = None
        self._is_closing = False

    async def load(self) -> None:
        def apply(changed: list[StoredImport], removed_ids: list[str]) -> None:
            self.records.update({record.id: record for record in changed})
            for record_id in removed_ids:
                self.records.pop(record_id, None)

        await self._store.watch(IMPORT_KIND, StoredImport, apply)

    def is_running(self, image_id: str) -> bool:
        """Return whether this server has an import, counting one whose record is still being stored."""
        return image_id in self.jobs or image_id == self._starting

    async def forward_if_elsewhere(self, image_id: str) -> None:
        """Have a request served by the node that is importing its image, if another is."""
        if (record := self.records.get(image_id)) and not record.error:
            await self._sharing.forward_to(record.node_id)

    async def start(self, job: ImportJob, library: ImageLibrary) -> ImportJob:
        """Start an import, or return the identical one that is running, even if the client leaves."""
        job.tracker = Tracker(partial(_log_step, job), partial(self._require_quota, job))
        return await asyncio.shield(asyncio.create_task(self._start(job, library)))

    async def _start(self, job: ImportJob, library: ImageLibrary) -> ImportJob:
        async with self._store.changing():
            await self.forward_if_elsewhere(job.id)
            if running := self.jobs.get(job.id):
                if (running.source, running.python) != (job.source, job.python):
                    message = f"Another image is being imported as {job.name!r}. Wait for it, or delete it."
                    raise Conflict("import_in_progress", message)
                running.is_polled |= job.is_polled
                return running
            self._require_room(job)
            record = StoredImport(
                project_id=job.project_id,
                name=job.name,
                source=job.reference,
                node_id=self._sharing.node_id,
                is_polled=job.is_polled,
                updated_at=now(),
            )
            self._starting = job.id
            try:
                await self._store.commit({(IMPORT_KIND, job.id): record}, _audit("image_import_started", job))
            finally:
                self._starting = None
            self.jobs[job.id] = job
            job.task = self._background.spawn(self._run(job, record, library))
        if self._is_closing:
            job.stop(_shutting_down())
        return job

    def _require_room(self, job: ImportJob) -> None:
        if self._is_closing:
            raise _shutting_down()
        self._catalog.require_free_name(job.project_id, job.id)
        self._catalog.require_quota(job.project_id, job.id, 0)
        running = sum(r.project_id == job.project_id and not r.error for r in self.records.values())
        if running >= limits.MAX_PROJECT_IMPORTS:
            message = f"A project may have {limits.MAX_PROJECT_IMPORTS} imports under way. Wait for some."
            raise TooMany("too_many_imports", message, retry_after_s=10)

    def _require_quota(self, job: ImportJob, size: int) -> None:
        """Check a job's size so far, with that of the project's other jobs. It runs in the job's thread."""
        jobs = tuple(self.jobs.values())
        others = sum(j.tracker.size for j in jobs if j.project_id == job.project_id and j is not job)
        self._catalog.require_quota(job.project_id, job.id, size + others)

    async def wait(self, job: ImportJob) -> StoredImage:
        """Wait for a pull, which goes on if its client leaves."""
        job.waiters += 1
        try:
            return await asyncio.shield(job.task)
        finally:
            job.waiters -= 1

    async def upload(
        self, job: ImportJob, library: ImageLibrary, chunks: AsyncIterator[bytes]
    ) -> StoredImage:
        """Start an upload, give it its archive, and wait. It fails if its client leaves while sending."""
        upload = job.source
        assert isinstance(upload, Upload)
        sending = asyncio.create_task(upload.send(chunks))
        try:
            await self.start(job, library)
            await asyncio.wait([sending, job.task], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
                upload.end()
        except BaseException as error:
            broke_off = Conflict("upload_interrupted", "The upload broke off before the archive's end.")
            job.stop(error if isinstance(error, RequestError) else broke_off)
            raise
        finally:
            sending.add_done_callback(lambda _: upload.close())
            sending.cancel()
        return await asyncio.shield(job.task)

    async def _run(self, job: ImportJob, record: StoredImport, library: ImageLibrary) -> StoredImage:
        try:
            image = await self._import(job, library)
        except Exception as fault:
            error = client_error(fault)
            await self._record_failure(job, record, error, library)
            raise error from None
        finally:
            self._forget(job)
        await self.claim()
        return image

    def _has_own_record(self, job: ImportJob) -> bool:
        """Return whether a job still stands. While its node was cut off, others may have given it up."""
        record = self.records.get(job.id)
        return record is not None and record.node_id == self._sharing.node_id and not record.error

    def _forget(self, job: ImportJob) -> None:
        if self.jobs.get(job.id) is job:
            del self.jobs[job.id]

    async def _import(self, job: ImportJob, library: ImageLibrary) -> StoredImage:
        work = asyncio.create_task(self._build_and_upload(job, library))
        job.cancel_work = work.cancel
        try:
            image = await work
        except asyncio.CancelledError:
            job.tracker.check()
            raise
        facts = image.model_dump(include={"source_digest", "size_bytes"})
        entry = _audit("image_imported", job, digest=f"sha256:{image.digest}", **facts)
        async with self._store.changing():
            job.tracker.check()
            if not self._has_own_record(job):
                raise Unavailable(INTERRUPTED.code, INTERRUPTED.message)
            self._catalog.require_room(image)
            # A write that fails may have been stored all the same, so from here on the files stay.
            job.new_digest = None
            # Or other imports would count it twice for a moment.
            job.tracker.reset_count()
            await self._sharing.commit({(IMAGE_KIND, job.id): image, (IMPORT_KIND, job.id): None}, entry)
            self._forget(job)
        return image

    async def _build_and_upload(self, job: ImportJob, library: ImageLibrary) -> StoredImage:
        job.tracker.check()
        async with self._turns.slot(job.project_id, limits.IMPORT_TIMEOUT_S):
            too_long = Unavailable("import_timed_out", f"An import may take {limits.IMPORT_TIMEOUT_S:,} s.")
            timer = asyncio.get_running_loop().call_later(limits.IMPORT_TIMEOUT_S, job.stop, too_long)
            try:
                own = self._catalog.own(job.project_id)
                with job.source.opened() if isinstance(job.source, Upload) else nullcontext():
                    image = await in_thread(job.build, library, own, threads=self._threads)
                await self.claim()
                job.tracker.begin("sharing", "storing the image")
                await self._sharing.upload(image.digest)
                return image
            finally:
                timer.cancel()

    async def _record_failure(
        self, job: ImportJob, record: StoredImport, error: RequestError, library: ImageLibrary
    ) -> None:
        job.tracker.reset_count()
        if job.new_digest:
            await in_thread(library.discard, job.new_digest)
        detail = models.ErrorDetail(code=error.code, message=error.message)
        is_unheard = job.is_polled or not (job.waiters or isinstance(job.source, Upload))
        failed = record.model_copy(update={"error": detail, "updated_at": now()}) if is_unheard else None
        # If this cannot be stored, `tidy` sees to the record later.
        with suppress(RequestError):
            async with self._store.changing():
                entry = _audit("image_import_failed", job, error=detail)
                own = {job.id: failed} if self._has_own_record(job) else {}
                documents = dict.fromkeys(self._excess_failures(job.project_id)) | own
                await self._store.commit({(IMPORT_KIND, key): each for key, each in documents.items()}, entry)
                self._forget(job)

    def _excess_failures(self, project_id: str) -> list[str]:
        """Return the ids of a project's oldest failures, as far as they leave no room for another."""
        failures = [r for r in self.records.values() if r.project_id == project_id and r.error]
        failures.sort(key=lambda record: record.updated_at, reverse=True)
        return [record.id for record in failures[limits.MAX_PROJECT_IMAGES - 1 :]]

    async def claim(self) -> None:
        await self._catalog.claim([job.new_digest for job in self.jobs.values() if job.new_digest])

    async def _stale_records(self) -> dict[str, StoredImport | None]:
        """Return what is to become of old failures, and of the imports whose server has stopped."""
        stale: dict[str, StoredImport | None] = {}
        for record in list(self.records.values()):
            if record.error:
                if now() - record.updated_at > timedelta(seconds=limits.FAILED_IMPORT_KEPT_S):
                    stale[record.id] = None
            elif record.id not in self.jobs and not await self._sharing.is_other_live_node(record.node_id):
                failed = record.model_copy(update={"error": INTERRUPTED, "updated_at": now()})
                stale[record.id] = failed if record.is_polled else None
        return stale

    async def tidy(self) -> None:
        if await self._stale_records():
            async with self._store.changing():
                stale = await self._stale_records()
                await self._store.commit({(IMPORT_KIND, key): record for key, record in stale.items()})

    def stop_all(self) -> None:
        self._is_closing = True
        for job in self.jobs.values():
            job.stop(_shutting_down())
        self._threads.shutdown(wait=False)


def _log_step(job: ImportJob, step: str) -> None:
    logger.info("importing an image", extra={"project": job.project_id, "image": job.name, "step": step})


def _audit(kind: str, job: ImportJob, **facts: object) -> audit_chain.Record:
    return audit_chain.entry(
        kind, job.project_id, actor=job.principal.actor, image=job.name, source=job.reference, **facts
    )
