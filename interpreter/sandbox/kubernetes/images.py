"""Learning what a container image offers, from a confined pod of it.

The pod sends the few files that describe the image, and those are read as an imported image's would be.
"""

import asyncio
import io
import json
import marshal
import re
import secrets
import tempfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

from pydantic import BaseModel

from interpreter import kernels
from interpreter.common.limits import MIB
from interpreter.errors import SetupError
from interpreter.kernels.link.pipe import BytePipe
from interpreter.models import Limits
from interpreter.sandbox import guest_code
from interpreter.sandbox.contract import Image, Runtime, SandboxError, Software
from interpreter.sandbox.images import inspection
from interpreter.sandbox.images.software import find_software
from interpreter.sandbox.images.unpack import resolve_in_root, unpack
from interpreter.sandbox.kubernetes import status
from interpreter.sandbox.kubernetes.launcher import PodLauncher
from interpreter.sandbox.kubernetes.spec import Program

_LIMITS = Limits(memory_mb=512, cpus=1, pids=32, disk_mb=8)
# The first pod on a node waits for the image to be pulled.
_PULL_TIMEOUT_S = 600
_MAX_ARCHIVE_BYTES = 128 * MIB
_SUMMARY = "run/survey.json"
# A pattern starts at the root, at each of Python's prefixes, or at each folder of PATH.
_PACKAGES = "prefix/lib*/python3*/*-packages"
_CONTENTS = [
    "prefix/pyvenv.cfg",
    f"{_PACKAGES}/*-info/METADATA",
    "prefix/share/jupyter/kernels/*/*",
    "/var/lib/apt/extended_states",
    "/var/lib/dpkg/status",
    "/var/lib/dpkg/info/*.list",
]
_NAMES = [f"{_PACKAGES}/*-info", "path/*", "/bin/bash"]
# These come from Kubernetes or from the pod's spec, or describe the image's own user.
_NOT_INHERITED = re.compile(r"(KUBERNETES|CELLBLOCK)_.*|HOME|USER|SHELL|HOSTNAME|PWD|LANG|LC_CTYPE")
# The supervisor's own PATH has these and more.
_USUAL_PATH = ("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
_DIGEST = re.compile(r"(?:(.+)@)?sha256:([0-9a-f]{64})")


class _Summary(BaseModel):
    """What the pod says besides its files."""

    python: str
    env: dict[str, str]
    compiled: dict[str, str]


@dataclass(frozen=True)
class ContainerImage:
    """A container image, with all that the backend knows of it."""

    image: Image
    program: Program
    packages: Mapping[str, str]
    software: Software
    logos: Mapping[str, Mapping[str, bytes]]
    """The PNG files of each kernelspec."""


@cache
def _sources() -> dict[str, bytes]:
    folder = Path(kernels.__file__).parent
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*.py"))}


def _pack(files: dict[str, bytes]) -> bytes:
    # Every Python 3 reads this version of marshal, and has it built in.
    return zlib.compress(marshal.dumps(files, 2))


def pin(reference: str, image_id: str) -> tuple[str, str]:
    """Return the reference for sessions' pods, and the image's digest. `image_id` is from a pod's status.

    A tag is replaced by the digest that it stood for, unless the image never came from that repository.
    """
    if named := _DIGEST.fullmatch(reference):
        return reference, named[2]
    if not (found := _DIGEST.fullmatch(image_id.rpartition("://")[2])):
        raise SandboxError(f"Kubernetes gave no digest for it, but {image_id[:200]!r}")
    repository = re.sub(r":[^:/]*$", "", reference)
    is_from_there = f"/{found[1]}".endswith(f"/{repository}")
    return f"{repository}@sha256:{found[2]}" if is_from_there else reference, found[2]


async def survey(
    launcher: PodLauncher, name: str, reference: str, timeout_s: float, scratch: Path
) -> ContainerImage:
    """Run a pod of an image, and return what it has. Raise `SandboxError` or `SetupError` if it is unfit."""
    program = Program(reference, "python3", _pack(_sources()), "pod.survey")
    sandbox, pod = await launcher.start(secrets.token_hex(8), program, _LIMITS, _PULL_TIMEOUT_S)
    try:
        sandbox.set_kill_on_server_exit(True)
        async with asyncio.timeout(timeout_s):
            archive = await _ask_for_files(sandbox.pipe)
    except (OSError, asyncio.IncompleteReadError):
        raise SandboxError(f"its pod did not describe it. {sandbox.stderr_tail()}") from None
    finally:
        await sandbox.destroy()
    with tempfile.TemporaryDirectory(prefix="survey-", dir=scratch) as folder:
        unpack(io.BytesIO(archive), root := Path(folder, "root"))
        return _inspect(root, name, *pin(reference, status.image_id(pod)))


async def _ask_for_files(pipe: BytePipe) -> bytes:
    incoming, received = asyncio.StreamReader(), 0

    def receive(data: bytes) -> None:
        nonlocal received
        if (received := received + len(data)) > _MAX_ARCHIVE_BYTES:
            incoming.set_exception(SandboxError(f"its description has over {_MAX_ARCHIVE_BYTES // MIB} MB"))
        elif data:
            incoming.feed_data(data)
        else:
            incoming.feed_eof()

    pipe.listen(receive)
    request = {"contents": _CONTENTS, "names": _NAMES, "compile": list(_sources())}
    await pipe.write(f"{json.dumps(request)}\n".encode())
    return await incoming.readexactly(int.from_bytes(await incoming.readexactly(8)))


def _inspect(root: Path, name: str, reference: str, digest: str) -> ContainerImage:
    try:
        summary = _Summary.model_validate_json(resolve_in_root(root, _SUMMARY).read_bytes())
        compiled = {PurePosixPath(path): bytes.fromhex(summary.compiled[path]) for path in _sources()}
    except (OSError, KeyError, ValueError):
        raise SetupError("Its python3 does not behave as Python does.") from None
    found = inspection.python_at(root, summary.python)
    if found is None or "ipykernel" not in found.packages:
        raise SetupError(f"The first python3 on its PATH, {summary.python}, lacks ipykernel.")
    python = inspection.find_python(root, summary.python)
    if not resolve_in_root(root, "/bin/bash").is_file():
        raise SetupError("The image lacks bash, at /bin/bash. Install it there.")
    inherited = (entry for entry in summary.env.items() if not _NOT_INHERITED.fullmatch(entry[0]))
    env = dict(entry for entry in inherited if entry != _USUAL_PATH)
    runtime = Runtime(python=python.path, python_version=python.version, env=env)
    kernelspecs = inspection.kernelspecs(root, python.path) | guest_code.kernelspecs(python.path)
    logos: dict[str, dict[str, bytes]] = {}
    for path, real in inspection.kernelspec_files(root, python.path).items():
        if path.match("logo-*.png"):
            logos.setdefault(path.parent.name, {})[path.name] = real.read_bytes()
    tag = f"cpython-{python.version.replace('.', '')}"
    caches = {str(p.parent / "__pycache__" / f"{p.stem}.{tag}.pyc"): code for p, code in compiled.items()}
    return ContainerImage(
        Image(name=name, digest=digest, kernelspecs=kernelspecs, **runtime.model_dump()),
        Program(reference, python.path, _pack(_sources() | caches), "pod.main"),
        python.packages,
        find_software(root, runtime, ()),
        logos,
    )
