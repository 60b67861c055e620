"""One pull or upload: the work that it does in a thread, and the errors that it gives a client."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from interpreter import errors
from interpreter.common.clock import now
from interpreter.errors import RequestError, SetupError
from interpreter.policy.roles import Principal
from interpreter.project_images.documents import StoredImage, qualified
from interpreter.sandbox.images.archives import read_archive
from interpreter.sandbox.images.layer_store import Incoming
from interpreter.sandbox.images.library import ImageLibrary
from interpreter.sandbox.images.oci import SourceImage
from interpreter.sandbox.images.pulling import Pull
from interpreter.sandbox.images.tracking import Cause, ImportFailed, Tracker
from interpreter.sandbox.images.unpack import DISK_FULL

logger = logging.getLogger(__name__)
_ERRORS: dict[Cause, type[RequestError]] = {
    "invalid_image": errors.Invalid,
    "invalid_reference": errors.Invalid,
    "digest_mismatch": errors.Invalid,
    "wrong_platform": errors.Invalid,
    "image_too_large": errors.TooLarge,
    "registry_not_allowed": errors.Forbidden,
    "registry_denied": errors.Forbidden,
    "source_not_found": errors.NotFound,
    "pull_failed": errors.BadGateway,
    "pull_tool_missing": errors.Unsupported,
    "own_python_unavailable": errors.Unavailable,
}


def client_error(error: Exception) -> RequestError:
    """Return what a client is told of an import's failure."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, SetupError):
        cause = error.cause if isinstance(error, ImportFailed) else "invalid_image"
        return _ERRORS[cause](cause, str(error))
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return errors.StorageFull("host_disk_full", "The server's disk has no room for the image.")
    logger.error("an image's import failed", exc_info=error)
    fault = RequestError("internal_error", "The server met a fault of its own. Its log has the details.")
    fault.status = 500
    return fault


class Upload:
    """Carries a request's body from the event loop to the import's thread, with back pressure."""

    def __init__(self, size: int | None) -> None:
        self.size = size
        self._sender: asyncio.Future[socket.socket] = asyncio.Future()
        """The sender's end, once the import has its turn."""

    @contextmanager
    def opened(self) -> Iterator[None]:
        sender, self._receiver = socket.socketpair()
        with self._receiver:
            sender.setblocking(False)
            self._sender.set_result(sender)
            yield

    async def send(self, chunks: AsyncIterator[bytes]) -> None:
        """Send the archive, or as much as is read before the import fails."""
        sender = await asyncio.shield(self._sender)
        with suppress(ConnectionError):
            async for chunk in chunks:
                await asyncio.get_running_loop().sock_sendall(sender, chunk)

    def end(self) -> None:
        """Have the reader come to the archive's end."""
        if self._sender.done():
            with suppress(OSError):
                self._sender.result().shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Close the sender's end, now or as soon as there is one."""
        self._sender.add_done_callback(lambda sender: sender.result().close())

    def resolve(self, incoming: Incoming) -> SourceImage:
        incoming.tracker.begin("receiving", "receiving the archive", self.size)
        with self._receiver.makefile("rb") as archive:
            return read_archive(archive, incoming)


@dataclass(eq=False)
class ImportJob:
    """An import on this server, from its request to its end."""

    principal: Principal
    name: str
    source: Pull | Upload
    reference: str | None
    python: str | None
    is_polled: bool
    tracker: Tracker = field(default_factory=Tracker)
    task: asyncio.Task[StoredImage] = field(init=False)
    waiters: int = 0
    new_digest: str | None = None
    """The image that it has added to the library, and that has no name yet."""
    cancel_work: Callable[[], object] = lambda: None

    @property
    def project_id(self) -> str:
        return self.principal.project_id

    @property
    def id(self) -> str:
        return qualified(self.project_id, self.name)

    def stop(self, error: RequestError) -> None:
        """Have the import fail with this error, unless it is already storing its name."""
        self.tracker.stop(error)
        # Just once: a second cancellation would not wait for the thread.
        cancel, self.cancel_work = self.cancel_work, lambda: None
        cancel()
        if isinstance(self.source, Upload):
            self.source.end()

    def build(self, library: ImageLibrary, own: Sequence[StoredImage]) -> StoredImage:
        """Make the image, unless it is among the project's `own`, and return its document. Blocking."""
        known_layers = {diff_id for image in own for diff_id in image.layers}
        with Incoming(library.folder, self.tracker, known_layers) as incoming:
            found = self.source.resolve(incoming)
            alike = (i.digest for i in own if (i.source_id, i.chosen_python) == (found.id, self.python))
            digest = next((digest for digest in alike if library.root(digest).exists()), None)
            if digest is None:
                digest = self.new_digest = library.add_private(incoming, found, self.python)
        image, manifest = library.image(self.name, digest), library.manifest(digest)
        return StoredImage(
            project_id=self.project_id,
            name=self.name,
            source=self.reference,
            digest=digest,
            source_digest=found.registry_digest,
            source_id=found.id,
            chosen_python=self.python,
            layers=manifest.layers,
            size_bytes=manifest.size_bytes,
            languages=image.languages,
            workdir=image.workdir,
            python_problem=image.python_problem,
            created_at=now(),
        )
