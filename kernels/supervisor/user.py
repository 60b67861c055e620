"""The unprivileged user: its identity, its environment, and acting with its rights."""

import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

UID = GID = 1000
_CACHE = "/tmp/.cache"
_PREPARED_CACHE = "/usr/share/cellblock/cache"
_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "LOKY_MAX_CPU_COUNT",
    "PYTHON_CPU_COUNT",
)


@contextmanager
def as_user() -> Iterator[None]:
    """Never await inside this. The real and saved ids stay root's, so the user still cannot signal us."""
    os.setegid(GID)
    os.seteuid(UID)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)


def environment(cpus: float, extra: Mapping[str, str]) -> dict[str, str]:
    return {
        "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "HOME": "/home/user",
        "USER": "user",
        "SHELL": "/bin/bash",
        "LANG": "C.UTF-8",
        "PYTHONUNBUFFERED": "1",
        # Home is the workspace, where tools' own files would show up as the user's results.
        "XDG_CACHE_HOME": _CACHE,
        "XDG_CONFIG_HOME": "/tmp/.config",
        "IPYTHONDIR": "/run/ipython",
        **dict.fromkeys(_THREAD_COUNTS, str(math.ceil(cpus))),
        **extra,
    }


def seed_cache() -> None:
    if os.path.isdir(_PREPARED_CACHE):
        with as_user():
            shutil.copytree(_PREPARED_CACHE, _CACHE, copy_function=shutil.copyfile)
