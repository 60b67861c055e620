"""A sandbox together with the link to its supervisor."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Self

from interpreter.common.clock import now
from interpreter.common.limits import MIB
from interpreter.common.tasks import Background
from interpreter.models import Limits
from interpreter.sandbox.contract import Checkpoint, Sandbox, SandboxError
from interpreter.sandbox.supervisor import Binding, Budget, LinkLost, Rebinding, Refused, Supervisor
from interpreter.settings import Settings

SANDBOX_FAULTS = (SandboxError, LinkLost, Refused, TimeoutError)
UNRESPONSIVE = "it stopped answering"
# Far below what a core can copy. Saving and restoring count against the sandbox's own CPU cap.
_SLOWEST_COPY_PER_S = 20 * MIB


def describe_fault(error: BaseException) -> str:
    """Put a sandbox's fault in words. A timeout has none of its own."""
    return str(error) or UNRESPONSIVE


class ConnectedSandbox:
    """A sandbox, its supervisor, and the binding that tells the supervisor whose it is."""

    def __init__(
        self,
        sandbox: Sandbox,
        binding: Binding,
        template: str | None,
        settings: Settings,
        background: Background,
    ) -> None:
        self.sandbox, self.template = sandbox, template
        self._binding, self._settings, self._background = binding, settings, background
        self.supervisor = Supervisor(sandbox.pipe, timeout_s=settings.unresponsive_s)
        self.created_at = now()
        self.destroyed_at: float | None = None
        self.paths_in_use: list[str] = []
        """What it had open in its volumes when it was last readied for a checkpoint."""
        self.journal_end = 0
        """The journal's length at the last `connect` or `rebind`."""
        self.has_caught_up = asyncio.Event()
        """Set once the journal has been read up to `journal_end`, or the sandbox is lost."""

    async def connect(
        self,
        within_s: float,
        *,
        env: dict[str, str] | None = None,
        position: int | None = None,
        resuming: bool,
    ) -> None:
        """Open the link and bind the supervisor. With a `position`, also open the journal there."""
        binding = self._binding.model_copy(update={"env": env or {}, "position": position})
        try:
            self.journal_end = await self.supervisor.bind(binding, resuming=resuming, within_s=within_s)
        except LinkLost as error:
            if stderr_tail := self.sandbox.stderr_tail():
                error.args = (f"{error} ({stderr_tail})",)
            raise
        budget = Budget(memory_mb=binding.memory_mb, cpus=binding.cpus)
        # A template, or memory that was saved before a change of limits.
        if self.supervisor.budget not in (None, budget):
            await self.supervisor.resize(budget)

    @property
    def can_resize(self) -> bool:
        """Whether its supervisor can take another budget, which that of release 0.1.0 cannot."""
        return self.supervisor.budget is not None

    async def resize(self, limits: Limits) -> None:
        """Give it other memory and CPUs. The supervisor refuses less memory than is in use."""
        budget = Budget(memory_mb=limits.memory_mb, cpus=limits.cpus)
        steps = [
            partial(self.sandbox.resize, limits),
            partial(self.supervisor.resize, budget, only_if_it_fits=True),
        ]
        # The host's cap must never be the lower, as reaching it costs the whole sandbox.
        for step in steps if limits.memory_mb >= self._binding.memory_mb else reversed(steps):
            await step()
        self._binding = self._binding.model_copy(update=dict(budget))

    async def rebind(self, rebinding: Rebinding) -> None:
        """Give a restored sandbox to another session."""
        self.journal_end = await self.supervisor.rebind(rebinding, self._settings.start_timeout_s)
        self._binding = self._binding.model_copy(update={"session": rebinding.session})

    def copy_timeout_s(self, size: int) -> float:
        """Return how long saving or restoring this many bytes may take."""
        return self._settings.start_timeout_s + size / _SLOWEST_COPY_PER_S / min(self._binding.cpus, 1)

    async def checkpoint(self) -> Checkpoint:
        """Copy the sandbox. No call may be under way, and the link stays down until the next `connect`."""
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
        async with asyncio.timeout(self.copy_timeout_s(self.sandbox.memory_bytes())):
            return await self.sandbox.checkpoint()

    async def destroy(self) -> None:
        """Close the link and remove the sandbox, which goes even if the caller is cancelled meanwhile."""
        try:
            await self.supervisor.close()
        finally:
            try:
                await self.sandbox.destroy()
            finally:
                self.destroyed_at = self.destroyed_at or now().timestamp()

    def destroy_in_background(self) -> None:
        self._background.spawn(self.destroy())

    @contextmanager
    def destroyed_on_error(self) -> Iterator[Self]:
        """Destroy the sandbox if the block raises or is cancelled."""
        try:
            yield self
        except BaseException:
            self.destroy_in_background()
            raise
