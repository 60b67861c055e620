"""Describing a pod's image to a server that cannot read its files.

The server sends one line of JSON, with patterns of paths. It gets a length and then a tar archive of what
matches, which also has `SUMMARY`: this Python's path, the environment, and the guest code as compiled here.
"""

import asyncio
import glob
import importlib.util
import io
import json
import marshal
import os
import stat
import sys
import tarfile
from contextlib import suppress
from typing import Any

from ..link.pipe import DescriptorPipe
from .pipe import PodPipe

SUMMARY = "run/survey.json"
_CODE = os.path.dirname(os.path.dirname(__file__))
_MAX_FILE_BYTES = 16 << 20
# This marks a .pyc as never to be checked against its source.
_UNCHECKED = bytes([1, 0, 0, 0])


class _PartialRoot:
    """An archive of chosen paths, with the symbolic links that lead to them."""

    def __init__(self, archive: tarfile.TarFile) -> None:
        self._archive = archive
        self._real_paths = {"/": "/"}

    def add_bytes(self, path: str, content: bytes) -> None:
        member = tarfile.TarInfo(path)
        member.size = len(content)
        self._archive.addfile(member, io.BytesIO(content))

    def add(self, path: str, *, with_content: bool = False) -> str:
        """Add a path unless it is there, and return where it leads. A file is empty by default."""
        if path not in self._real_paths:
            folder, name = os.path.split(path)
            real = os.path.normpath(os.path.join(self.add(folder), name))
            if real not in self._real_paths:
                # Set first, which ends a loop of links.
                self._real_paths[real] = real
                with suppress(OSError):
                    self._real_paths[real] = self._add_entry(real, with_content)
            self._real_paths[path] = self._real_paths[real]
        return self._real_paths[path]

    def _add_entry(self, path: str, with_content: bool) -> str:
        mode, member = os.lstat(path).st_mode, tarfile.TarInfo(path)
        if stat.S_ISLNK(mode):
            member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
            self._archive.addfile(member)
            target = os.path.join(os.path.dirname(path), member.linkname).rstrip("/") or "/"
            return self.add(target, with_content=with_content)
        if stat.S_ISDIR(mode):
            member.type = tarfile.DIRTYPE
            self._archive.addfile(member)
        elif with_content and stat.S_ISREG(mode):
            with open(path, "rb") as file:
                self.add_bytes(path, file.read(_MAX_FILE_BYTES))
        else:
            self._archive.addfile(member)
        return path


def _compile(name: str) -> str:
    with open(path := f"{_CODE}/{name}", "rb") as file:
        source = file.read()
    header = importlib.util.MAGIC_NUMBER + _UNCHECKED + importlib.util.source_hash(source)
    return (header + marshal.dumps(compile(source, path, "exec"))).hex()


def _survey(request: dict[str, Any]) -> bytes:
    prefixes = {"/usr", "/usr/local", sys.base_prefix, os.path.dirname(os.path.dirname(sys.executable))}
    places = {"prefix": sorted(prefixes - {"/"}), "path": os.get_exec_path()}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as archive:
        root = _PartialRoot(archive)
        for kind in ("contents", "names"):
            for pattern in request[kind]:
                place, _, rest = pattern.partition("/")
                for folder in places.get(place, [""]):
                    for path in glob.glob(f"/{glob.escape(folder)}/{rest}".replace("//", "/")):
                        root.add(path, with_content=kind == "contents")
        compiled = {name: _compile(name) for name in request["compile"]}
        summary = {"python": sys.executable, "env": dict(os.environ), "compiled": compiled}
        root.add_bytes(SUMMARY, json.dumps(summary).encode())
    return packed.getvalue()


async def _answer() -> None:
    pipe, incoming = PodPipe(DescriptorPipe(0, 1)), asyncio.StreamReader()
    pipe.listen(lambda data: incoming.feed_data(data) if data else incoming.feed_eof())
    # In a thread, so that polls are answered meanwhile.
    archive = await asyncio.to_thread(_survey, json.loads(await incoming.readline()))
    await pipe.write(len(archive).to_bytes(8) + archive)
    await incoming.read()


def main() -> None:
    asyncio.run(_answer())
