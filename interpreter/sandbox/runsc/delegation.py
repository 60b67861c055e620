"""Getting the server a delegated cgroup, in which it may cap its sandboxes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from interpreter.errors import SetupError
from interpreter.models import Limits
from interpreter.sandbox.confinement import HostCaps
from interpreter.sandbox.host_tools import Progress
from interpreter.sandbox.runsc.cgroups import CapsUnavailable, Cgroup

_ALREADY_DELEGATED = "_CELLBLOCK_DELEGATED"


def _own_cgroup() -> Cgroup:
    """Return the server's cgroup, having checked that a capped child can be made in it."""
    own = Cgroup.of_this_process()
    own.enable_child_controllers()
    trial = own.child(f"cellblock-trial-{os.urandom(6).hex()}")
    try:
        trial.create(HostCaps.from_limits(Limits(cpus=0.1)))
    finally:
        for folder in {folder for folder in trial.folders.values() if folder.exists()}:
            folder.rmdir()
    return own


def _reexec_in_systemd_scope(progress: Progress) -> None:
    """Re-execute this process in a scope that systemd delegates. Return if there is none to be had."""
    if _ALREADY_DELEGATED in os.environ or not (
        shutil.which("systemd-run") and Path("/run/systemd/system").is_dir()
    ):
        return
    manager = [] if os.geteuid() == 0 else ["--user"]
    scope = ["systemd-run", *manager, "--scope", "--quiet", "--collect", "--property=Delegate=yes", "--"]
    if subprocess.run([*scope, "true"], capture_output=True, check=False).returncode == 0:
        progress("Asking systemd for a cgroup of the server's own")
        os.execvpe(
            scope[0], [*scope, sys.executable, *sys.orig_argv[1:]], {**os.environ, _ALREADY_DELEGATED: "1"}
        )


def claim_cgroup(*, allow_uncapped: bool, progress: Progress) -> Cgroup | None:
    """Return the cgroup for sandboxes, or None if there is none and `allow_uncapped` is set.

    Call it first: it may re-execute the whole program.
    """
    try:
        return _own_cgroup()
    except CapsUnavailable as error:
        _reexec_in_systemd_scope(progress)
        if allow_uncapped:
            progress(f"WARNING: going on without host caps ({error}). A session can exhaust this host.")
            return None
        raise SetupError(
            f"Cannot enforce memory, CPU and process caps on this host: {error}.\n"
            "Run the server as root; or, as a plain user on cgroup v2, in a login session of systemd 252 "
            "or later, or as a service with Delegate=yes. A container needs a writable /sys/fs/cgroup.\n"
            "To go on without host caps, pass --allow-uncapped."
        ) from None
