"""Gives a root filesystem the user, folders and names that a sandbox needs. Nothing in it is run."""

from pathlib import Path

from interpreter.common.limits import MIB
from interpreter.errors import SetupError
from interpreter.sandbox import confinement, guest_code
from interpreter.sandbox.host import Progress
from interpreter.sandbox.images.unpack import inside, vacant

_ACCOUNTS = {"etc/passwd": "user:x:1000:1000::/home/user:/bin/bash", "etc/group": "user:x:1000:"}
_FILES = {
    "etc/hostname": f"{confinement.HOSTNAME}\n",
    "etc/hosts": f"127.0.0.1 localhost {confinement.HOSTNAME}\n::1 localhost\n",
}
_MOUNT_POINTS = ("workspace", guest_code.MOUNT_POINT, "tmp", "run", "proc", "sys", "dev")
# Programs write to these by habit. Inspect's tools install themselves in /var/tmp.
_LINKS = {"home/user": "/workspace", "mnt/data": "/workspace", "var/tmp": "/tmp"}
# Open to all, so that only a read-only root can refuse `doctor` a file there.
_PROBE = "var/probe"


def furnish(root: Path, progress: Progress) -> None:
    try:
        _furnish(root, progress)
    except OSError as error:
        name = str(error.filename).removeprefix(str(root))
        raise SetupError(
            f"The image's {name} cannot be made what a sandbox needs: {error.strerror}."
        ) from None


def _furnish(root: Path, progress: Progress) -> None:
    for name, account in _ACCOUNTS.items():
        others = [line for line in _lines(inside(root, name)) if not _clashes(line.split(":"))]
        _write(root, name, "\n".join([*others, account, ""]))
    for name, text in _FILES.items():
        _write(root, name, text)
    # It names the network of the host that built the image.
    vacant(root, "etc/resolv.conf")
    for name in ("workspace", *_LINKS):
        _set_aside(root, name, progress)
    for name, target in _LINKS.items():
        vacant(root, name).symlink_to(target)
    for name in (*_MOUNT_POINTS, "dev/shm", _PROBE):
        (folder := vacant(root, name)).mkdir(exist_ok=True)
        folder.chmod(0o1777 if name in ("tmp", _PROBE) else 0o755)


def _lines(path: Path) -> list[str]:
    if not path.is_file():
        return []
    with path.open(errors="replace") as file:
        return file.read(MIB).splitlines()


def _clashes(fields: list[str]) -> bool:
    return fields[0] == "user" or fields[2:3] == ["1000"]


def _write(root: Path, name: str, text: str) -> None:
    (path := vacant(root, name)).write_text(text)
    path.chmod(0o644)


def _set_aside(root: Path, name: str, progress: Progress) -> None:
    if not (path := vacant(root, name)).exists():
        return
    if any(path.iterdir()):
        progress(f"NOTE: /{name} is the session's own. The image's files are at /{name}.image")
        path.rename(vacant(root, f"{name}.image"))
    else:
        path.rmdir()
