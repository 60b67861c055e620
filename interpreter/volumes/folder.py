"""The files API on a folder of the host, which untrusted code may be changing at the same time."""

import asyncio
import errno
import logging
import os
import posixpath
import stat
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import (
    AsyncExitStack,
    ExitStack,
    aclosing,
    asynccontextmanager,
    closing,
    contextmanager,
    suppress,
)
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from interpreter import errors
from interpreter.common import file_errors
from interpreter.common.archives.items import BadItems, Batch, Items, Totals, reading_limits
from interpreter.common.archives.streams import Archive, ArchiveSlots, file_name, zipped
from interpreter.common.file_errors import ARCHIVE_REFUSALS, REFUSALS, Refusals
from interpreter.common.limits import KIB
from interpreter.kernels.files import entries
from interpreter.kernels.files.entries import OPEN_FILE, OPEN_FOLDER, os_error
from interpreter.kernels.files.names import unescape
from interpreter.kernels.files.reading import Check, FolderReader, Limits, any_may_be_read
from interpreter.kernels.files.removal import Removal
from interpreter.models import FileEntry, Page
from interpreter.volumes import uploads
from interpreter.volumes.paths import Links, Owner, opened, resolve, sync_folder

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

_BROKEN = (errors.Unavailable, "storage_failed", "The server could not use the volume's storage.")
_REFUSALS: Refusals = {
    **REFUSALS,
    "ENOSPC": file_errors.VOLUME_FULL,
    "EDQUOT": file_errors.VOLUME_FULL,
    "EFBIG": (errors.TooLarge, "upload_too_large", "The volume's file system has no files of that size."),
    **dict.fromkeys(("EIO", "ESTALE", "EMFILE", "ENFILE", "ENOMEM", "ENOTCONN", "ETIMEDOUT"), _BROKEN),
}
# Threads of their own, so that a file server that hangs holds up nothing but volumes.
_THREADS = ThreadPoolExecutor(16, "volume")
_CHUNK_BYTES = 256 * KIB
_SLICE_S = 0.05
_FILE_MODE = 0o644
_ITEMS: TypeAdapter[Items] = TypeAdapter(Items)


async def _blocking(work: Callable[..., Result], *arguments: Any) -> Result:
    """Call a blocking function in a thread, and wait for it however often the task is cancelled.

    Otherwise its descriptors would be closed under it, and their numbers might pass to other files.
    """
    running = asyncio.get_running_loop().run_in_executor(_THREADS, work, *arguments)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        while not running.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([running])
        running.exception()
        raise


@asynccontextmanager
async def _resources() -> AsyncIterator[ExitStack]:
    """Yield a stack for what threads open, so that a cancellation loses nothing. It is closed in a thread."""
    stack = ExitStack()
    try:
        yield stack
    finally:
        await _blocking(stack.close)


def _advance(steps: Generator[bool | None, None, Result]) -> tuple[Result] | None:
    """Do steps until one asks for a pause, or a slice of time is over. Return their result if they end."""
    deadline = time.monotonic() + _SLICE_S
    try:
        while not next(steps) and time.monotonic() < deadline:
            pass
    except StopIteration as finished:
        result: Result = finished.value
        return (result,)
    return None


async def _in_slices(steps: Generator[bool | None, None, Result]) -> Result:
    """Do long work in a thread, a slice at a time, so that it can be cancelled and others get their turn."""
    outcome: tuple[Result] | None
    with closing(steps):
        while (outcome := await _blocking(_advance, steps)) is None:
            pass
    return outcome[0]


def _client_error(error: OSError, path: str, refusals: Refusals = _REFUSALS) -> errors.RequestError:
    """Return the client's error for an `OSError`, without its file name, which may be a path of the host."""
    name = errno.errorcode.get(error.errno or 0, "EIO")
    if refusals.get(name) is _BROKEN:
        logger.warning("a volume's storage failed", extra={"why": str(error)})
    return file_errors.refusal_error(refusals, name, path, error.strerror or os.strerror(errno.EIO))


@contextmanager
def _refusing(path: str, refusals: Refusals = _REFUSALS) -> Iterator[None]:
    """Turn the block's `OSError` into an error for the client. Keep a client's own I/O out of the block."""
    try:
        yield
    except OSError as error:
        raise _client_error(error, path, refusals) from None


def _decoded(path: str) -> str:
    """Check a client's path, and return it as `os` takes it."""
    file_errors.check_path(path)
    try:
        os.fsencode(decoded := unescape(path))
    except UnicodeEncodeError:
        raise errors.Invalid("invalid_path", "A path must be valid Unicode.") from None
    return decoded


def _shown(path: str) -> str:
    """Return a path without the parts that change nothing. A ".." stays, as it may follow a link."""
    return "/".join(name for name in path.split("/") if name not in ("", "."))


class Folder:
    """File operations below `root`, from which no path or link leads out. Keep one for each volume.

    They have the server's rights, but read only what `check` lets pass. What they make is given to `owner`.

    A relative link is followed only as far as the link's own folder and below. Code that has just a subpath
    of the volume could otherwise plant one that leads a client to the rest. With `trust_links`, for a folder
    that no code can write to, a link may lead anywhere inside.
    """

    def __init__(
        self,
        root: Path,
        owner: Owner | None,
        *,
        name: str = "volume",
        max_upload_mb: int | None = None,
        trust_links: bool = False,
        check: Check = any_may_be_read,
    ) -> None:
        self._root, self._owner, self._name, self._max_upload_mb = root, owner, name, max_upload_mb
        self._links: Links = "inside" if trust_links else "downward"
        self._check = check
        self._archives = ArchiveSlots()
        self._next_sweep_at = 0.0

    # Reading

    def _open_folder(self, path: str, stack: ExitStack) -> int:
        with resolve(self._root, f"{_decoded(path) or '.'}/", self._links, check=self._check) as place:
            return stack.enter_context(opened(".", OPEN_FOLDER, place.folder))

    async def list(self, path: str, after: str, limit: int) -> Page[FileEntry]:
        """Return a page of a folder's entries, by name. The empty path is the top."""

        def list_page() -> Page[FileEntry]:
            with _refusing(path), ExitStack() as stack:
                page = entries.page(self._open_folder(path, stack), _shown(unescape(path)), after, limit)
            return Page[FileEntry].model_validate(page)

        return await _blocking(list_page)

    async def describe(self, path: str, *, follow_links: bool = True) -> FileEntry:
        def look() -> FileEntry:
            decoded = _decoded(path)
            with (
                _refusing(path),
                resolve(
                    self._root, decoded, self._links, follow_last=follow_links, check=self._check
                ) as place,
            ):
                status = os.lstat(place.name, dir_fd=place.folder)
                target = entries.link_target(status, place.name, place.folder)
            return FileEntry.model_validate(entries.entry(_shown(decoded), status, target))

        return await _blocking(look)

    @asynccontextmanager
    async def read(self, path: str) -> AsyncIterator[tuple[FileEntry, AsyncIterator[bytes]]]:
        """Open a regular file, and yield its entry and exactly that many bytes. If it shrinks, they raise."""
        decoded = _decoded(path)

        def open_file(stack: ExitStack) -> tuple[int, os.stat_result]:
            with _refusing(path), resolve(self._root, decoded, self._links, check=self._check) as place:
                # First by name, since merely opening a device may have an effect.
                entries.require_regular(os.lstat(place.name, dir_fd=place.folder))
                descriptor = stack.enter_context(opened(place.name, OPEN_FILE, place.folder))
                entries.require_regular(status := os.fstat(descriptor))
                self._check(status)
                return descriptor, status

        async def chunks(descriptor: int, left: int) -> AsyncGenerator[bytes, None]:
            while left:
                with _refusing(path):
                    if not (data := await _blocking(os.read, descriptor, min(left, _CHUNK_BYTES))):
                        raise os_error(errno.EINVAL, "It shrank while it was read")
                left -= len(data)
                yield data

        async with _resources() as stack:
            descriptor, status = await _blocking(open_file, stack)
            async with aclosing(chunks(descriptor, status.st_size)) as content:
                yield FileEntry.model_validate(entries.entry(_shown(decoded), status)), content

    @asynccontextmanager
    async def archive(self, path: str) -> AsyncIterator[Archive]:
        """Measure a folder, refuse it if it is too large, and yield its zip."""
        refusals = {**_REFUSALS, **ARCHIVE_REFUSALS}

        async def batches(
            reader: FolderReader, steps: Generator[bool | None, None, None]
        ) -> AsyncIterator[Batch]:
            has_ended = False
            while not has_ended:
                with _refusing(path, refusals):
                    has_ended = await _blocking(_advance, steps) is not None
                items, data = reader.take_batch()
                yield Batch(_ITEMS.validate_python(items), data)

        async with AsyncExitStack() as exits:
            exits.enter_context(self._archives.take())
            stack = await exits.enter_async_context(_resources())
            with _refusing(path, refusals):
                folder = await _blocking(self._open_folder, path, stack)
                reader = FolderReader(folder, Limits(**reading_limits()), self._check)
                totals = Totals.model_validate(await _in_slices(reader.measure()))
            steps = stack.enter_context(closing(reader.read()))
            chunks = await exits.enter_async_context(aclosing(zipped(batches(reader, steps))))
            try:
                yield Archive(file_name(path, self._name), totals, chunks)
            except BadItems as error:
                raise file_errors.refusal_error(refusals, "EFBIG", path, f"It grew to {error}") from None

    # Writing

    async def write(self, path: str, size: int | None, chunks: AsyncIterator[bytes]) -> FileEntry:
        """Replace a file with a stream of chunks, durably, and make its folders.

        Nothing changes until the last chunk has come. `size`, if it is known, lets a refusal come early.
        """
        decoded, upload, received = _decoded(path), uploads.Upload(), 0
        self._check_size(size or 0)

        def begin(stack: ExitStack) -> int:
            stack.callback(upload.close)
            with _refusing(path):
                mode = self._mode_for(decoded)
                self._remove_leftovers_if_due()
                upload.begin(self._root, size)
            return mode

        def commit(mode: int) -> FileEntry:
            with _refusing(path):
                upload.seal(mode, self._owner)
                with resolve(self._root, decoded, self._links, make_folders=True, owner=self._owner) as place:
                    return FileEntry.model_validate(entries.entry(place.path, upload.move_to(place)))

        async with _resources() as stack:
            mode = await _blocking(begin, stack)
            async for chunk in chunks:
                self._check_size(received := received + len(chunk))
                with _refusing(path):
                    await _blocking(upload.write, chunk)
            if size is not None and received != size:
                message = (
                    f"The upload has {received:,} bytes, but announced {size:,}. Any old file is intact."
                )
                raise errors.Invalid("invalid_request", message)
            return await _blocking(commit, mode)

    def _check_size(self, size: int) -> None:
        if self._max_upload_mb is not None:
            file_errors.check_upload_size(size, self._max_upload_mb)

    def _mode_for(self, path: str) -> int:
        """Refuse a path that no upload may replace. Return the old file's mode, or else that of a new one."""
        name = posixpath.basename(path)
        if name.startswith(entries.UPLOAD_PREFIX):
            raise os_error(errno.EINVAL, f"Names that start with {entries.UPLOAD_PREFIX} are the server's")
        with suppress(FileNotFoundError), resolve(self._root, path, self._links) as place:
            entries.require_regular(status := os.lstat(place.name, dir_fd=place.folder))
            # Without its set-id bits, as the new file may have another owner.
            return status.st_mode & 0o777
        if name in ("", ".", ".."):
            raise os_error(errno.EISDIR)
        return _FILE_MODE

    def _remove_leftovers_if_due(self) -> None:
        if time.monotonic() >= self._next_sweep_at:
            self._next_sweep_at = time.monotonic() + uploads.LEFTOVER_AFTER_S / 4
            uploads.remove_leftovers(self._root)

    # Deleting

    async def delete(
        self, path: str, recursive: bool = False, *, on_end: Callable[[int], None] = lambda _: None
    ) -> int:
        """Delete a file, a link or a folder, and return how many entries are gone. No link in it is followed.

        A folder must be empty unless `recursive`. `on_end` is given that count after a failure too.
        """
        removal = Removal(unlock=True)

        def steps() -> Generator[bool | None, None, None]:
            # Without its last slash, a link is not followed.
            with resolve(self._root, _decoded(path).rstrip("/"), self._links, follow_last=False) as place:
                if not place.path:
                    raise os_error(
                        errno.EINVAL, "The top of the volume cannot be deleted. Delete what is in it"
                    )
                if place.name == ".":
                    raise os_error(errno.EINVAL, "Name the folder to delete by its own name")
                if recursive:
                    yield from removal.remove(place.folder, place.name)
                else:
                    is_folder = stat.S_ISDIR(os.lstat(place.name, dir_fd=place.folder).st_mode)
                    (os.rmdir if is_folder else os.unlink)(place.name, dir_fd=place.folder)
                    removal.deleted = 1
                sync_folder(place.folder)

        try:
            async with asyncio.timeout(file_errors.MAX_DELETE_S):
                await _run_removal(path, removal, steps())
        except TimeoutError:
            raise file_errors.slow_deletion_error(path, removal.deleted) from None
        finally:
            on_end(removal.deleted)
        return removal.deleted


async def _run_removal(path: str, removal: Removal, steps: Generator[bool | None, None, None]) -> None:
    try:
        await _in_slices(steps)
    except OSError as error:
        cause = file_errors.partly_deleted(error.strerror or "", removal.deleted)
        raise _client_error(OSError(error.errno, cause), path) from None
