"""Turns requests into new sessions: empty, from a snapshot, as a fork, or for one run."""

import asyncio
import uuid
from contextlib import ExitStack
from typing import Any

from interpreter.common.limits import MAX_ANCESTORS, MAX_ENV_ENTRIES
from interpreter.errors import Conflict, Invalid, TooMany
from interpreter.models import (
    ExecutionRequest,
    ForkRequest,
    Limits,
    LimitsRequest,
    RunRequest,
    SandboxRequest,
    SessionRequest,
    VolumeMount,
)
from interpreter.models.users import Person
from interpreter.policy.roles import Principal, scoped
from interpreter.sessions.execution.run_files import RunFiles
from interpreter.sessions.idempotency import IdempotencyKey
from interpreter.sessions.image_catalog import ImageCatalog
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.provisioning.restore import RestoreSource
from interpreter.sessions.provisioning.shared_checkpoint import SharedCheckpoint
from interpreter.sessions.request_checks import (
    find_kernelspec,
    first_difference,
    resolve_limits,
    resolve_timeout,
    volumes_difference,
)
from interpreter.sessions.run_attempts import RunAttempts
from interpreter.sessions.session import Session
from interpreter.sessions.snapshots import Snapshot, Snapshots
from interpreter.sessions.starter import SessionStarter
from interpreter.sessions.state.coordinator import Elsewhere
from interpreter.sessions.state.notices import PendingNotices
from interpreter.sessions.state.record import E2bTimeout, SessionRecord, new_placeholder_seed
from interpreter.sessions.state.saved import CloneSpec, SavedState
from interpreter.settings import Settings
from interpreter.volumes.mounter import Mounter

_RUN_LANGUAGE = "python"
_KERNELSPECS_WITH_STDIN = ("python3", "bash")


class SessionCreator:
    """Works out a new session's record from a request, and has it started."""

    def __init__(
        self,
        settings: Settings,
        starter: SessionStarter,
        snapshots: Snapshots,
        catalog: ImageCatalog,
        attempts: RunAttempts,
        mounter: Mounter,
    ) -> None:
        self._settings, self._starter, self._attempts = settings, starter, attempts
        self._snapshots, self._catalog, self._mounter = snapshots, catalog, mounter

    async def create(
        self,
        principal: Principal,
        request: SessionRequest,
        idempotency_key: str | None = None,
        e2b_timeout: E2bTimeout | None = None,
    ) -> tuple[Session, bool]:
        """Return the session that a request names or has already made, or a new one. Say if it is new."""
        key = IdempotencyKey.of(idempotency_key, request)
        hidden_name = key.name_for_session() if key else None
        own = {"name": request.name, "idempotency_name": hidden_name, "e2b_timeout": e2b_timeout}
        with ExitStack() as held:
            if request.snapshot_id and not await self._starter.has_named(
                principal.project_id, *_stored_names(principal.owner_id, request.name, hidden_name)
            ):
                snapshot = held.enter_context(self._snapshots.pinned(principal, request.snapshot_id))
                record, source = self._record_from_snapshot(
                    request, snapshot, **own, **_ownership(principal, snapshot.owner)
                )
                if record.image.has_root:
                    self._catalog.require_root_allowed(principal)
            else:
                record, source = self._new_record(principal, request, None, **own), None
            session, is_new = await self._starter.find_or_start(principal, record, source)
        if not is_new:
            _require_match(request, record.volumes, session.record)
        return session, is_new

    async def fork(
        self,
        principal: Principal,
        parent: Session,
        request: ForkRequest,
        idempotency_key: str | None = None,
        e2b_timeout: E2bTimeout | None = None,
    ) -> Session:
        """Make a session with a copy of another's memory and files."""
        principal.require_unbound("make another sandbox")
        key, project_id = IdempotencyKey.of(idempotency_key, request), parent.record.project_id
        hidden_name = key.name_for_session(parent.id) if key else None
        owner_id = principal.person.id if principal.person else parent.record.owner_id
        if earlier := await self._starter.find_started_here(
            project_id, hidden_name and scoped(owner_id, hidden_name)
        ):
            return earlier
        parent.require_usable()
        parent.context.require_checkpoints("fork a session")
        if parent.record.image.has_root:
            self._catalog.require_root_allowed(principal)
        taken = Conflict(
            "session_conflict", f"There is a session {request.name!r}. Delete it, or choose another name."
        )
        if await self._starter.has_named(project_id, *_stored_names(owner_id, request.name)):
            raise taken
        self._starter.require_quota(project_id, parent.record.limits)
        own = {
            "project_id": project_id,
            "name": request.name,
            "idempotency_name": hidden_name,
            "metadata": parent.record.metadata if request.metadata is None else request.metadata,
            "is_ephemeral": request.ephemeral or parent.record.is_ephemeral,
            "e2b_timeout": e2b_timeout,
            "has_egress": parent.record.has_egress,
            **_ownership(principal, parent.record.owner),
        }
        async with parent.copier.state_for_fork() as (state, spec):
            record, source = _clone(state, spec, request.env, request.reseed, limits=spec.limits, **own)
            try:
                session, is_new = await self._starter.find_or_start(principal, record, source)
            except Elsewhere:
                raise taken from None
        if not is_new and (hidden_name is None or session.record.idempotency_name != hidden_name):
            raise taken
        return session

    async def create_for_jupyter(
        self, principal: Principal, request: SandboxRequest, kernelspec: str
    ) -> Session:
        """Make a session that stands for one Jupyter kernel."""
        record = self._new_record(principal, request, kernelspec, name=None, belongs_to_jupyter=True)
        return (await self._starter.find_or_start(principal, record))[0]

    async def run(
        self,
        principal: Principal,
        request: RunRequest,
        idempotency_key: str | None,
        batch_id: str | None = None,
    ) -> tuple[Session, Execution]:
        """Queue one cell in a one-shot session, which closes when the cell ends."""
        key = IdempotencyKey.of(idempotency_key, request)
        hidden_name = key.name_for_run() if key else None
        if key and (earlier := await self._attempts.find(principal, key)):
            return earlier
        record = self.record_for_run(principal, request, idempotency_name=hidden_name, batch_id=batch_id)
        session, is_new = await self._starter.find_or_start(principal, record)
        try:
            if key is None or await self._attempts.claim(session, key):
                return session, await submit_run(principal, session, request, key)
        finally:
            if is_new and not session.record.jobs_made:
                session.closer.close("finished")
                if key:
                    await asyncio.shield(self._attempts.give_up(session, key))
        # Another attempt has come and gone while this one waited for its sandbox.
        return await self.run(principal, request, idempotency_key, batch_id)

    async def create_for_runs(self, principal: Principal, request: RunRequest, batch_id: str) -> Session:
        """Start a one-shot session for a batch's runs that are like this one. The caller submits them."""
        record = self.record_for_run(principal, request, batch_id=batch_id)
        return (await self._starter.find_or_start(principal, record))[0]

    def record_for_run(self, principal: Principal, request: RunRequest, **own: Any) -> SessionRecord:
        """Check a run's request, and make the record of its session. Nothing is started or stored."""
        resolve_timeout(request.timeout_s, Limits(), self._settings)
        language = request.language or _RUN_LANGUAGE
        record = self._new_record(principal, request, language, name=None, is_one_shot=True, **own)
        if request.stdin is not None and record.kernels[record.id] not in _KERNELSPECS_WITH_STDIN:
            message = (
                f"stdin: only the python and bash kernels take it, not {language!r}. Give the input as "
                "one of `files`, or start the program from bash."
            )
            raise Invalid("invalid_request", message)
        return record

    def _new_record(
        self, principal: Principal, request: SandboxRequest, language: str | None, **own: Any
    ) -> SessionRecord:
        """Make the record of an empty session, whose first kernel runs `language`, if one is given."""
        session_id, image = str(uuid.uuid4()), self._catalog.image_for(principal, request)
        volumes = self._mounter.resolve(principal.project_id, request.volumes)
        return SessionRecord(
            id=session_id,
            project_id=principal.project_id,
            image=image,
            limits=resolve_limits(request.limits, self._settings),
            volumes=volumes,
            plain_env=_packages_env(volumes) | request.env,
            metadata=request.metadata,
            is_ephemeral=request.ephemeral,
            has_egress=request.egress,
            kernels={session_id: find_kernelspec(image, language) if language else image.first_kernelspec},
            **own,
            **_ownership(principal, None),
        )

    def _record_from_snapshot(
        self, request: SessionRequest, snapshot: Snapshot, **own: Any
    ) -> tuple[SessionRecord, RestoreSource]:
        spec = self._snapshots.clone_spec_of(snapshot)
        times = request.limits.model_dump(include={"execution_timeout_s", "ttl_s"}, exclude_none=True)
        limits = resolve_limits(LimitsRequest(**spec.limits.model_dump() | times), self._settings)
        for mount in spec.volumes:
            self._mounter.catalog.named(snapshot.project_id, mount.name)
        volumes = self._mounter.resolve(snapshot.project_id, request.volumes)
        difference = first_difference(request, spec.image, limits, request.ephemeral)
        if difference := difference or volumes_difference(volumes, spec.volumes):
            message = (
                f"The snapshot was taken with {difference}, and its memory needs the same. Leave that out."
            )
            raise Conflict("snapshot_conflict", message)
        own |= {
            "project_id": snapshot.project_id,
            "metadata": request.metadata,
            "is_ephemeral": request.ephemeral,
            "has_egress": spec.has_egress and request.egress,
        }
        return _clone(snapshot.saved, spec, request.env, request.reseed, limits=limits, **own)


async def submit_run(
    principal: Principal,
    session: Session,
    request: RunRequest,
    key: IdempotencyKey | None,
    *,
    as_script: bool = False,
) -> Execution:
    """Queue a run's cell. A batch's waits for the project's rate limit, and so wastes no sandbox."""
    cell = ExecutionRequest(
        code=request.code,
        language=request.language or _RUN_LANGUAGE,
        timeout_s=request.timeout_s,
        functions=request.functions,
        function_timeout_s=request.function_timeout_s,
    )
    run_files = RunFiles.of(request, session.files, session.record.image)
    while True:
        try:
            return await session.submitter.execute(
                principal, cell, key, run_files=run_files, as_script=as_script
            )
        except TooMany as error:
            if error.code != "rate_limited" or not session.record.batch_id:
                raise
            await asyncio.sleep(error.retry_after_s or 1)


def _ownership(principal: Principal, original: Person | None) -> dict[str, Any]:
    """Return whose a new session is. A copy that no user makes stays private to the original's owner."""
    return {"owner": principal.person or original, "account": principal.account}


def _stored_names(owner_id: str | None, *names: str | None) -> list[str]:
    return [scoped(owner_id, name) for name in names if name]


def _packages_env(volumes: list[VolumeMount]) -> dict[str, str]:
    """Return the variable that has pip and Python use the volume that is for packages, if there is one."""
    mount = next((mount for mount in volumes if mount.packages), None)
    return {"PYTHONUSERBASE": f"{mount.path}/.local"} if mount else {}


def _require_match(request: SessionRequest, volumes: list[VolumeMount], existing: SessionRecord) -> None:
    """Refuse to hand out an existing session that is not what the request asks for."""
    difference = first_difference(request, existing.image, existing.limits, existing.is_ephemeral)
    if existing.has_egress and not request.egress:
        difference = difference or "egress True, not False"
    if difference := difference or volumes_difference(volumes, existing.volumes):
        message = (
            f"The session {existing.name!r} exists with {difference}. Delete it, or choose another name."
        )
        raise Conflict("session_conflict", message)


def _clone(
    state: SharedCheckpoint | SavedState, spec: CloneSpec, env: dict[str, str], reseed: bool, **own: Any
) -> tuple[SessionRecord, RestoreSource]:
    """Make the record of a session that starts from another's state. Each kernel gets a new id."""
    ids = {kernel_id: str(uuid.uuid4()) for kernel_id in spec.kernels}
    if len(whole_env := spec.env | env) > MAX_ENV_ENTRIES:
        raise Invalid(
            "limit_exceeded", f"With the original's, env would have over {MAX_ENV_ENTRIES} entries."
        )
    notices = {ids[kernel_id]: [*pending] for kernel_id, pending in spec.pending_notices.root.items()}
    record = SessionRecord(
        id=ids[spec.session],
        copy_of=spec.session,
        placeholder_seeds=[new_placeholder_seed(), *spec.placeholder_seeds[:MAX_ANCESTORS]],
        image=spec.image,
        volumes=spec.volumes,
        plain_env=whole_env,
        kernels={ids[kernel_id]: name for kernel_id, name in spec.kernels.items()},
        kernel_folders={ids[kernel_id]: folder for kernel_id, folder in spec.kernel_folders.items()},
        terminals={terminal.id: terminal.copy_for(ids[spec.session]) for terminal in spec.terminals},
        pending_notices=PendingNotices(notices),
        background_output={
            ids[key]: kept.model_copy(deep=True) for key, kept in spec.background_output.items()
        },
        **own,
    )
    return record, RestoreSource(state, ids, env, reseed)
