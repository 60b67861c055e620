"""Reads a file, changes it and writes it back, without undoing a change that was made meanwhile."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from interpreter.common.limits import MIB
from interpreter.errors import Conflict, TooLarge
from interpreter.models import FileEntry
from interpreter.policy.roles import Principal
from interpreter.sessions.files import Files
from interpreter.sessions.idempotency import IdempotencyKey
from interpreter.sessions.session import Session

Outcome = TypeVar("Outcome")
MAX_FILE_BYTES = 16 * MIB
_ATTEMPTS = 3
_REMEMBERED_KEYS = 64


@dataclass
class _Rewrites:
    """One session's rewrites. They share one lock, since any number of paths can lead to one file."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    by_key: dict[str, tuple[str, tuple[FileEntry, Any]]] = field(default_factory=dict)
    """The fingerprint and the result of the latest ones that had an Idempotency-Key."""


class _FileChanged(Conflict):
    """A file that something else has written since it was read."""


_sessions: WeakKeyDictionary[Session, _Rewrites] = WeakKeyDictionary()


def turn(session: Session) -> asyncio.Lock:
    """Return the lock that keeps a plain write from coming between a rewrite's read and its write."""
    return _sessions.setdefault(session, _Rewrites()).lock


async def rewrite(
    session: Session,
    by: Principal,
    path: str,
    change: Callable[[bytes], tuple[bytes, Outcome]],
    key: IdempotencyKey | None = None,
) -> tuple[FileEntry, Outcome]:
    """Replace a file's content with what `change` makes of it. Return its entry, and what `change` reported.

    `change` runs in a thread, and again if the file has changed meanwhile. If it raises, nothing is written.
    """
    async with turn(session):
        by_key = _sessions[session].by_key
        if key and key.value in by_key:
            key.require_same_request(by_key[key.value][0], "an edit")
            return by_key[key.value][1]
        for _ in range(_ATTEMPTS):
            with suppress(_FileChanged):
                result = await _rewrite_once(session.files, by, path, change)
                if key:
                    by_key[key.value] = key.fingerprint, result
                    if len(by_key) > _REMEMBERED_KEYS:
                        del by_key[next(iter(by_key))]
                return result
    message = f"{path[:200]!r} keeps changing, so it was not edited. Stop the code that writes it."
    raise Conflict("file_changed", message)


async def _rewrite_once(
    files: Files, by: Principal, path: str, change: Callable[[bytes], tuple[bytes, Outcome]]
) -> tuple[FileEntry, Outcome]:
    async with files.read(by, path) as (before, chunks):
        if before.size > MAX_FILE_BYTES:
            message = (
                f"{path[:200]!r} has {before.size:,} bytes, and an edit takes up to {MAX_FILE_BYTES:,}. "
                "Change it with code."
            )
            raise TooLarge("file_too_large", message)
        data = b"".join([chunk async for chunk in chunks])
    changed, outcome = await asyncio.to_thread(change, data)
    if changed == data:
        return before, outcome

    async def content() -> AsyncIterator[bytes]:
        yield changed
        # The last moment at which the upload can be abandoned.
        current = await files.describe(path)
        if (current.size, current.modified_at) != (before.size, before.modified_at):
            raise _FileChanged("file_changed", "The file has changed.")

    return await files.write(by, path, len(changed), content()), outcome
