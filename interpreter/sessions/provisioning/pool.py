"""The warm pool: sandboxes that wait, frozen, for their first and only session."""

import asyncio
import logging
import time
from collections import deque

from interpreter.common.tasks import Background
from interpreter.sandbox.contract import Sandbox
from interpreter.sessions.provisioning.connected_sandbox import ConnectedSandbox, describe_fault
from interpreter.sessions.provisioning.pool_size import PoolSize
from interpreter.sessions.provisioning.templates import NO_SESSION, TEMPLATE_FAULTS, Template
from interpreter.settings import Settings

logger = logging.getLogger(__name__)
_PAUSE_AFTER_FAILURE_S = 10
# On a host with no CPU to spare a member would never be ready, and might hold one of Linux's locks.
_LONGEST_STARVED_S = 5
_ACTIVE_FOR_S = 600


class PoolMember:
    """One sandbox of a pool. It is prepared with spare CPU time only, until a session is waiting for it."""

    def __init__(self, template: Template, background: Background) -> None:
        self._template = template
        self._sandbox: Sandbox | None = None
        self._is_wanted = False
        self.preparation = background.spawn(self._prepare())

    def _on_created(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        sandbox.set_kill_on_server_exit(True)
        sandbox.use_spare_cpu_only(not self._is_wanted)
        asyncio.get_running_loop().call_later(_LONGEST_STARVED_S, sandbox.use_spare_cpu_only, False)

    async def _prepare(self) -> ConnectedSandbox | None:
        template = self._template
        try:
            if template.is_ready:
                connected = await template.restore(
                    NO_SESSION, {}, template.profile.limits, on_created=self._on_created
                )
                with connected.destroyed_on_error():
                    if not self._is_wanted:
                        await template.warm_up(connected)
            else:
                async with template.start_preloaded(self._on_created) as connected:
                    pass
        except TEMPLATE_FAULTS as error:
            logger.warning("the pool could not be refilled", extra={"why": describe_fault(error)})
            return None
        except Exception:
            logger.exception("refilling the pool failed unexpectedly")
            return None
        connected.sandbox.use_spare_cpu_only(False)
        if not self._is_wanted:
            connected.sandbox.freeze()
        return connected

    @property
    def ready(self) -> ConnectedSandbox | None:
        """The prepared sandbox, or None while it is being prepared or if that failed."""
        return self.preparation.result() if self.preparation.done() else None

    @property
    def is_broken(self) -> bool:
        return self.preparation.done() and (self.ready is None or self.ready.supervisor.is_lost)

    def memory_bytes(self) -> int:
        return self._sandbox.memory_bytes() if self._sandbox else 0

    async def take(self) -> ConnectedSandbox | None:
        """Wait until the sandbox is prepared, and thaw it. Return None if preparing it failed."""
        self._is_wanted = True
        if self._sandbox and not self.preparation.done():
            self._sandbox.use_spare_cpu_only(False)
        try:
            connected = await asyncio.shield(self.preparation)
        except asyncio.CancelledError:
            self.discard()
            raise
        if connected:
            connected.sandbox.thaw()
        return connected

    def discard(self) -> None:
        if not self.preparation.cancel() and self.ready:
            self.ready.destroy_in_background()


class Pool:
    """The waiting sandboxes of one image and one limits profile."""

    def __init__(
        self, template: Template, size: PoolSize, settings: Settings, background: Background
    ) -> None:
        self.template, self.size = template, size
        self._settings, self._background = settings, background
        self.members: deque[PoolMember] = deque()
        self._retry_at = 0.0
        self._asked_at: dict[str, float] = {}
        """When each project last asked for a member, if that was lately."""
        self._last_taker: str | None = None
        self.used_at, self.uses = time.monotonic(), 0
        """When a session last started from this image and profile, and how many have."""

    @property
    def is_on_demand(self) -> bool:
        """Whether it is kept only while it is used. An evaluation may have an image for each of its tasks."""
        return self.template.image.has_root or self.template.image.project_id is not None

    def note_use(self) -> None:
        self.used_at, self.uses = time.monotonic(), self.uses + 1

    def note_request(self, project_id: str) -> None:
        now = time.monotonic()
        self._asked_at = {key: at for key, at in self._asked_at.items() if now - at < _ACTIVE_FOR_S}
        self._asked_at[project_id] = now
        self.size.note_request()

    def has_member_for(self, project_id: str) -> bool:
        """Whether a project may take a member. The last is left to others if it took the one before."""
        if len(self.members) != 1 or self.size.minimum <= 1:
            return bool(self.members)
        return project_id != self._last_taker or self._asked_at.keys() <= {project_id}

    def pop_for(self, project_id: str) -> PoolMember:
        self._last_taker = project_id
        return self.members.popleft()

    def drop_broken(self) -> None:
        """Remove the members that died or could not be prepared. After the latter, refills pause."""
        for member in [member for member in self.members if member.is_broken]:
            if member.ready is None:
                self._retry_at = time.monotonic() + _PAUSE_AFTER_FAILURE_S
            self.members.remove(member)
            member.discard()

    @property
    def is_refilling(self) -> bool:
        return any(not member.preparation.done() for member in self.members)

    @property
    def wants_member(self) -> bool:
        has_source = self.template.is_ready or not self._settings.use_templates
        is_wanted = self.uses > 1 or not self.is_on_demand
        is_short = len(self.members) < self.size.target
        return has_source and is_wanted and is_short and time.monotonic() >= self._retry_at

    def add(self) -> PoolMember:
        self.members.append(PoolMember(self.template, self._background))
        return self.members[-1]

    def shrink_to(self, size: int) -> None:
        while len(self.members) > size:
            self.members.pop().discard()

    def close(self) -> None:
        self.shrink_to(0)
        self.template.close()
