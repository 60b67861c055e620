"""A fake sandbox's files and folders. There are no links, owners or size limits."""

import errno
import io
import os
import posixpath
import tarfile
import time

WORKSPACE = "/workspace"
INCREMENT = "/cellblock/increment/1"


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
        self._labelled, self._written_at = {}, {}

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
        self._contents[absolute(path)], self._written_at[absolute(path)] = data, time.time()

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
            "modified_at": self._written_at.setdefault(absolute(path), time.time()),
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

    def pack(self, label="", since=None, min_kept_bytes=0):
        """Return a layer, and the fields of the reply that say what kind it is."""
        now, before = self.workspace(), self._labelled.get(since)
        while before is not None and (oldest := next(iter(self._labelled))) != since:
            del self._labelled[oldest]
        self._remember(label)
        kept = dict(now.items() & (before or {}).items())
        if before is None or sum(map(_archive_bytes, kept.values())) < min_kept_bytes:
            return _archive(sorted(now.items())), {"is_whole": True, "is_empty": False}
        removed = "".join(f"{path}\0" for path in sorted(before.keys() - now.keys()))
        changed = sorted(now.items() - kept.items())
        archive = _archive([(INCREMENT, removed.encode()), *changed])
        return archive, {"is_whole": False, "is_empty": not removed and not changed}

    def unpack(self, packed, label=""):
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            for member in archive:
                data = None if member.isdir() else archive.extractfile(member).read()
                if member.name == INCREMENT:
                    for path in data.decode().split("\0")[:-1]:
                        self._remove_tree(path)
                    continue
                if data is not None or self._contents.get(absolute(member.name)) is not None:
                    self._remove_tree(member.name)
                self.make_folder(posixpath.dirname(absolute(member.name)))
                self._contents[absolute(member.name)] = data
        self._remember(label)

    def _remember(self, label):
        if label:
            self._labelled.pop(label, None)
            self._labelled[label] = self.workspace()

    def _remove_tree(self, path):
        for known in [known for known in self._contents if f"{known}/".startswith(f"{absolute(path)}/")]:
            del self._contents[known]


def _archive_bytes(data):
    return tarfile.BLOCKSIZE + len(data or b"") + -len(data or b"") % tarfile.BLOCKSIZE


def _archive(entries):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for path, data in entries:
            member = tarfile.TarInfo(path)
            member.type = tarfile.DIRTYPE if data is None else tarfile.REGTYPE
            member.size = len(data or b"")
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()
