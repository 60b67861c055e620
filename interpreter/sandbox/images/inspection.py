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
from interpreter.sandbox.images.unpack import resolve_in_root

_DEFAULT_SEARCH_PATH = ("/usr/local/bin", "/usr/bin", "/opt/conda/bin", "/opt/venv/bin", "/venv/bin")
_OLDEST_PYTHON = (3, 11)
# The kernels' start-up hooks build on its internals.
_OLDEST_IPYKERNEL = (7, 0)
_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}


class Python(NamedTuple):
    """A Python installation in an image, with its packages' versions by name."""

    path: str
    version: str
    packages: dict[str, str]
    metadata: list[PurePosixPath]
    """Each package's `.dist-info` or `.egg-info`."""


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


def find_python(root: Path, chosen: str | None = None, search_path: str = "") -> Python:
    """Return the first Python that has ipykernel. Raise `SetupError` if there is none or it is too old."""
    folders = program_folders(search_path)
    paths = (
        [str(PurePosixPath("/", chosen))]
        if chosen
        else [f"{folder.rstrip('/')}/python3" for folder in folders]
    )
    pythons = [python for path in dict.fromkeys(paths) if (python := python_at(root, path))]
    if not pythons:
        raise SetupError(
            f"The image has no Python 3 at {', '.join(dict.fromkeys(paths))}. Install one with ipykernel, "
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
    if "manifest.json" in names or "oci-layout" in names:
        raise SetupError(
            "This is an archive of layers, as from `docker save`. Run `docker load` on it and import the "
            "image by its name, or import what `docker export` gives."
        )
    if "usr" not in names:
        raise SetupError(
            f"This is no root filesystem: its top level has {', '.join(names[:5]) or 'nothing'}, and no usr. "
            "Pack one from inside its folder, as in `tar -C FOLDER -cf root.tar .`"
        )


def require_tools(root: Path) -> None:
    """Raise `SetupError` unless the image has bash, for `!` and its own kernel, and suits this processor."""
    if not (bash := resolve_in_root(root, "/bin/bash")).is_file() or bash.name == "busybox":
        raise SetupError("The image lacks bash, at /bin/bash. Install it there.")
    with bash.open("rb") as file:
        machine = _ELF_MACHINES.get(int.from_bytes(file.read(20)[18:], "little"), "another processor")
    if machine != platform.machine():
        raise SetupError(f"The image is for {machine}, and this host is {platform.machine()}.")


def kernelspec_files(root: Path, python: str) -> dict[PurePosixPath, Path]:
    """Return the host path of each kernelspec file, by its path in the sandbox."""
    prefixes = dict.fromkeys([*_prefixes("/usr/bin/python3"), *_prefixes(python)])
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
