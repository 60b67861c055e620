"""Building a root filesystem from a recipe, with no container registry and no daemon."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from interpreter.sandbox import host_tools
from interpreter.sandbox.images import pins
from interpreter.sandbox.images.recipe import Recipe
from interpreter.sandbox.user_namespaces import require_user_namespaces

SITE_PACKAGES = f"usr/local/lib/python{pins.PYTHON_VERSION}/dist-packages"

# What uv puts before a script: a line naming the host's Python or, for a long path, a shell trampoline.
_HOST_SHEBANG = re.compile(rb"\A#!(/bin/sh\n'''exec'.*\n' '''|.*python[\d.]*)\n")

# Some packages ship files that are not meant to compile. Test suites are left as source, to save time.
_BYTE_COMPILE = f"""
find /{SITE_PACKAGES} -name tests -prune -o -name '*.py' -print0 |
    xargs -0 -n 300 -P {os.cpu_count()} python3 -m compileall -qq --invalidation-mode unchecked-hash || true
"""

_CLEAN_UP = """
rm -rf /tmp/* /tmp/.[!.]* /var/log/* /usr/lib/python3*/EXTERNALLY-MANAGED
chmod -R a+rX /usr/local /usr/share/cellblock
"""

FINISH_ENV = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8"}
_NAMESPACES = ["unshare", "--user", "--map-root-user", "--mount", "--net", "--pid", "--kill-child"]
_RUN_IN_ROOT = """
touch "$1/dev/null"
mount --bind /dev/null "$1/dev/null"
mount -t proc proc "$1/proc"
exec unshare --root="$1" /bin/sh -ec "$2"
"""


def build_root(recipe: Recipe, root: Path, progress: host_tools.Progress) -> None:
    """Install a recipe's Python and Debian packages into a new folder, `root`."""
    require_user_namespaces()
    packages = root.with_name("packages")
    progress(f"Image {recipe.name}, step 1 of 4: installing Python packages")
    with pins.installing(recipe, packages):
        progress(f"Image {recipe.name}, step 2 of 4: installing Debian packages")
        host_tools.bootstrap_debian("install the Debian packages", "essential", recipe.apt, root, progress)
    # mmdebstrap may name a keyring of the host's there. The image has Debian's own, for sessions with root.
    sources = root / "etc/apt/sources.list"
    sources.write_text(re.sub(r" \[signed-by=.*?\]", "", sources.read_text()))
    progress(f"Image {recipe.name}, step 3 of 4: byte-compiling and filling caches")
    script = populate(recipe, packages, root)
    host_tools.run(
        "finish the image", [*_NAMESPACES, "sh", "-ec", _RUN_IN_ROOT, "sh", root, script], env=FINISH_ENV
    )
    (root / "dev/null").unlink()


def populate(recipe: Recipe, packages: Path, root: Path) -> str:
    """Move `packages` and the recipe's files into `root`. Return the script that must then run inside."""
    _move_packages(packages, root)
    _write_files(root / SITE_PACKAGES, recipe.site_files)
    _write_files(root, recipe.files)
    (root / "usr/share/cellblock").mkdir(exist_ok=True)
    preload = {"modules": recipe.preload, "warm_up": recipe.warm_up}
    (root / "usr/share/cellblock/preload.json").write_text(json.dumps(preload))
    check = f"python3 -c 'import {', '.join(['ipykernel', 'zmq', *recipe.preload])}'"
    return "\n".join([_BYTE_COMPILE, *recipe.finish, check, _CLEAN_UP])


def _write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write files that all can read, whatever the umask. Those that start with `#!` can be run."""
    for name, content in files.items():
        for parent in reversed(Path(name).parents):
            if not (folder / parent).exists():
                (folder / parent).mkdir()
                (folder / parent).chmod(0o755)
        (folder / name).write_bytes(content)
        (folder / name).chmod(0o755 if content.startswith(b"#!") else 0o644)


def _move_packages(packages: Path, root: Path) -> None:
    """Move what uv installed to its places under the image's /usr/local."""
    for script in packages.glob("bin/*"):
        script.write_bytes(_HOST_SHEBANG.sub(b"#!/usr/bin/python3\n", script.read_bytes()))
    for folder in ("bin", "etc", "share"):
        if (packages / folder).is_dir():
            shutil.rmtree(packages / folder / "man", ignore_errors=True)
            shutil.copytree(packages / folder, root / "usr/local" / folder, dirs_exist_ok=True)
            shutil.rmtree(packages / folder)
    (root / SITE_PACKAGES).mkdir(parents=True, exist_ok=True)
    for entry in list(packages.iterdir()):
        entry.rename(root / SITE_PACKAGES / entry.name)


def tree_digest(root: Path, settings: str) -> tuple[str, int]:
    """Return the SHA-256 of `settings` and a tree's names, modes, links and contents, and its size."""
    digest, size = hashlib.sha256(settings.encode()), 0
    for folder, folders, files in os.walk(root):
        folders.sort()
        for path in (Path(folder, name) for name in sorted(folders + files)):
            status = path.lstat()
            digest.update(b"%b\0%o\0" % (bytes(path.relative_to(root)), status.st_mode))
            if path.is_symlink():
                digest.update(bytes(path.readlink()) + b"\0")
            elif path.is_file():
                size += status.st_size
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest(), size
