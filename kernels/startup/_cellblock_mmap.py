"""Telling inotify, and so the supervisor, of writes to the workspace through Python's `mmap`.

gVisor keeps no record of such a write. So a file is digested when it is mapped for writing, and again at the
end of a cell, or of the program, that has touched the map. A map that was left alone costs no reading.
"""

import atexit
import mmap
import os
import sys
from _weakref import ref

_WORKSPACE = "/workspace/"
# A larger file is likely to be mostly holes. It counts as written whenever its map was touched.
_MAX_DIGESTED = 1 << 30
_CHUNK = 1 << 20
_AT_FDCWD, _UTIME_OMIT = -100, (1 << 30) - 2


def _digest(descriptor: int) -> "int | None":
    from zlib import crc32

    if (size := os.fstat(descriptor).st_size) > _MAX_DIGESTED:
        return None
    digest = 0
    for start in range(0, size, _CHUNK):
        digest = crc32(os.pread(descriptor, _CHUNK, start), digest)
    return digest


def _raise_modify_event(path: str, modified_ns: int) -> None:
    """Set a file's mtime to what it is. `os.utime` would set its atime too, which is another event."""
    import ctypes

    times = (ctypes.c_long * 4)(0, _UTIME_OMIT, *divmod(modified_ns, 10**9))
    ctypes.CDLL(None).utimensat(_AT_FDCWD, os.fsencode(path), times, 0)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _was_touched(mapping: mmap.mmap) -> bool:
    """Return whether a map had pages in use, and drop them. The next use maps them from the file again."""
    sizes = os.open("/proc/self/statm", os.O_RDONLY)
    try:
        before = os.pread(sizes, 256, 0)
        mapping.madvise(mmap.MADV_DONTNEED)
        return os.pread(sizes, 256, 0) != before
    finally:
        os.close(sizes)


class _MappedFile:
    """A file of the workspace that is, or was until lately, mapped for writing."""

    def __init__(self, descriptor: int, path: str) -> None:
        self.maps: set[ref[mmap.mmap]] = set()
        self._has_lost_map = False
        self.is_inherited = False
        """Whether a forked child has its maps too, and so may touch them unseen."""
        self._path, self._status, self._digest = path, os.fstat(descriptor), _digest(descriptor)

    def add(self, mapping: mmap.mmap) -> None:
        self.maps.add(ref(mapping, self._forget))

    def _forget(self, reference: "ref[mmap.mmap]") -> None:
        self.maps.discard(reference)
        self._has_lost_map = True

    def check(self) -> None:
        """Report a write since the last check, and forget the maps that are closed."""
        is_touched, self.is_inherited = self.is_inherited, self.is_inherited and _has_children()
        for reference in list(self.maps):
            if (mapping := reference()) is None or mapping.closed:
                self._forget(reference)
            elif _was_touched(mapping):
                is_touched = True
        is_touched, self._has_lost_map = is_touched or self._has_lost_map, False
        if not is_touched and self._is_as_digested():
            return
        # Closing a descriptor of our own would release the locks that the process has on the file.
        if (descriptor := self._find_descriptor()) is not None:
            self._compare(descriptor, is_touched=is_touched)
        elif os.path.samestat(os.stat(self._path), self._status):
            with open(self._path, "rb", buffering=0) as file:
                self._compare(file.fileno(), is_touched=True)

    def _is_as_digested(self) -> bool:
        try:
            return os.stat(self._path).st_ctime_ns == self._status.st_ctime_ns
        except OSError:
            return False

    def _find_descriptor(self) -> "int | None":
        for number in map(int, os.listdir("/proc/self/fd")):
            try:
                if os.path.samestat(os.fstat(number), self._status):
                    os.pread(number, 1, 0)
                    return number
            except OSError:
                continue
        return None

    def _compare(self, descriptor: int, *, is_touched: bool) -> None:
        self._path = os.readlink(f"/proc/self/fd/{descriptor}")
        if not (status := os.fstat(descriptor)).st_nlink:
            self.maps.clear()
            return
        before, self._digest = self._digest, _digest(descriptor)
        if is_touched and (before is None or before != self._digest):
            _raise_modify_event(self._path, status.st_mtime_ns)
        self._status = os.fstat(descriptor)


_files: "dict[int, _MappedFile]" = {}


def _check_files() -> None:
    for inode, file in list(_files.items()):
        try:
            file.check()
        except (OSError, ValueError):
            file.maps.clear()
        if not file.maps:
            _files.pop(inode, None)


def _mark_inherited() -> None:
    for file in list(_files.values()):
        file.is_inherited = True


def _track(mapping: mmap.mmap, descriptor: int) -> None:
    if not (path := os.readlink(f"/proc/self/fd/{descriptor}")).startswith(_WORKSPACE):
        return
    if (inode := os.fstat(descriptor).st_ino) not in _files:
        _files[inode] = _MappedFile(descriptor, path)
    _files[inode].add(mapping)
    # IPython registers a callback only once.
    if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
        shell.events.register("post_execute", _check_files)


class _Map(mmap.mmap):
    __doc__ = mmap.mmap.__doc__

    def __init__(
        self,
        fileno: int,
        length: int,
        flags: int = mmap.MAP_SHARED,
        prot: int = mmap.PROT_WRITE,
        access: int = mmap.ACCESS_DEFAULT,
        *_: object,
        **__: object,
    ) -> None:
        is_shared = flags & (mmap.MAP_SHARED | mmap.MAP_ANONYMOUS) == mmap.MAP_SHARED and fileno != -1
        if is_shared and prot & mmap.PROT_WRITE and access in (mmap.ACCESS_DEFAULT, mmap.ACCESS_WRITE):
            try:
                _track(self, fileno)
            except OSError:
                return


if __name__ == "_cellblock_mmap":
    _Map.__module__ = _Map.__name__ = _Map.__qualname__ = "mmap"
    vars(mmap)["mmap"] = _Map
    atexit.register(_check_files)
    os.register_at_fork(after_in_parent=_mark_inherited, after_in_child=_files.clear)
