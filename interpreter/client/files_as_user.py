"""Reads and writes a file with the rights of an account other than root, in a session with root.

The files API acts as root there. So a command of that account's copies the file, by way of /tmp.
"""

import errno
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from interpreter.client.session import AsyncSession
from interpreter.errors import NotFound

_READ = 'umask 077; exec cat <"$1" >"$2"'
_WRITE = '[ -d "${1%/*}/" ] || mkdir -p -- "${1%/*}" || exit; exec cat <"$2" >"$1"'
_ERRNOS = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ENOSPC, errno.EROFS, errno.ELOOP)


@asynccontextmanager
async def _scratch_file(session: AsyncSession) -> AsyncIterator[str]:
    try:
        yield (path := f"/tmp/.transfer-{secrets.token_hex(8)}")
    finally:
        with suppress(NotFound):
            await session.files.delete(path)


async def _copy(session: AsyncSession, user: str, script: str, path: str, scratch: str) -> None:
    argv = ["/bin/bash", "-c", script, "bash", path, scratch]
    result = await session.command(argv, user=user, cwd="/", env={"LC_ALL": "C"})
    if result.exit_code != 0:
        said = result.stderr.strip() or " ".join(result.notes)
        number = next((number for number in _ERRNOS if said.endswith(os.strerror(number))), errno.EIO)
        raise OSError(number, said if number == errno.EIO else os.strerror(number), path)


async def read(session: AsyncSession, user: str, path: str, *, max_bytes: int) -> bytes:
    """Return the bytes of the file at an absolute path. Raise `OSError` if the account cannot read it."""
    async with _scratch_file(session) as scratch:
        await _copy(session, user, _READ, path, scratch)
        return await session.files.read(scratch, max_bytes=max_bytes)


async def write(session: AsyncSession, user: str, path: str, content: str | bytes) -> None:
    """Write the file at an absolute path, with its folders. Raise `OSError` if the account cannot."""
    async with _scratch_file(session) as scratch:
        await session.files.write(scratch, content)
        await _copy(session, user, _WRITE, path, scratch)
