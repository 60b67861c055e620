"""The code that runs inside sandboxes, as the host sees it: files to mount, and kernelspecs."""

import hashlib
from functools import cache
from pathlib import Path

from interpreter import kernels
from interpreter.sandbox import host
from interpreter.sandbox.contract import KernelSpec

_SOURCE = Path(kernels.__file__).parent
MOUNT_POINT = "/opt/cellblock"
# Isolated and without site packages, so that nothing in the image or the workspace shadows its imports.
SUPERVISOR_ARGV = ["/usr/bin/python3", "-I", "-S", f"{MOUNT_POINT}/launch.py", "supervisor.main"]


@cache
def kernelspecs() -> dict[str, KernelSpec]:
    paths = sorted(_SOURCE.glob("specs/*/kernel.json"))
    return {path.parent.name: KernelSpec.model_validate_json(path.read_bytes()) for path in paths}


def install(folder: Path, image_root: Path, progress: host.Progress) -> Path:
    """A copy named by digest, so that upgrading the server changes nothing under a running sandbox."""
    sources = {path.relative_to(_SOURCE): path.read_bytes() for path in sorted(_SOURCE.rglob("*.py"))}
    target = folder / hashlib.sha256(repr(sources).encode()).hexdigest()
    if target.exists():
        return target
    with host.staging(folder, progress) as scratch:
        copy = scratch / "copy"
        for name, content in sources.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(content)
        _byte_compile(copy, image_root)
        for path in (copy, *copy.rglob("*")):
            path.chmod(0o755 if path.is_dir() else 0o644)
        host.run("write the supervisor to disk", ["sync", *copy.rglob("*")])
        if not target.exists():
            copy.rename(target)
    return target


def _byte_compile(copy: Path, image_root: Path) -> None:
    """With the image's Python, which need not be the host's. It saves time and memory in every sandbox."""
    script = (
        f'mount --bind "$1" "$2{MOUNT_POINT}" && exec unshare --root="$2" '
        f"/usr/bin/python3 -I -S -m compileall -q --invalidation-mode unchecked-hash {MOUNT_POINT}"
    )
    namespace = ["unshare", "--user", "--map-root-user", "--mount"]
    host.run("byte-compile the supervisor", [*namespace, "sh", "-c", script, "sh", copy, image_root])
