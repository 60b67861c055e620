"""Setting up the configured backend, and obtaining whatever it lacks."""

import secrets
from datetime import date
from pathlib import Path

from interpreter.errors import SetupError
from interpreter.models import Limits
from interpreter.sandbox.contract import Backend, SandboxError
from interpreter.sandbox.host_tools import Progress
from interpreter.sandbox.images.library import ImageLibrary
from interpreter.sandbox.runsc import binary, delegation, reaper
from interpreter.sandbox.runsc.backend import NEEDS_NAMESPACES, RunscBackend
from interpreter.sandbox.supervisor import Binding, LinkLost, Supervisor
from interpreter.sandbox.user_namespaces import require_user_namespaces
from interpreter.settings import Settings

_ADVICE = {
    "runsc": NEEDS_NAMESPACES,
    "docker": (
        "docker_runtime must name gVisor's runsc, registered with the argument --network=none. A current "
        f"release needs its sidecars, the folder {binary.SIDECARS}, beside it."
    ),
    "kubernetes": (
        "runtime_class must name a class whose pods have a kernel of their own, such as gVisor's, and that "
        "kernel must let them make user namespaces."
    ),
}


def image_library(settings: Settings) -> ImageLibrary:
    settings.assets.mkdir(mode=0o700, parents=True, exist_ok=True)
    return ImageLibrary(settings.assets / "images")


def provision(settings: Settings, sandboxes: Path, progress: Progress) -> Backend:
    """Set up and return the configured backend. `sandboxes` is the folder of the running ones.

    It may re-execute the whole program, in a cgroup of its own.
    """
    set_up = {"runsc": _provision_runsc, "docker": _provision_docker, "kubernetes": _provision_kubernetes}
    reaper.reap_all(settings.staging_dir)
    return set_up[settings.backend](settings, sandboxes, progress)


def update_runsc(
    settings: Settings, mirror: str | None, release: str, progress: Progress
) -> tuple[binary.Runsc, str]:
    """Install a release of gVisor among the assets. Return it, and what the operator must do to use it."""
    # Only this command needs what it imports.
    from interpreter.sandbox.runsc.release import RELEASES_URL, update

    settings.assets.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = settings.assets / "runsc"
    installed = update(folder, mirror or RELEASES_URL, release, progress)
    if settings.backend == "docker":
        return installed, "The Docker engine runs a runsc of its own. Only the runsc backend uses this one."
    if settings.backend == "kubernetes":
        return (
            installed,
            "Kubernetes' nodes run a runtime of their own. Only the runsc backend uses this one.",
        )
    if settings.runsc_path:
        return installed, f"The server will not use it until you unset runsc_path ({settings.runsc_path})."
    if (chosen := binary.obtain(None, folder, progress)).version != installed.version:
        return installed, f"The server will not use it, as {chosen.path} is newer ({chosen.version})."
    return installed, "Check it with `cellblock doctor`, and restart the server to use it."


def _provision_runsc(settings: Settings, sandboxes: Path, progress: Progress) -> Backend:
    require_user_namespaces()
    cgroup = delegation.claim_cgroup(allow_uncapped=settings.allow_uncapped, progress=progress)
    images = image_library(settings)
    runsc = binary.obtain(settings.runsc_path, settings.assets / "runsc", progress)
    if warning := runsc.age_warning(date.today()):
        progress(f"NOTE: {warning}")
    image = images.ensure(settings.default_image, progress)
    runsc = binary.copy_to_assets(runsc, settings.assets / "runsc", progress)
    backend = RunscBackend(settings, images, sandboxes, runsc, cgroup)
    backend.prepare(image, progress)
    return backend


def _require_no_runsc_sandboxes(
    sandboxes: Path,
) -> None:
    if any(sandboxes.glob("*")):
        raise SetupError(
            f"{sandboxes} has sandboxes of the runsc backend, which Docker cannot adopt, nor Kubernetes. "
            "Start the server once with --backend runsc and stop it, so that their sessions are saved."
        )


def _provision_kubernetes(settings: Settings, sandboxes: Path, progress: Progress) -> Backend:
    # Most servers never need it.
    from interpreter.sandbox.kubernetes.setup import set_up

    _require_no_runsc_sandboxes(sandboxes)
    sandboxes.mkdir(mode=0o700, parents=True, exist_ok=True)
    return set_up(settings, sandboxes.parent, progress)


def _provision_docker(settings: Settings, sandboxes: Path, progress: Progress) -> Backend:
    # The SDK is slow to import, and most servers never need it.
    from interpreter.sandbox.docker.backend import DockerBackend
    from interpreter.sandbox.docker.engine import Engine, during_setup, enforces_caps, require_runtime

    _require_no_runsc_sandboxes(sandboxes)
    engine = Engine(settings.docker_host, settings.start_timeout_s)
    with during_setup("ask the Docker engine"):
        info = engine.api.info()
    require_runtime(info, settings.docker_runtime)
    is_capped = enforces_caps(
        info, settings.docker_runtime, allow_uncapped=settings.allow_uncapped, progress=progress
    )
    images = image_library(settings)
    image = images.ensure(settings.default_image, progress)
    with during_setup("list the containers"):
        backend = DockerBackend(
            settings, images, sandboxes, engine, host_caps=is_capped, host_memory_bytes=info["MemTotal"]
        )
    try:
        backend.prepare(image, progress)
    except SetupError as error:
        raise SetupError(f"{error}\n{_ADVICE['docker']}") from None
    return backend


async def check_sandbox_starts(backend: Backend, settings: Settings) -> None:
    """Start a sandbox, bind it and destroy it. Raise `SetupError` if that fails.

    Only a real start shows that this runtime works on this host, with these settings.
    """
    image = backend.find_image(settings.default_image)
    assert image is not None
    limits, trial_id, advice = Limits(), secrets.token_hex(8), _ADVICE[settings.backend]
    binding = Binding.from_limits(
        limits, session=trial_id, env={}, grace_s=1, start_timeout_s=settings.start_timeout_s
    )
    try:
        sandbox = await backend.start(trial_id, image, limits)
    except SandboxError as error:
        raise SetupError(f"A trial sandbox could not be prepared: {error}\n{advice}") from None
    supervisor = Supervisor(sandbox.pipe, timeout_s=settings.unresponsive_s)
    try:
        await supervisor.bind(binding, resuming=False)
    except (LinkLost, TimeoutError):
        raise SetupError(f"A trial sandbox did not start. {sandbox.stderr_tail()}\n{advice}") from None
    finally:
        try:
            await supervisor.close()
        finally:
            await sandbox.destroy()
