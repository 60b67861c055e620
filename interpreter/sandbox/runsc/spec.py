"""A sandbox's OCI specification. It names no session: identity and budget come over the link."""

from pathlib import Path
from typing import Any

from interpreter.models import Limits
from interpreter.sandbox import guest_code

RUN_MB = 16
_USER = ["uid=1000", "gid=1000"]
# To start processes as the user, act with the user's rights, and end the user's processes.
_SUPERVISOR_CAPABILITIES = ["CAP_SETUID", "CAP_SETGID", "CAP_KILL"]


def _tmpfs(destination: str, size_mb: int, *options: str) -> dict[str, Any]:
    flags = ["nosuid", "nodev", f"size={size_mb}m", *options]
    return {"destination": destination, "type": "tmpfs", "source": "tmpfs", "options": flags}


def with_paths(spec: dict[str, Any], root: Path, guest_folder: Path) -> dict[str, Any]:
    mounts = [
        mount | {"source": str(guest_folder)} if mount["type"] == "bind" else mount
        for mount in spec["mounts"]
    ]
    return spec | {"root": spec["root"] | {"path": str(root)}, "mounts": mounts}


def oci_spec(limits: Limits) -> dict[str, Any]:
    return {
        "ociVersion": "1.0.2",
        "hostname": "sandbox",
        "root": {"readonly": True},
        "process": {
            "args": guest_code.SUPERVISOR_ARGV,
            "cwd": "/",
            "env": ["LANG=C.UTF-8"],
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), _SUPERVISOR_CAPABILITIES),
            "noNewPrivileges": True,
            "rlimits": [
                {"type": "RLIMIT_NOFILE", "soft": 4096, "hard": 4096},
                {"type": "RLIMIT_CORE", "soft": 0, "hard": 0},
            ],
            # If the host itself runs short, sandboxes go before the server does.
            "oomScoreAdj": 1000,
        },
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            _tmpfs("/workspace", limits.disk_mb, "mode=755", *_USER),
            _tmpfs("/tmp", limits.disk_mb, "mode=1777"),
            _tmpfs("/dev/shm", limits.disk_mb, "mode=1777"),
            _tmpfs("/run", RUN_MB, "mode=755", *_USER),
            {
                "destination": guest_code.MOUNT_POINT,
                "type": "bind",
                "options": ["bind", "ro", "nosuid", "nodev"],
            },
        ],
        "linux": {"namespaces": [{"type": kind} for kind in ("pid", "network", "ipc", "uts", "mount")]},
    }
