"""The folder or bucket that holds the audit log's old records, a segment to a file.

A segment is plain JSON Lines in gzip, so that it can be read and verified with no key and no server.
"""

import gzip
import os
import zlib
from collections.abc import Iterable
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from interpreter.common.durable_files import sync_folder
from interpreter.errors import SetupError, Unavailable
from interpreter.store.audit_chain import BrokenChain

FOLDER = "audit"
"""The archive's place in the data folder, unless `audit_archive_url` names another."""
FILE_NAME = r"audit-v1-[0-9]{12}-[0-9]{12}\.jsonl\.gz"
_TIMEOUT = timedelta(seconds=60)


class Segment(NamedTuple):
    """A row of `archived_segments`."""

    first_seq: int
    last_seq: int
    last_hash: str
    earliest: float
    latest: float

    @property
    def name(self) -> str:
        return f"audit-v1-{self.first_seq:012}-{self.last_seq:012}.jsonl.gz"


class _Folder:
    faults: tuple[type[Exception], ...] = (OSError,)

    def __init__(self, path: Path) -> None:
        self._path = path

    def put(self, name: str, content: bytes) -> None:
        self._path.mkdir(mode=0o700, exist_ok=True)
        unfinished = self._path / ".unfinished"
        with open(unfinished, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(self._path / name)
        sync_folder(self._path)
        sync_folder(self._path.parent)

    def get(self, name: str) -> bytes:
        return (self._path / name).read_bytes()


class _Bucket:
    def __init__(self, url: str) -> None:
        if not find_spec("obstore"):
            raise SetupError(
                "A bucket in audit_archive_url needs the `cluster` extra: pip install '.[cluster]'"
            )
        import obstore

        self.faults: tuple[type[Exception], ...] = (OSError, obstore.exceptions.BaseError)
        try:
            self._store = obstore.store.from_url(
                url,
                client_options={"timeout": _TIMEOUT, "allow_http": True},
                retry_config={"max_retries": 2, "retry_timeout": _TIMEOUT},
            )
        except (*self.faults, ValueError) as error:
            raise SetupError(f"Cannot use audit_archive_url ({url}): {error}") from None

    def put(self, name: str, content: bytes) -> None:
        self._store.put(name, content)

    def get(self, name: str) -> bytes:
        return bytes(self._store.get(name).bytes())


class Archive:
    """Writes and reads segments. Blocking: call it in a thread."""

    def __init__(self, url: str | None, data_dir: Path) -> None:
        self.location = url or str(data_dir / FOLDER)
        is_bucket = url and not url.startswith("file://")
        self._files = (
            _Bucket(self.location) if is_bucket else _Folder(Path(self.location.removeprefix("file://")))
        )

    def _unavailable(self, error: Exception) -> Unavailable:
        why = str(getattr(error, "strerror", None) or error).partition("\n")[0]
        return Unavailable("audit_unreadable", f"The audit log's archive cannot be used: {why}.")

    def write(self, segment: Segment, documents: Iterable[str]) -> None:
        try:
            self._files.put(
                segment.name, gzip.compress("".join(f"{d}\n" for d in documents).encode(), 6, mtime=0)
            )
        except self._files.faults as error:
            raise self._unavailable(error) from None

    def read(self, segment: Segment) -> list[str]:
        """Return a segment's records. Raise `BrokenChain` if it is missing, or is not whole."""
        try:
            content = self._files.get(segment.name)
        except FileNotFoundError:
            raise BrokenChain(f"The segment {segment.name} is missing from the archive.") from None
        except self._files.faults as error:
            raise self._unavailable(error) from None
        try:
            documents = gzip.decompress(content).decode().splitlines()
        except (OSError, EOFError, zlib.error, UnicodeDecodeError):
            raise BrokenChain(f"The segment {segment.name} is damaged.") from None
        if len(documents) != segment.last_seq - segment.first_seq + 1:
            raise BrokenChain(f"The segment {segment.name} was edited: it has {len(documents):,} records.")
        return documents
