"""A sandbox's OCI specification. It names no session: identity and budget come over the link."""

from pathlib import Path
from typing import Any

from interpreter.kernels import root_capabilities
from interpreter.models import Limits
from interpreter.sandbox import confinement, guest_code
from interpreter.sandbox.contract import Image

# The supervisor makes the layer, since Debian's runsc cannot cap the size of one that it makes itself.
_ROOT_LAYER = "CELLBLOCK_ROOT_LAYER_MB="


def root_layer_mb(spec: dict[str, Any]) -> int:
    """Return the size of the layer that makes a sandbox's image writable, or 0 if it has no root."""
    return sum(
        int(entry.partition("=")[2]) for entry in spec["process"]["env"] if entry.startswith(_ROOT_LAYER)
    )


def with_paths(spec: dict[str, Any], root: Path, guest_folder: Path) -> dict[str, Any]:
    """Return a spec with the host paths of the root filesystem and the guest code filled in."""
    mounts = [
        mount | {"source": str(guest_folder)} if mount["type"] == "bind" else mount
        for mount in spec["mounts"]
    ]
    return spec | {"root": spec["root"] | {"path": str(root)}, "mounts": mounts}


def oci_spec(image: Image, limits: Limits) -> dict[str, Any]:
    """Return a sandbox's OCI spec, without host paths."""
    env, capabilities = confinement.ENVIRONMENT, confinement.SUPERVISOR_CAPABILITIES
    if image.has_root:
        env = [*env, f"{_ROOT_LAYER}{limits.disk_mb}"]
        capabilities = [*root_capabilities.CAPABILITIES, *root_capabilities.SET_UP_CAPABILITIES]
    return {
        "ociVersion": "1.0.2",
        "hostname": confinement.HOSTNAME,
        "root": {"readonly": True},
        "process": {
            "args": guest_code.supervisor_argv(image),
            "cwd": "/",
            "env": env,
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
            "noNewPrivileges": True,
            "rlimits": [
                {"type": f"RLIMIT_{name}", "soft": most, "hard": most}
                for name, most in confinement.RLIMITS.items()
            ],
            "oomScoreAdj": confinement.OOM_SCORE,
        },
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/sys", "type": "sysfs", "source": "sysfs"},
            # gVisor's own, which has nothing of the host's and enforces nothing.
            {
                "destination": confinement.CGROUPS,
                "type": "cgroup",
                "source": "cgroup",
                "options": ["mode=755"],
            },
            *(
                {
                    "destination": mount.destination,
                    "type": "tmpfs",
                    "source": "tmpfs",
                    "options": mount.options,
                }
                for mount in [
                    *confinement.writable_mounts(limits),
                    confinement.covering_mount(confinement.CPUS),
                ]
            ),
            {
                "destination": guest_code.MOUNT_POINT,
                "type": "bind",
                "options": ["bind", "ro", "nosuid", "nodev"],
            },
        ],
        "linux": {"namespaces": [{"type": kind} for kind in ("pid", "network", "ipc", "uts", "mount")]},
    }
