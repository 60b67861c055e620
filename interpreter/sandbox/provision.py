"""Makes the configured backend ready, obtaining whatever it lacks."""

import secrets
from datetime import date
from pathlib import Path

from interpreter.errors import SetupError
from interpreter.models import Limits
from interpreter.sandbox import guest_code
from interpreter.sandbox.contract import Backend, SandboxError
from interpreter.sandbox.host import Progress
from interpreter.sandbox.images.library import ImageLibrary
from interpreter.sandbox.runsc import binary, delegation
from interpreter.sandbox.runsc.backend import RunscBackend
from interpreter.sandbox.supervisor import Binding, LinkLost, Supervisor
from interpreter.settings import Settings


def image_library(settings: Settings) -> ImageLibrary:
    settings.assets.mkdir(mode=0o700, parents=True, exist_ok=True)
    return ImageLibrary(settings.assets / "images")


def provision(settings: Settings, sandboxes: Path, progress: Progress) -> RunscBackend:
    """May start the whole program again, in a cgroup of its own. `sandboxes` holds the running ones."""
    if settings.backend != "runsc":
        raise SetupError(f"This release has no {settings.backend} backend. Use --backend runsc.")
    cgroup = delegation.claim_cgroup(allow_uncapped=settings.allow_uncapped, progress=progress)
    images = image_library(settings)
    runsc = binary.obtain(settings.runsc_path, settings.assets / "runsc", progress)
    if warning := runsc.age_warning(date.today()):
        progress(f"NOTE: {warning}")
    image = images.ensure(settings.default_image, progress)
    guest_folder = guest_code.install(settings.assets / "supervisors", images.root(image.digest), progress)
    runsc = binary.keep(runsc, settings.assets / "runsc", progress)
    return RunscBackend(settings, runsc, images, guest_folder, sandboxes, cgroup)


async def trial_run(backend: Backend, settings: Settings) -> None:
    """Only a real start shows that this runtime works on this host, with these settings."""
    image = backend.find_image(settings.default_image)
    assert image is not None
    limits, trial_id = Limits(), secrets.token_hex(8)
    binding = Binding.within(
        limits, session=trial_id, env={}, grace_s=1, start_timeout_s=settings.start_timeout_s
    )
    try:
        sandbox = await backend.start(trial_id, image, limits)
    except SandboxError as error:
        raise SetupError(f"A trial sandbox could not be prepared: {error}") from None
    supervisor = Supervisor(sandbox.pipe, patience_s=settings.unresponsive_s)
    try:
        await supervisor.bind(binding, resuming=False)
    except (LinkLost, TimeoutError):
        raise SetupError(
            f"A trial sandbox did not start. {sandbox.obituary()}\n"
            "runsc needs to make user and mount namespaces. Where a plain user may not (by default "
            "on Ubuntu 24.04 and later), run the server as root. In a container, it needs --privileged."
        ) from None
    finally:
        await supervisor.close()
        await sandbox.destroy()
