"""Making the image writable and giving code a PID namespace, before any code but ours has run."""

import os
import pkgutil
import signal
import sys
from importlib import import_module
from typing import NoReturn

from ...pod.confine import check, drop_capabilities, mount
from ...root_capabilities import CAPABILITIES
from .. import procfs, syscalls, user
from ..base import WORKSPACE, libc
from . import accounts

_NO_SUID, _NO_DEVICES, _BIND, _RECURSIVE = 2, 4, 4096, 16384
_DETACH, _NEW_PIDS = 2, 0x20000000
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}
_LAYER = "/run/layer"
_KEPT_MOUNTS = ("/dev", "/sys", "/tmp", WORKSPACE, "/mnt/volumes", "/opt/cellblock")
# As mounts, these cannot be removed or replaced. The supervisor opens them for the processes that it starts.
_PINNED = ("/dev/null", "/.cellblock")
# The standard library imports these on first use.
_LATE_IMPORTS = ("ast", "encodings.ascii", "encodings.idna", "encodings.latin_1", "tokenize", "unicodedata")


def _load_all_code() -> None:
    """Import all that the supervisor may ever need, and then make every other import fail."""
    supervisor = import_module("..", __package__)
    for module in pkgutil.walk_packages(supervisor.__path__, f"{supervisor.__name__}."):
        import_module(module.name)
    for name in _LATE_IMPORTS:
        import_module(name)
    sys.meta_path.clear()


def _enter_writable_root(size_mb: int) -> None:
    """Put a layer in memory over the image, and make that the root. All mounts but /proc come along."""
    os.mkdir(_LAYER)
    mount("tmpfs", _LAYER, _NO_SUID | _NO_DEVICES, "tmpfs", f"size={size_mb}m,mode=755")
    upper, work, merged = folders = [f"{_LAYER}/{name}" for name in ("upper", "work", "merged")]
    for folder in folders:
        os.mkdir(folder)
    mount("overlay", merged, _NO_SUID | _NO_DEVICES, "overlay", f"lowerdir=/,upperdir={upper},workdir={work}")
    mount("/run", f"{merged}/run", _BIND)
    # Real paths, as one of the image's links would lead out of the new root until that is the root.
    for path in map(os.path.realpath, filter(os.path.exists, (*_KEPT_MOUNTS, *_PINNED))):
        mount(path, merged + path, _BIND | _RECURSIVE)
    procfs.keep_as_working_folder()
    pivot_root = _PIVOT_ROOT[os.uname().machine]
    check(libc.syscall(pivot_root, merged.encode(), f"{merged}/proc".encode()), "change the root")
    check(libc.umount2(b"/proc", _DETACH), "unmount the old root")
    os.rmdir(_LAYER)
    for folder in (WORKSPACE, "/run"):
        os.chown(folder, 0, 0)


def _be_init(ready: int) -> NoReturn:
    """Mount the namespace's /proc, and then only reap orphans."""
    try:
        os.chdir("/")
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        mount("proc", "/proc", _NO_SUID | _NO_DEVICES, "proc")
        drop_capabilities(but_for=[])
        os.closerange(0, ready)
        os.write(ready, b"+")
        os.close(ready)
        while True:
            signal.pause()
    finally:
        os._exit(1)


def _start_pid_namespace() -> int:
    """Have all later children be in a new PID namespace. Return the id of its init."""
    check(libc.unshare(_NEW_PIDS), "make a PID namespace")
    reading, writing = os.pipe()
    if (init := os.fork()) == 0:
        _be_init(writing)
    os.close(writing)
    with open(reading, "rb") as answer:
        if not answer.read():
            raise OSError("could not mount /proc")
    return init


def set_up(size_mb: int) -> int:
    """Make the sandbox fit for root, with a writable layer of this size. Return the id of its init.

    Exit if any step fails.
    """
    _load_all_code()
    try:
        _enter_writable_root(size_mb)
        init = _start_pid_namespace()
        drop_capabilities(but_for=CAPABILITIES)
        syscalls.protect_init()
    except OSError as error:
        sys.exit(f"The sandbox cannot be made fit for root: {error}.")
    user.become_root()
    accounts.give_homes()
    return init
