"""Layers: archives that are kept unpacked, and laid over each other to make a root.

A layer's folder has `entries`, with a line of JSON for each member in order, and in `files/` the content of
each file under the number of its line. A root's files are hard links to those, and so take no more room.
"""

import errno
import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from interpreter.errors import SetupError
from interpreter.sandbox.images.tar_reading import Entry, TarStream
from interpreter.sandbox.images.tracking import Tracker
from interpreter.sandbox.images.unpack import RootWriter, naming_entry, write_file

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"


@dataclass(frozen=True)
class Layer:
    """An unpacked layer. `diff_id` is the digest of its uncompressed archive."""

    diff_id: str
    folder: Path

    @classmethod
    def read(cls, source: BinaryIO, folder: Path, tracker: Tracker, *, needs_end_mark: bool) -> "Layer":
        """Unpack an archive into a new folder. None of its names is used as a path."""
        (folder / "files").mkdir(parents=True)
        stream = TarStream(source, tracker, needs_end_mark=needs_end_mark)
        with (folder / "entries").open("w") as entries:
            for number, member in enumerate(stream):
                entries.write(json.dumps(member.entry) + "\n")
                if member.entry.kind == "file":
                    with naming_entry(member.entry):
                        write_file(member, folder / f"files/{number}")
        return cls(stream.digest, folder)

    def entries(self) -> Iterator[tuple[Entry, Path]]:
        """Yield each entry, with where its content is if it is a file."""
        files = self.folder / "files"
        with (self.folder / "entries").open() as entries:
            for number, line in enumerate(entries):
                yield Entry(*json.loads(line)), files / str(number)


def _link(content: Path, path: Path) -> None:
    try:
        path.hardlink_to(content)
    except OSError as error:
        # Other images may have used up the links that the filesystem allows to one file.
        if error.errno != errno.EMLINK:
            raise
        shutil.copy2(content, path)


def compose(layers: Sequence[Layer], root: Path, tracker: Tracker, *, has_whiteouts: bool = True) -> None:
    """Make a new folder, `root`, from layers, lowest first."""
    writer = RootWriter(root, tracker)
    for layer in layers:
        # A whiteout hides only what is below its layer, wherever in the archive it comes.
        for entry, _ in layer.entries() if has_whiteouts else ():
            with naming_entry(entry):
                _apply_whiteout(entry, writer)
        for entry, content in layer.entries():
            if not (has_whiteouts and f"/{_WHITEOUT}" in f"/{entry.path}"):
                writer.add(entry, partial(_link, content))


def _apply_whiteout(entry: Entry, writer: RootWriter) -> None:
    folder, _, name = entry.path.rpartition("/")
    if name == _OPAQUE:
        writer.remove(folder, None)
    elif name.startswith(_WHITEOUT):
        if (hidden := name.removeprefix(_WHITEOUT)) in ("", ".", ".."):
            raise SetupError(f"The layer's whiteout {entry.path[:200]!r} names no file.")
        writer.remove(folder, hidden)
