"""Disk images: an ext4 file system in a sparse file, mounted through a loop device. All of it blocks."""

import fcntl
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from interpreter.errors import SetupError
from interpreter.sandbox import host_tools

_CONTROL = Path("/dev/loop-control")
_GET_FREE_DEVICE, _MAJOR = 0x4C82, 7
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PACKAGES = {"mkfs.ext4": "e2fsprogs", "mount": "mount", "losetup": "mount"}
_MOUNT_ATTEMPTS = 3


def _run(action: str, *argv: str | Path) -> str:
    return host_tools.run(action, argv, env={"PATH": _PATH})


def why_unavailable() -> str | None:
    """Say what this host lacks for disk images, if anything."""
    try:
        os.close(os.open(_CONTROL, os.O_RDWR))
    except OSError as error:
        return f"it has no loop devices ({_CONTROL}: {error.strerror})"
    for program, package in _PACKAGES.items():
        if shutil.which(program, path=_PATH) is None:
            return f"it has no `{program}`, which is in the package {package}"
    return None


def make_image(image: Path, size: int) -> None:
    with image.open("xb") as file:
        file.truncate(size)
    # No blocks are kept for root, and the journal is not written out, as a sparse file reads as zeros.
    _run(
        "make a file system", "mkfs.ext4", "-q", "-m0", "-E", "lazy_itable_init=1,lazy_journal_init=1", image
    )


def _add_device_files() -> None:
    """Give each loop device a file, a free one included. A container has only those of its start."""
    with _CONTROL.open("rb") as control:
        fcntl.ioctl(control, _GET_FREE_DEVICE)
    for device in Path("/sys/block").glob("loop*"):
        with suppress(FileExistsError, FileNotFoundError):
            minor = int((device / "dev").read_text().partition(":")[2])
            os.mknod(f"/dev/{device.name}", stat.S_IFBLK | 0o600, os.makedev(_MAJOR, minor))


def mount(image: Path, mount_point: Path) -> None:
    """Mount an image. If a sandbox still has it, `mount` takes that same device, and so is safe."""
    mount_point.mkdir(exist_ok=True)
    options = "loop,nosuid,nodev,discard,noinit_itable"
    for attempts_left in reversed(range(_MOUNT_ATTEMPTS)):
        _add_device_files()
        try:
            _run("mount a disk image", "mount", "-t", "ext4", "-o", options, image, mount_point)
            break
        except SetupError:
            # Another process may have taken the free device.
            if not attempts_left:
                raise
    # Else the host would cache each page twice: as the volume's, and as the image's. Not every disk can.
    with suppress(SetupError):
        _run("turn on direct I/O", "losetup", "--direct-io=on", _device_of(mount_point))


def _device_of(mount_point: Path) -> str:
    device = mount_point.stat().st_dev
    return "/dev/" + Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve().name
