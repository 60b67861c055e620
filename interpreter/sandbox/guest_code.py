"""The code that runs inside sandboxes, as the host sees it: files to mount, and kernelspecs."""

import hashlib
import os
import platform
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from interpreter import kernels
from interpreter.common.limits import MIB
from interpreter.errors import SetupError
from interpreter.sandbox import host_tools
from interpreter.sandbox.contract import Image, KernelSpec, Runtime

_SOURCE = Path(kernels.__file__).parent
MOUNT_POINT = "/opt/cellblock"
OWN_FOLDER = "/.cellblock"
"""Where an imported image has what Cellblock has added to it."""
OWN_PYTHON_FOLDER, OWN_PYTHON_VERSION = f"{OWN_FOLDER}/python", "3.13"
OWN_LOADER = "ld-linux-aarch64.so.1" if platform.machine() == "aarch64" else "ld-linux-x86-64.so.2"
KERNEL_PACKAGES = f"{OWN_FOLDER}/kernel"
WORKSPACE_FILES = f"{OWN_FOLDER}/workspace"
_OWN_PYTHON = f"{OWN_PYTHON_FOLDER}/bin/python3"
MAX_OUTPUT = 16 * MIB
# A restore compares files' times, so each node's copy has the same.
_MODIFIED_AT = 1_700_000_000
RunOnce = Callable[[Image, list[str]], bytes]
"""Run an image's program on gVisor. Return up to `MAX_OUTPUT` of its stdout, or raise `SetupError`."""

# Its arguments are paths and sources in turn. The flag 1 marks a .pyc as never to be checked.
_COMPILE = """
import importlib.util as util, json, marshal, sys
json.dump({
    path: (
        util.MAGIC_NUMBER + bytes([1, 0, 0, 0]) + util.source_hash(source.encode())
        + marshal.dumps(compile(source, path, "exec"))
    ).hex()
    for path, source in zip(sys.argv[1::2], sys.argv[2::2])
}, sys.stdout)
"""


def own_python_argv() -> list[str]:
    """Return the command that starts Cellblock's own Python through its own loader, with its own libraries.

    Its `sys.executable` is a script that does the same.
    """
    libraries, program = f"{OWN_PYTHON_FOLDER}/lib", f"{OWN_PYTHON_FOLDER}/bin/python{OWN_PYTHON_VERSION}"
    return [f"{libraries}/{OWN_LOADER}", "--library-path", libraries, "--argv0", _OWN_PYTHON, program]


def _python(image: Image) -> list[str]:
    # Isolated and without site packages, so that nothing in the image or the workspace shadows its imports.
    return [*(own_python_argv() if image.needs_own_python else [image.python]), "-I", "-S"]


def supervisor_argv(image: Image) -> list[str]:
    """Return the command line of a sandbox's PID 1."""
    return [*_python(image), f"{MOUNT_POINT}/launch.py", "supervisor.main"]


@cache
def kernelspecs(python: str) -> dict[str, KernelSpec]:
    """Return the built-in kernelspecs, set to run on this Python."""
    paths = sorted(_SOURCE.glob("specs/*/kernel.json"))
    specs = {path.parent.name: KernelSpec.model_validate_json(path.read_bytes()) for path in paths}
    return {name: spec.model_copy(update={"argv": [python, *spec.argv[1:]]}) for name, spec in specs.items()}


def with_builtin_kernels(runtime: Runtime, own: Mapping[str, KernelSpec]) -> dict[str, KernelSpec]:
    """Return an image's own kernelspecs, with those of the built-in ones that it can run."""
    specs = {**own, **kernelspecs(runtime.python)}
    if runtime.needs_own_python:
        # Isolated, as the image's PYTHONPATH and PYTHONHOME are meant for another Python.
        argv = [*own_python_argv(), "-I", *specs["bash"].argv[1:]]
        specs["bash"] = specs["bash"].model_copy(update={"argv": argv})
    if runtime.python_problem:
        del specs["python3"]
    return specs


@cache
def _sources() -> dict[Path, bytes]:
    return {path.relative_to(_SOURCE): path.read_bytes() for path in sorted(_SOURCE.rglob("*.py"))}


@cache
def digest(compiled_by: str) -> str:
    """Return the digest of the guest code as compiled by the image whose digest is `compiled_by`.

    The image is part of it, since code that one image has compiled must never run in another, which may trust
    it less.
    """
    return hashlib.sha256(repr((_sources(), compiled_by, _MODIFIED_AT)).encode()).hexdigest()


def install(folder: Path, image: Image, run_once: RunOnce, progress: host_tools.Progress) -> Path:
    """Install the guest code for an image, and return its folder. Blocking.

    The copy is named by digest, so that upgrading the server changes nothing under a running sandbox.
    """
    target = folder / digest(image.digest)
    if target.exists():
        return target
    with host_tools.locked_scratch(folder, progress) as scratch:
        if not target.exists():
            copy = scratch / "copy"
            for name, content in [*_sources().items(), *_byte_compiled(image, run_once)]:
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                (copy / name).write_bytes(content)
            for path in (copy, *copy.rglob("*")):
                path.chmod(0o755 if path.is_dir() else 0o644)
                os.utime(path, (_MODIFIED_AT, _MODIFIED_AT))
            host_tools.run("write the supervisor to disk", ["sync", *copy.rglob("*")])
            copy.rename(target)
    return target


def _byte_compiled(image: Image, run_once: RunOnce) -> Iterator[tuple[Path, bytes]]:
    """Yield the .pyc files, compiled by the supervisor's Python, which need not be the host's.

    They save time and memory in every sandbox.
    """
    arguments = [
        word for name, source in _sources().items() for word in (f"{MOUNT_POINT}/{name}", source.decode())
    ]
    output = run_once(image, [*_python(image), "-c", _COMPILE, *arguments])
    version = OWN_PYTHON_VERSION if image.needs_own_python else image.python_version
    tag = f"cpython-{version.replace('.', '')}"
    try:
        compiled = TypeAdapter(dict[str, str]).validate_json(output)
        for name in _sources():
            content = bytes.fromhex(compiled[f"{MOUNT_POINT}/{name}"])
            yield name.parent / "__pycache__" / f"{name.stem}.{tag}.pyc", content
    except (ValidationError, KeyError, ValueError):
        raise SetupError(
            f"{image.python} in the image {image.name} does not behave as Python does."
        ) from None
