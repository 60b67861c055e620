"""A Docker engine. The SDK blocks, so the event loop reaches it only through threads."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, ParamSpec, TypeVar

import docker
from docker.errors import APIError, DockerException, NotFound
from urllib3.exceptions import HTTPError

from interpreter.common.tasks import in_thread
from interpreter.errors import SetupError
from interpreter.sandbox.contract import SandboxError
from interpreter.sandbox.host import Progress

Parameters = ParamSpec("Parameters")
Outcome = TypeVar("Outcome")

_SCHEME = "unix://"
_THREADS = 16
_OLDEST_API = (1, 41)
_CAPS = {"MemoryLimit": "memory", "CpuCfsQuota": "CPU", "PidsLimit": "processes"}
_UNCAPPING_FLAGS = {"ignore-cgroups", "rootless"}


class Missing(SandboxError):
    """The engine has no such container or image."""


class EngineAway(SandboxError):
    def __init__(self) -> None:
        super().__init__("the Docker engine does not answer")


@contextmanager
def faults() -> Iterator[None]:
    try:
        yield
    except APIError as error:
        kind = Missing if isinstance(error, NotFound) else SandboxError
        raise kind(f"Docker said: {str(error.explanation)[:1000]}") from error
    except (DockerException, OSError, HTTPError) as error:
        raise EngineAway from error


@contextmanager
def during_setup(doing: str) -> Iterator[None]:
    try:
        with faults():
            yield
    except SandboxError as error:
        raise SetupError(f"Could not {doing}: {error}") from None


class Engine:
    def __init__(self, host: str, timeout_s: float | None) -> None:
        if not host.startswith(_SCHEME):
            raise SetupError(
                f"docker_host is {host!r}. It must be a socket on this host, as in unix:///var/run/docker.sock."
            )
        self.host, self.socket_path = host, host.removeprefix(_SCHEME)
        try:
            # The stubs know only whole seconds.
            self.api = docker.APIClient(host, timeout=timeout_s, max_pool_size=_THREADS)  # type: ignore[arg-type]
        except DockerException as error:
            why = "this user may not open it" if "PermissionError" in str(error) else "nothing answers there"
            raise SetupError(
                f"Cannot reach a Docker engine at {host}: {why}. Start Docker and join the group that owns "
                "its socket, or set DOCKER_HOST."
            ) from None
        if tuple(map(int, self.api.api_version.split("."))) < _OLDEST_API:
            raise SetupError(f"The Docker engine at {host} is too old. Cellblock needs 20.10 or later.")
        # Its own, so that an engine that hangs holds up nothing else.
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="docker")
        self.turn_to_measure = asyncio.Semaphore(_THREADS // 4)

    async def call(
        self, work: Callable[Parameters, Outcome], *arguments: Parameters.args, **options: Parameters.kwargs
    ) -> Outcome:
        with faults():
            return await in_thread(partial(work, *arguments, **options), threads=self._threads)


def require_runtime(facts: dict[str, Any], name: str) -> None:
    """`facts` is what `docker info` shows."""
    if name not in facts["Runtimes"]:
        raise SetupError(
            f"The Docker engine has no runtime {name!r}, only {', '.join(sorted(facts['Runtimes']))}. "
            "Untrusted code is never run without gVisor.\n"
            "Install runsc on the engine's host (gvisor.dev/docs/user_guide/install), and run there:\n\n"
            f"  sudo runsc install --runtime {name} -- --network=none\n"
            "  sudo systemctl reload docker\n\n"
            "Or use --backend runsc, which needs no engine."
        )


def enforces_caps(facts: dict[str, Any], runtime: str, *, allow_uncapped: bool, progress: Progress) -> bool:
    arguments = facts["Runtimes"][runtime].get("runtimeArgs") or []
    flags = {word.lstrip("-").removesuffix("=true") for word in arguments}
    obstacles = [f"its runtime {runtime} has --{flag}" for flag in sorted(flags & _UNCAPPING_FLAGS)]
    obstacles += [f"it cannot limit {what}" for key, what in _CAPS.items() if not facts.get(key)]
    if obstacles and not allow_uncapped:
        raise SetupError(
            f"The Docker engine would not cap sandboxes: {', and '.join(obstacles)}.\n"
            "To go on without host caps, pass --allow-uncapped."
        )
    if obstacles:
        progress(f"WARNING: going on without host caps ({obstacles[0]}). A session can exhaust this host.")
    return not obstacles
