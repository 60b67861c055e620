"""Making a root filesystem that was built elsewhere fit for sandboxes. Nothing in it is run."""

import os
import posixpath
import shutil
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from interpreter.common.limits import MAX_PATH_CHARS
from interpreter.errors import SetupError
from interpreter.sandbox import guest_code
from interpreter.sandbox.contract import KernelSpec, Runtime
from interpreter.sandbox.host_tools import Progress
from interpreter.sandbox.images import inspection, own_python, pins
from interpreter.sandbox.images.inspection import Python
from interpreter.sandbox.images.rootfs import failures_explained, prepare_rootfs, prepare_working_folder
from interpreter.sandbox.images.tracking import ImportFailed
from interpreter.sandbox.images.unpack import clear_path, resolve_in_root

# These describe the image's own user and host, which a sandbox does not have.
_NOT_INHERITED = {"HOME", "USER", "SHELL", "HOSTNAME", "PWD"}
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Contents(NamedTuple):
    """What an image's manifest says of its software."""

    runtime: Runtime
    packages: dict[str, str]
    kernelspecs: dict[str, KernelSpec]


def adapt(
    root: Path,
    *,
    env: Mapping[str, str],
    workdir: str | None,
    python: str | None,
    progress: Progress,
    assets: Path,
    is_trusted: bool,
) -> Contents:
    """Check an unpacked image, add what a sandbox needs to it, and describe it. Blocking.

    `env` and `workdir` are the image's own. `python` is its interpreter's path, or None to look for one.
    Only an image that `is_trusted` may have the supervisor, which is root, run on its own Python.
    No file is changed in place, so the files may be hard links to a layer's.
    """
    inspection.require_root_filesystem(root)
    inspection.require_this_processor(root)
    if not is_trusted:
        _require_no_link_to_supervisors_files(root)
    found = inspection.choose_python(root, python, env.get("PATH", ""))
    needs_own_python = not (is_trusted and found and found.has_kernel and inspection.has_bash(root))
    prepare_rootfs(root, progress)
    with failures_explained(root):
        _make_own_folder(root)
        workdir = prepare_working_folder(root, _absolute(workdir))
        problem = _provide_kernel(root, found, progress)
        if needs_own_python:
            _add_own_python(root, _obtain_own_python(assets, progress))
    if problem:
        progress(f"NOTE: It has no Python kernel. {problem}")
    kept = {key: value for key, value in env.items() if key not in _NOT_INHERITED}
    kept.setdefault("PATH", f"{PurePosixPath(found.path).parent}:{_DEFAULT_PATH}" if found else _DEFAULT_PATH)
    runtime = Runtime(
        python=found.path if found else "",
        python_version=found.version if found else "",
        env=kept,
        workdir=workdir,
        needs_own_python=needs_own_python,
        python_problem=problem,
    )
    return Contents(runtime, found.packages if found else {}, inspection.kernelspecs(root, runtime.python))


def _require_no_link_to_supervisors_files(root: Path) -> None:
    """Refuse a link that could lead to one place now, and through /proc to another in a sandbox."""
    for name in ("etc", "opt"):
        if (root / name).is_symlink():
            raise SetupError(
                f"The image's /{name} is a symbolic link. In a project's image it must be a folder."
            )


def _absolute(workdir: str | None) -> str | None:
    """Return a WORKDIR as a plain path. `/` counts as none, as builders write that where there was none."""
    if workdir and (len(workdir) > MAX_PATH_CHARS or not workdir.isprintable()):
        raise SetupError(f"The image's WORKDIR, {workdir[:200]!r}, is no usable path.")
    path = posixpath.normpath(f"/{(workdir or '').lstrip('/')}")
    return None if path == "/" else path


def _make_own_folder(root: Path) -> None:
    """Make an empty /.cellblock. An image that was exported from Cellblock has one already."""
    if (folder := clear_path(root, guest_code.OWN_FOLDER)).exists():
        shutil.rmtree(folder)
    folder.mkdir()
    folder.chmod(0o755)


def _provide_kernel(root: Path, python: Python | None, progress: Progress) -> str | None:
    """Add the packages that an image's Python lacks for a kernel. Return why it can have none, if so."""
    if python is None:
        return "The image has no Python 3 on its PATH."
    if python.has_kernel:
        return None
    if problem := inspection.kernel_problem(root, python):
        return problem
    progress(f"Adding ipykernel for the image's Python {python.version}")
    target, is_musl = resolve_in_root(root, guest_code.KERNEL_PACKAGES), inspection.uses_musl(root, python)
    try:
        pins.install_kernel(target, python.version, python.packages, is_musl=is_musl)
    except SetupError as error:
        shutil.rmtree(target, ignore_errors=True)
        # uv's own words may name the operator's index, so they go to the operator alone.
        progress(f"NOTE: {error}")
        return (
            f"The image's Python, {python.path}, lacks ipykernel 7, and the server could not install that. "
            f"Add `RUN {python.path} -m pip install ipykernel` to its Dockerfile."
        )
    # pyzmq's wheel for glibc counts on the system for these.
    if not is_musl and (target / "pyzmq.libs").is_dir():
        for name in ("libstdc++.so.6", "libgcc_s.so.1"):
            if not inspection.has_library(root, python, name):
                (target / "pyzmq.libs" / name).symlink_to(f"{guest_code.OWN_PYTHON_FOLDER}/lib/{name}")
    return None


def _obtain_own_python(assets: Path, progress: Progress) -> Path:
    try:
        return own_python.obtain(assets / "python", progress)
    except SetupError as error:
        # It is the host's fault, and the tools' words may name the operator's index or mirror.
        progress(f"NOTE: {error}")
        raise ImportFailed(
            "own_python_unavailable",
            "The image needs Cellblock's own Python and bash, and the server could not obtain those. "
            "Its log has the cause.",
        ) from None


def _add_own_python(root: Path, built: Path) -> None:
    """Link Cellblock's Python and bash into an image. Its bash also stands in for a missing shell."""
    shutil.copytree(
        built, resolve_in_root(root, guest_code.OWN_PYTHON_FOLDER), symlinks=True, copy_function=os.link
    )
    # Every loader would load what this names, into the supervisor too.
    clear_path(root, "etc/ld.so.preload")
    missing = {
        "bin/bash": not inspection.has_bash(root),
        "bin/sh": not resolve_in_root(root, "bin/sh").is_file(),
    }
    for name in filter(missing.__getitem__, missing):
        clear_path(root, name).symlink_to(f"{guest_code.OWN_PYTHON_FOLDER}/bin/bash")
