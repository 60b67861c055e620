"""Adding the user, folders and host names that a sandbox needs to a root filesystem. Nothing in it is run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from interpreter.common.limits import MIB
from interpreter.errors import SetupError
from interpreter.sandbox import confinement, guest_code
from interpreter.sandbox.host_tools import Progress
from interpreter.sandbox.images.unpack import clear_path, resolve_in_root

# Root's line is for an image that has no such file.
_ACCOUNTS = {
    "etc/passwd": ("root:x:0:0::/root:/bin/bash", "user:x:1000:1000::/home/user:/bin/bash"),
    "etc/group": ("root:x:0:", "user:x:1000:"),
}
_FILES = {
    "etc/hostname": f"{confinement.HOSTNAME}\n",
    "etc/hosts": f"127.0.0.1 localhost {confinement.HOSTNAME}\n::1 localhost\n",
}
_MOUNT_POINTS = ("workspace", guest_code.MOUNT_POINT, "mnt/volumes", "tmp", "run", "proc", "sys", "dev")
# Programs write to these by habit. Inspect's tools install themselves in /var/tmp.
_LINKS = {"home/user": "/workspace", "mnt/data": "/workspace", "var/tmp": "/tmp"}
_WORKSPACE_NAMES = ("workspace", *(name for name, target in _LINKS.items() if target == "/workspace"))
# World-writable, so that if `cellblock doctor` cannot write there, the root must be read-only.
_PROBE = "var/probe"


@contextmanager
def failures_explained(root: Path) -> Iterator[None]:
    """Turn an `OSError` in changing an image into a `SetupError` that names the image's path."""
    try:
        yield
    except OSError as error:
        name = str(error.filename).removeprefix(str(root))
        raise SetupError(
            f"The image's {name} cannot be made what a sandbox needs: {error.strerror}."
        ) from None


def prepare_rootfs(root: Path, progress: Progress) -> None:
    """Add the user's account, /etc/hosts, the mount points and the usual links to `root`."""
    with failures_explained(root):
        _prepare_rootfs(root, progress)


def prepare_working_folder(root: Path, workdir: str | None) -> str | None:
    """Make an image's working folder one that any user can enter. Return its path in a sandbox.

    If it is where the workspace now is, the files that were moved aside are marked to be copied there.
    """
    if workdir is None:
        return None
    for name in _WORKSPACE_NAMES:
        if (path := PurePosixPath(workdir)).is_relative_to(f"/{name}"):
            if resolve_in_root(root, f"{name}.image").is_dir():
                clear_path(root, guest_code.WORKSPACE_FILES).symlink_to(f"/{name}.image")
            return str("/workspace" / path.relative_to(f"/{name}"))
    if not (folder := resolve_in_root(root, workdir)).exists():
        (folder := clear_path(root, f"/{folder.relative_to(root)}")).mkdir()
    if not folder.is_dir():
        raise SetupError(f"The image's WORKDIR, {workdir[:200]}, is not a folder.")
    for step in (folder, *folder.parents[: len(folder.parts) - len(root.parts)]):
        step.chmod(step.stat().st_mode | 0o555)
    return workdir


def _prepare_rootfs(root: Path, progress: Progress) -> None:
    for name, (roots, account) in _ACCOUNTS.items():
        lines = _lines(resolve_in_root(root, name)) or [roots]
        others = [line for line in lines if not line.startswith("user:")]
        # An account that has the same id comes later, so that only its name leads to it.
        same_id = [line for line in others if line.split(":")[2:3] == ["1000"]]
        _write(
            root, name, "\n".join([*(line for line in others if line not in same_id), account, *same_id, ""])
        )
    for name, text in _FILES.items():
        _write(root, name, text)
    # It describes the network of the host that built the image.
    clear_path(root, "etc/resolv.conf")
    for name in ("workspace", *_LINKS):
        _move_aside(root, name, progress)
    for name, target in _LINKS.items():
        clear_path(root, name).symlink_to(target)
    for name in (*_MOUNT_POINTS, "dev/shm", _PROBE):
        (folder := clear_path(root, name)).mkdir(exist_ok=True)
        folder.chmod(0o1777 if name in ("tmp", _PROBE) else 0o755)


def _lines(path: Path) -> list[str]:
    if not path.is_file():
        return []
    with path.open(errors="replace") as file:
        return file.read(MIB).splitlines()


def _write(root: Path, name: str, text: str) -> None:
    (path := clear_path(root, name)).write_text(text)
    path.chmod(0o644)


def _move_aside(root: Path, name: str, progress: Progress) -> None:
    """Free a path that the session needs, renaming a folder that has files to `<name>.image`."""
    if not (path := clear_path(root, name)).exists():
        return
    if any(path.iterdir()):
        progress(f"NOTE: /{name} is the session's own. The image's files are at /{name}.image")
        path.rename(clear_path(root, f"{name}.image"))
    else:
        path.rmdir()
