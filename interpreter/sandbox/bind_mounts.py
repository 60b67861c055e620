"""Mounts the host's folders for a sandbox, through no link. All of it blocks.

As a script, it mounts those that a file lists and then becomes a command. It therefore needs only the
standard library, and avoids the modules that are slow to import.
"""

import ctypes
import json
import os
import signal
import sys

_libc = ctypes.CDLL(None, use_errno=True)
_READ_ONLY, _NO_SUID, _NO_DEVICES, _REMOUNT, _BIND = 1, 2, 4, 32, 4096
_DETACH, _NO_FOLLOW = 2, 8


def _mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    arguments = (*map(os.fsencode, (source, target, kind)), ctypes.c_ulong(flags), options.encode() or None)
    if _libc.mount(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def mount_tmpfs(target: str, options: str) -> None:
    _mount("tmpfs", target, "tmpfs", _NO_SUID | _NO_DEVICES, options)


def unmount(target: str) -> bool:
    """Detach a mount and those below it. Whoever uses them goes on. Return whether there was one."""
    return not _libc.umount2(os.fsencode(target), _DETACH | _NO_FOLLOW)


def _open_folder(root: str, subpath: str) -> int:
    """Return a descriptor of a folder under `root`. It stays that folder, whatever becomes of its path."""
    descriptor = os.open(root, os.O_PATH | os.O_DIRECTORY)
    for name in filter(None, subpath.split("/")):
        try:
            child = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor)
        finally:
            os.close(descriptor)
        descriptor = child
    return descriptor


def bind(root: str, subpath: str, target: str, *, read_only: bool) -> None:
    """Mount a folder at `target`, without the file systems that are mounted below it."""
    folder = _open_folder(root, subpath)
    try:
        _mount(f"/proc/self/fd/{folder}", target, "", _BIND)
    finally:
        os.close(folder)
    # A plain user may not lift the source's restrictions, so the one that a remount would drop is kept.
    no_exec = os.statvfs(target).f_flag & os.ST_NOEXEC
    _mount("", target, "", _REMOUNT | _BIND | _NO_SUID | _NO_DEVICES | no_exec | _READ_ONLY * read_only)


def _add_scratch_layer(target: str, layer: str) -> None:
    """Cover the mount at `target` with an overlay, which keeps all changes in the new folder `layer`."""
    upper, work = f"{layer}/upper", f"{layer}/work"
    for folder in (layer, upper, work):
        os.mkdir(folder)
    # The overlay's root looks like the upper folder.
    status = os.stat(target)
    os.chown(upper, status.st_uid, status.st_gid)
    os.chmod(upper, status.st_mode)
    # Descriptors, as a path could hold the options' separators.
    paths = [f"/proc/self/fd/{os.open(folder, os.O_PATH)}" for folder in (target, upper, work)]
    options = "lowerdir={},upperdir={},workdir={},redirect_dir=on".format(*paths)
    _mount("overlay", target, "overlay", _NO_SUID | _NO_DEVICES, options)


def _mount_all(folder: str, scratch: str, scratch_mb: int, mounts: list[dict[str, str]]) -> None:
    # A tmpfs that is full once it has the mount points, so that a sandbox can add nothing beside them.
    mount_tmpfs(folder, f"mode=755,size=1,nr_inodes={len(mounts) + 1}")
    if scratch_mb:
        mount_tmpfs(scratch, f"size={scratch_mb}m,nr_inodes={scratch_mb * 64 + 256}")
    for mount in mounts:
        name, target = mount["name"], f"{folder}/{mount['name']}"
        try:
            os.mkdir(target)
            bind(mount["root"], mount["subpath"], target, read_only=mount["access"] != "write")
            if mount["access"] == "scratch":
                _add_scratch_layer(target, f"{scratch}/{name}")
        except OSError as error:
            sys.exit(f"The volume {name} could not be mounted: {error.strerror}")


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as plan:
        _mount_all(**json.load(plan))
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(sys.argv[2], sys.argv[2:])
