"""Moves root filesystems into and out of an engine. All of this blocks."""

import io
import json
import math
import subprocess
import tarfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from docker.errors import APIError, ImageNotFound, NotFound

from interpreter.common.limits import MIB
from interpreter.errors import SetupError
from interpreter.sandbox import guest_code
from interpreter.sandbox.docker.attach import Streams
from interpreter.sandbox.docker.engine import Engine, during_setup
from interpreter.sandbox.host import Progress

ROOTS, SANDBOXES = "cellblock-root", "cellblock-sandbox"
"""An image as it is, tagged with its digest; and with the supervisor added, tagged with that one's."""
ASSETS_LABEL = "cellblock.assets"


def inspect(engine: Engine, reference: str) -> dict[str, Any] | None:
    with suppress(ImageNotFound):
        return dict(engine.api.inspect_image(reference))
    return None


def load_root(engine: Engine, digest: str, root: Path, assets_id: str, progress: Progress) -> str:
    """Returns Docker's name for it."""
    reference = f"{ROOTS}:{digest}"
    with during_setup("load the image into Docker"):
        if inspect(engine, reference):
            return reference
        progress(f"Loading the image {digest[:12]} into Docker")
        argv = ["tar", "--create", "--numeric-owner", "--owner=0", "--group=0", f"--directory={root}", "."]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as tar:
            reply = engine.api.import_image(
                _whole_output(tar, root),
                ROOTS,
                digest,
                changes=[f"LABEL {ASSETS_LABEL}={assets_id}"],
                stream_src=True,
            )
    if error := json.loads(str(reply).splitlines()[-1]).get("error"):
        raise SetupError(f"Could not load the image into Docker: {error}")
    return reference


def _whole_output(tar: subprocess.Popen[bytes], root: Path) -> Iterator[bytes]:
    """Breaking off the upload keeps the engine from taking half an image for a whole one."""
    assert tar.stdout is not None
    yield from iter(partial(tar.stdout.read, MIB), b"")
    if tar.wait():
        raise SetupError(f"Could not read the image in {root}.")


@contextmanager
def scratch_container(engine: Engine, config: dict[str, Any], name: str | None = None) -> Iterator[str]:
    container: str = engine.api.create_container_from_config(config, name)["Id"]
    try:
        yield container
    finally:
        with suppress(NotFound):
            engine.api.remove_container(container, force=True, v=True)


def output_of(engine: Engine, container: str, within_s: float) -> bytes:
    """Runs it to its end."""
    # The engine says nothing before the start, so here the SDK's socket has swallowed nothing.
    with engine.api.attach_socket(container, {"stdout": 1, "stderr": 1, "stream": 1}) as attached:
        engine.api.start(container)
        streams, output, deadline = Streams(), b"", time.monotonic() + within_s
        while (
            (data := attached.read(MIB))
            and len(output) < guest_code.MAX_OUTPUT
            and time.monotonic() < deadline
        ):
            output += streams.stdout_in(data)
    if data or engine.api.wait(container, timeout=math.ceil(within_s))["StatusCode"]:
        raise SetupError(f"The image's Python failed in Docker. {streams.stderr.decode(errors='replace')}")
    return output


def add_supervisor(engine: Engine, container: str, supervisor: Path) -> None:
    """Commits a container that never ran. A layer needs no path that the server and the engine share."""

    def as_roots(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "root", "root"
        return member

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.add(supervisor, ".", filter=as_roots)
    engine.api.put_archive(container, guest_code.MOUNT_POINT, packed.getvalue())
    engine.api.commit(container, SANDBOXES, supervisor.name)


def unload(engine: Engine, repository: str, assets_id: str, *, unless_in: Path) -> None:
    """Removes the images whose folders, named as they are tagged, have been collected."""
    for image in engine.api.images(repository, filters={"label": f"{ASSETS_LABEL}={assets_id}"}):
        for reference in image["RepoTags"] or ():
            name, _, tag = reference.partition(":")
            if name == repository and not (unless_in / tag).exists():
                # A container may still be using it.
                with suppress(APIError):
                    engine.api.remove_image(reference)


class _Chunks(io.RawIOBase):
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
    """The image's files as one tar stream. Nothing of it is run."""
    config = {"Image": image_id, "Entrypoint": ["none"], "HostConfig": {"NetworkMode": "none"}}
    with during_setup("export the image from Docker"), scratch_container(engine, config) as container:
        yield io.BufferedReader(_Chunks(iter(engine.api.export(container))))
