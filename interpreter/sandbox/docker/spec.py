"""The configuration of a sandbox's container, in the engine's own terms. It names no session."""

from typing import Any

from interpreter.models import Limits
from interpreter.sandbox import confinement
from interpreter.sandbox.confinement import HostCaps

CAPS = ("Runtime", "Memory", "CpuQuota", "PidsLimit")
"""The settings to read back: an engine drops those that it cannot enforce, with only a warning."""


def container_config(
    docker_image: str, argv: list[str], limits: Limits, runtime: str, labels: dict[str, str]
) -> dict[str, Any]:
    caps = HostCaps.from_limits(limits)
    covers = map(confinement.covering_mount, (confinement.CGROUPS, confinement.CPUS))
    return {
        "Image": docker_image,
        "Entrypoint": argv,
        "User": "0:0",
        "Hostname": confinement.HOSTNAME,
        # Only a name says that the runtime is gVisor, so the supervisor makes sure.
        "Env": [*confinement.ENVIRONMENT, "CELLBLOCK_REQUIRE_GVISOR=1"],
        "Labels": labels,
        # Its stdin stays open while no server is attached.
        "OpenStdin": True,
        "StdinOnce": False,
        "StopSignal": "SIGKILL",
        "HostConfig": {
            "Runtime": runtime,
            "Init": False,
            "ReadonlyRootfs": True,
            "Tmpfs": {
                mount.destination: ",".join(["exec", *mount.options])
                for mount in [*confinement.writable_mounts(limits), *covers]
            },
            "IpcMode": "none",
            "NetworkMode": "none",
            "ExtraHosts": [f"{confinement.HOSTNAME}:127.0.0.1"],
            # Without these three, it would get a copy of the host's resolv.conf.
            "Dns": ["127.0.0.1"],
            "DnsSearch": ["."],
            "DnsOptions": ["attempts:1"],
            "CapDrop": ["ALL"],
            "CapAdd": confinement.SUPERVISOR_CAPABILITIES,
            "SecurityOpt": ["no-new-privileges"],
            # A log would hold the whole link.
            "LogConfig": {"Type": "none"},
            "Memory": caps.memory_bytes,
            "MemorySwap": caps.memory_bytes,
            "CpuPeriod": confinement.CPU_PERIOD_US,
            "CpuQuota": caps.cpu_quota_us,
            "PidsLimit": caps.tasks,
            "OomScoreAdj": confinement.OOM_SCORE,
            "Ulimits": [
                {"Name": name.lower(), "Soft": most, "Hard": most}
                for name, most in confinement.RLIMITS.items()
            ],
        },
    }
