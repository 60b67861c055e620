"""Cellblock's own Python and bash, which run the supervisor and the Bash kernel in an imported image.

They are Debian's, and use nothing of the image: the Python has its own C library, and bash is static.
"""

import hashlib
import os
import platform
import shlex
import shutil
from pathlib import Path

from interpreter.sandbox import guest_code, host_tools
from interpreter.sandbox.host_tools import Progress
from interpreter.sandbox.images import pins
from interpreter.sandbox.images.recipe import Recipe

# Raise this when the layout changes, so that the next import builds it again.
_LAYOUT_VERSION = 1
_PYTHON = f"python{guest_code.OWN_PYTHON_VERSION}"
_DEBIAN_PACKAGES = [_PYTHON, "libstdc++6", "bash-static"]
_UNUSED_MODULES = shutil.ignore_patterns(
    "sitecustomize.py", "EXTERNALLY-MANAGED", "config-*", "pydoc_data", "test", "turtle.py", "_test*"
)
# The Bash kernel completes no Python.
_UNUSED_PACKAGES = shutil.ignore_patterns("bin", "share", "tests", "jedi*", "parso*", "tzdata*")


def folder_of(folder: Path) -> Path:
    """Return where in `folder` this release's build is kept."""
    inputs = (_LAYOUT_VERSION, _DEBIAN_PACKAGES, pins.kernel_pins())
    return folder / hashlib.sha256(repr(inputs).encode()).hexdigest()


def obtain(folder: Path, progress: Progress) -> Path:
    """Return what an image is to have at `guest_code.OWN_PYTHON_FOLDER`, built once in `folder`. Blocking."""
    target = folder_of(folder)
    if target.exists():
        return target
    with host_tools.locked_scratch(folder, progress) as scratch:
        if not target.exists():
            progress("Obtaining Python and bash from Debian 13, for imported images")
            _build(scratch)
            host_tools.run("write Python to disk", ["sync", "--file-system", scratch])
            (scratch / "python").rename(target)
            # Images have hard links to the files, and so keep what they need of an earlier build.
            for earlier in folder.glob("[!.]*"):
                if earlier != target:
                    shutil.rmtree(earlier)
    return target


def _build(scratch: Path) -> None:
    debian, packages, built = scratch / "debian", scratch / "packages", scratch / "python"
    with pins.installing(Recipe("own-python", pins=pins.kernel_pins()), packages):
        host_tools.bootstrap_debian("obtain Python", "extract", _DEBIAN_PACKAGES, debian, lambda _: None)
    libraries, place = built / "lib", guest_code.OWN_PYTHON_FOLDER
    shutil.copytree(debian / "usr/lib" / _PYTHON, libraries / _PYTHON, symlinks=True, ignore=_UNUSED_MODULES)
    shutil.copytree(packages, libraries / "python3/dist-packages", ignore=_UNUSED_PACKAGES)
    for library in debian.glob(f"usr/lib/{platform.machine()}-linux-gnu/*.so.*"):
        shutil.copy(library, libraries, follow_symlinks=False)
    (built / "bin").mkdir()
    shutil.copy(debian / "usr/bin" / _PYTHON, built / "bin")
    shutil.copy(debian / "usr/bin/bash-static", built / "bin/bash")
    (built / "bin/python3").write_text(
        f'#!{place}/bin/bash -p\nexec {shlex.join(guest_code.own_python_argv())} "$@"\n'
    )
    (built / "bin/python3").chmod(0o755)
    # On the host too it runs through its own loader, whatever C library that has.
    python: list[str | Path] = [
        libraries / guest_code.OWN_LOADER,
        "--library-path",
        libraries,
        built / "bin" / _PYTHON,
        "-I",
    ]
    options = ["-qq", "--invalidation-mode=unchecked-hash", "-s", str(built), "-p", place]
    host_tools.run(
        "byte-compile Python", [*python, "-m", "compileall", *options, libraries], env={"PATH": os.defpath}
    )
    host_tools.run("open Python to all users", ["chmod", "-R", "a+rX", built])
