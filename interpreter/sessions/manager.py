"""All sessions of a server: creating and forking them, recovering them at start, saving them at the end."""

import asyncio
import hashlib
import logging
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from interpreter.errors import Conflict, Invalid, RequestError, TooMany
from interpreter.limits import MAX_ANCESTORS, MAX_ENV_ENTRIES
from interpreter.models import (
    ExecutionRequest,
    ForkRequest,
    Limits,
    LimitsRequest,
    Request,
    RunRequest,
    SandboxRequest,
    SessionRequest,
)
from interpreter.policy.roles import Principal
from interpreter.sandbox.contract import Image
from interpreter.sessions.attachment import Copy
from interpreter.sessions.directory import Directory
from interpreter.sessions.executions import Execution
from interpreter.sessions.facilities import Facilities
from interpreter.sessions.jobs import fingerprint
from interpreter.sessions.kernels import find_kernelspec
from interpreter.sessions.outfit import Outfit
from interpreter.sessions.record import Lease, Likeness, Saved, SessionRecord, new_seed, now
from interpreter.sessions.requests import check_idempotency_key, first_difference, resolve_limits, timeout_for
from interpreter.sessions.revival import Heritage
from interpreter.sessions.session import Session
from interpreter.sessions.snapshots import Snapshot, Snapshots
from interpreter.sessions.upkeep import Upkeep

logger = logging.getLogger(__name__)
_SHUTDOWN_WAIT_S = 20


class SessionManager:
    def __init__(self, facilities: Facilities) -> None:
        self._facilities, self._settings, self._backend = facilities, facilities.settings, facilities.backend
        self._background, self.admission = facilities.background, facilities.admission
        self._directory = Directory(facilities)
        self.find, self.lookup = self._directory.find, self._directory.lookup
        self.page, self.open_to = self._directory.page, self._directory.open_to
        self.authority = facilities.authority
        self.snapshots = Snapshots(facilities)
        self.stock = facilities.supply.stock
        self._upkeep = Upkeep(facilities, self._directory, self.snapshots)

    def _open_sessions(self) -> list[Session]:
        return list(self._directory.open.values())

    def reached_by(self, principal: Principal) -> list[Session]:
        """The open ones. For the operator, those of every project."""
        return self._open_sessions() if principal.is_operator else list(self.open_to(principal))

    def vouched_for(self, principal: Principal, session_id: str) -> Session | None:
        """An open session, for a signed credential that this principal was given."""
        session = self._directory.open.get(session_id)
        return session if session and principal.reaches(session.record.project_id, session.id) else None

    async def open(self) -> None:
        """Adopt what an earlier server left running, and remove whatever else it left."""
        await self._directory.load()
        await self.snapshots.load()
        for session in self._open_sessions():
            if session.record.state == "starting":
                session.close("start_failed")
        sessions = self._open_sessions()
        orphans = set(self._backend.existing()) - {session.record.sandbox_id for session in sessions}
        for orphan in orphans:
            logger.info("removing a sandbox that belongs to no session", extra={"sandbox": orphan})
        await asyncio.gather(*map(self._backend.remove, orphans), *(session.reload() for session in sessions))
        await self._backend.clear_staging({name for session in sessions for name in session.checkpoints()})
        for session in sessions:
            session.carry_on()
        self._upkeep.start()

    def turn_away(self) -> None:
        """The first step of a shutdown: take no more work, and answer all who wait."""
        if not self._facilities.is_closing:
            self._facilities.is_closing = True
            self._upkeep.stop()
            for session in self._open_sessions():
                session.turn_away()

    async def close(self) -> None:
        self.turn_away()
        await asyncio.gather(*(session.put_away() for session in self._open_sessions()))
        await self._upkeep.collect_assets()
        await self._background.finish(_SHUTDOWN_WAIT_S)
        await self._backend.clear_staging({name for s in self._open_sessions() for name in s.checkpoints()})

    async def delete_project(self, principal: Principal, project_id: str) -> None:
        def require_empty() -> None:
            if any(self._directory.of_project(project_id)) or self.snapshots.count(project_id):
                raise Conflict(
                    "project_conflict", "The project has sessions or snapshots. Delete those first."
                )

        await self.authority.delete_project(principal, project_id, require_empty)

    async def delete(self, principal: Principal, session: Session) -> None:
        """The sandbox goes even if the disk is too full to record it."""
        if session.record.state == "closed":
            session.log.audit("session_closed", reason="deleted", actor=principal.actor)
        session.close("deleted", principal)
        session.record.close_reason = "deleted"
        session.log.save()
        with suppress(RequestError):
            await session.log.commit()

    def images(self) -> list[Image]:
        return [image for name in self._backend.image_names() if (image := self._backend.find_image(name))]

    def kernelspec_name(self, image: Image, kernelspec: str) -> str:
        """Jupyter has one list of names for all images."""
        return kernelspec if image.name == self._settings.default_image else f"{kernelspec}-{image.name}"

    def kernel_logos(self, image: Image, kernelspec: str) -> Mapping[str, bytes]:
        return self._backend.kernel_logos(image, kernelspec)

    def outfit_of(self, session: Session) -> Outfit:
        record = session.record
        return Outfit.of(self._facilities, record.project_id, record.image, record.limits, record.has_egress)

    def outfit_of_new(self, principal: Principal, image: str | None) -> Outfit:
        limits = resolve_limits(LimitsRequest(), self._settings)
        return Outfit.of(self._facilities, principal.project_id, self.image(image), limits, True)

    def image(self, name: str | None) -> Image:
        """None stands for the default."""
        name = name or self._settings.default_image
        if image := self._backend.find_image(name):
            return image
        raise Invalid(
            "unknown_image",
            f"There is no image {name!r}. This server has: {', '.join(self._backend.image_names())}. "
            "Its operator can add one with `cellblock image build` or `import`.",
        )

    async def create(
        self,
        principal: Principal,
        request: SessionRequest,
        key: str | None = None,
        lease: Lease | None = None,
    ) -> tuple[Session, bool]:
        """The session, and whether it is new."""
        retry_name, heritage = _retry_name(key, request), None
        with ExitStack() as held:
            if request.snapshot_id and not self._directory.named(
                principal.project_id, request.name, retry_name
            ):
                snapshot = self.snapshots.find(principal, request.snapshot_id)
                held.enter_context(self._facilities.vault.pinned(*snapshot.saved.blobs))
                record, heritage = self._plan_from_snapshot(request, snapshot)
            else:
                record = self._plan(principal, request, request.name, "python")
            record.retry_name, record.lease = retry_name, lease
            session, is_new = await self._obtain(principal, record, heritage)
        record = session.record
        difference = first_difference(request, record.image, record.limits, record.is_ephemeral)
        if record.has_egress and not request.egress:
            difference = difference or "egress True, not False"
        if not is_new and difference:
            message = (
                f"The session {record.name!r} exists with {difference}. Delete it, or choose another name."
            )
            raise Conflict("session_conflict", message)
        return session, is_new

    def _plan_from_snapshot(
        self, request: SessionRequest, snapshot: Snapshot
    ) -> tuple[SessionRecord, Heritage]:
        likeness = snapshot.likeness
        times = request.limits.model_dump(include={"execution_timeout_s", "ttl_s"}, exclude_none=True)
        limits = resolve_limits(LimitsRequest(**likeness.limits.model_dump() | times), self._settings)
        if difference := first_difference(request, likeness.image, limits, request.ephemeral):
            message = (
                f"The snapshot was taken with {difference}, and its memory needs the same. Leave that out."
            )
            raise Conflict("snapshot_conflict", message)
        own = {"name": request.name, "metadata": request.metadata, "is_ephemeral": request.ephemeral}
        own["has_egress"] = likeness.has_egress and request.egress
        return _heir(
            snapshot.project_id, snapshot.saved, likeness, request.env, request.reseed, limits=limits, **own
        )

    async def fork(
        self,
        principal: Principal,
        parent: Session,
        request: ForkRequest,
        key: str | None = None,
        lease: Lease | None = None,
    ) -> Session:
        principal.require_unbound("make another sandbox")
        retry_name, project_id = _retry_name(key, request, parent.id), parent.record.project_id
        if earlier := self._directory.named(project_id, retry_name):
            await earlier.has_started.wait()
            if earlier.record.close_reason != "start_failed":
                return earlier
        parent.require_usable()
        self._facilities.require_checkpoints("fork a session")
        taken = Conflict(
            "session_conflict", f"There is a session {request.name!r}. Delete it, or choose another name."
        )
        if self._directory.named(project_id, request.name):
            raise taken
        self._require_a_place(project_id, parent.record.limits)
        own = {
            "name": request.name,
            "metadata": parent.record.metadata if request.metadata is None else request.metadata,
            "is_ephemeral": request.ephemeral or parent.record.is_ephemeral,
            "retry_name": retry_name,
            "lease": lease,
            "has_egress": parent.record.has_egress,
        }
        async with parent.saver.present_state() as (source, likeness):
            heir = _heir(
                project_id, source, likeness, request.env, request.reseed, limits=likeness.limits, **own
            )
            session, is_new = await self._obtain(principal, *heir)
        if not is_new and (retry_name is None or session.record.retry_name != retry_name):
            raise taken
        return session

    async def cancel(self, principal: Principal, key: str) -> None:
        """Stop what was started with this Idempotency-Key, for a client that never learnt its id."""
        keyed = [
            job
            for session in self.reached_by(principal)
            for job in session.unfinished()
            if job.books.idempotency_key == key
            # Another project may happen to use the operator's key.
            and (session.record.project_id == principal.project_id or job.books.actor == principal.actor)
        ]
        for job in keyed:
            job.stop("cancel")
        for job in keyed:
            await job.settled(until_end=True)

    async def create_for_jupyter(
        self, principal: Principal, request: SandboxRequest, kernelspec: str
    ) -> Session:
        """A session that stands for one Jupyter kernel."""
        record = self._plan(principal, request, None, kernelspec)
        record.belongs_to_jupyter = True
        return (await self._obtain(principal, record))[0]

    async def run(
        self, principal: Principal, request: RunRequest, key: str | None
    ) -> tuple[Session, Execution]:
        """One execution in a session of its own, which closes when the execution ends."""
        timeout_for(request.timeout_s, Limits(), self._settings)
        # No one else can choose a name with a slash.
        name = f"run/{hashlib.sha256(key.encode()).hexdigest()}" if key is not None else None
        asked = fingerprint(request)
        earlier = await self._directory.lookup(principal, name) if name else None
        if earlier and key and (execution := await earlier.history.by_key(Execution, key, asked)):
            return earlier, execution
        language = request.language or "python"
        record = self._plan(principal, request, name, language)
        record.is_one_shot = True
        session, is_new = await self._obtain(principal, record)
        cell = ExecutionRequest(code=request.code, language=language, timeout_s=request.timeout_s)
        try:
            return session, await session.work.execute(principal, cell, key, asked)
        except BaseException:
            if is_new and not session.record.jobs_made:
                session.close("finished")
            raise

    def _plan(
        self, principal: Principal, request: SandboxRequest, name: str | None, language: str
    ) -> SessionRecord:
        session_id, image = str(uuid.uuid4()), self.image(request.image)
        return SessionRecord(
            id=session_id,
            project_id=principal.project_id,
            name=name,
            image=image,
            limits=resolve_limits(request.limits, self._settings),
            env=request.env,
            metadata=request.metadata,
            is_ephemeral=request.ephemeral,
            has_egress=request.egress,
            kernels={session_id: find_kernelspec(image, language)},
        )

    async def _obtain(
        self, principal: Principal, record: SessionRecord, heritage: Heritage | None = None
    ) -> tuple[Session, bool]:
        """The session that has the record's name, or else a new one."""

        def namesake() -> Session | None:
            return self._directory.named(record.project_id, *record.names)

        principal.require("run")
        if (own := namesake()) is None or own.id != principal.session_id:
            principal.require_unbound("make or reach another sandbox")
        while True:
            if (existing := namesake()) is None:
                principal.require_unbound("make another sandbox")
                self._require_a_place(record.project_id, record.limits)
                expected_bytes = heritage.source.memory_bytes if heritage else 0
                room = await self.admission.admit(
                    record.limits.memory_mb, expected_bytes, unless=lambda: bool(namesake())
                )
                if (existing := namesake()) is None and not self._facilities.is_closing:
                    break
                room.leave()
                self._facilities.require_serving()
            assert existing is not None
            await existing.has_started.wait()
            if existing.record.close_reason != "start_failed":
                return existing, False
        try:
            # Others may have been admitted meanwhile.
            self._require_a_place(record.project_id, record.limits)
        except RequestError:
            room.leave()
            raise
        record.created_at = record.last_activity = now()
        session = Session(record, 0, self._facilities)
        self._directory.add(session)
        facts = {"image": record.image.name, "limits": record.limits, "ephemeral": record.is_ephemeral}
        session.log.audit("session_created", actor=principal.actor, copy_of=record.copy_of, **facts)
        starting = session.start(room, heritage)
        # If the client leaves, a session that it could never find again is not worth finishing.
        await (asyncio.shield(starting) if record.name and not record.is_one_shot else starting)
        return session, True

    def _require_a_place(self, project_id: str, limits: Limits) -> None:
        def sizes_mb() -> list[int]:
            return [
                limits.memory_mb,
                *(s.record.limits.memory_mb for s in self._directory.of_project(project_id)),
            ]

        self._facilities.require_serving()
        project = self.authority.projects.get(project_id)
        project.require_quota("max_sessions", lambda: len(sizes_mb()))
        project.require_quota("total_memory_mb", lambda: sum(sizes_mb()))
        if len(self._directory.open) >= (maximum := self._settings.max_open_sessions):
            message = (
                f"The server has its maximum of {maximum} sessions, hibernated ones included. Delete some."
            )
            raise TooMany("too_many_sessions", message, retry_after_s=60)


def _retry_name(key: str | None, request: Request, parent_id: str = "") -> str | None:
    if key is None:
        return None
    check_idempotency_key(key)
    return f"retry/{hashlib.sha256(f'{parent_id}{fingerprint(request)}{key}'.encode()).hexdigest()}"


def _heir(
    project_id: str,
    source: Copy | Saved,
    likeness: Likeness,
    env: dict[str, str],
    reseed: bool,
    **own: Any,
) -> tuple[SessionRecord, Heritage]:
    ids = {kernel_id: str(uuid.uuid4()) for kernel_id in likeness.kernels}
    if len(whole_env := likeness.env | env) > MAX_ENV_ENTRIES:
        raise Invalid(
            "limit_exceeded", f"With the original's, env would have over {MAX_ENV_ENTRIES} entries."
        )
    record = SessionRecord(
        id=ids[likeness.session],
        project_id=project_id,
        copy_of=likeness.session,
        placeholder_seeds=[new_seed(), *likeness.placeholder_seeds[:MAX_ANCESTORS]],
        image=likeness.image,
        env=whole_env,
        kernels={ids[kernel_id]: spec for kernel_id, spec in likeness.kernels.items()},
        kernel_folders={ids[kernel_id]: folder for kernel_id, folder in likeness.kernel_folders.items()},
        untold={ids[kernel_id]: list(losses) for kernel_id, losses in likeness.untold.items()},
        **own,
    )
    return record, Heritage(source, ids, env, reseed)
