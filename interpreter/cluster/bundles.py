"""A session's bundle: all that another node needs, besides its record, in order to go on with it.

Its history is in segments, so that a save uploads little more than what is new. A segment is a blob of JSON
lines: a header, and then one row in each line, after the row's kind.
"""

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, BinaryIO, Literal, cast

from pydantic import BaseModel, Field
from pydantic_core import from_json, to_json

from interpreter.common import limits
from interpreter.common.tasks import in_thread
from interpreter.sessions.provisioning.checkpoint_store import new_blob_name
from interpreter.sessions.state.saved import SavedState
from interpreter.store.blobs import Blobs
from interpreter.store.database import take_page
from interpreter.store.encryption import NewerFormat
from interpreter.store.queries import Store
from interpreter.store.rows import EventRow, JobRow, SessionRow, UnreadMessage

_HEADER = b'{"format":1}\n'
_FEW_EVENTS = 100


class Segment(BaseModel):
    """A blob with the events after the segment before, and the jobs that those ended."""

    blob: str
    last_seq: int
    events: int
    has_unfinished: bool = False
    """Whether it also has unfinished jobs or unread messages. Those count only in the last segment."""


class Bundle(BaseModel):
    """The stored description of a bundle."""

    format: Literal[1] = 1
    saved: SavedState | None = None
    history: list[Segment] = Field(default_factory=list)

    @classmethod
    def parse(cls, stored: str | None) -> "Bundle":
        return cls.model_validate_json(stored) if stored else cls()


def segments_to_keep(history: Sequence[Segment], new_events: int) -> list[Segment]:
    """Return the segments that a new one should follow. It replaces the rest.

    Each is over twice the size of the next, so there are few, and an event is uploaded only a few times.
    """
    kept = list(history)
    while kept and kept[-1].events <= max(2 * new_events, _FEW_EVENTS):
        new_events += kept.pop().events
    return kept


def _lines(kind: str, rows: Sequence[Sequence[object]]) -> bytes:
    return b"".join(to_json([kind, *row]) + b"\n" for row in rows)


async def write_history(
    store: Store,
    blobs: Blobs,
    history: Sequence[Segment],
    row: SessionRow,
    unfinished: Sequence[JobRow],
    unread: Sequence[UnreadMessage],
) -> list[Segment]:
    """Return a history that ends at the row's last event. If its last segment is new, it is in `blobs`."""
    has_unfinished, published_seq = bool(unfinished or unread), history[-1].last_seq if history else 0
    if published_seq == row.last_seq and not has_unfinished and not (history and history[-1].has_unfinished):
        return list(history)
    kept = segments_to_keep(history, await store.transfers.count_events(row.id, published_seq))
    seqs = range((kept[-1].last_seq if kept else 0) + 1, row.last_seq + 1)
    segment = Segment(
        blob=new_blob_name("history"), last_seq=row.last_seq, events=0, has_unfinished=has_unfinished
    )
    with closing(blobs.create(segment.blob)) as writer:
        messages = [(*message[:-1], [base64.b64encode(part) for part in message.parts]) for message in unread]
        await in_thread(writer.write, _HEADER + _lines("unfinished", unfinished) + _lines("unread", messages))
        after = seqs.start - 1
        while events := [
            e for e in await store.events_after(row.id, after, limits.MAX_PAGE_ITEMS) if e.seq in seqs
        ]:
            await in_thread(lambda: writer.write(_lines("event", events)))
            after, segment.events = events[-1].seq, segment.events + len(events)
        after = 0
        while jobs := await store.transfers.finished_jobs(row.id, seqs, after):
            await in_thread(lambda: writer.write(_lines("job", jobs)))
            after = jobs[-1].number
        writer.finish(is_durable=False)
    return [*kept, segment]


async def read_history(store: Store, segments: Sequence[BinaryIO | None]) -> list[UnreadMessage]:
    """Copy segments' rows into a database, and return the unread messages. A missing one shows as a gap."""
    unread = []
    for segment in filter(None, segments):
        lines = io.BufferedReader(cast(Any, segment))
        if await in_thread(lines.readline) != _HEADER:
            raise NewerFormat("its history has a later format")
        kinds = ("job", "unfinished") if segment is segments[-1] else ("job",)
        while rows := await in_thread(_next_rows, lines):
            jobs = [JobRow(*row) for kind, *row in rows if kind in kinds]
            await store.transfers.put(jobs, [EventRow(*row) for kind, *row in rows if kind == "event"])
            if segment is segments[-1]:
                unread += [_unread_message(*row) for kind, *row in rows if kind == "unread"]
    return unread


def _next_rows(lines: Iterator[bytes]) -> list[Any]:
    return [from_json(line) for line in take_page(lines, len)]


def _unread_message(
    kernel_id: str, client: str, channel: str, kind: str, message_id: str, parts: list[str]
) -> UnreadMessage:
    return UnreadMessage(kernel_id, client, channel, kind, message_id, list(map(base64.b64decode, parts)))
