"""A sandbox's /mnt/volumes: one mount of gVisor's, under which the host has mounted each volume.

A restore compares a sandbox's own mounts, and not what is under them. So one template serves any volumes.
"""

import json
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from interpreter.models import Limits
from interpreter.models.volumes import MOUNT_FOLDER
from interpreter.sandbox import bind_mounts
from interpreter.sandbox.contract import Mount
from interpreter.sandbox.runsc import launch
from interpreter.sandbox.runsc.folder import SandboxFolder

# With this gVisor caches nothing of a mount, and so sees what other sessions and clients change.
FLAGS = [*(flag for flag in launch.FLAGS if "file-access-mounts" not in flag), "--file-access-mounts=shared"]


_REMOVED_FILE = re.compile(r'gofer\.dentry\("(.{1,4096}?)"\)\.(?:beforeSave|prepareSaveDead)')


def add_to_spec(spec: dict[str, Any]) -> dict[str, Any]:
    # gVisor would keep the last 1,000 files open, and so the space of those that others have deleted.
    options = ["rbind", "rw", "nosuid", "nodev", "dcache=0"]
    mount = {"destination": MOUNT_FOLDER, "type": "bind", "options": options}
    return spec | {"mounts": [*spec["mounts"], mount]}


def is_in_spec(spec: dict[str, Any]) -> bool:
    return any(mount["destination"] == MOUNT_FOLDER for mount in spec["mounts"])


def with_path(spec: dict[str, Any], folder: SandboxFolder) -> dict[str, Any]:
    """Return a spec with the mount's host path filled in."""
    source = str(folder.volumes)
    mounts = [m | {"source": source} if m["destination"] == MOUNT_FOLDER else m for m in spec["mounts"]]
    return spec | {"mounts": mounts}


def scratch_mb(mounts: Sequence[Mount], limits: Limits) -> int:
    """Return the size of the layer in memory that takes the writes to `scratch` mounts."""
    return limits.disk_mb if any(mount.access == "scratch" for mount in mounts) else 0


def mounting(folder: SandboxFolder, mounts: Sequence[Mount], limits: Limits) -> list[str | Path]:
    """Prepare and return a wrapper for runsc that mounts the volumes. It needs a namespace of its own."""
    scratch, plan_file = folder.path / "scratch", folder.path / "volumes.json"
    for mount_point in (folder.volumes, scratch):
        mount_point.mkdir()
    plan = {
        "folder": folder.volumes,
        "scratch": scratch,
        "scratch_mb": scratch_mb(mounts, limits),
        "mounts": list(map(asdict, mounts)),
    }
    plan_file.write_text(json.dumps(plan, default=str))
    return [sys.executable, "-I", "-S", bind_mounts.__file__, plan_file]


def explain_failed_checkpoint(stderr: str) -> str | None:
    """Name the file that gVisor could not save, as it knows that to be gone, if that was the cause."""
    if not (found := _REMOVED_FILE.search(stderr)):
        return None
    path = f"{MOUNT_FOLDER}/{found[1].removesuffix(' (deleted)').lstrip('/')}"[:200]
    return f"it is using {path!r}, which has been removed or replaced. Close that, or restart the kernel"
