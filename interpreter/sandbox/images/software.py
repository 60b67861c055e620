"""Picks out an image's software that is worth naming to a model, from its files alone.

That is what somebody installed for its own sake, and well-known tools however they came.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import filterfalse
from pathlib import Path, PurePosixPath

from interpreter.common.limits import MIB
from interpreter.errors import SetupError
from interpreter.sandbox.contract import Runtime, Software
from interpreter.sandbox.images import inspection
from interpreter.sandbox.images.recipe import Recipe, builtin, builtin_names
from interpreter.sandbox.images.unpack import resolve_in_root

# Installed on purpose, but for the kernel or for another package's sake.
_PLUMBING = re.compile(
    r"ipy.*|jupyter.*|nb(client|convert|format)|notebook.*|pip|setuptools|wheel|jinja2|six|tzdata|deno|"
    r"psycopg-binary|conda.*|gyp.*|nvidia-.*"
)
# Besides the recipes' own: useful even where another package brought them in.
_KNOWN_PACKAGES = (
    "aiohttp dask datasets flask h5py httpx jax keras lightgbm nltk numba opencv-python pydantic "
    "scikit-image shapely spacy sqlalchemy tensorflow torch transformers xarray xgboost"
)
_KNOWN_PROGRAMS = (
    "7z bc cargo clang cmake convert curl deno dot ffmpeg ffprobe file g++ gcc gfortran git go java jq julia "
    "make node npm pandoc patch pdflatex pdftoppm pdftotext Rscript rg ruby soffice sqlite3 tesseract unzip "
    "wget xz zip"
)
_DEBIAN_PLUMBING = re.compile(
    r"lib(?!reoffice).*|python3?(\.\d+)?(-.*)?|.*-(dev|keyring)|apt|r-cran-irkernel"
)
_PROGRAM = re.compile(r"(?:/usr)?/bin/([^/]+)")
_PROGRAMS_PER_PACKAGE = 3
_MAX_FILE_BYTES = 16 * MIB


def find_software(root: Path, runtime: Runtime, requested: Collection[str]) -> Software:
    """Return the software to name. `requested` has the Python packages that the image's builder listed."""
    recipes = [builtin(name) for name in builtin_names()]
    folders = inspection.program_folders(runtime.env.get("PATH", ""))
    programs = [
        name
        for name in _KNOWN_PROGRAMS.split()
        if any(_find_file(root, f"{folder}/{name}") for folder in folders)
    ]
    debian_packages = []
    added = _added_debian_packages(root, recipes)
    for package in filterfalse(_DEBIAN_PLUMBING.fullmatch, added):
        if not (own := {found[1] for found in map(_PROGRAM.fullmatch, added[package]) if found}):
            debian_packages.append(package)
        elif not own & {*programs}:
            programs += [package] if package in own else sorted(own, key=_brevity)[:_PROGRAMS_PER_PACKAGE]
    packages = _python_packages(root, runtime.python, recipes, requested, set().union(*added.values()))
    return Software(packages, sorted(programs, key=str.lower), debian_packages)


def _brevity(name: str) -> tuple[int, str]:
    return len(name), name


def _find_file(root: Path, name: str | PurePosixPath) -> Path | None:
    try:
        return path if (path := resolve_in_root(root, name)).is_file() else None
    except (SetupError, OSError):
        # A loop of links, or a name that is too long.
        return None


def _read(root: Path, name: str | PurePosixPath) -> str:
    if (path := _find_file(root, name)) is None:
        return ""
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(_MAX_FILE_BYTES)


def _python_packages(
    root: Path, python: str, recipes: list[Recipe], requested: Collection[str], debian_files: set[str]
) -> Mapping[str, str]:
    """Return the versions of the packages that are requested, well known, or needed by no other.

    `debian_files` has the files of the Debian packages that were asked for. Debian's others are dependencies.
    """
    found = inspection.python_at(root, python)
    if found is None:
        return {}
    known = {*_KNOWN_PACKAGES.split(), *(name for recipe in recipes for name in recipe.pip_names)}
    needed = {name for folder in found.metadata for name in _dependencies(_read(root, folder / "METADATA"))}
    needed |= {
        _normalize(folder.name.partition("-")[0])
        for folder in found.metadata
        if folder.is_relative_to("/usr/lib/python3") and str(folder) not in debian_files
    }

    def is_useful(name: str) -> bool:
        return name in requested or (not _PLUMBING.fullmatch(name) and (name in known or name not in needed))

    return {name: version for name, version in found.packages.items() if is_useful(_normalize(name))}


def _normalize(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _dependencies(metadata: str) -> Iterator[str]:
    for name, conditions in re.findall(r"(?m)^Requires-Dist: *([\w.-]+)(.*)", metadata.partition("\n\n")[0]):
        if not re.search(r"\bextra *==", conditions):
            yield _normalize(name)


def _stanzas(text: str) -> Iterator[dict[str, str]]:
    """Yield the records of one of dpkg's or apt's files."""
    return (dict(re.findall(r"(?m)^([\w-]+): (.*)", stanza)) for stanza in text.split("\n\n"))


def _base_system(installed: Mapping[str, dict[str, str]]) -> set[str]:
    """Return the names of the packages that every Debian has. A bootstrap does not mark them as automatic."""
    found: set[str] = set()
    pending = [
        name
        for name, fields in installed.items()
        if fields.get("Priority") == "required" or fields.get("Essential") == "yes"
    ]
    while pending:
        if (name := pending.pop()) in installed and name not in found:
            found.add(name)
            needs = ",".join(installed[name].get(field, "") for field in ("Depends", "Pre-Depends"))
            pending += re.findall(r"(?:^|[,|]) *([\w+.-]+)", needs)
    return found


def _added_debian_packages(root: Path, recipes: list[Recipe]) -> dict[str, set[str]]:
    """Return the files of each Debian package that was asked for by name, other than the recipes' own."""
    marks = _stanzas(_read(root, "var/lib/apt/extended_states"))
    automatic = {mark.get("Package") for mark in marks if mark.get("Auto-Installed") == "1"}
    if not automatic:
        # Without apt's marks, every package would look as if it had been asked for.
        return {}
    installed = {
        fields.get("Package", ""): fields
        for fields in _stanzas(_read(root, "var/lib/dpkg/status"))
        if fields.get("Status", "").endswith(" installed")
    }
    # The recipes' programs are all well known, but R's libraries have no other way to be named.
    in_recipes = {name for recipe in recipes for name in recipe.apt if not name.startswith("r-cran-")}
    added = {}
    for name in sorted(installed.keys() - automatic - in_recipes - _base_system(installed)):
        stems = (name, f"{name}:{installed[name].get('Architecture')}")
        added[name] = {
            path for stem in stems for path in _read(root, f"var/lib/dpkg/info/{stem}.list").splitlines()
        }
    return added
