"""What every recent Python does as it starts, to make up for what a sandbox lacks."""

import os
import pwd
import sys


def getlogin() -> str:
    """Return the actual login name."""
    # The C library wants /proc/self/loginuid or a terminal, and a sandbox has neither.
    return pwd.getpwuid(os.getuid()).pw_name


def _keep_pip_out_of_memory() -> None:
    """Have pip download and build in the volume that it installs into, as /tmp is in memory and small."""
    user_base = os.environ.get("PYTHONUSERBASE", "")
    if not user_base.startswith("/mnt/volumes/") or "TMPDIR" in os.environ:
        return
    # As `pip`, `pip3` or `python -m pip`.
    if any(
        os.path.basename(word).rstrip("0123456789.") == "pip" for word in getattr(sys, "orig_argv", [])[1:3]
    ):
        try:
            os.makedirs(folder := f"{user_base}/tmp", exist_ok=True)
        except OSError:
            return
        os.environ["TMPDIR"] = folder


def start() -> None:
    _keep_pip_out_of_memory()
    os.getlogin = getlogin
    __import__("_cellblock_mmap")
    __import__("_cellblock_arrow")
