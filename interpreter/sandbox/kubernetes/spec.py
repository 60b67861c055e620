"""The manifest of a sandbox's pod, and the check that it was admitted as written. It names no session."""

import json
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from pathlib import Path

from interpreter import kernels
from interpreter.common.limits import MIB
from interpreter.models import Limits
from interpreter.sandbox import confinement, guest_code
from interpreter.sandbox.confinement import HostCaps
from interpreter.sandbox.contract import SandboxError
from interpreter.sandbox.kubernetes.api import Document
from interpreter.settings import Settings

CONTAINER = "sandbox"
# Linux asks for this of whoever maps root into a user namespace. The pod drops it before it takes code.
_SETUP_CAPABILITIES = ["CAP_SETFCAP"]
_MIN_REQUEST_MB, _CPU_REQUEST = 128, "50m"
_FILES = {
    "/etc/hostname": f"{confinement.HOSTNAME}\n",
    "/etc/hosts": f"127.0.0.1 localhost {confinement.HOSTNAME}\n::1 localhost\n",
    "/etc/resolv.conf": "nameserver 127.0.0.1\noptions attempts:1\n",
}
# Admission may choose where a pod runs, and from which mirror. It may not change these.
_FIXED_IN_POD = (
    "runtimeClassName",
    "restartPolicy",
    "initContainers",
    "volumes",
    "hostNetwork",
    "hostPID",
    "hostIPC",
    "shareProcessNamespace",
)
_FIXED_IN_CONTAINER = ("command", "args", "env", "envFrom", "lifecycle", "stdin", "stdinOnce", "tty")
_DECIMAL_UNITS = {suffix: Decimal(1000) ** power for power, suffix in enumerate(["m", "", *"kMGT"], -1)}
_UNITS = _DECIMAL_UNITS | {f"{letter}i": Decimal(1024) ** power for power, letter in enumerate("KMGT", 1)}


@dataclass(frozen=True)
class Program:
    """What a pod runs: a container image, its Python, and a module of the guest code."""

    reference: str
    python: str
    code: bytes
    """The guest code, packed as the loader reads it."""
    module: str


@cache
def _loader() -> str:
    return (Path(kernels.__file__).parent / "pod/loader.py").read_text()


def _command(program: Program, limits: Limits, wait_s: float) -> list[str]:
    covers = map(confinement.covering_mount, (confinement.CGROUPS, confinement.CPUS))
    config = {
        "module": program.module,
        "code_folder": guest_code.MOUNT_POINT,
        "hostname": confinement.HOSTNAME,
        "mounts": {m.destination: m.options for m in [*confinement.writable_mounts(limits), *covers]},
        "files": _FILES,
        "rlimits": confinement.RLIMITS,
        "capabilities": confinement.SUPERVISOR_CAPABILITIES,
    }
    arguments = [str(len(program.code)), str(math.ceil(wait_s)), json.dumps(config)]
    return [program.python, "-I", "-S", "-c", _loader(), *arguments]


def pod_spec(settings: Settings, program: Program, limits: Limits, *, is_on_gvisor: bool) -> Document:
    """Return the `spec` of a sandbox's pod. `is_on_gvisor` is what the class's handler suggests."""
    caps = HostCaps.from_limits(limits)
    # A name alone does not make a runtime gVisor, so the supervisor makes sure.
    checks = ["CELLBLOCK_REQUIRE_GVISOR=1"] if is_on_gvisor else []
    variables = (entry.split("=") for entry in ["LANG=C.UTF-8", *checks])
    capabilities = [*confinement.SUPERVISOR_CAPABILITIES, *_SETUP_CAPABILITIES]
    request_mb = max(_MIN_REQUEST_MB, math.ceil(limits.memory_mb / settings.memory_overcommit))
    container = {
        "name": CONTAINER,
        "image": program.reference,
        "imagePullPolicy": "IfNotPresent",
        "command": _command(program, limits, settings.start_timeout_s),
        "workingDir": "/",
        "env": [{"name": name, "value": value} for name, value in variables],
        # Without `stdinOnce`, it stays open while no server is attached.
        "stdin": True,
        "resources": {
            "limits": {"memory": f"{caps.memory_bytes // MIB}Mi", "cpu": f"{round(limits.cpus * 1000)}m"},
            "requests": {"memory": f"{request_mb}Mi", "cpu": _CPU_REQUEST},
        },
        "securityContext": {
            "runAsUser": 0,
            "runAsGroup": 0,
            "privileged": False,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"], "add": [name.removeprefix("CAP_") for name in capabilities]},
        },
    }
    return {
        "runtimeClassName": settings.runtime_class,
        "containers": [container],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "hostname": confinement.HOSTNAME,
        "dnsPolicy": "None",
        "dnsConfig": {"nameservers": ["127.0.0.1"]},
        "imagePullSecrets": [{"name": name} for name in settings.kubernetes_pull_secrets],
    }


def parse_quantity(text: str) -> Decimal | None:
    """Return the number that a quantity such as `500m` or `2Gi` stands for, or None if it is not one."""
    found = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?)([A-Za-z]{0,2})", text)
    return Decimal(found[1]) * _UNITS[found[2]] if found and found[2] in _UNITS else None


def cap(spec: Document, resource: str) -> Decimal | None:
    """Return a sandbox's limit on `memory` or `cpu`."""
    return parse_quantity(spec["containers"][0].get("resources", {}).get("limits", {}).get(resource, ""))


def _fixed_fields(spec: Document) -> dict[str, object]:
    container = spec["containers"][0]
    context = container.get("securityContext", {})
    return {
        "containers": [each["name"] for each in spec["containers"]],
        **{name: spec.get(name) or None for name in _FIXED_IN_POD},
        **{name: container.get(name) or None for name in _FIXED_IN_CONTAINER},
        **{f"securityContext.{name}": value for name, value in context.items()},
        **{f"{resource} limit": cap(spec, resource) for resource in ("memory", "cpu")},
    }


def require_unchanged(wanted: Document, admitted: Document) -> None:
    """Raise `SandboxError` if admission changed what confines a pod. Both are a pod's `spec`."""
    actual = _fixed_fields(admitted)
    for name, value in _fixed_fields(wanted).items():
        if actual.get(name) != value:
            raise SandboxError(
                f"Kubernetes set its {name} to {str(actual.get(name))[:200]} and not to {str(value)[:200]}"
            )
