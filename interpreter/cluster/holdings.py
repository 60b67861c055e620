"""The sessions that a node owns, and how far the cluster's copy of each is behind."""

import asyncio
import time
from dataclasses import dataclass, field

from interpreter.cluster.bundles import Bundle
from interpreter.sessions.state.coordinator import SessionMoving
from interpreter.sessions.state.log import Move
from interpreter.sessions.state.record import SessionRecord
from interpreter.store.cluster.directory import Claim


@dataclass(eq=False)
class Holding:
    """One session that this node owns."""

    claim: Claim
    record: SessionRecord
    """The record as of its last write, which is the live one while the session is loaded."""
    last_seq: int = 0
    bundle: Bundle = field(default_factory=Bundle)
    outline: object = None
    """What the directory has of `entries.outline`."""
    writes: int = 0
    """Counts the writes to this node's database."""
    bundled_writes: int = 0
    may_seem_asleep: bool = False
    """Whether the directory may have it as hibernated, so that another node would restore its memory."""
    is_waking: bool = False
    is_registered: bool = True
    """False until the directory is known to have it."""
    move: Move | None = None
    used_at: float = field(default_factory=lambda: time.monotonic())
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held by whatever writes its row in the directory."""
    catching_up: asyncio.Task[None] | None = None

    @property
    def id(self) -> str:
        return self.claim.session_id

    @property
    def is_awake(self) -> bool:
        return self.is_waking or self.record.state in ("starting", "running")

    def require_staying(self) -> None:
        if self.move:
            raise SessionMoving.until(self.move.is_over, did_nothing=True)


class Holdings(dict[str, Holding]):
    """All of a node's holdings by session id, and the moves that the lower parts ask for."""

    def __init__(self) -> None:
        super().__init__()
        self.lost: set[Holding] = set()
        """Those that turned out to be another node's."""
        self.unrestorable: dict[Holding, tuple[str, asyncio.Event]] = {}
        """Those whose memory this node cannot restore, each with the node to try and the move's end."""
        self.needs_moves = asyncio.Event()
