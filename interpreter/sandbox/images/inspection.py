"""Inspection of a root filesystem's Python, tools and kernelspecs, from names and files alone.

Links in it never lead to the host.
"""

import platform
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pydantic import ValidationError

from interpreter.common.limits import MIB
from interpreter.errors import SetupError
from interpreter.sandbox.contract import KernelSpec
from interpreter.sandbox.images.tracking import ImportFailed
from interpreter.sandbox.images.unpack import resolve_in_root

_DEFAULT_SEARCH_PATH = ("/usr/local/bin", "/usr/bin", "/opt/conda/bin", "/opt/venv/bin", "/venv/bin")
_OLDEST_PYTHON = (3, 11)
# The kernels' start-up hooks build on its internals.
_OLDEST_IPYKERNEL = (7, 0)
_ELF_MACHINES = {3: "i386", 40: "arm", 62: "x86_64", 183: "aarch64"}
_USUAL_PROGRAMS = ("/bin/bash", "/bin/sh", "/usr/bin/env", "/usr/bin/python3")
_USUAL_FOLDERS = {"usr", "bin", "sbin", "lib", "etc"}
# A kernel needs these, which a distribution's minimal Python lacks.
_STANDARD_MODULES = ("asyncio", "ctypes")


class Python(NamedTuple):
    """A Python installation in an image, with its packages' versions by name."""

    path: str
    version: str
    packages: dict[str, str]
    metadata: list[PurePosixPath]
    """Each package's `.dist-info` or `.egg-info`."""

    @property
    def is_recent(self) -> bool:
        return _major_minor(self.version) >= _OLDEST_PYTHON

    @property
    def has_kernel(self) -> bool:
        """Whether the built-in kernels run on it as it is."""
        return self.is_recent and _major_minor(self.packages.get("ipykernel", "")) >= _OLDEST_IPYKERNEL


def _major_minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,9}", version)[:2]))


def _glob(root: Path, folders: Iterable[PurePosixPath], pattern: str) -> Iterator[PurePosixPath]:
    """Yield the matches under `folders`. Paths, both in and out, are as the sandbox sees them.

    `Path.glob` would follow links to the host.
    """
    first, _, rest = pattern.partition("/")
    for folder in folders:
        if (real := resolve_in_root(root, folder)).is_dir():
            found = [
                folder / entry.name for entry in sorted(real.iterdir()) if fnmatchcase(entry.name, first)
            ]
            yield from _glob(root, found, rest) if rest else found


def _prefixes(python: str) -> list[PurePosixPath]:
    """Return the prefixes that a Python searches. A distribution's Python also looks in /usr/local."""
    prefix = PurePosixPath(python).parent.parent
    return [PurePosixPath("/usr"), PurePosixPath("/usr/local")] if str(prefix) in ("/", "/usr") else [prefix]


def _includes_system_site_packages(venv_config: Path) -> bool:
    if not venv_config.is_file():
        return False
    with venv_config.open("rb") as file:
        return bool(re.search(rb"(?i)include-system-site-packages\s*=\s*true", file.read(MIB)))


def python_at(root: Path, path: str) -> Python | None:
    if not (binary := resolve_in_root(root, path)).is_file():
        return None
    prefixes = _prefixes(path)
    if _includes_system_site_packages(resolve_in_root(root, prefixes[0] / "pyvenv.cfg")):
        prefixes = [*_prefixes(f"/{binary.relative_to(root)}"), *prefixes]
    libraries = list(_glob(root, prefixes, "lib*/python3*"))
    versions = (re.fullmatch(r"python(3\.\d+)", found.name) for found in (binary, *libraries))
    if (version := next((match[1] for match in versions if match), None)) is None:
        return None
    folders = [found for found in libraries if found.name in ("python3", f"python{version}")]
    metadata = list(_glob(root, folders, "*-packages/*-*.*-info"))
    installed = (found.stem.split("-") for found in metadata)
    packages = {name.lower().replace("_", "-"): release for name, release, *_ in installed}
    return Python(path, version, dict(sorted(packages.items())), metadata)


def program_folders(search_path: str) -> list[str]:
    """Return the folders of an image's `PATH`, and then the usual ones."""
    return [*(folder for folder in search_path.split(":") if folder.startswith("/")), *_DEFAULT_SEARCH_PATH]


def _python_paths(chosen: str | None, search_path: str) -> list[str]:
    usual = (f"{folder.rstrip('/')}/python3" for folder in program_folders(search_path))
    return [str(PurePosixPath("/", chosen))] if chosen else list(dict.fromkeys(usual))


def choose_python(root: Path, chosen: str | None, search_path: str) -> Python | None:
    """Return the first Python that can run a kernel as it is, or else the first of all."""
    paths = _python_paths(chosen, search_path)
    pythons = [python for path in paths if (python := python_at(root, path))]
    if chosen and not pythons:
        raise SetupError(f"The image has no Python 3 at {paths[0]}.")
    return max(pythons, key=lambda python: python.has_kernel, default=None)


def kernel_problem(root: Path, python: Python) -> str | None:
    """Say why a Python could not run a kernel even with ipykernel, or return None if it could."""
    if not python.is_recent:
        oldest = ".".join(map(str, _OLDEST_PYTHON))
        return (
            f"The image has Python {python.version}, at {python.path}, and a kernel needs {oldest} or later. "
            "Commands can still run it."
        )
    prefixes = _prefixes(f"/{resolve_in_root(root, python.path).relative_to(root)}")
    if lacking := [
        name
        for name in _STANDARD_MODULES
        if not any(_glob(root, prefixes, f"lib*/python{python.version}/{name}"))
    ]:
        return f"The image's Python, {python.path}, lacks {' and '.join(lacking)} from its standard library."
    return None


def has_library(root: Path, python: Python, name: str) -> bool:
    """Return whether a shared library is in one of the usual folders, or among a Python's own."""
    prefixes = [*map(PurePosixPath, ("/", "/usr")), *_prefixes(python.path)]
    return any(any(_glob(root, prefixes, f"{folder}/{name}")) for folder in ("lib*", "lib/*-linux-gnu"))


def uses_musl(root: Path, python: Python) -> bool:
    """Return whether a Python names musl's loader, as a program does near its start."""
    with resolve_in_root(root, python.path).open("rb") as file:
        return b"/ld-musl-" in file.read(8192)


def find_python(root: Path, chosen: str | None = None, search_path: str = "") -> Python:
    """Return the first Python that has ipykernel. Raise `SetupError` if there is none or it is too old."""
    paths = _python_paths(chosen, search_path)
    pythons = [python for path in paths if (python := python_at(root, path))]
    if not pythons:
        raise SetupError(
            f"The image has no Python 3 at {', '.join(paths)}. Install one with ipykernel, "
            "or name it with --python."
        )
    if (python := next((found for found in pythons if "ipykernel" in found.packages), None)) is None:
        raise SetupError(
            f"The image lacks ipykernel, which runs the cells. Add `RUN {pythons[0].path} -m pip install "
            "ipykernel` to its Dockerfile, or name another Python with --python."
        )
    for name, version, oldest in (
        ("Python", python.version, _OLDEST_PYTHON),
        ("ipykernel", python.packages["ipykernel"], _OLDEST_IPYKERNEL),
    ):
        if _major_minor(version) < oldest:
            raise SetupError(
                f"The image has {name} {version}, at {python.path}. "
                f"Cellblock needs {oldest[0]}.{oldest[1]} or later."
            )
    return python


def require_root_filesystem(root: Path) -> None:
    """Raise `SetupError` if what was unpacked is not a root filesystem."""
    names = sorted(path.name for path in root.iterdir())
    # An image that was built from scratch may have nothing but its program.
    if _USUAL_FOLDERS.isdisjoint(names) and not any(_processor_of(root, name) for name in names):
        raise SetupError(
            f"This is no root filesystem: its top level has {', '.join(names[:5]) or 'nothing'}, and no usr. "
            "Pack one from inside its folder, as in `tar -C FOLDER -cf root.tar .`"
        )


def _processor_of(root: Path, name: str) -> str | None:
    """Return the processor that a program is for, or None if there is no such ELF file."""
    if not (path := resolve_in_root(root, name)).is_file():
        return None
    with path.open("rb") as file:
        head = file.read(20)
    is_elf = head.startswith(b"\x7fELF")
    return _ELF_MACHINES.get(int.from_bytes(head[18:], "little"), "another processor") if is_elf else None


def require_this_processor(root: Path) -> None:
    """Raise `SetupError` if the image's usual programs are for another processor."""
    machine = next(filter(None, (_processor_of(root, name) for name in _USUAL_PROGRAMS)), None)
    if machine not in (None, platform.machine()):
        raise ImportFailed(
            "wrong_platform", f"The image is for {machine}, and this host is {platform.machine()}."
        )


def has_bash(root: Path) -> bool:
    return (bash := resolve_in_root(root, "/bin/bash")).is_file() and bash.name != "busybox"


def kernelspec_files(root: Path, python: str) -> dict[PurePosixPath, Path]:
    """Return the host path of each kernelspec file, by its path in the sandbox."""
    prefixes = dict.fromkeys([*_prefixes("/usr/bin/python3"), *_prefixes(python or "/usr/bin/python3")])
    folders = (prefix / "share/jupyter/kernels" for prefix in prefixes)
    places = {path: resolve_in_root(root, path) for path in _glob(root, folders, "*/*")}
    return {path: real for path, real in places.items() if real.is_file() and real.stat().st_size <= MIB}


def kernelspecs(root: Path, python: str) -> dict[str, KernelSpec]:
    files = kernelspec_files(root, python).items()
    return {
        path.parent.name: _read_kernelspec(path, real) for path, real in files if path.name == "kernel.json"
    }


def _read_kernelspec(path: PurePosixPath, real: Path) -> KernelSpec:
    try:
        spec = KernelSpec.model_validate_json(real.read_bytes())
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(f"{path} is no kernelspec: {problem['loc']} {problem['msg']}.") from None
    spec.argv = [argument.replace("{resource_dir}", str(path.parent)) for argument in spec.argv]
    return spec
