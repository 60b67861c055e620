"""Resolving and installing an image's Python packages from the host, with uv."""

import platform
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from uv import find_uv_bin

from interpreter.sandbox import host_tools
from interpreter.sandbox.images.recipe import RECIPES, Recipe, builtin, builtin_names

PYTHON_VERSION = "3.13"


def _uv_pip(*arguments: str | Path) -> list[str | Path]:
    # Wheels only: building a source package would run its code on the host, against the wrong Python.
    target = [
        f"--python={sys.executable}",
        f"--python-version={PYTHON_VERSION}",
        f"--python-platform={platform.machine()}-manylinux_2_40",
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


if __name__ == "__main__":
    for recipe_name in builtin_names():
        (RECIPES / recipe_name / "requirements.txt").write_text(resolve(builtin(recipe_name), sys.argv[1:]))
