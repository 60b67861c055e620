"""Finding the image in an archive: one from `docker save`, an OCI layout, or a root filesystem."""

import posixpath
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel, Field

from interpreter.common import limits
from interpreter.sandbox.images import oci
from interpreter.sandbox.images.layer_store import Incoming
from interpreter.sandbox.images.layers import Layer
from interpreter.sandbox.images.oci import SourceImage
from interpreter.sandbox.images.tracking import ImportFailed

_DOCKER_LIST, _OCI_INDEX = "manifest.json", "index.json"
_ROOT_FOLDERS = {"bin", "etc", "lib", "usr"}
_MAX_FILES, _MAX_LINKS = 10_000, 8
# A blob of a layout, or a configuration from an older `docker save`.
_NAMED_BY_DIGEST = re.compile(r"blobs/sha256/([0-9a-f]{64})|([0-9a-f]{64})\.json")


class _SavedImage(BaseModel):
    """An item of the list that `docker save` writes."""

    config: str = Field(alias="Config")
    layers: list[str] = Field(alias="Layers")


class _Files:
    """The files of an archive of layers, by their names in it."""

    def __init__(self, archive: Layer) -> None:
        self._files: dict[str, Path] = {}
        self._links: dict[str, str] = {}
        for number, (entry, content) in enumerate(archive.entries()):
            if number >= _MAX_FILES:
                raise ImportFailed("invalid_image", f"An archive of layers may have {_MAX_FILES:,} entries.")
            if entry.kind == "file":
                self._files[entry.path] = content
            elif entry.target:
                # A layer that an image has twice is saved once, and linked to.
                start = posixpath.dirname(entry.path) if entry.kind == "symlink" else ""
                self._links[entry.path] = posixpath.normpath(posixpath.join(start, entry.target))

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def find(self, name: str) -> Path:
        real = posixpath.normpath(name)
        for _ in range(_MAX_LINKS):
            real = self._links.get(real, real)
        if real not in self._files:
            raise ImportFailed("invalid_image", f"The archive lacks {name[:200]!r}, which its image needs.")
        return self._files[real]

    def verified(self, name: str) -> Path:
        """Find a file, and check it against the digest in its name, if that has one."""
        path = self.find(name)
        if named := _NAMED_BY_DIGEST.fullmatch(posixpath.normpath(name)):
            oci.require_digest(path, f"sha256:{named[1] or named[2]}", f"file {name}")
        return path

    def document(self, name: str) -> bytes:
        with self.verified(name).open("rb") as file:
            return file.read(limits.MAX_IMAGE_DOCUMENT_BYTES + 1)


def read_archive(source: BinaryIO, incoming: Incoming) -> SourceImage:
    """Read an archive to its end, and return the image in it. Blocking."""
    archive = incoming.read(source)
    if not _holds_layers(archive):
        return SourceImage(archive.diff_id, lambda: [archive], has_whiteouts=False)
    files = _Files(archive)
    # Newer versions of Docker write both lists, and only in this one is every image whole.
    config_name, layer_names = _saved_image(files) if _DOCKER_LIST in files else _image_of_layout(files)
    content = files.document(config_name)
    config = oci.parse(oci.Config, content, "configuration")
    config.require_usable(len(layer_names))

    def read_layers() -> list[Layer]:
        # The archive is about to go. What counts from here on is what comes out of it.
        incoming.tracker.reset_count()
        wanted = list(zip(config.rootfs.diff_ids, layer_names, strict=True))
        unread = {name for diff_id, name in wanted if not incoming.has_layer(diff_id)}
        total = sum(files.find(name).stat().st_size for name in unread)
        incoming.tracker.begin("unpacking", f"unpacking {len(unread)} of {len(wanted)} layers", total)
        # Even for a layer that is stored, so that a damaged archive is always refused.
        paths = {name: files.verified(name) for name in dict.fromkeys(layer_names)}
        return [incoming.layer(diff_id, partial(paths.__getitem__, name)) for diff_id, name in wanted]

    env = oci.environment(config.config.env)
    return SourceImage(oci.digest_of(content), read_layers, env, config.config.workdir)


def _holds_layers(archive: Layer) -> bool:
    """Return whether an archive lists images. A root filesystem may happen to have a file of such a name."""
    has_list = False
    for entry, _ in archive.entries():
        if entry.path.partition("/")[0] in _ROOT_FOLDERS:
            return False
        has_list |= entry.path in (_DOCKER_LIST, _OCI_INDEX)
    return has_list


def _require_one(count: int) -> None:
    if count != 1:
        raise ImportFailed("invalid_image", f"The archive has {count} images. Save just one.")


def _saved_image(files: _Files) -> tuple[str, Sequence[str]]:
    listed = oci.parse(list[_SavedImage], files.document(_DOCKER_LIST), _DOCKER_LIST)
    _require_one(len({image.config for image in listed}))
    return listed[0].config, listed[0].layers


def _blob_name(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def _image_of_layout(files: _Files) -> tuple[str, Sequence[str]]:
    listed = oci.parse(oci.Manifest, files.document(_OCI_INDEX), _OCI_INDEX).manifests
    suitable = oci.for_this_host(listed) if listed else []
    _require_one(len({entry.digest for entry in suitable if entry.platform == suitable[0].platform}))

    def fetch(digest: str) -> bytes:
        return files.document(_blob_name(digest))

    _, config, layers = oci.find_manifest(suitable[0].digest, fetch(suitable[0].digest), fetch)
    return _blob_name(config.digest), [_blob_name(layer.digest) for layer in layers]
