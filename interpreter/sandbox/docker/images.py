"""Moving root filesystems into and out of a Docker engine. Every function here blocks."""

import io
import json
import math
import tarfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from docker.errors import APIError, ImageNotFound, NotFound

from interpreter.common.limits import MIB
from interpreter.errors import SetupError
from interpreter.sandbox import guest_code
from interpreter.sandbox.docker.attach import StdioDemultiplexer
from interpreter.sandbox.docker.engine import Engine, during_setup
from interpreter.sandbox.host_tools import Progress, stream

ROOTS, SANDBOXES = "cellblock-root", "cellblock-sandbox"
"""The repositories of plain images, and of images with a supervisor. Tags are image or supervisor digests."""
ASSETS_LABEL = "cellblock.assets"


def inspect(engine: Engine, reference: str) -> dict[str, Any] | None:
    """Return the engine's description of an image, or None if it has no such image."""
    with suppress(ImageNotFound):
        return dict(engine.api.inspect_image(reference))
    return None


def load_root(engine: Engine, digest: str, root: Path, assets_id: str, progress: Progress) -> str:
    """Import a root filesystem into the engine, unless it is there, and return Docker's name for it."""
    reference = f"{ROOTS}:{digest}"
    with during_setup("load the image into Docker"):
        if inspect(engine, reference):
            return reference
        progress(f"Loading the image {digest[:12]} into Docker")
        argv = ["tar", "--create", "--numeric-owner", "--owner=0", "--group=0", f"--directory={root}", "."]
        # A failure of tar breaks off the upload, so the engine cannot take half an image for a whole one.
        with closing(stream(f"read the image in {root}", argv)) as archive:
            label = f"LABEL {ASSETS_LABEL}={assets_id}"
            reply = engine.api.import_image(archive, ROOTS, digest, changes=[label], stream_src=True)
    if error := json.loads(str(reply).splitlines()[-1]).get("error"):
        raise SetupError(f"Could not load the image into Docker: {error}")
    return reference


@contextmanager
def scratch_container(engine: Engine, config: dict[str, Any], name: str | None = None) -> Iterator[str]:
    """Create a container for the duration of the block, and yield its id."""
    container: str = engine.api.create_container_from_config(config, name)["Id"]
    try:
        yield container
    finally:
        with suppress(NotFound):
            engine.api.remove_container(container, force=True, v=True)


def run_to_completion(engine: Engine, container: str, timeout_s: float) -> bytes:
    """Run a container to its end and return its stdout. Raise `SetupError` if it fails."""
    # The engine says nothing before the start, so here the SDK's socket has swallowed nothing.
    with engine.api.attach_socket(container, {"stdout": 1, "stderr": 1, "stream": 1}) as attached:
        engine.api.start(container)
        streams, output, deadline = StdioDemultiplexer(), b"", time.monotonic() + timeout_s
        while (
            (data := attached.read(MIB))
            and len(output) < guest_code.MAX_OUTPUT
            and time.monotonic() < deadline
        ):
            output += streams.extract_stdout(data)
    if data or engine.api.wait(container, timeout=math.ceil(timeout_s))["StatusCode"]:
        raise SetupError(f"The image's Python failed in Docker. {streams.stderr.decode(errors='replace')}")
    return output


def add_supervisor(engine: Engine, container: str, supervisor: Path) -> None:
    """Copy the supervisor into a container that never ran, and commit that as an image.

    Unlike a mount, a layer needs no path that the server and the engine share.
    """

    def owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "root", "root"
        return member

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.add(supervisor, ".", filter=owned_by_root)
    engine.api.put_archive(container, guest_code.MOUNT_POINT, packed.getvalue())
    engine.api.commit(container, SANDBOXES, supervisor.name)


def unload(engine: Engine, repository: str, assets_id: str, *, unless_in: Path) -> None:
    """Remove the images whose asset folders, named as they are tagged, have been collected."""
    for image in engine.api.images(repository, filters={"label": f"{ASSETS_LABEL}={assets_id}"}):
        for reference in image["RepoTags"] or ():
            name, _, tag = reference.partition(":")
            if name == repository and not (unless_in / tag).exists():
                # A container may still be using it.
                with suppress(APIError):
                    engine.api.remove_image(reference)


class _ChunkReader(io.RawIOBase):
    """A readable file over an iterator of chunks."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


@contextmanager
def exported(engine: Engine, image_id: str) -> Iterator[BinaryIO]:
    """Yield an image's files as one tar stream. Nothing in the image is run."""
    config = {"Image": image_id, "Entrypoint": ["none"], "HostConfig": {"NetworkMode": "none"}}
    with during_setup("export the image from Docker"), scratch_container(engine, config) as container:
        yield io.BufferedReader(_ChunkReader(iter(engine.api.export(container))))
