"""Resolving and installing an image's Python packages from the host, with uv."""

import platform
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from uv import find_uv_bin

from interpreter.sandbox import host_tools
from interpreter.sandbox.images.recipe import RECIPES, Recipe, builtin, builtin_names

PYTHON_VERSION = "3.13"


def _uv_pip(doing: str, *arguments: str | Path) -> None:
    # Wheels only: building a source package would run its code on the host, against the wrong Python.
    target = [
        f"--python={sys.executable}",
        f"--python-version={PYTHON_VERSION}",
        f"--python-platform={platform.machine()}-manylinux_2_40",
        "--only-binary=:all:",
    ]
    host_tools.run(doing, [find_uv_bin(), "pip", *arguments, *target, "--quiet", "--color=never"])


def resolve(recipe: Recipe, options: Sequence[str] = ()) -> str:
    """Return exact versions for a recipe, keeping its present pins wherever they still fit."""
    with tempfile.TemporaryDirectory() as scratch:
        wanted, pinned = Path(scratch, "wanted.in"), Path(scratch, "pinned.txt")
        wanted.write_text("\n".join(recipe.pip))
        pinned.write_text(recipe.pins)
        sources = [wanted, *([recipe.user_pip] if recipe.user_pip else [])]
        output = ["--no-header", "--no-annotate", f"--output-file={pinned}"]
        _uv_pip("resolve the Python packages", "compile", *sources, *output, *options)
        return pinned.read_text()


def install(recipe: Recipe, target: Path) -> None:
    """Install a recipe's Python packages into the folder `target`."""
    pinned = target.with_suffix(".txt")
    # A user's list may name an index of its own, which the install needs too.
    keep_sources = ["--emit-index-url", "--emit-find-links"]
    pinned.write_text(resolve(recipe, keep_sources) if recipe.user_pip else recipe.pins)
    options = ["--no-deps", "--link-mode=copy", f"--target={target}"]
    _uv_pip("install the Python packages", "install", "--requirement", pinned, *options)


if __name__ == "__main__":
    for recipe_name in builtin_names():
        (RECIPES / recipe_name / "requirements.txt").write_text(resolve(builtin(recipe_name), sys.argv[1:]))
