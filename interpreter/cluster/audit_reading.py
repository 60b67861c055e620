"""Reads and checks the audit records of all nodes, from their sealed segments."""

import asyncio
import io
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial

from interpreter.cluster.audit_sealing import SEGMENT_HEADER
from interpreter.cluster.stores import ClusterStores
from interpreter.common.limits import PAGE_BYTES
from interpreter.common.tasks import in_thread
from interpreter.errors import Unavailable
from interpreter.store import audit_chain
from interpreter.store.audit_chain import BrokenChain, Head
from interpreter.store.audit_filter import EVERYTHING, AuditFilter
from interpreter.store.cluster import audit_segments
from interpreter.store.cluster.audit_segments import Segment
from interpreter.store.encryption import Damaged, NewerFormat
from interpreter.store.keys import KeyMissing
from interpreter.store.rows import AuditRow

_POSITIONS_PER_SEGMENT = 100_000
_SEGMENTS_PER_READ = 16


async def _read(stores: ClusterStores, segment: Segment) -> list[str]:
    """Return a segment's records. Raise `BrokenChain` if it is missing or was altered."""
    file = io.BytesIO()
    try:
        if not await stores.objects.get(segment.key, file):
            raise Damaged("it is missing")
        file.seek(0)
        text = await in_thread(lambda: stores.scratch.decode(file, segment.name).read())
        if not text.startswith(SEGMENT_HEADER):
            raise NewerFormat("it has a later format")
    except Damaged as error:
        raise BrokenChain(f"Segment {segment.number} ({segment.key}) cannot be read: {error}.") from None
    except (KeyMissing, NewerFormat) as error:
        raise Unavailable("audit_unreadable", f"Segment {segment.number} cannot be read: {error}.") from None
    return text.removeprefix(SEGMENT_HEADER).decode().split("\n")[:-1]


async def segments(
    stores: ClusterStores, first_number: int = 1, wanted: AuditFilter = EVERYTHING
) -> AsyncIterator[tuple[Segment, list[str]]]:
    """Yield segments in the order in which they were sealed, each with its records."""
    while page := await stores.database.read(
        partial(audit_segments.page, first_number=first_number, wanted=wanted, limit=_SEGMENTS_PER_READ)
    ):
        for pair in zip(
            page, await asyncio.gather(*(_read(stores, segment) for segment in page)), strict=True
        ):
            yield pair
        if len(page) < _SEGMENTS_PER_READ:
            return
        first_number = page[-1].number + 1


def with_positions(segment: Segment, records: list[str]) -> Iterator[tuple[int, str]]:
    """Yield each record's place among all nodes' records, and the record with that added."""
    for position, text in enumerate(records, segment.number * _POSITIONS_PER_SEGMENT + 1):
        yield position, f'{text[:-1]},"position":{position}}}'


async def verify(stores: ClusterStores, earlier: Head | None) -> tuple[Head, dict[str, Head]]:
    """Check the chain of segments and each node's chain. Return the former's head, and the latter's."""
    head, chains = audit_chain.START, dict[str, Head]()
    async for segment, records in segments(stores):
        if segment != segment.following(head):
            raise BrokenChain(f"Segment {head.seq + 1} was edited, removed or moved.")
        head = Head(segment.number, segment.hash)
        try:
            chains[segment.chain] = audit_chain.verify(
                records, start=chains.get(segment.chain, audit_chain.START)
            )
        except BrokenChain as error:
            raise BrokenChain(f"In segment {segment.number}, of the chain {segment.chain}: {error}") from None
        if chains[segment.chain] != (segment.last_seq, segment.last_hash):
            raise BrokenChain(f"Segment {segment.number} was replaced: it does not end as its row says.")
        if earlier and earlier.seq == head.seq and earlier != head:
            raise BrokenChain(f"The log was rewritten: segment {head.seq} is not the earlier head.")
    if earlier and head.seq < earlier.seq:
        raise BrokenChain(
            f"The log's tail was cut: it ends at segment {head.seq}, and once had {earlier.seq}."
        )
    return head, chains


class SealedAudit:
    """The cluster's `AuditPages`. A record's cursor is its `position`, which is made from its segment's."""

    def __init__(self, stores: ClusterStores, seal_first: Callable[[bool], Awaitable[None]]) -> None:
        """`seal_first` has this node, or with True all nodes, seal what they have."""
        self._stores, self._seal_first = stores, seal_first

    async def page(self, wanted: AuditFilter, after: int, limit: int) -> tuple[list[AuditRow], bool]:
        if not all(value.isprintable() for value in wanted.equal.values()):
            return [], False
        # A request that names a session is served by its node, and its earlier nodes sealed as it left.
        await self._seal_first("session_id" not in wanted.equal)
        rows: list[AuditRow] = []
        size = 0
        try:
            async for segment, records in segments(self._stores, after // _POSITIONS_PER_SEGMENT, wanted):
                for position, document in with_positions(segment, records):
                    if position <= after or not wanted.matches(record := json.loads(document)):
                        continue
                    if len(rows) == limit or size >= PAGE_BYTES:
                        return rows, True
                    rows.append(
                        AuditRow._make(
                            [position, *(record[name] for name in AuditRow._fields[1:-1]), document]
                        )
                    )
                    size += len(document)
        except BrokenChain as error:
            raise Unavailable("audit_unreadable", f"The audit log is not intact. {error}") from None
        return rows, False
