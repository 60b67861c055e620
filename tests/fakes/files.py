"""A fake sandbox's files and folders. There are no links, owners or size limits."""

import errno
import io
import os
import posixpath
import tarfile
import time

WORKSPACE = "/workspace"


def _failure(number, path):
    return OSError(number, os.strerror(number), path)


def absolute(path):
    return posixpath.normpath(posixpath.join(WORKSPACE, path))


def relative(path):
    return path.removeprefix(f"{WORKSPACE}/")


class Files:
    def __init__(self):
        # A folder's content is None.
        self._contents = dict.fromkeys(("/", "/tmp", WORKSPACE))

    def exists(self, path):
        return absolute(path) in self._contents

    def _content(self, path):
        if not self.exists(path):
            raise _failure(errno.ENOENT, path)
        return self._contents[absolute(path)]

    def read(self, path):
        if (data := self._content(path)) is None:
            raise _failure(errno.EISDIR, path)
        return data

    def write(self, path, data):
        self.names(posixpath.dirname(absolute(path)))
        if self.exists(path):
            self.read(path)
        self._contents[absolute(path)] = data

    def append(self, path, data):
        self.write(path, self.read(path) + data)

    def make_folder(self, path):
        if not self.exists(path):
            self.make_folder(posixpath.dirname(absolute(path)))
            self._contents[absolute(path)] = None
        self.names(path)

    def names(self, path="."):
        if self._content(path) is not None:
            raise _failure(errno.ENOTDIR, path)
        places = map(posixpath.split, self._contents)
        return sorted(name for folder, name in places if name and folder == absolute(path))

    def delete(self, path):
        if self._content(path) is None and self.names(path):
            raise _failure(errno.ENOTEMPTY, path)
        del self._contents[absolute(path)]

    def move(self, path, to, replace=True):
        self._content(path)
        if self.exists(to) and not replace:
            raise _failure(errno.EEXIST, to)
        source, target = absolute(path), absolute(to)
        for moved in [known for known in self._contents if f"{known}/".startswith(f"{source}/")]:
            self._contents[target + moved.removeprefix(source)] = self._contents.pop(moved)

    def describe(self, path):
        data = self._content(path)
        return {
            "name": posixpath.basename(absolute(path)),
            "path": relative(absolute(path)),
            "type": "directory" if data is None else "file",
            "size": len(data or b""),
            "modified_at": time.time(),
            "mode": 0o755 if data is None else 0o644,
            "uid": 1000,
            "link_target": None,
        }

    def workspace(self):
        return {relative(path): data for path, data in self._contents.items() if relative(path) != path}

    def changes_since(self, before):
        """Compare with an earlier `workspace()`, as a job's closing record does."""
        now, changes = self.workspace(), []
        for path in sorted({*before, *now}):
            old, new = before.get(path), now.get(path)
            if old != new:
                change = "created" if old is None else "deleted" if new is None else "modified"
                changes.append({"path": path, "size": len(new or b""), "change": change})
        return changes

    def pack(self):
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for path, data in sorted(self.workspace().items()):
                member = tarfile.TarInfo(path)
                member.type = tarfile.DIRTYPE if data is None else tarfile.REGTYPE
                member.size = len(data or b"")
                archive.addfile(member, io.BytesIO(data))
        return packed.getvalue()

    def unpack(self, packed):
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            for member in archive:
                if member.isdir():
                    self.make_folder(member.name)
                else:
                    self.write(member.name, archive.extractfile(member).read())
