"""Sandboxes that wait, frozen, for their first and only session."""

import asyncio
import logging
import time
from collections import deque

from interpreter.common.tasks import Background
from interpreter.sandbox.contract import Sandbox
from interpreter.sessions.attachment import Attachment, Launcher, reason
from interpreter.sessions.stock.templates import NOBODY, TEMPLATE_FAULTS, Template
from interpreter.settings import Settings

logger = logging.getLogger(__name__)
_PAUSE_AFTER_FAILURE_S = 10
# On a host with no CPU to spare it would never be ready, and might sit on one of the kernel's locks.
_LONGEST_STARVED_S = 5


class Member:
    """It is prepared with CPU time that nothing else wants, until a session is waiting for it."""

    def __init__(self, template: Template, launcher: Launcher, background: Background) -> None:
        self._template, self._launcher = template, launcher
        self._sandbox: Sandbox | None = None
        self._is_wanted = False
        self.preparation = background.spawn(self._prepare())

    def _watch(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        sandbox.end_with_server(True)
        sandbox.use_spare_cpu_only(not self._is_wanted)
        asyncio.get_running_loop().call_later(_LONGEST_STARVED_S, sandbox.use_spare_cpu_only, False)

    async def _prepare(self) -> Attachment | None:
        template = self._template
        try:
            if template.is_ready:
                with self._launcher.on_trial(await template.restored(NOBODY, {}, self._watch)) as attachment:
                    if not self._is_wanted:
                        await template.rehearse(attachment)
            else:
                async with template.preloaded(self._watch) as attachment:
                    pass
        except TEMPLATE_FAULTS as error:
            logger.warning("the pool could not be refilled", extra={"why": reason(error)})
            return None
        attachment.sandbox.use_spare_cpu_only(False)
        if not self._is_wanted:
            attachment.freeze()
        return attachment

    @property
    def ready(self) -> Attachment | None:
        return self.preparation.result() if self.preparation.done() else None

    @property
    def is_spoilt(self) -> bool:
        return self.preparation.done() and (self.ready is None or self.ready.supervisor.is_lost)

    def memory_bytes(self) -> int:
        return self._sandbox.memory_bytes() if self._sandbox else 0

    async def take(self) -> Attachment | None:
        self._is_wanted = True
        if self._sandbox and not self.preparation.done():
            self._sandbox.use_spare_cpu_only(False)
        try:
            attachment = await asyncio.shield(self.preparation)
        except asyncio.CancelledError:
            self.dismiss()
            raise
        if attachment:
            attachment.thaw()
        return attachment

    def dismiss(self) -> None:
        if not self.preparation.cancel() and self.ready:
            self._launcher.dismiss(self.ready)


class Pool:
    """Of one template."""

    def __init__(
        self, template: Template, settings: Settings, launcher: Launcher, background: Background
    ) -> None:
        self.template = template
        self._settings, self._launcher, self._background = settings, launcher, background
        self.members: deque[Member] = deque()
        self._retry_at = 0.0

    def weed(self) -> None:
        for member in [member for member in self.members if member.is_spoilt]:
            if member.ready is None:
                self._retry_at = time.monotonic() + _PAUSE_AFTER_FAILURE_S
            self.members.remove(member)
            member.dismiss()

    @property
    def is_refilling(self) -> bool:
        return any(not member.preparation.done() for member in self.members)

    @property
    def wants_member(self) -> bool:
        has_source = self.template.is_ready or not self._settings.use_templates
        return (
            has_source and len(self.members) < self._settings.pool_size and time.monotonic() >= self._retry_at
        )

    def add(self) -> Member:
        self.members.append(Member(self.template, self._launcher, self._background))
        return self.members[-1]

    def close(self) -> None:
        while self.members:
            self.members.pop().dismiss()
        self.template.close()
