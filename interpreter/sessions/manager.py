"""All sessions of a server: creating, finding, expiring and recovering them."""

import asyncio
import hashlib
import logging
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress

from interpreter import models
from interpreter.errors import Conflict, Invalid, NotFound, RequestError, Unavailable
from interpreter.models import ExecutionRequest, Limits, RunRequest, SandboxRequest, SessionRequest
from interpreter.policy.tokens import Principal
from interpreter.sandbox.contract import Backend, Image
from interpreter.sessions.admission import Admission
from interpreter.sessions.executions import Execution
from interpreter.sessions.jobs import fingerprint
from interpreter.sessions.kernels import find_kernelspec
from interpreter.sessions.record import SessionRecord, now
from interpreter.sessions.requests import refuse_reserved, resolve_limits, timeout_for
from interpreter.sessions.session import Session
from interpreter.settings import Settings
from interpreter.store.queries import Store
from interpreter.store.rows import SessionRow
from interpreter.tasks import Background

logger = logging.getLogger(__name__)

_EXPIRY_CHECK_S = 0.5
_SWEEP_EVERY_S = 60
# Streams that were open when a session was deleted get this long to read its last events.
_KEEP_DELETED_S = 30
_SHUTDOWN_WAIT_S = 20


class SessionManager:
    def __init__(self, settings: Settings, store: Store, backend: Backend) -> None:
        self._settings, self._store, self._backend = settings, store, backend
        self._background = Background()
        # A closed session stays here until its closing is stored.
        self._sessions: dict[str, Session] = {}
        self.admission = Admission(settings, backend.host_memory_bytes(), self._open_sessions)
        self._housekeeping: list[asyncio.Task[None]] = []
        self._is_closing = False

    def _open_sessions(self) -> list[Session]:
        return [session for session in self._sessions.values() if session.record.state != "closed"]

    def _build(self, record: SessionRecord, last_seq: int = 0) -> Session:
        return Session(record, last_seq, self._settings, self._store, self._backend, self._background)

    def _from_row(self, row: SessionRow) -> Session:
        return self._build(SessionRecord.from_row(row), row.last_seq)

    def _track(self, session: Session) -> Session:
        async def forget_when_closed() -> None:
            await session.has_closed.wait()
            logger.info(
                "session closed", extra={"session": session.id, "reason": session.record.close_reason}
            )
            await session.log.commit(patiently=True)
            del self._sessions[session.id]

        self._sessions[session.id] = session
        self._background.spawn(forget_when_closed())
        return session

    async def open(self) -> None:
        """Adopt what an earlier server left running, and remove whatever else it left."""
        sessions = [self._track(self._from_row(row)) for row in await self._store.open_sessions()]
        for session in sessions:
            if session.record.state == "starting":
                session.close("start_failed")
        orphans = set(self._backend.existing()) - {session.record.sandbox_id for session in sessions}
        for orphan in orphans:
            logger.warning("removing a sandbox that belongs to no session", extra={"sandbox": orphan})
        await asyncio.gather(
            *map(self._backend.remove, orphans), *(s.resume() for s in self._open_sessions())
        )
        self._housekeeping = [self._background.spawn(chore) for chore in (self._expire(), self._sweep())]

    async def close(self) -> None:
        self._is_closing = True
        for chore in self._housekeeping:
            chore.cancel()
        for session in self._open_sessions():
            session.close("shutdown")
        await self._background.finish(_SHUTDOWN_WAIT_S)

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(_EXPIRY_CHECK_S)
            for session in self._open_sessions():
                if reason := session.expiry():
                    session.close(reason)

    async def _sweep(self) -> None:
        retention_s = self._settings.log_retention_s
        while True:
            with suppress(RequestError):
                await self._store.sweep(time.time() - retention_s, time.time() - _KEEP_DELETED_S)
            await asyncio.sleep(min(_SWEEP_EVERY_S, retention_s / 2))

    def _named(self, principal: Principal, name: str | None) -> Session | None:
        sessions = self._open_sessions() if name else []
        return next(
            (s for s in sessions if (s.record.project_id, s.record.name) == (principal.project_id, name)),
            None,
        )

    async def _lookup(self, principal: Principal, id_or_name: str) -> Session | None:
        session = self._sessions.get(id_or_name.lower()) or self._named(principal, id_or_name)
        if session is None:
            just_closed = (s for s in reversed(self._sessions.values()) if s.record.name == id_or_name)
            session = next((s for s in just_closed if s.record.project_id == principal.project_id), None)
        if session is None and (row := await self._store.closed_session(principal.project_id, id_or_name)):
            return self._from_row(row)
        if session is None or session.record.project_id != principal.project_id:
            return None
        await session.has_started.wait()
        return session

    async def find(self, principal: Principal, id_or_name: str) -> Session:
        """One that has expired can still be read. One that is starting is waited for."""
        session = await self._lookup(principal, id_or_name)
        if session is None or session.record.close_reason == "deleted":
            message = f"There is no session {id_or_name[:128]!r}. Create one with POST /v1/sessions."
            raise NotFound("session_not_found", message)
        return session

    async def page(
        self, principal: Principal, after: float, limit: int, *, closed: bool
    ) -> models.Page[models.Session]:
        if closed:
            sessions = list(
                map(self._from_row, await self._store.closed_sessions(principal.project_id, after, limit + 1))
            )
        else:
            later = (s for s in self.open_to(principal) if s.record.created_at.timestamp() > after)
            sessions = sorted(later, key=lambda session: session.record.created_at)
        cursor = repr(sessions[limit - 1].record.created_at.timestamp()) if len(sessions) > limit else None
        return models.Page(items=[session.view() for session in sessions[:limit]], next=cursor)

    async def delete(self, session: Session) -> None:
        """The sandbox goes even if the disk is too full to record it."""
        session.close("deleted")
        session.record.close_reason = "deleted"
        session.log.save()
        with suppress(RequestError):
            await session.log.commit()

    def open_to(self, principal: Principal) -> list[Session]:
        return [s for s in self._open_sessions() if s.record.project_id == principal.project_id]

    def images(self) -> list[Image]:
        return [image for name in self._backend.image_names() if (image := self._backend.find_image(name))]

    def kernelspec_name(self, image: Image, kernelspec: str) -> str:
        """Jupyter has one list of names for all images."""
        return kernelspec if image.name == self._settings.default_image else f"{kernelspec}-{image.name}"

    def kernel_logos(self, image: Image, kernelspec: str) -> Mapping[str, bytes]:
        return self._backend.kernel_logos(image, kernelspec)

    def image(self, name: str | None) -> Image:
        """None stands for the default."""
        name = name or self._settings.default_image
        if image := self._backend.find_image(name):
            return image
        raise Invalid(
            "unknown_image",
            f"There is no image {name!r}. This server has: {', '.join(self._backend.image_names())}. "
            "Its operator can add one with `cellblock image build`.",
        )

    async def create(self, principal: Principal, request: SessionRequest) -> tuple[Session, bool]:
        """The session, and whether it is new."""
        refuse_reserved(snapshot_id=request.snapshot_id, ephemeral=request.ephemeral)
        session, is_new = await self._obtain(principal, request, request.name, "python", is_one_shot=False)
        if not is_new:
            _check_same(request, session.record)
        return session, is_new

    async def create_for_jupyter(
        self, principal: Principal, request: SandboxRequest, kernelspec: str
    ) -> Session:
        """A session that stands for one Jupyter kernel."""
        session, _ = await self._obtain(principal, request, None, kernelspec, is_one_shot=False)
        session.record.belongs_to_jupyter = True
        session.log.save()
        return session

    async def run(
        self, principal: Principal, request: RunRequest, key: str | None
    ) -> tuple[Session, Execution]:
        """One execution in a session of its own, which closes when the execution ends."""
        timeout_for(request.timeout_s, Limits(), self._settings)
        # No one else can choose a name with a slash.
        name = f"run/{hashlib.sha256(key.encode()).hexdigest()}" if key is not None else None
        asked = fingerprint(request)
        earlier = await self._lookup(principal, name) if name else None
        if earlier and key and (execution := await earlier.history.by_key(Execution, key, asked)):
            return earlier, execution
        language = request.language or "python"
        session, is_new = await self._obtain(principal, request, name, language, is_one_shot=True)
        cell = ExecutionRequest(code=request.code, language=language, timeout_s=request.timeout_s)
        try:
            return session, await session.execute(cell, key, asked)
        except BaseException:
            if is_new and not session.record.jobs_made:
                session.close("finished")
            raise

    async def _obtain(
        self,
        principal: Principal,
        request: SandboxRequest,
        name: str | None,
        language: str,
        *,
        is_one_shot: bool,
    ) -> tuple[Session, bool]:
        image, limits = self.image(request.image), resolve_limits(request.limits, self._settings)
        kernelspec = find_kernelspec(image, language)
        while True:
            if self._named(principal, name) is None:
                await self.admission.admit(
                    limits.memory_mb, unless=lambda: bool(self._named(principal, name))
                )
            if (existing := self._named(principal, name)) is None:
                break
            await existing.has_started.wait()
            if existing.record.close_reason != "start_failed":
                return existing, False
        if self._is_closing:
            raise Unavailable(
                "shutting_down", "The server is shutting down. Try again later.", retry_after_s=5
            )
        session_id, created_at = str(uuid.uuid4()), now()
        record = SessionRecord(
            id=session_id,
            project_id=principal.project_id,
            name=name,
            image=image,
            limits=limits,
            env=request.env,
            metadata=request.metadata,
            is_one_shot=is_one_shot,
            created_at=created_at,
            last_activity=created_at,
            kernels={session_id: kernelspec},
        )
        session = self._track(self._build(record))
        starting = self._background.spawn(self._start(session))
        # If the client leaves, a session that it could never find again is not worth finishing.
        await (asyncio.shield(starting) if name and not is_one_shot else starting)
        return session, True

    async def _start(self, session: Session) -> None:
        try:
            async with self.admission.turn_to_start():
                await session.start()
        except BaseException:
            session.close("start_failed")
            raise
        logger.info("session started", extra={"session": session.id, "image": session.record.image.name})


def _check_same(request: SessionRequest, record: SessionRecord) -> None:
    asked = {"image": request.image, **dict(request.limits)}
    actual = {"image": record.image.name, **dict(record.limits)}
    for field, value in asked.items():
        if value is not None and value != actual[field]:
            raise Conflict(
                "session_conflict",
                f"The session {record.name!r} exists with {field} {actual[field]!r}, not {value!r}. "
                "Delete it, or choose another name.",
            )
