"""Resolving and installing an image's Python packages from the host, with uv."""

import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from uv import find_uv_bin

from interpreter.sandbox import host_tools
from interpreter.sandbox.images.recipe import RECIPES, Recipe, builtin, builtin_names

PYTHON_VERSION = "3.13"
# ipykernel asks for the debugger, and works without it.
_NOT_FOR_KERNELS = ("pip==", "debugpy==")
_VERSION = re.compile(r"[0-9]{1,9}(\.[0-9]{1,9}){0,4}(\.post[0-9]{1,9})?")


def _uv_pip(
    *arguments: str | Path, python: str = PYTHON_VERSION, system: str = "manylinux_2_40"
) -> list[str | Path]:
    # Wheels only: building a source package would run its code on the host, against the wrong Python.
    target = [
        f"--python={sys.executable}",
        f"--python-version={python}",
        f"--python-platform={platform.machine()}-{system}",
        "--only-binary=:all:",
    ]
    return [find_uv_bin(), "pip", *arguments, *target, "--quiet", "--color=never"]


def resolve(recipe: Recipe, options: Sequence[str] = ()) -> str:
    """Return exact versions for a recipe, keeping its present pins wherever they still fit."""
    with tempfile.TemporaryDirectory() as scratch:
        wanted, pinned = Path(scratch, "wanted.in"), Path(scratch, "pinned.txt")
        # A user's list may need versions beyond the recipe's bounds.
        unbounded = (re.split(r"[<>=!~]", requirement)[0] for requirement in recipe.pip)
        wanted.write_text("\n".join(unbounded if recipe.user_pip else recipe.pip))
        pinned.write_text(recipe.pins)
        sources = [wanted, *([recipe.user_pip] if recipe.user_pip else [])]
        output = ["--no-header", "--no-annotate", f"--output-file={pinned}"]
        host_tools.run("resolve the Python packages", _uv_pip("compile", *sources, *output, *options))
        return pinned.read_text()


def requested_packages(recipe: Recipe) -> list[str]:
    """Return the names in a user's requirements file, and in the files that it includes."""
    if recipe.user_pip is None:
        return []
    return re.findall(r"(?m)^[a-z0-9][a-z0-9-]*", resolve(replace(recipe, pip=()), ["--no-deps"]))


@contextmanager
def installing(recipe: Recipe, target: Path) -> Iterator[None]:
    """Install a recipe's Python packages into the folder `target`, while the block runs."""
    pinned = target.with_suffix(".txt")
    # A user's list may name an index of its own, which the install needs too.
    keep_sources = ["--emit-index-url", "--emit-find-links"]
    pinned.write_text(resolve(recipe, keep_sources) if recipe.user_pip else recipe.pins)
    options = ["--no-deps", "--link-mode=copy", f"--target={target}"]
    command = _uv_pip("install", "--requirement", pinned, *options)
    with host_tools.start("install the Python packages", command) as wait:
        yield
        wait()


def kernel_pins() -> str:
    """Return exact versions of the packages that the built-in kernels need."""
    lines = builtin("slim").pins.splitlines(keepends=True)
    return "".join(line for line in lines if not line.startswith(_NOT_FOR_KERNELS))


def install_kernel(target: Path, python: str, present: Mapping[str, str], *, is_musl: bool) -> None:
    """Install into `target` what a Python of this version needs for a kernel, besides its `present` packages.

    Those stay in use wherever their versions will do.
    """
    uv_pip = partial(_uv_pip, python=python, system="unknown-linux-musl" if is_musl else "manylinux_2_28")
    ours = dict(line.split("==") for line in kernel_pins().split())
    usable = {name: version for name, version in present.items() if _VERSION.fullmatch(version)}
    with tempfile.TemporaryDirectory() as scratch:
        wanted, pinned = Path(scratch, "wanted.in"), Path(scratch, "pinned.txt")
        wanted.write_text(f"ipykernel>=7,<={ours['ipykernel']}")
        pinned.write_text("".join(f"{name}=={usable.get(name, version)}\n" for name, version in ours.items()))
        output = ["--no-header", "--no-annotate", f"--output-file={pinned}"]
        host_tools.run("resolve the kernel's packages", uv_pip("compile", wanted, *output))
        skipped = (*_NOT_FOR_KERNELS, *(f"{name}=={version}\n" for name, version in usable.items()))
        lines = pinned.read_text().splitlines(keepends=True)
        pinned.write_text("".join(line for line in lines if not line.startswith(skipped)))
        options = ["--no-deps", "--link-mode=copy", f"--target={target}"]
        host_tools.run("install the kernel's packages", uv_pip("install", "--requirement", pinned, *options))
    # These name the host's Python.
    for unused in ("bin", "share"):
        shutil.rmtree(target / unused, ignore_errors=True)
    host_tools.run("open the kernel's packages to all users", ["chmod", "-R", "a+rX", target])


if __name__ == "__main__":
    for recipe_name in builtin_names():
        (RECIPES / recipe_name / "requirements.txt").write_text(resolve(builtin(recipe_name), sys.argv[1:]))
