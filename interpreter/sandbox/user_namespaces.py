"""A trial of the namespaces that building an image and running runsc need, with the remedy if it fails."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from interpreter.errors import SetupError

# Ubuntu lets the namespace be made, and refuses what is then done in it: the mapping, and the mount.
_TRIAL = ["unshare", "--user", "--map-root-user", "--mount", "--net", "--ipc", "--uts", "--pid", "--fork"]


class _Switch(NamedTuple):
    """A sysctl that can forbid namespaces."""

    name: str
    forbids: str
    allows: str
    binds_root: bool


_SWITCHES = [
    *(
        _Switch(f"user.max_{kind}_namespaces", forbids="0", allows="65536", binds_root=True)
        for kind in ("user", "mnt", "net", "ipc", "uts", "pid")
    ),
    # Debian's and Arch's kernels.
    _Switch("kernel.unprivileged_userns_clone", forbids="0", allows="1", binds_root=False),
    # Ubuntu 24.04 and later.
    _Switch("kernel.apparmor_restrict_unprivileged_userns", forbids="1", allows="0", binds_root=False),
]


def require_user_namespaces() -> None:
    """Raise `SetupError` unless this user can make the namespaces. It takes milliseconds."""
    for program, package in (("unshare", "util-linux"), ("mount", "util-linux, or on Debian mount")):
        if shutil.which(program) is None:
            raise SetupError(f"There is no `{program}` on PATH. Install {package}.")
    trial = subprocess.run([*_TRIAL, "true"], capture_output=True, text=True, errors="replace", check=False)
    if trial.returncode:
        raise SetupError(
            "This host does not let this user make a user namespace, which runsc and building an image "
            f"need ({trial.stderr.strip()}).\n{remedy(Path('/proc/sys'), is_root=os.geteuid() == 0)}"
        )


def remedy(sysctls: Path, *, is_root: bool) -> str:
    """Say what forbids namespaces, by the sysctls under a folder, and how to allow them."""
    causes = [
        switch
        for switch in _SWITCHES
        if (switch.binds_root or not is_root) and _read(sysctls, switch.name) == switch.forbids
    ]
    if not causes:
        return (
            "No sysctl forbids it, so a container, a seccomp filter or a security module does. A container "
            "needs --privileged, and a systemd unit must not set RestrictNamespaces."
        )
    found = " and ".join(f"{switch.name} is {switch.forbids}" for switch in causes)
    lines = " ".join(f"{switch.name}={switch.allows}" for switch in causes)
    choice = "Allow" if any(switch.binds_root for switch in causes) else "Run Cellblock as root, or allow"
    return (
        f"The sysctl {found}. {choice} namespaces for every user of this host:\n\n"
        f"  printf '%s\\n' {lines} | sudo tee /etc/sysctl.d/60-cellblock.conf\n"
        "  sudo sysctl --load /etc/sysctl.d/60-cellblock.conf"
    )


def _read(sysctls: Path, name: str) -> str | None:
    with suppress(OSError):
        return (sysctls / name.replace(".", "/")).read_text().strip()
    return None
