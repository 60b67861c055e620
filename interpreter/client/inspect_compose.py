"""Reads a Compose file with one service as the options of an Inspect sample's session."""

import os
import re
import shlex
from collections.abc import Mapping
from typing import Any

from interpreter.client.inspect_config import InspectConfig
from interpreter.models import LimitsRequest

_READ = {
    *("image", "user", "working_dir", "environment", "network_mode", "command", "entrypoint"),
    *("mem_limit", "cpus", "pids_limit", "deploy"),
}
# A session needs none of what these ask for, or has it anyway.
_IGNORED = {
    *("init", "tty", "stdin_open", "restart", "stop_grace_period", "platform", "pull_policy", "runtime"),
    *("hostname", "expose", "mem_reservation", "memswap_limit", "x_default", "container_name"),
}
_KEEPS_ALIVE = re.compile(r"(?:(?:\S*/)?(?:ba)?sh(?: -c|$) ?)?(?:(?:\S*/)?(?:tail -f /dev/null|sleep \S+))?")
_VARIABLE = re.compile(r"\$(?:\$|(\w+)|\{(\w+)(?:(:?[-?])([^}]*))?\})")
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([kmg]?)b?")
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}


class UnsupportedCompose(ValueError):
    """The refusal of a Compose file that asks for more than one session can be."""

    def __init__(self, what: str) -> None:
        super().__init__(f"Cellblock runs one Compose service that names an image. This file {what}.")


def interpolate(text: str, variables: Mapping[str, str]) -> str:
    """Fill in `$NAME`, `${NAME}`, `${NAME:-default}` and `${NAME:?error}`, as Compose does."""

    def value_of(found: re.Match[str]) -> str:
        if (name := found[1] or found[2]) is None:
            return "$"
        operator, value = found[3] or "", variables.get(name)
        if not operator or not (value is None or (not value and operator.startswith(":"))):
            return value or ""
        if operator.endswith("?"):
            raise ValueError(f"The Compose file needs the variable {name}: {found[4]}")
        return found[4]

    return _VARIABLE.sub(value_of, text)


def _interpolate_all(value: Any, variables: Mapping[str, str]) -> Any:
    """Return parsed YAML with each scalar as text, and its variables filled in."""
    if isinstance(value, dict):
        return {key: _interpolate_all(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [_interpolate_all(item, variables) for item in value]
    if isinstance(value, bool):
        return str(value).lower()
    return None if value is None else interpolate(str(value), variables)


def _only_service(compose: object) -> dict[str, Any]:
    services = compose.get("services") if isinstance(compose, dict) else None
    if not (
        services and isinstance(services, dict) and all(isinstance(one, dict) for one in services.values())
    ):
        raise UnsupportedCompose("has no services")
    if len(services) > 1:
        raise UnsupportedCompose(f"has {len(services)} services: {', '.join(services)}")
    [service] = services.values()
    given = {key: value for key, value in service.items() if value is not None and not key.startswith("x-")}
    if "image" not in given:
        raise UnsupportedCompose("names none. Build and upload the image, and give its name in `image`")
    # With both, `image` is what `build` would make.
    if others := sorted(given.keys() - _READ - _IGNORED - {"build"}):
        raise UnsupportedCompose(f"also has {', '.join(others)}")
    if given.get("network_mode", "none") not in ("none", "bridge"):
        raise UnsupportedCompose(f"has the network_mode {given['network_mode']}")
    parts = (given.get(key, []) for key in ("entrypoint", "command"))
    program = " ".join(
        word for part in parts for word in (shlex.split(part) if isinstance(part, str) else part)
    )
    if not _KEEPS_ALIVE.fullmatch(program):
        raise UnsupportedCompose(f"has a command, {program!r}, that does more than keep it alive")
    return given


def _megabytes(size: str) -> int:
    if not (found := _SIZE.fullmatch(size.strip().lower())):
        raise ValueError(f"The Compose file's {size!r} is no size, such as 512m or 2gb.")
    return round(float(found[1]) * _UNITS[found[2]] / _UNITS["m"])


def _limits(service: Mapping[str, Any]) -> LimitsRequest:
    resources = service.get("deploy", {}).get("resources") or {}
    if (resources.get("reservations") or {}).get("devices"):
        raise UnsupportedCompose("also reserves devices")
    limits = resources.get("limits") or {}
    memory, cpus = service.get("mem_limit") or limits.get("memory"), service.get("cpus") or limits.get("cpus")
    pids = int(service.get("pids_limit", 0))
    return LimitsRequest(
        memory_mb=_megabytes(memory) if memory else None,
        cpus=float(cpus) if cpus else None,
        pids=pids if pids > 0 else None,
    )


def _environment(given: list[str] | Mapping[str, str | None], variables: Mapping[str, str]) -> dict[str, str]:
    """Return a service's variables. One that has no value takes Inspect's own, if that is set."""
    if isinstance(given, list):
        given = {name: value if equals else None for name, equals, value in (e.partition("=") for e in given)}
    found = {name: variables.get(name) if value is None else value for name, value in given.items()}
    return {name: value for name, value in found.items() if value is not None}


def variables_for(metadata: Mapping[str, object]) -> dict[str, str]:
    """Return what a sample's Compose file may refer to: the environment, and the sample's metadata."""
    named = {
        f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": str(value) for key, value in metadata.items()
    }
    return {**os.environ, **named}


def read_compose(compose: object, variables: Mapping[str, str]) -> InspectConfig:
    """Return the options for a parsed Compose file. Its `image` may be yet to be pulled."""
    service = _only_service(_interpolate_all(compose, variables))
    return InspectConfig(
        image=service["image"],
        root=True,
        user=service.get("user"),
        cwd=service.get("working_dir"),
        env=_environment(service.get("environment", {}), variables),
        egress=service.get("network_mode") != "none",
        limits=_limits(service),
    )
