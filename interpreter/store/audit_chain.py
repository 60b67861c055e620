"""The audit log's hash chain: how records are linked by their hashes, and how that is checked. No I/O."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from itertools import groupby
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from interpreter.errors import SetupError
from interpreter.store.rows import AuditRow

FORMAT = 1
Record = dict[str, Any]


class Head(NamedTuple):
    """The number and hash of a chain's last record."""

    seq: int
    hash: str

    def __str__(self) -> str:
        return f"{self.seq}:{self.hash}"


START = Head(0, "0" * 64)


class BrokenChain(Exception):
    """A failed check of the chain. The message names the first record that is wrong."""


def entry(kind: str, project_id: str, session_id: str | None = None, /, **fields: object) -> Record:
    """Return a new audit record, which has no place in the chain yet."""
    common = {"type": kind, "time": datetime.now(UTC), "project_id": project_id, "session_id": session_id}
    record: Record = to_jsonable_python({"execution_id": None, **fields, **common})
    return record


_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def _as_row(unhashed: Record) -> AuditRow:
    text = _canonical(unhashed)
    digest = hashlib.sha256(text.encode()).hexdigest()
    columns = (unhashed["seq"], unhashed["project_id"], unhashed["session_id"], unhashed["execution_id"])
    return AuditRow(*columns, digest, f'{text[:-1]},"hash":"{digest}"}}')


def link_records(entries: Iterable[Record], head: Head) -> list[AuditRow]:
    """Number and hash records so that they follow `head`, and return their rows."""
    rows = []
    for record in entries:
        rows.append(row := _as_row({**record, "format": FORMAT, "seq": head.seq + 1, "previous": head.hash}))
        head = Head(row.seq, row.hash)
    return rows


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> Record:
    """Build a JSON object, rejecting a repeated key.

    The hash would cover one of its values, and a reader might take the other.
    """
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError
    return record


def _parse(document: str, seq: int) -> Record:
    try:
        record = json.loads(document, object_pairs_hook=_reject_duplicate_keys)
    except (ValueError, TypeError, RecursionError):
        record = None
    if not isinstance(record, dict) or not {"previous", *AuditRow._fields[:-1]} <= record.keys():
        raise BrokenChain(f"Record {seq} was edited: it is no audit record.")
    return record


def verify_export(lines: Iterable[str], earlier: Head | None = None) -> dict[str | None, Head]:
    """Check an export, in which a cluster's chains take turns. Return each chain's head by its id.

    A single server's chain has no id, and `earlier` is one of its heads.
    """
    heads: dict[str | None, Head] = {}
    current, imports = None, 0

    def chain_of(line: str) -> str | None:
        nonlocal current, imports
        # A line that is no record is reported as part of the chain that it is in.
        with suppress(BrokenChain):
            if "position" in (record := _parse(line, 0)):
                # The chain of a server that was imported has no id either.
                imports += "chain" not in record and record["seq"] == 1
                current = str(record.get("chain", f"import {imports}"))
        return current

    for chain, run in groupby(lines, chain_of):
        if chain and earlier:
            raise SetupError("--head cannot be checked against a cluster's export. Check the cluster itself.")
        heads[chain] = verify(run, earlier, heads.get(chain, START))
    return heads or {None: verify([], earlier)}


def verify(stored: Iterable[str | AuditRow], earlier: Head | None = None, start: Head = START) -> Head:
    """Check a chain from `start` on, given as lines or as rows. Return its head, or raise `BrokenChain`.

    `earlier` is a head noted before, which the chain must still contain.
    """
    head = start
    for item in stored:
        seq = head.seq + 1
        record = _parse(item if isinstance(item, str) else item.document, seq)
        # A cluster's API adds this to the stored record.
        record.pop("position", None)
        claimed, row = record.pop("hash"), _as_row(record)
        if claimed != row.hash:
            raise BrokenChain(f"Record {seq} was edited: it does not match its hash.")
        if record["seq"] != seq:
            raise BrokenChain(f"Record {seq} was removed or moved: record {record['seq']} is in its place.")
        if record["previous"] != head.hash:
            raise BrokenChain(f"Record {head.seq} was edited or replaced: record {seq} follows another.")
        if isinstance(item, AuditRow) and item != row:
            raise BrokenChain(f"Record {seq} was edited or moved: its row does not match it.")
        head = Head(seq, row.hash)
        if earlier and earlier.seq == seq and earlier != head:
            raise BrokenChain(f"The log was rewritten: record {seq} is not the earlier head.")
    if earlier and head.seq < earlier.seq:
        raise BrokenChain(
            f"The log's tail was cut: it ends at record {head.seq}, and once had {earlier.seq}."
        )
    return head
