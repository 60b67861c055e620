"""Reads a single server's whole audit log from its files, whether or not the server runs."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from interpreter.errors import SetupError
from interpreter.store.audit_archive import Archive, Segment
from interpreter.store.audit_chain import START, Head
from interpreter.store.rows import AuditRow

_ROWS_PER_READ = 200
_ROWS = f"SELECT {', '.join(AuditRow._fields)} FROM audit WHERE seq > ? ORDER BY seq LIMIT {_ROWS_PER_READ}"
_SEGMENTS = (
    f"SELECT {', '.join(Segment._fields)} FROM archived_segments WHERE last_seq > ? ORDER BY first_seq"
)
_BEFORE_ALL = -(2**63)


@contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    if not path.is_file():
        raise SetupError(f"There is no database at {path}. Give the server's --data-dir.")
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
            yield database
    except sqlite3.Error as error:
        raise SetupError(f"Cannot read the audit log in {path}: {error}.") from None


def _segments(database: sqlite3.Connection, after: int) -> list[Segment]:
    # An earlier release's database has no such table.
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'archived_segments'").fetchall():
        return []
    return list(map(Segment._make, database.execute(_SEGMENTS, (after,)).fetchall()))


def archived_segments(path: Path) -> list[Segment]:
    with _opened(path) as database:
        return _segments(database, _BEFORE_ALL)


def archived_head(path: Path) -> Head:
    """Return the head of the part of the chain that is in the archive."""
    segments = archived_segments(path)
    return Head(segments[-1].last_seq, segments[-1].last_hash) if segments else START


def read(path: Path, archive: Archive | None) -> Iterator[str | AuditRow]:
    """Yield the archive's records, and then the database's rows. With no `archive`, yield only those rows.

    The reads are short, so that they do not hold up the server's WAL checkpoints.
    """
    after = _BEFORE_ALL
    with _opened(path) as database:
        while True:
            # In this order, as rows are deleted only after their segment is listed.
            rows = list(map(AuditRow._make, database.execute(_ROWS, (after,)).fetchall()))
            segments = _segments(database, after)
            for segment in segments:
                yield from archive.read(segment)[max(after + 1 - segment.first_seq, 0) :] if archive else ()
                after = segment.last_seq
            if not segments:
                if not rows:
                    return
                yield from rows
                after = rows[-1].seq
