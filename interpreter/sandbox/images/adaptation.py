"""Making a root filesystem that was built elsewhere fit for sandboxes. Nothing in it is run."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from interpreter.sandbox.contract import KernelSpec, Runtime
from interpreter.sandbox.host_tools import Progress
from interpreter.sandbox.images import inspection
from interpreter.sandbox.images.rootfs import prepare_rootfs

# These describe the image's own user and host, which a sandbox does not have.
_NOT_INHERITED = {"HOME", "USER", "SHELL", "HOSTNAME", "PWD"}
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Contents(NamedTuple):
    """What an image's manifest says of its software."""

    runtime: Runtime
    packages: dict[str, str]
    kernelspecs: dict[str, KernelSpec]


def adapt(
    root: Path, *, env: Mapping[str, str], workdir: str | None, python: str | None, progress: Progress
) -> Contents:
    """Check an unpacked image, add what a sandbox needs to it, and describe it. Blocking.

    `env` and `workdir` are the image's own. `python` is its interpreter's path, or None to look for one.
    No file is changed in place, so the files may be hard links to a layer's.
    """
    inspection.require_root_filesystem(root)
    found = inspection.find_python(root, python, env.get("PATH", ""))
    inspection.require_tools(root)
    prepare_rootfs(root, progress)
    kept = {key: value for key, value in env.items() if key not in _NOT_INHERITED}
    kept.setdefault("PATH", f"{PurePosixPath(found.path).parent}:{_DEFAULT_PATH}")
    runtime = Runtime(python=found.path, python_version=found.version, env=kept, workdir=workdir)
    return Contents(runtime, found.packages, inspection.kernelspecs(root, found.path))
