"""The client of a Docker engine. The SDK blocks, so the event loop reaches it only through threads."""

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
from interpreter.sandbox.host_tools import Progress

Parameters = ParamSpec("Parameters")
Outcome = TypeVar("Outcome")

_SCHEME = "unix://"
_THREADS = 16
_OLDEST_API = (1, 41)
_CAPS = {"MemoryLimit": "memory", "CpuCfsQuota": "CPU", "PidsLimit": "processes"}
_UNCAPPING_FLAGS = {"ignore-cgroups", "rootless"}


class NotInEngine(SandboxError):
    """The engine's answer that it has no such container or image."""


class EngineUnreachable(SandboxError):
    """A failure to reach the engine."""

    def __init__(self) -> None:
        super().__init__("the Docker engine does not answer")


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Turn the SDK's errors into `SandboxError` and its subclasses."""
    try:
        yield
    except APIError as error:
        kind = NotInEngine if isinstance(error, NotFound) else SandboxError
        raise kind(f"Docker said: {str(error.explanation)[:1000]}") from error
    except (DockerException, OSError, HTTPError) as error:
        raise EngineUnreachable from error


@contextmanager
def during_setup(action: str) -> Iterator[None]:
    """Turn the SDK's errors into a `SetupError` that says "Could not <action>"."""
    try:
        with _translate_errors():
            yield
    except SandboxError as error:
        raise SetupError(f"Could not {action}: {error}") from None


class Engine:
    """A connection to an engine's Unix socket, with a thread pool for the SDK's calls."""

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
        # A pool of its own, so that an engine that hangs holds up nothing else.
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="docker")
        self.stats_semaphore = asyncio.Semaphore(_THREADS // 4)

    async def call(
        self, work: Callable[Parameters, Outcome], *arguments: Parameters.args, **options: Parameters.kwargs
    ) -> Outcome:
        """Run a blocking function in the engine's threads, turning its errors into `SandboxError`."""
        with _translate_errors():
            return await in_thread(partial(work, *arguments, **options), threads=self._threads)


def require_runtime(info: dict[str, Any], name: str) -> None:
    """Raise `SetupError` unless the engine has this runtime. `info` is what `docker info` shows."""
    if name not in info["Runtimes"]:
        raise SetupError(
            f"The Docker engine has no runtime {name!r}, only {', '.join(sorted(info['Runtimes']))}. "
            "Untrusted code is never run without gVisor.\n"
            "Install runsc on the engine's host (gvisor.dev/docs/user_guide/install), and run there:\n\n"
            f"  sudo runsc install --runtime {name} -- --network=none\n"
            "  sudo systemctl reload docker\n\n"
            "Or use --backend runsc, which needs no engine."
        )


def enforces_caps(info: dict[str, Any], runtime: str, *, allow_uncapped: bool, progress: Progress) -> bool:
    """Return whether the engine enforces host caps. If not, raise unless `allow_uncapped`."""
    arguments = info["Runtimes"][runtime].get("runtimeArgs") or []
    flags = {word.lstrip("-").removesuffix("=true") for word in arguments}
    obstacles = [f"its runtime {runtime} has --{flag}" for flag in sorted(flags & _UNCAPPING_FLAGS)]
    obstacles += [f"it cannot limit {what}" for key, what in _CAPS.items() if not info.get(key)]
    if obstacles and not allow_uncapped:
        raise SetupError(
            f"The Docker engine would not cap sandboxes: {', and '.join(obstacles)}.\n"
            "To go on without host caps, pass --allow-uncapped."
        )
    if obstacles:
        progress(f"WARNING: going on without host caps ({obstacles[0]}). A session can exhaust this host.")
    return not obstacles
