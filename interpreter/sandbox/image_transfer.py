"""Importing images from archives and from Docker, and loading them into Docker."""

import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from interpreter.errors import SetupError
from interpreter.sandbox.docker import images as docker_images
from interpreter.sandbox.docker.engine import Engine, during_setup
from interpreter.sandbox.host_tools import Progress
from interpreter.sandbox.images import oci
from interpreter.sandbox.images.library import Source
from interpreter.sandbox.ownership import owner_id
from interpreter.sandbox.provision import image_library
from interpreter.settings import Settings


def find_source(settings: Settings, named: str) -> Source:
    """Return what to import: standard input for `-`, else the file of that name, else Docker's image."""
    if named == "-":
        return Source("standard input", lambda: nullcontext(sys.stdin.buffer))
    path = Path(named)
    if path.exists() and not path.is_dir():
        return Source(path.name, lambda: path.open("rb"))
    no_file = f"{named} is a folder, not a tar archive" if path.is_dir() else f"There is no file {named}"
    try:
        engine = Engine(settings.docker_host, None)
        with during_setup("ask the Docker engine"):
            found = docker_images.inspect(engine, named)
    except SetupError as error:
        raise SetupError(f"{no_file}, so it was taken for a Docker image. {error}") from None
    if found is None:
        raise SetupError(f"{no_file}, and Docker has no such image. Build or pull it first.")
    config = found["Config"] or {}
    env, workdir = oci.environment(config.get("Env") or ()), config.get("WorkingDir")
    return Source(named, partial(docker_images.exported, engine, found["Id"]), env, found["Id"], workdir)


def load_into_docker(settings: Settings, name: str, progress: Progress) -> str:
    """Load an image into Docker, and return Docker's name for it."""
    engine, library = Engine(settings.docker_host, None), image_library(settings)
    digest = library.ensure(name, progress).digest
    loaded = docker_images.load_root(
        engine, digest, library.root(digest), owner_id(settings.assets), progress
    )
    with during_setup("name the image in Docker"):
        engine.api.tag(loaded, "cellblock-image", name, force=True)
    return f"cellblock-image:{name}"
