"""A file that is written aside, and then takes its place in one step. All of it blocks."""

import errno
import os
import re
import secrets
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

from interpreter.kernels.files.entries import MAX_LISTED_FOLDER, UPLOAD_PREFIX, require_room, write_all
from interpreter.volumes.paths import Owner, Place, give, sync_folder

LEFTOVER_AFTER_S = 3600
"""How long an unfinished upload must have stood still to count as a dead server's. Clients get far less."""
_SCRATCH_NAME = re.compile(re.escape(UPLOAD_PREFIX) + "[0-9a-f]{16}")
_PRIVATE = 0o600


class Upload:
    """The scratch file of one upload, at the top of a folder.

    It has no name until it is whole, so it goes with the server. Where the file system cannot do that, as on
    NFS, it has a hidden one, which `remove_leftovers` knows.
    """

    def __init__(self) -> None:
        self._name = UPLOAD_PREFIX + secrets.token_hex(8)
        self._top = self._file = -1
        self._is_named = False

    def begin(self, root: Path, size: int | None) -> None:
        self._top = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        require_room(self._top, size)
        try:
            self._file = os.open(".", os.O_WRONLY | os.O_TMPFILE, _PRIVATE, dir_fd=self._top)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
                raise
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            self._file, self._is_named = os.open(self._name, flags, _PRIVATE, dir_fd=self._top), True

    def write(self, data: bytes) -> None:
        write_all(self._file, data)

    def seal(self, mode: int, owner: Owner | None) -> None:
        """Flush the file to disk with its mode and owner. NFS may report a lack of room only now."""
        give(self._file, mode, owner)
        os.fsync(self._file)

    def move_to(self, place: Place) -> os.stat_result:
        """Replace whatever file or link is at the place, durably, and return the new file's status."""
        if not self._is_named:
            os.link(f"/proc/self/fd/{self._file}", self._name, dst_dir_fd=self._top)
            self._is_named = True
            os.fsync(self._file)
        os.rename(self._name, place.name, src_dir_fd=self._top, dst_dir_fd=place.folder)
        self._is_named = False
        sync_folder(place.folder)
        return os.fstat(self._file)

    def close(self) -> None:
        # Closed first, since NFS keeps an open file that is deleted under another name.
        with suppress(OSError):
            os.close(self._file)
        if self._is_named:
            with suppress(OSError):
                os.unlink(self._name, dir_fd=self._top)
        with suppress(OSError):
            os.close(self._top)


def remove_leftovers(root: Path) -> None:
    """Delete the scratch files of servers that died during an upload."""
    with suppress(OSError), os.scandir(root) as entries:
        for entry in islice(entries, MAX_LISTED_FOLDER):
            if _SCRATCH_NAME.fullmatch(entry.name):
                with suppress(OSError):
                    if time.time() - entry.stat(follow_symlinks=False).st_mtime > LEFTOVER_AFTER_S:
                        (root / entry.name).unlink()
