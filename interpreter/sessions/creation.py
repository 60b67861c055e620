"""Makes sessions: empty, from a snapshot, as a fork, or for one run. A retry finds the one that it made."""

import asyncio
import hashlib
import uuid
from contextlib import ExitStack
from typing import Any

from interpreter.common.limits import MAX_ANCESTORS, MAX_ENV_ENTRIES
from interpreter.errors import Conflict, Invalid, RequestError, TooMany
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
from interpreter.sessions.attachment import Copy
from interpreter.sessions.catalog import Catalog
from interpreter.sessions.directory import Directory
from interpreter.sessions.facilities import Facilities
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.kernels import find_kernelspec
from interpreter.sessions.record import Lease, Likeness, Saved, SessionRecord, new_seed, now
from interpreter.sessions.requests import (
    check_idempotency_key,
    fingerprint,
    first_difference,
    resolve_limits,
    timeout_for,
)
from interpreter.sessions.saving.revival import Heritage
from interpreter.sessions.saving.snapshots import Snapshot, Snapshots
from interpreter.sessions.session import Session


class Creation:
    def __init__(
        self, facilities: Facilities, directory: Directory, snapshots: Snapshots, catalog: Catalog
    ) -> None:
        self._facilities, self._settings = facilities, facilities.settings
        self._directory, self._snapshots, self._catalog = directory, snapshots, catalog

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
                snapshot = self._snapshots.find(principal, request.snapshot_id)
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
        session_id, image = str(uuid.uuid4()), self._catalog.image(request.image)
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
                room = await self._facilities.admission.admit(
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
        project = self._facilities.authority.projects.get(project_id)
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
