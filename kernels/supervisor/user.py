"""The user that code runs as: its account, its environment, and acting with its rights."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ..link.endpoints import PROXY_PORT

TRUSTED_CERTIFICATES = "/run/ca-certificates.crt"
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")
_TRUST_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "DENO_CERT",
    "AWS_CA_BUNDLE",
)
_STARTUP = os.path.join(os.path.dirname(os.path.dirname(__file__)), "startup")
_CACHE, _CONFIG = "/tmp/.cache", "/tmp/.config"
_PREPARED_CACHE = "/usr/share/cellblock/cache"
# The user's home is the workspace, where tools' own files would show up as results.
_USERS_VARIABLES = {"XDG_CACHE_HOME": _CACHE, "XDG_CONFIG_HOME": _CONFIG}
_ROOTS_VARIABLES = {"PIP_ROOT_USER_ACTION": "ignore"}
_APT_SETTINGS = "/etc/apt/apt.conf.d/01cellblock"
_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "LOKY_MAX_CPU_COUNT",
    "PYTHON_CPU_COUNT",
)


class Account(NamedTuple):
    """A user's name, ids and home folder."""

    name: str
    uid: int
    gid: int
    home: str
    groups: list[int]

    @property
    def variables(self) -> dict[str, str]:
        return {"HOME": self.home, "USER": self.name, "LOGNAME": self.name}


account = Account("user", 1000, 1000, "/home/user", [])


def become_root() -> None:
    """Have all code run as root from now on."""
    global account
    account = Account("root", 0, 0, "/root", [])


def is_root() -> bool:
    return account.uid == 0


@contextmanager
def as_user() -> Iterator[None]:
    """Take the user's effective ids for the duration of the block. Never await inside it.

    The real and saved ids stay root's, so the user still cannot signal us.
    """
    os.setegid(account.gid)
    os.seteuid(account.uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)


def sizes(memory_mb: int, cpu_count: int) -> dict[str, str]:
    """Return the environment variables by which libraries size themselves."""
    return {
        **dict.fromkeys(_THREAD_COUNTS, str(cpu_count)),
        # DuckDB takes 80% of the memory and then some, which leaves a kernel too little. It reads only this.
        "SLURM_MEM_PER_NODE": f"{memory_mb * 2 // 3}M",
    }


def environment(memory_mb: int, cpu_count: int, extra: Mapping[str, str]) -> dict[str, str]:
    """Return the environment variables of the user's processes."""
    user_base = extra.get("PYTHONUSERBASE", f"{account.home}/.local")
    return {
        "PATH": f"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:{user_base}/bin",
        **account.variables,
        "SHELL": "/bin/bash",
        "LANG": "C.UTF-8",
        "PYTHONUNBUFFERED": "1",
        **(_ROOTS_VARIABLES if is_root() else _USERS_VARIABLES),
        "IPYTHONDIR": "/run/ipython",
        **sizes(memory_mb, cpu_count),
        **dict.fromkeys(_PROXY_VARIABLES, f"http://127.0.0.1:{PROXY_PORT}"),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), "localhost,127.0.0.1,::1"),
        **dict.fromkeys(_TRUST_VARIABLES, TRUSTED_CERTIFICATES),
        "PIP_NO_CACHE_DIR": "1",
        # pip takes the proxy's refusal for a hiccup, and its five retries would wait for 8 s.
        "PIP_RETRIES": "2",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        **extra,
    }


def with_python_startup(env: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which Python first runs our `sitecustomize`."""
    return {**env, "PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP, env.get("PYTHONPATH")]))}


def prepare_folders() -> None:
    """Make the user's folder for settings, and copy the image's caches, such as matplotlib's font list."""
    with as_user():
        # Without it, LibreOffice falls back to the home folder.
        os.mkdir(_CONFIG)
        if os.path.isdir(_PREPARED_CACHE):
            cache = f"{account.home}/.cache" if is_root() else _CACHE
            shutil.copytree(_PREPARED_CACHE, cache, copy_function=shutil.copyfile, dirs_exist_ok=True)
    if is_root():
        _prepare_for_root()


def _prepare_for_root() -> None:
    """Make root's home, and have apt trust the proxy: it reads none of the usual variables."""
    with suppress(OSError):
        os.mkdir(account.home, 0o700)
    with suppress(OSError), open(_APT_SETTINGS, "w") as settings:
        settings.write(f'Acquire::https::CAInfo "{TRUSTED_CERTIFICATES}";\n')
