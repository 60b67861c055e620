"""Templates: for each image and limits profile, a checkpoint of a kernel with its libraries loaded."""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from interpreter.common.tasks import Background
from interpreter.errors import RequestError
from interpreter.models import Limits
from interpreter.sandbox.contract import Backend, Image
from interpreter.sandbox.supervisor import Done, Rebinding
from interpreter.sessions.attachment import FAULTS, Attachment, Launcher, Watch, reason
from interpreter.sessions.record import Imprint
from interpreter.sessions.saving.vault import Vault
from interpreter.settings import Settings
from interpreter.store.sealing import Damaged

logger = logging.getLogger(__name__)

NOBODY = "nobody"
"""The id of an unused sandbox's session, and of its kernel."""
KERNELSPEC = "python3"
TEMPLATE_FAULTS = (*FAULTS, RequestError, Damaged, OSError)
_LONGEST_PAUSE_S = 3600


def blob_prefix(settings: Settings, backend: Backend, vault: Vault, image: Image, limits: Limits) -> str:
    key = (backend.origin(image, limits), image.kernelspecs[KERNELSPEC], limits.sandbox_shape, vault.key_id)
    return f"template-{hashlib.sha256(repr((*key, settings.syscall_allowlist)).encode()).hexdigest()[:24]}-"


class Template:
    def __init__(
        self,
        image: Image,
        limits: Limits,
        settings: Settings,
        backend: Backend,
        vault: Vault,
        launcher: Launcher,
        background: Background,
    ) -> None:
        self.image, self.limits = image, limits
        self._settings, self._vault, self._launcher, self._background = settings, vault, launcher, background
        self._origin = backend.origin(image, limits)
        self._prefix = blob_prefix(settings, backend, vault, image, limits)
        self._pin = ExitStack()
        self._name: str | None = None
        self._building: asyncio.Task[None] | None = None
        self._failures, self._retry_at = 0, 0.0
        if settings.use_templates and (stored := vault.names(self._prefix)):
            self._use(stored[-1])

    @property
    def is_ready(self) -> bool:
        return self._name is not None

    def _use(self, name: str | None) -> None:
        self._pin.close()
        self._name = name
        self._pin.enter_context(self._vault.pinned(name))

    def build_if_missing(self, turn: asyncio.Lock, then: asyncio.Event) -> None:
        is_building = self._building and not self._building.done()
        if not (self.is_ready or is_building or time.monotonic() < self._retry_at):
            self._building = self._background.spawn(self._build(turn))
            self._building.add_done_callback(lambda _: then.set())

    async def _build(self, turn: asyncio.Lock) -> None:
        name = f"{self._prefix}{time.time_ns():016x}"
        try:
            async with turn:
                with self._vault.pinned(name):
                    await self._store(name)
                    await self._vault.template(name, self._origin)
                    self._use(name)
        except TEMPLATE_FAULTS as error:
            self._give_up("a template could not be built", error)
        else:
            logger.info("built a template", extra={"image": self.image.name, "template": name})
            self._vault.may_hold_garbage.set()

    async def _store(self, name: str) -> None:
        async with self.preloaded(lambda sandbox: sandbox.end_with_server(True)) as attachment:
            checkpoint = await attachment.checkpoint()
        try:
            await attachment.destroy()
            await self._vault.store_memory(name, checkpoint, None)
        finally:
            await checkpoint.discard()

    def _give_up(self, what: str, error: Exception) -> None:
        logger.warning(f"{what}; sessions start cold", extra={"image": self.image.name, "why": reason(error)})
        self._use(None)
        self._retry_at = time.monotonic() + min(4**self._failures, _LONGEST_PAUSE_S)
        self._failures = min(self._failures + 1, 10)

    async def rehearse(self, attachment: Attachment, *, preload: bool = False) -> None:
        arguments = {
            "kernel": NOBODY,
            "spec": self.image.kernelspecs[KERNELSPEC].model_dump(),
            "preload": preload,
        }
        await attachment.supervisor.call(
            "warm_up", arguments, Done, extra_s=2 * self._settings.start_timeout_s
        )

    @asynccontextmanager
    async def preloaded(self, watch: Watch) -> AsyncIterator[Attachment]:
        """A cold start, brought to where a template is."""
        async with self._launcher.start(self.image, self.limits, NOBODY, {}, watch) as attachment:
            await self.rehearse(attachment, preload=True)
            # Whatever these two load on first use is then loaded already in every copy.
            await attachment.rebind(Rebinding(session=NOBODY, kernels={}, reseed=True, is_unused=True))
            await self.rehearse(attachment)
            yield attachment

    async def restored(self, session: str, env: dict[str, str], watch: Watch = None) -> Attachment:
        """With keys and random state of its own. If it fails, other than by being slow, it is built anew."""
        name = self._name
        assert name is not None
        rebinding = Rebinding(
            session=session, kernels={NOBODY: session}, env=env, reseed=True, is_unused=True
        )
        try:
            with self._vault.pinned(name):
                checkpoint = await self._vault.template(name, self._origin)
                imprint = Imprint(session=NOBODY, journal_position=None, template=name)
                async with self._launcher.restore(checkpoint, imprint, self.limits, watch) as attachment:
                    await attachment.rebind(rebinding)
        except TEMPLATE_FAULTS as error:
            was_slow = isinstance(error, TimeoutError) or getattr(error, "code", None) == "kernel_busy"
            if self._name == name and not was_slow:
                self._give_up("a template could not be restored", error)
            raise
        self._failures = 0
        return attachment

    def close(self) -> None:
        self._use(None)
        if self._building:
            self._building.cancel()
