"""A sandbox with its link, and the copies that can be made of one."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from interpreter.common.limits import MIB
from interpreter.common.tasks import Background
from interpreter.models import Limits
from interpreter.sandbox.contract import Backend, Checkpoint, Image, Sandbox, SandboxError
from interpreter.sandbox.supervisor import Binding, LinkLost, Rebinding, Refused, Supervisor
from interpreter.sessions.record import Imprint
from interpreter.settings import Settings

FAULTS = (SandboxError, LinkLost, Refused, TimeoutError)
UNRESPONSIVE = "it stopped answering"
# Far below what a core can copy. Saving and restoring count against the sandbox's own CPU cap.
_SLOWEST_COPY = 20 * MIB

Watch = Callable[[Sandbox], None] | None
"""Gets a sandbox as soon as it exists, long before it answers."""


def reason(error: BaseException) -> str:
    return str(error) or UNRESPONSIVE


def _time_to_copy(settings: Settings, limits: Limits, size: int) -> float:
    return settings.start_timeout_s + size / _SLOWEST_COPY / min(limits.cpus, 1)


class Copy:
    """A checkpoint that several may be using. It is discarded when the last lets go."""

    def __init__(self, checkpoint: Checkpoint, imprint: Imprint, background: Background) -> None:
        self.checkpoint, self.imprint, self._background = checkpoint, imprint, background
        self.memory_bytes = sum(checkpoint.parts().values())
        self.holders = 1

    def share(self) -> "Copy":
        self.holders += 1
        return self

    def __enter__(self) -> "Copy":
        return self

    def __exit__(self, *_: object) -> None:
        self.holders -= 1
        if not self.holders:
            self._background.spawn(self.checkpoint.discard())


class Attachment:
    def __init__(
        self,
        sandbox: Sandbox,
        settings: Settings,
        certificate: str,
        limits: Limits,
        session: str,
        template: str | None,
    ) -> None:
        self.sandbox, self.session, self.template = sandbox, session, template
        self._settings, self._certificate, self._limits = settings, certificate, limits
        self.supervisor = Supervisor(sandbox.pipe, patience_s=settings.unresponsive_s)
        self.journal_end = 0
        """As of the last `connect` or `rebind`."""
        self.is_frozen = False

    async def connect(
        self,
        within_s: float,
        *,
        env: dict[str, str] | None = None,
        position: int | None = None,
        resuming: bool,
    ) -> None:
        binding = Binding.within(
            self._limits,
            session=self.session,
            env=env or {},
            grace_s=self._settings.stop_grace_s,
            start_timeout_s=self._settings.start_timeout_s,
            syscall_allowlist=self._settings.syscall_allowlist,
            certificate=self._certificate,
            position=position,
        )
        try:
            self.journal_end = await self.supervisor.bind(binding, resuming=resuming, within_s=within_s)
        except LinkLost as error:
            if stderr_tail := self.sandbox.stderr_tail():
                error.args = (f"{error} ({stderr_tail})",)
            raise

    async def rebind(self, rebinding: Rebinding) -> None:
        self.journal_end = await self.supervisor.rebind(rebinding, self._settings.start_timeout_s)
        self.session = rebinding.session

    def freeze(self) -> None:
        self.is_frozen = True
        self.sandbox.freeze()

    def thaw(self) -> None:
        if self.is_frozen:
            self.is_frozen = False
            self.sandbox.thaw()

    async def checkpoint(self) -> Checkpoint:
        """No call may be under way. The link stays down until the next `connect`."""
        saving = asyncio.create_task(self._checkpoint())
        try:
            return await asyncio.shield(saving)
        except asyncio.CancelledError:
            # The sandbox would go on writing, with no room kept for what it writes.
            await asyncio.wait([saving])
            if not saving.cancelled() and saving.exception() is None:
                await saving.result().discard()
            raise

    async def _checkpoint(self) -> Checkpoint:
        await self.supervisor.quiesce()
        async with asyncio.timeout(_time_to_copy(self._settings, self._limits, self.sandbox.memory_bytes())):
            return await self.sandbox.checkpoint()

    async def destroy(self) -> None:
        await self.supervisor.close()
        await self.sandbox.destroy()


class Launcher:
    """Each way to an attachment is a context: if its body fails, the sandbox is destroyed."""

    def __init__(
        self, settings: Settings, backend: Backend, background: Background, certificate: str
    ) -> None:
        """`certificate` is the egress proxy's authority, which every sandbox is to trust."""
        self._certificate = certificate
        self._settings, self._backend, self._background = settings, backend, background

    @contextmanager
    def on_trial(self, attachment: Attachment) -> Iterator[Attachment]:
        try:
            yield attachment
        except BaseException:
            self.dismiss(attachment)
            raise

    def dismiss(self, attachment: Attachment) -> None:
        """Destroy it, off the caller's path."""
        self._background.spawn(attachment.destroy())

    @asynccontextmanager
    async def start(
        self, image: Image, limits: Limits, session: str, env: dict[str, str], watch: Watch = None
    ) -> AsyncIterator[Attachment]:
        sandbox = await self._backend.start(secrets.token_hex(8), image, limits)
        with self.on_trial(
            Attachment(sandbox, self._settings, self._certificate, limits, session, None)
        ) as attachment:
            if watch:
                watch(sandbox)
            await attachment.connect(self._settings.start_timeout_s, env=image.env | env, resuming=False)
            yield attachment

    @asynccontextmanager
    async def restore(
        self, checkpoint: Checkpoint, imprint: Imprint, limits: Limits, watch: Watch = None
    ) -> AsyncIterator[Attachment]:
        """It has its original's identity still."""
        sandbox = await self._backend.restore(secrets.token_hex(8), checkpoint, limits)
        restored = Attachment(
            sandbox, self._settings, self._certificate, limits, imprint.session, imprint.template
        )
        with self.on_trial(restored) as attachment:
            if watch:
                watch(sandbox)
            size = sum(checkpoint.parts().values())
            await attachment.connect(_time_to_copy(self._settings, limits, size), resuming=False)
            yield attachment

    @asynccontextmanager
    async def adopt(self, sandbox_id: str, limits: Limits, imprint: Imprint) -> AsyncIterator[Attachment]:
        sandbox = await self._backend.adopt(sandbox_id)
        adopted = Attachment(
            sandbox, self._settings, self._certificate, limits, imprint.session, imprint.template
        )
        with self.on_trial(adopted) as attachment:
            await attachment.connect(
                self._settings.unresponsive_s, position=imprint.journal_position, resuming=True
            )
            yield attachment
