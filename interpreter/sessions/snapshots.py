"""Named snapshots: saved sessions that new ones can start from, kept until they are deleted."""

import asyncio
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from operator import attrgetter
from typing import Any

from pydantic import Field

from interpreter import models
from interpreter.common.clock import now
from interpreter.common.tasks import Background
from interpreter.errors import Conflict, NotFound, TooMany
from interpreter.models import paging
from interpreter.models.users import Person
from interpreter.policy.projects import Projects
from interpreter.policy.roles import Principal, scoped
from interpreter.sessions.provisioning.checkpoint_store import CheckpointStore
from interpreter.sessions.session import Session
from interpreter.sessions.state.record import blob_sizes
from interpreter.sessions.state.saved import CloneSpec, SavedState
from interpreter.sessions.state.stored import DocumentFormat, Stored
from interpreter.store import audit_chain
from interpreter.store.rows import SnapshotRow
from interpreter.store.sealing import EnvSealer
from interpreter.store.shared_tables import SharedTables

_CACHED_FOR_S = 600


class Snapshot(Stored):
    """A snapshot as it is stored."""

    format: DocumentFormat = 2
    id: str
    project_id: str
    name: str | None
    metadata: dict[str, Any]
    created_at: datetime
    saved: SavedState
    clone_spec: CloneSpec = Field(alias="likeness")
    """Its `env` is empty. `Snapshots.clone_spec_of` fills that in from `sealed_env`."""
    sealed_env: str | None = None
    owner: Person | None = None
    """The user that it is private to."""
    account: str = ""

    @property
    def owner_id(self) -> str | None:
        return self.owner.id if self.owner else None

    def is_open_to(self, principal: Principal) -> bool:
        return principal.can_access(self.project_id) and principal.is_among(self.owner_id)

    def audit_record(self, kind: str, principal: Principal) -> audit_chain.Record:
        facts = {"snapshot_id": self.id, "actor": principal.actor}
        private = {"owner_id": self.owner.id} if self.owner else {}
        return audit_chain.entry(kind, self.project_id, self.clone_spec.session, **facts, **private)

    def view(self) -> models.Snapshot:
        return models.Snapshot(
            **self.model_dump(include={"id", "name", "metadata", "created_at"}),
            session_id=self.clone_spec.session,
            image=self.clone_spec.image.name,
            root=self.clone_spec.image.has_root,
            limits=self.clone_spec.limits,
            volumes=self.clone_spec.volumes,
            size=self.saved.stored_bytes,
        )


class Snapshots:
    """All snapshots of a server."""

    def __init__(
        self,
        tables: SharedTables,
        sealer: EnvSealer,
        checkpoints: CheckpointStore,
        projects: Projects,
        background: Background,
        maximum: int,
    ) -> None:
        self._tables, self._sealer = tables, sealer
        self._checkpoints, self._projects = checkpoints, projects
        self._used_at: dict[str, float] = {}
        self._background, self._maximum = background, maximum
        self._by_id: dict[str, Snapshot] = {}
        self._unfinished: list[tuple[str, str | None]] = []
        """The project and name of each that is being taken."""

    def __iter__(self) -> Iterator[Snapshot]:
        return iter(self._by_id.values())

    async def load(self) -> None:
        await self._tables.watch_snapshots(self._apply)

    def _apply(self, snapshot_id: str, document: str | None) -> None:
        if document:
            self._by_id[snapshot_id] = Snapshot.model_validate_json(document)
        else:
            self._by_id.pop(snapshot_id, None)
            self._used_at.pop(snapshot_id, None)
            self._checkpoints.may_hold_garbage.set()

    def lately_used(self) -> list[Snapshot]:
        """List those whose blobs are worth caching on a node. A single server's rows refer to all."""
        since = time.monotonic() - _CACHED_FOR_S
        return [self._by_id[key] for key, used_at in self._used_at.items() if used_at > since]

    def _named(self, project_id: str, name: str) -> Snapshot | None:
        """Find a snapshot by a name that is scoped to its owner."""
        own = (snapshot for snapshot in self._by_id.values() if snapshot.project_id == project_id)
        return next((s for s in own if s.name and scoped(s.owner_id, s.name) == name), None)

    def find(self, principal: Principal, id_or_name: str) -> Snapshot:
        project_id = principal.project_id
        # A user can also start from one of the project's, such as a prepared environment.
        named = self._named(project_id, principal.own_name(id_or_name)) or self._named(project_id, id_or_name)
        if (snapshot := self._by_id.get(id_or_name.lower()) or named) and snapshot.is_open_to(principal):
            return snapshot
        message = f"There is no snapshot {id_or_name[:128]!r}. List them with GET /v1/snapshots."
        raise NotFound("snapshot_not_found", message)

    @contextmanager
    def pinned(self, principal: Principal, id_or_name: str) -> Iterator[Snapshot]:
        """Find a snapshot, and keep its blobs for the block even if it is deleted."""
        snapshot = self.find(principal, id_or_name)
        self._used_at[snapshot.id] = time.monotonic()
        with self._checkpoints.keeping(snapshot.saved):
            yield snapshot

    def clone_spec_of(self, snapshot: Snapshot) -> CloneSpec:
        """Return what a new session takes over from a snapshot, with its `env` decrypted."""
        env = self._sealer.open(snapshot.id, snapshot.sealed_env)
        return snapshot.clone_spec.model_copy(update={"env": env})

    def page(
        self,
        principal: Principal,
        after: float | None,
        limit: int,
        session_id: str | None,
        name: str | None = None,
    ) -> models.Page[models.Snapshot]:
        """Return a page of one session's snapshots, or else of the principal's project's."""
        reached = (s for s in self._by_id.values() if s.is_open_to(principal))
        own = (s for s in reached if session_id or s.project_id == principal.project_id)
        made_at = attrgetter("created_at")
        wanted = (s for s in own if session_id in (None, s.clone_spec.session) and name in (None, s.name))
        return paging.paginate(sorted(wanted, key=made_at), made_at, Snapshot.view, after, limit)

    def count(self, project_id: str) -> int:
        """Count a project's snapshots, with those that are being taken."""
        owners = [*(s.project_id for s in self._by_id.values()), *(owner for owner, _ in self._unfinished)]
        return owners.count(project_id)

    async def create(
        self, principal: Principal, session: Session, request: models.SnapshotRequest
    ) -> Snapshot:
        """Take a snapshot of a session. It goes on if the client leaves."""
        principal.require_unbound("take a snapshot")
        session.require_usable()
        session.context.require_checkpoints("take a snapshot")
        project_id, owner = session.record.project_id, principal.person or session.record.owner
        name = request.name and scoped(owner.id if owner else None, request.name)
        self._require_room(project_id, name, self._unfinished)
        self._unfinished.append((project_id, name))
        taking = self._background.spawn(self._take(principal, session, request, owner))
        taking.add_done_callback(lambda _: self._unfinished.remove((project_id, name)))
        return await asyncio.shield(taking)

    def _require_room(
        self, project_id: str, name: str | None, unfinished: list[tuple[str, str | None]]
    ) -> None:
        if name and (self._named(project_id, name) or (project_id, name) in unfinished):
            message = f"There is a snapshot {name.rpartition('/')[2]!r}. Delete it, or choose another name."
            raise Conflict("snapshot_exists", message)
        owners = [*(s.project_id for s in self._by_id.values()), *(owner for owner, _ in unfinished)]
        if len(owners) >= self._maximum:
            raise TooMany(
                "too_many_snapshots", f"The server has its maximum of {self._maximum} snapshots. Delete some."
            )
        self._projects.get(project_id).require_quota("max_snapshots", lambda: owners.count(project_id) + 1)

    async def _take(
        self, principal: Principal, session: Session, request: models.SnapshotRequest, owner: Person | None
    ) -> Snapshot:
        name = request.name and scoped(owner.id if owner else None, request.name)
        async with session.copier.state_for_snapshot() as (saved, clone_spec):
            snapshot_id = str(uuid.uuid4())
            snapshot = Snapshot(
                id=snapshot_id,
                project_id=session.record.project_id,
                name=request.name,
                metadata=request.metadata,
                created_at=now(),
                saved=saved,
                clone_spec=clone_spec.model_copy(update={"env": {}}),
                sealed_env=self._sealer.seal(snapshot_id, clone_spec.env),
                owner=owner,
                account=principal.account,
            )
            await self._tables.add_snapshot(
                SnapshotRow(snapshot.id, snapshot.project_id, snapshot.model_dump_json()),
                blob_sizes(saved),
                snapshot.audit_record("snapshot_taken", principal),
                lambda: self._require_room(snapshot.project_id, name, []),
                snapshot.account,
            )
        return snapshot

    async def delete(self, principal: Principal, snapshot: Snapshot) -> None:
        audit_record = snapshot.audit_record("snapshot_deleted", principal)
        removal = self._tables.delete_snapshot(snapshot.id, snapshot.project_id, audit_record)
        await asyncio.shield(self._background.spawn(removal))
