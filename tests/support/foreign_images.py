"""Small, real root filesystems such as users bring. They are made once, and kept among the test tools."""

import shutil
import subprocess

from interpreter.sandbox import host_tools
from tests.support.server import ASSETS

FOLDER = ASSETS / "test-tools/foreign-images-1"


def _kept(name, make):
    if not (FOLDER / name).exists():
        with host_tools.locked_scratch(FOLDER / f"{name}-build", print) as scratch:
            if not (FOLDER / name).exists():
                make(scratch / "root")
                (scratch / "root").rename(FOLDER / name)
    return FOLDER / name


def debian_python():
    """Debian's Python with its libraries, and busybox. It has no ipykernel, no pip and no bash."""

    def make(root):
        host_tools.bootstrap_debian(
            "unpack Python", "extract", ["python3", "busybox-static", "musl"], root, print
        )
        for name in ("bin", "lib", "lib64"):
            if not (root / name).exists():
                (root / name).symlink_to(f"usr/{name}")
        _link_applets(root / "usr/bin")

    return _kept("python", make)


def busybox():
    """What Alpine is like: busybox, musl as the only C library, no bash and no Python."""

    def make(root):
        for name in ("bin", "lib", "etc"):
            (root / name).mkdir(parents=True)
        shutil.copy(debian_python() / "usr/bin/busybox", root / "bin")
        loader = next(debian_python().glob("usr/lib/ld-musl-*"))
        shutil.copy(next(debian_python().glob("usr/lib/*-musl/libc.so")), root / "lib" / loader.name)
        _link_applets(root / "bin")

    return _kept("busybox", make)


def conda_python(version):
    """conda-forge's Python of a version, at /opt/conda, beside Debian's."""

    def make(root):
        shutil.copytree(debian_python(), root, symlinks=True)
        create = ["micromamba", "create", "--quiet", "--yes", "--channel=conda-forge", "--always-copy"]
        places = [f"--prefix={root}/opt/conda", "--relocate-prefix=/opt/conda"]
        subprocess.run([*create, *places, f"python={version}"], check=True, stdout=subprocess.DEVNULL)

    return _kept(f"conda-{version}", make)


def _link_applets(folder):
    for name in subprocess.check_output([folder / "busybox", "--list"], text=True).split():
        if not (folder / name).exists():
            (folder / name).symlink_to("busybox")
