"""Random changes to a folder, and a description of it to compare.

This needs only the standard library, so that its source can also be run inside a sandbox.
"""
# ruff: noqa: PTH101, PTH103, PTH104, PTH108, PTH112, PTH114, PTH115, PTH119, PTH120, PTH123, PTH211

import hashlib
import mmap
import os
import shutil
import stat
from contextlib import suppress

NAMES = ["a", "b", "c", "long" * 30, "caf\u00e9\n\udcff"]


def _write(path, data, mode="wb"):
    with open(path, mode) as file:
        file.write(data)


def _write_through_mmap(path, _, number):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0] = (mapped[0] + 1 + number % 255) % 256


def _write_through_passing_link(path, other, number):
    os.link(path, other)
    try:
        _write(other, b"%d" % number, "ab")
    finally:
        os.unlink(other)


def _move_and_leave_link(path, other, _):
    os.rename(path, other)
    os.symlink(os.path.relpath(other, os.path.dirname(path)), path)


def _chmod(path, _, number):
    modes = [0o755, 0o555, 0o700] if os.path.isdir(path) else [0o644, 0o400, 0o755, 0o666]
    os.chmod(path, modes[number % len(modes)])


OPERATIONS = {
    "write": lambda path, _, number: _write(path, b"%d" % number * (number % 700)),
    "append": lambda path, _, number: _write(path, b"%d" % number, "ab"),
    "truncate": lambda path, _, number: os.truncate(path, number * 300),
    "mmap": _write_through_mmap,
    "mkdir": lambda path, *_: os.makedirs(path),
    "fill": lambda path, *_: (
        os.makedirs(f"{path}/a"),
        _write(f"{path}/a/b", b"1"),
        _write(f"{path}/b", b"2"),
    ),
    "remove": lambda path, *_: (
        shutil.rmtree(path) if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink(path)
    ),
    "move": lambda path, other, _: os.rename(path, other),
    "move and leave a link": _move_and_leave_link,
    "link": lambda path, other, _: os.link(path, other),
    "passing link": _write_through_passing_link,
    "symlink": lambda path, other, _: os.symlink(os.path.basename(other), path),
    "chmod": _chmod,
    "touch": lambda path, _, number: os.utime(path, (0, [0, -5, 10**9, 10**10][number % 4])),
}


def apply(root, operation, first, second, number):
    """Try an operation. `first` and `second` are numbers that choose paths, mostly among those that exist."""
    existing = sorted(path for path, _ in _entries(root))
    folders = [root, *(path for path in existing if stat.S_ISDIR(os.lstat(path).st_mode))]

    def fresh(choice):
        return f"{folders[choice // len(NAMES) % len(folders)]}/{NAMES[choice % len(NAMES)]}"

    is_new = operation in ("write", "mkdir", "fill", "symlink") or not existing
    path = fresh(first) if is_new else existing[first % len(existing)]
    # A moved symlink may lead anywhere, so none is followed.
    if not os.path.islink(path) or operation in ("remove", "move"):
        with suppress(OSError, ValueError):
            OPERATIONS[operation](path, fresh(second), number)


def _entries(root):
    for folder, folders, files in os.walk(root):
        for name in folders + files:
            yield f"{folder}/{name}", os.lstat(f"{folder}/{name}")


def describe(root):
    """Return all that a save must keep of each entry: its mode, time, contents, and first name."""
    described, first_names = {}, {}
    for path, found in sorted(_entries(root)):
        name, contents = os.path.relpath(path, root), None
        if stat.S_ISLNK(found.st_mode):
            contents = os.readlink(path)
        elif stat.S_ISREG(found.st_mode):
            with open(path, "rb") as file:
                contents = hashlib.sha256(file.read()).hexdigest()
        first_name = first_names.setdefault(found.st_ino, name)
        described[name] = [found.st_mode, found[stat.ST_MTIME], contents, first_name]
    return described
