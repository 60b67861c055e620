"""What the core asks of the rest of a cluster, and the answers that a single server gives itself."""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from pydantic import BaseModel, Field

from interpreter.errors import RequestError, Unavailable
from interpreter.models import SandboxUsage
from interpreter.policy.roles import Principal
from interpreter.sandbox.contract import Image
from interpreter.sessions.idempotency import IdempotencyKey
from interpreter.sessions.state.record import SessionRecord
from interpreter.sessions.state.saved import SavedState
from interpreter.store.rows import Alias, SessionRow, UnreadMessage


class Elsewhere(Exception):
    """The news that another node must serve a request. Nothing has been done for it yet."""

    def __init__(
        self,
        node_id: str,
        session_id: str | None = None,
        search: "Search | None" = None,
        *,
        is_optional: bool = False,
    ) -> None:
        """`search` is what found the session there. With `is_optional`, that node only has more room."""
        self.node_id, self.session_id, self.search, self.is_optional = (
            node_id,
            session_id,
            search,
            is_optional,
        )


class SessionMoving(Unavailable):
    """The refusal of work by a session that is leaving this node, or has left it."""

    is_over: asyncio.Event | None = None
    """Set when the move has ended, and the session can be looked for again."""
    did_nothing = False
    """Whether the request has had no effect, so that even one which is not idempotent can be repeated."""

    @classmethod
    def until(cls, is_over: asyncio.Event, *, did_nothing: bool = False) -> "SessionMoving":
        error = cls("session_moving", "The session is moving to another node. Try again.", retry_after_s=1)
        error.is_over, error.did_nothing = is_over, did_nothing
        return error

    @classmethod
    def already_over(cls, *, did_nothing: bool = False) -> "SessionMoving":
        (is_over := asyncio.Event()).set()
        return cls.until(is_over, did_nothing=did_nothing)


@dataclass(frozen=True)
class Search:
    """What a session is looked for by. An alias of the kind `id` is the session's own id."""

    project_id: str | None
    """Whose aliases count. None is every project's. An id is found in any."""
    aliases: tuple[Alias, ...]
    principal: Principal | None = None
    """If given, a session that it cannot reach is not found."""
    or_closed: bool = False


@dataclass(frozen=True)
class Arrival:
    """A session whose rows have just been copied into this node's database."""

    row: SessionRow
    unread: Sequence[UnreadMessage] = field(default_factory=tuple)


class KernelStatus(BaseModel):
    """What Jupyter's lists show of a kernel's activity."""

    is_busy: bool = False
    connections: int = 0


class SessionStatus(BaseModel):
    """A session's record, with what only a node that has loaded it knows."""

    record: SessionRecord
    last_seq: int
    saved_at: datetime | None
    node: str | None = None
    has_started: bool = True
    busy: bool = False
    frozen: bool = False
    usage: SandboxUsage | None = None
    kernels: dict[str, KernelStatus] = Field(default_factory=dict)

    @classmethod
    def stored(cls, row: SessionRow) -> Self:
        record = SessionRecord.from_row(row)
        return cls(record=record, last_seq=row.last_seq, saved_at=record.saved_at)

    def created_at(self) -> datetime:
        return self.record.created_at


class Coordinator:
    """Shares sessions with other nodes. This base class is a single server's, which has none to ask."""

    node_name: str | None = None
    node_id = ""

    # The right to run code

    @property
    def refusal(self) -> RequestError | None:
        """Why this node may serve none of its sessions now, as another might be about to take them over."""
        return None

    async def wait_for_lease(self) -> None:
        """Wait until there is no `refusal`."""

    # Finding sessions

    def follow_known_route(self, search: Search) -> None:
        """Raise `Elsewhere` if the session was on another node a moment ago."""

    async def locate(self, search: Search) -> str | None:
        """Return the id of a session that this node holds or may claim. Raise `Elsewhere` for another's."""
        return None

    async def has_name(self, project_id: str, names: Collection[str]) -> bool:
        """Whether an open session on another node, or on none, has one of these names."""
        return False

    @asynccontextmanager
    async def locked(self, project_id: str, alias: Alias) -> AsyncIterator[None]:
        """Keep the other nodes out of a short block that looks an alias up, and adds it if it is free."""
        yield

    async def claim(self, session_id: str) -> Arrival | None:
        """Become a session's owner, and copy its rows. Return None if it is here already, or is gone."""
        return None

    async def pull(self, elsewhere: Elsewhere) -> None:
        """Have a session moved to this node, for a request that needs it beside one that is here."""

    async def statuses(self, session_ids: Collection[str]) -> dict[str, SessionStatus]:
        """Ask the nodes that hold any of these sessions how they are."""
        return {}

    # Starting and waking

    def require_image_arrived(self, name: str) -> None:
        """Refuse an image that the cluster has, and this node is still fetching."""

    def place(self, *, must_stay: bool) -> None:
        """Raise `Elsewhere` if a new session had better start on another node."""

    async def register(self, record: SessionRecord) -> bool:
        """Enter a new session in the directory, under the quotas. Return False if its name is taken."""
        return True

    @asynccontextmanager
    async def waking(self, record: SessionRecord) -> AsyncIterator[None]:
        """Count a session as awake from the start of the block, as its sandbox may then run code."""
        yield

    async def count_memory(self, record: SessionRecord, memory_mb: int) -> None:
        """Have all nodes count a session with another `memory_mb`, under its project's quota."""

    async def fetch(self, image: Image, saved: SavedState | None) -> None:
        """Bring to this node all that it needs in order to restore a save."""

    def refuse_to_drop_memory(self, record: SessionRecord, why: str) -> None:
        """Raise, if another node might restore the memory that this one cannot."""

    async def find_template(self, prefix: str) -> str | None:
        """Return the name of a template that another node has built, and fetch it."""
        return None

    async def share_template(self, prefix: str, name: str) -> str:
        """Offer a template to the other nodes. Return the one to use, which may be an earlier node's."""
        return name

    # Batches

    @property
    def takes_work(self) -> bool:
        """Whether this node should look for work that no request has brought to it."""
        return True

    def is_live(self, node_id: str) -> bool:
        """Whether another node has its lease, as far as this one knows."""
        return False

    def keep_new_sessions_here(self) -> None:
        """Have the current task's sessions start on this node, even if another has more room."""

    # Running and saving

    async def claim_job_key(self, record: SessionRecord, key: IdempotencyKey) -> None:
        """Refuse a job that the session does not know of, if a node that died may have run it."""

    async def before_code_runs(self, record: SessionRecord) -> None:
        """Make sure that no other node would take the session for hibernated."""

    async def note_stored(self, record: SessionRecord, last_seq: int) -> None:
        """Hear that a session's changes are in this node's database. It never raises, and waits briefly."""

    async def reserve_storage(self, record: SessionRecord, size: int, quota_bytes: int) -> bool:
        """Have all nodes count what a save adds. Return False if their saves would pass the quota with it."""
        return True

    async def publish(self, record: SessionRecord) -> None:
        """Wait until all that this node has stored of a session would survive the node."""
