"""The layers that a library's images share, and the scratch folders of the imports that add to them.

An import runs without the library's lock. It holds a shared lock on each folder that it uses instead, which
ends with its process, however that ends.
"""

import fcntl
import filecmp
import json
import os
import shutil
import stat
import tarfile
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from interpreter.sandbox.images.layers import Layer
from interpreter.sandbox.images.tracking import ImportFailed, Tracker

_LAYERS = "layers-1"
"""The number is the format of a layer's folder."""
_INCOMING = ".incoming-"


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[bool]:
    """Lock a folder for the block. Yield False if it is gone, or if another has it and `how` says so."""
    with ExitStack() as stack:
        is_held = False
        with suppress(FileNotFoundError, BlockingIOError):
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, how)
            is_held = os.path.samestat(os.fstat(descriptor), folder.stat())
        yield is_held


def _stored(library: Path, diff_id: str) -> Layer:
    return Layer(diff_id, library / _LAYERS / diff_id.removeprefix("sha256:"))


class Incoming:
    """One import's scratch folder and layers. As a context, it removes all that it has not stored."""

    def __init__(self, library: Path, tracker: Tracker, known_layers: Collection[str] | None = None) -> None:
        """`known_layers` may be taken from the store unread, and None stands for all.

        Any other must be shown in full, or its digest alone would give away another project's files.
        """
        self.tracker, self._library, self._known = tracker, library, known_layers
        self._stack = ExitStack()
        self._layers: dict[str, Layer] = {}
        self._read_count = 0

    def __enter__(self) -> "Incoming":
        self._library.mkdir(parents=True, exist_ok=True)
        remove_abandoned(self._library)
        while True:
            self.folder = Path(tempfile.mkdtemp(prefix=_INCOMING, dir=self._library))
            if self._stack.enter_context(_locked(self.folder, fcntl.LOCK_SH)):
                break
        self._stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
        # A set-group-id bit on the parent would be inherited by every folder of an image.
        self.folder.chmod(0o700)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def has_layer(self, diff_id: str) -> bool:
        """Return whether a layer need not be read. If so, it stays until the import ends."""
        if diff_id not in self._layers and (self._known is None or diff_id in self._known):
            layer = _stored(self._library, diff_id)
            if self._stack.enter_context(_locked(layer.folder, fcntl.LOCK_SH)):
                self._layers[diff_id] = layer
        return diff_id in self._layers

    def read(self, archive: BinaryIO, *, needs_end_mark: bool = True) -> Layer:
        self._read_count += 1
        folder = self.folder / f"layer-{self._read_count}"
        return Layer.read(archive, folder, self.tracker, needs_end_mark=needs_end_mark)

    def layer(self, diff_id: str, find_archive: Callable[[], Path]) -> Layer:
        """Return the layer that an image's configuration names, reading and verifying it if need be."""
        if self.has_layer(diff_id):
            for entry, content in self._layers[diff_id].entries():
                size = content.stat().st_size if entry.kind == "file" else 0
                self.tracker.count(tarfile.BLOCKSIZE + size, entries=1)
            return self._layers[diff_id]
        with find_archive().open("rb") as archive:
            layer = self.read(archive, needs_end_mark=False)
        if layer.diff_id != diff_id:
            raise ImportFailed(
                "digest_mismatch",
                f"A layer's content has the digest {layer.diff_id}, and the image's configuration says "
                f"{diff_id}. The image is damaged.",
            )
        return self._layers.setdefault(diff_id, layer)

    def share_files(self, layers: Sequence[Layer], root: Path) -> bool:
        """Link a root's files to the store's, for the layers that were read anew although it has them.

        Return whether there were any. The caller holds the library's lock.
        """
        stored_by_inode = {
            path.stat().st_ino: stored.folder / "files" / path.name
            for layer in {*layers}
            if (stored := _stored(self._library, layer.diff_id)) != layer and stored.folder.exists()
            for path in (layer.folder / "files").iterdir()
        }
        link = self.folder / "link"
        for folder, _, names in os.walk(root) if stored_by_inode else ():
            for path in (Path(folder, name) for name in names):
                if content := stored_by_inode.get(path.lstat().st_ino):
                    # If the file can have no more links, the root keeps its own copy.
                    with suppress(OSError):
                        link.hardlink_to(content)
                        link.replace(path)
        return bool(stored_by_inode)

    def store(self, layers: Sequence[Layer]) -> None:
        """Move into the store the layers that it lacks. The caller holds the library's lock."""
        (self._library / _LAYERS).mkdir(mode=0o700, exist_ok=True)
        for layer in layers:
            if not (target := _stored(self._library, layer.diff_id).folder).exists():
                layer.folder.rename(target)


def remove_abandoned(library: Path) -> None:
    """Remove the scratch folders of imports whose process has died."""
    for folder in library.glob(f"{_INCOMING}*"):
        with _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_held:
            if is_held:
                shutil.rmtree(folder, ignore_errors=True)


def collect(library: Path, scratch: Path) -> None:
    """Remove the layers that no image has. The caller holds `scratch`, and so the library's lock."""
    remove_abandoned(library)
    if unused := {*library.glob(f"{_LAYERS}/*")}:
        in_use = {diff_id for layers in _layers_by_image(library).values() for diff_id in layers}
        unused -= {_stored(library, diff_id).folder for diff_id in in_use}
    for folder in unused:
        with _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_held:
            if is_held:
                shutil.rmtree(folder.rename(scratch / folder.name))


def _layers_by_image(library: Path) -> dict[str, set[str]]:
    found = {}
    for manifest in library.glob("*/manifest.json"):
        # An image needs only its own links, so a damaged manifest risks nothing here.
        with suppress(ValueError, FileNotFoundError):
            found[manifest.parent.name] = {*json.loads(manifest.read_bytes()).get("layers", ())}
    return found


def most_similar_image(library: Path, digest: str) -> str | None:
    """Return the other image that has the most of an image's layers, if any has one."""
    layers = _layers_by_image(library)
    own = layers.pop(digest, set())
    closest = max(layers, key=lambda other: len(own & layers[other]), default=None)
    return closest if closest and own & layers[closest] else None


def link_same_files(original: Path, copy: Path, scratch: Path) -> None:
    """Replace a root's files by links to another's that have the same path, mode, time and content."""
    with os.scandir(copy) as listing:
        entries = list(listing)
    for entry in entries:
        theirs, ours = original / entry.name, Path(entry.path)
        # A file may be missing there, or have as many links as it can.
        with suppress(OSError):
            other, own = theirs.lstat(), ours.lstat()
            if stat.S_ISDIR(own.st_mode) and stat.S_ISDIR(other.st_mode):
                link_same_files(theirs, ours, scratch)
            elif (
                stat.S_ISREG(own.st_mode)
                and own.st_nlink == 1
                and (own.st_mode, own.st_mtime_ns) == (other.st_mode, other.st_mtime_ns)
                and filecmp.cmp(theirs, ours, shallow=False)
            ):
                (scratch / "link").hardlink_to(theirs)
                (scratch / "link").replace(ours)
