"""Templates: for each image and limits profile, a checkpoint of a kernel with its libraries loaded."""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass

from interpreter.common.tasks import Background
from interpreter.errors import RequestError
from interpreter.models import Limits
from interpreter.sandbox.contract import Backend, CannotRestore, HostDiskFull, Image, Mount
from interpreter.sandbox.supervisor import EmptyReply, Rebinding, Refused
from interpreter.sessions.provisioning.checkpoint_store import CheckpointStore
from interpreter.sessions.provisioning.connected_sandbox import (
    SANDBOX_FAULTS,
    ConnectedSandbox,
    describe_fault,
)
from interpreter.sessions.provisioning.launcher import Launcher, OnCreated
from interpreter.sessions.state.saved import SandboxIdentity
from interpreter.settings import Settings
from interpreter.store.encryption import Damaged

logger = logging.getLogger(__name__)

NO_SESSION = "nobody"
"""The session id and kernel id of a sandbox that has no session yet. Stored templates hold it."""
TEMPLATE_FAULTS = (*SANDBOX_FAULTS, RequestError, Damaged, OSError)
_LONGEST_PAUSE_S = 3600
_MOST_FAILED_RESTORES = 3


@dataclass(frozen=True)
class Profile:
    """What a template is built for. A copy of it may have other memory and CPUs."""

    limits: Limits
    has_volumes: bool = False
    """Whether it has /mnt/volumes, under which each copy mounts its own."""
    is_preloaded: bool = True
    """Whether its kernel has imported the image's libraries, which a small session has no room for."""

    @property
    def key(self) -> tuple[object, ...]:
        return self.limits.sandbox_shape, self.has_volumes, self.is_preloaded


def blob_prefix(
    settings: Settings, backend: Backend, checkpoints: CheckpointStore, image: Image, profile: Profile
) -> str:
    """Return how a template's blob name starts. It changes with anything that a restore depends on."""
    key = (
        backend.origin(image, profile.limits, has_mounts=profile.has_volumes),
        image.kernelspecs[image.first_kernelspec],
        profile.key,
        checkpoints.key_id,
    )
    return f"template-{hashlib.sha256(repr((*key, settings.syscall_allowlist)).encode()).hexdigest()[:24]}-"


def _may_be_templates_fault(error: Exception, *, has_env: bool, has_mounts: bool) -> bool:
    """Whether a failed restore counts against the template, and not against the host or the session."""
    if isinstance(error, Refused):
        return error.code != "kernel_busy" and not has_env
    is_volumes_fault = has_mounts and "could not be mounted" in str(error)
    return not (is_volumes_fault or isinstance(error, TimeoutError | HostDiskFull))


class Template:
    """Builds, keeps and restores the template of one image and one limits profile."""

    def __init__(
        self,
        image: Image,
        profile: Profile,
        settings: Settings,
        backend: Backend,
        checkpoints: CheckpointStore,
        launcher: Launcher,
    ) -> None:
        self.image, self.profile = image, profile
        self._settings, self._checkpoints, self._launcher = settings, checkpoints, launcher
        self._origin = backend.origin(image, profile.limits, has_mounts=profile.has_volumes)
        self._prefix = blob_prefix(settings, backend, checkpoints, image, profile)
        self._pin = ExitStack()
        self._name: str | None = None
        self._building: asyncio.Task[None] | None = None
        self._failures, self._retry_at = 0, 0.0
        self._failed_restores = 0
        if settings.use_templates and (stored := checkpoints.names(self._prefix)):
            self._use(stored[-1])

    @property
    def is_ready(self) -> bool:
        return self._name is not None

    def _use(self, name: str | None) -> None:
        self._pin.close()
        self._name, self._failed_restores = name, 0
        self._pin.enter_context(self._checkpoints.pinned(name))

    def build_if_missing(self, background: Background, turn: asyncio.Lock, then: asyncio.Event) -> None:
        """Start a build, which holds `turn` and sets `then` at its end, unless one has failed lately."""
        is_building = self._building and not self._building.done()
        if not (self.is_ready or is_building or time.monotonic() < self._retry_at):
            self._building = background.spawn(self._build(turn))
            self._building.add_done_callback(lambda _: then.set())

    async def _build(self, turn: asyncio.Lock) -> None:
        try:
            async with turn:
                name = await self._obtain()
        except TEMPLATE_FAULTS as error:
            self._give_up("a template could not be built", error)
        except Exception as error:
            logger.exception("building a template failed unexpectedly")
            self._give_up("a template could not be built", error)
        else:
            logger.info("built a template", extra={"image": self.image.name, "template": name})
            self._checkpoints.may_hold_garbage.set()

    async def _obtain(self) -> str:
        """Take another node's template, or else build one. With one for all, sessions move more quickly."""
        checkpoints, own = self._checkpoints, f"{self._prefix}{time.time_ns():016x}"
        # After a failure, the shared one may be at fault.
        may_share = not self._failures
        with checkpoints.pinned(own):
            if (name := await checkpoints.find_template(self._prefix) if may_share else None) is None:
                await self._store(own)
                name = await checkpoints.share_template(self._prefix, own) if may_share else own
            with checkpoints.pinned(name):
                await checkpoints.load_template(name, self._origin)
                self._use(name)
        return name

    async def _store(self, name: str) -> None:
        async with self.start_preloaded(lambda sandbox: sandbox.set_kill_on_server_exit(True)) as connected:
            checkpoint = await connected.checkpoint()
        try:
            await connected.destroy()
            await self._checkpoints.store_memory(name, checkpoint)
        finally:
            await checkpoint.discard()

    def _give_up(self, what: str, error: Exception) -> None:
        """Drop the template, and wait longer after each failure before building it again."""
        logger.warning(
            f"{what}; sessions start cold", extra={"image": self.image.name, "why": describe_fault(error)}
        )
        self._use(None)
        self._retry_at = time.monotonic() + min(4**self._failures, _LONGEST_PAUSE_S)
        self._failures = min(self._failures + 1, 10)

    async def warm_up(self, connected: ConnectedSandbox, *, preload: bool = False) -> None:
        """Have the kernel run a trial cell, so that the first real one finds everything loaded."""
        arguments = {
            "kernel": NO_SESSION,
            "spec": self.image.kernelspecs[self.image.first_kernelspec].model_dump(),
            "preload": preload,
        }
        await connected.supervisor.call(
            "warm_up", arguments, EmptyReply, extra_s=2 * self._settings.start_timeout_s
        )

    @asynccontextmanager
    async def start_preloaded(self, on_created: OnCreated) -> AsyncIterator[ConnectedSandbox]:
        """Start a sandbox from its image, and load all that a template would have loaded."""
        limits, mounts = self.profile.limits, () if self.profile.has_volumes else None
        async with self._launcher.start(self.image, limits, NO_SESSION, {}, on_created, mounts) as connected:
            await self.warm_up(connected, preload=self.profile.is_preloaded)
            # Whatever these two load on first use is then loaded already in every copy.
            await connected.rebind(Rebinding(session=NO_SESSION, kernels={}, reseed=True, is_unused=True))
            await self.warm_up(connected)
            yield connected

    async def restore(
        self,
        session: str,
        env: dict[str, str],
        limits: Limits,
        mounts: Sequence[Mount] = (),
        on_created: OnCreated = None,
    ) -> ConnectedSandbox:
        """Restore a sandbox from the template, with keys and random state of its own.

        A template that is damaged, or fails several times in a row, is dropped and built anew.
        """
        name = self._name
        assert name is not None
        rebinding = Rebinding(
            session=session, kernels={NO_SESSION: session}, env=env, reseed=True, is_unused=True
        )
        try:
            with self._checkpoints.pinned(name):
                checkpoint = await self._checkpoints.load_template(name, self._origin)
                identity = SandboxIdentity(session=NO_SESSION, journal_position=None, template=name)
                async with self._launcher.restore(
                    checkpoint, identity, limits, on_created, mounts
                ) as connected:
                    await connected.rebind(rebinding)
        except TEMPLATE_FAULTS as error:
            if self._name == name and _may_be_templates_fault(
                error, has_env=bool(env), has_mounts=bool(mounts)
            ):
                self._failed_restores += 1
                is_certain = isinstance(error, Damaged | CannotRestore)
                if is_certain or self._failed_restores >= _MOST_FAILED_RESTORES:
                    self._give_up("a template could not be restored", error)
            raise
        self._failures = self._failed_restores = 0
        return connected

    def close(self) -> None:
        self._use(None)
        if self._building:
            self._building.cancel()
