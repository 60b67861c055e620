"""Changes a session's limits and metadata: in place if its sandbox can, and else with a new sandbox."""

import asyncio
import logging
from contextlib import suppress

from interpreter.common.clock import now
from interpreter.errors import Conflict, Invalid, RequestError, Unavailable
from interpreter.models import Limits, SessionUpdate
from interpreter.policy.roles import Principal
from interpreter.sandbox.supervisor import Refused
from interpreter.sessions.control.journal_dispatcher import JournalDispatcher
from interpreter.sessions.control.sandbox_controller import SandboxController
from interpreter.sessions.control.save_access import SaveAccess
from interpreter.sessions.copier import Copier
from interpreter.sessions.memory_account import MemoryAccount
from interpreter.sessions.provisioning.connected_sandbox import (
    SANDBOX_FAULTS,
    ConnectedSandbox,
    describe_fault,
)
from interpreter.sessions.provisioning.restore import RestoreSource
from interpreter.sessions.provisioning.sandbox_factory import SandboxFactory, start_faults_as_errors
from interpreter.sessions.provisioning.workspace_copy import copy_workspace
from interpreter.sessions.request_checks import change_limits
from interpreter.sessions.state import losses
from interpreter.sessions.state.context import SessionContext

logger = logging.getLogger(__name__)


class SessionUpdater:
    """Carries out one session's PATCH requests, one at a time. One that is refused changes nothing."""

    def __init__(
        self,
        context: SessionContext,
        controller: SandboxController,
        access: SaveAccess,
        copier: Copier,
        factory: SandboxFactory,
        dispatcher: JournalDispatcher,
        account: MemoryAccount,
    ) -> None:
        self._context, self._record, self._log = context, context.record, context.log
        self._controller, self._access, self._copier = controller, access, copier
        self._factory, self._dispatcher, self._account = factory, dispatcher, account
        self._turn = asyncio.Lock()

    async def update(self, principal: Principal, request: SessionUpdate) -> None:
        """Change the session. It goes on if the client leaves."""
        principal.require_unbound("change its session's limits or metadata")
        await asyncio.shield(self._context.background.spawn(self._update(principal, request)))

    async def _update(self, principal: Principal, request: SessionUpdate) -> None:
        record = self._record
        async with self._turn:
            self._context.require_usable()
            self._log.require_writable()
            before = record.limits
            limits = change_limits(before, request.limits, self._context.settings)
            age_s = (now() - record.created_at).total_seconds()
            if limits.ttl_s is not None and limits.ttl_s <= age_s:
                message = f"limits.ttl_s counts from the session's creation, {age_s:.0f} s ago. Ask for more."
                raise Invalid("invalid_request", message)
            if limits.sandbox_shape != before.sandbox_shape:
                await self._reshape(limits, allow_loss=request.allow_loss)
            await self._account.set_limits(limits, self._controller.reservation)
            record.metadata = record.metadata if request.metadata is None else request.metadata
            record.touch()
            self._log.append_change("updated", limits=limits.model_dump())
            self._log.audit("session_updated", actor=principal.actor, limits=limits)
            await self._log.commit()
            if limits.memory_mb != before.memory_mb and limits.fixed_shape == before.fixed_shape:
                await self._show_memory()

    async def _reshape(self, limits: Limits, *, allow_loss: bool) -> None:
        if (why := self._why_not_in_place(limits)) is None:
            # Cells and commands go on meanwhile. Only a checkpoint must not.
            async with self._access.locked("shared", after_cells=False):
                if (connected := await self._controller.acquire()).can_resize:
                    await self._resize(connected, limits)
                    return
            why = "the session's sandbox is from an earlier release"
        has_variables = bool(self._record.jobs_made or self._record.copy_of)
        if has_variables and not allow_loss:
            message = (
                f"Nothing was changed. These limits need a new sandbox, as {why}. That keeps the files in "
                "the workspace and in volumes, but loses all variables, processes and files in /tmp. To go "
                "ahead, send the request again with allow_loss set to true."
            )
            raise Conflict("would_lose_variables", message)
        async with self._access.locked("exclusive"):
            await self._rebuild(limits)

    def _why_not_in_place(self, limits: Limits) -> str | None:
        if limits.fixed_shape != self._record.limits.fixed_shape:
            return "a running one's disk_mb and pids cannot change"
        if not self._context.capabilities.resizes:
            return f"the {self._context.settings.backend} backend cannot resize a running one"
        return None

    async def _resize(self, connected: ConnectedSandbox, limits: Limits) -> None:
        before, account = self._record.limits, self._account
        await account.set_limits(limits, self._controller.reservation)
        try:
            await connected.resize(limits)
        except SANDBOX_FAULTS as error:
            with suppress(*SANDBOX_FAULTS):
                await connected.resize(before)
            await account.set_limits(before, self._controller.reservation, is_undo=True)
            if isinstance(error, Refused) and error.code == "memory_in_use":
                advice = "Free some first, or restart the kernel."
                raise Conflict(
                    "memory_in_use", f"Nothing was changed: {error.message[:200]}. {advice}"
                ) from None
            message = f"The session's limits could not be changed: {describe_fault(error)}. Try again."
            raise Unavailable("sandbox_unresponsive", message, retry_after_s=5) from None

    async def _show_memory(self) -> None:
        """Restore an idle sandbox from a checkpoint, as only a start sets the total in /proc/meminfo.

        One that is at work keeps the old total until it next wakes. Its limit is the new one all the same.
        """
        controller, connected = self._controller, self._controller.current
        if connected is None or controller.lock.is_held or not self._context.capabilities.resizes:
            return
        try:
            async with controller.lock.hold("exclusive"):
                if not controller.has_connections and await (await controller.acquire()).supervisor.is_idle():
                    with await self._copier.checkpoint() as checkpoint:
                        restored = await self._factory.create(self._record, RestoreSource(checkpoint))
                    if restored.notes:
                        # Only the original can still read a file that has gone from a volume.
                        restored.connected.destroy_in_background()
                    else:
                        await controller.replace(restored)
        except (*SANDBOX_FAULTS, RequestError) as error:
            facts = {"session": self._record.id, "why": describe_fault(error)}
            logger.warning("a session goes on with its old total in /proc/meminfo", extra=facts)

    async def _rebuild(self, limits: Limits) -> None:
        """Copy the workspace into a new sandbox. The old one goes only once that has worked."""
        record, controller = self._record, self._controller
        had_variables = bool(record.jobs_made or record.copy_of)
        await controller.acquire()
        self._account.require_room(limits)
        with start_faults_as_errors(record.id):
            new = await self._factory.create(record.model_copy(update={"limits": limits}), None)
        with new.connected.destroyed_on_error():
            async with self._access.saving() as old:
                left_out = await copy_workspace(old, new.connected, record.limits, limits)
            # Memory that was saved has the old shape, and must never come back.
            await controller.last_save.before_code_runs()
            await self._account.set_limits(limits, controller.reservation)
        await controller.replace(new)
        for note in new.notes:
            self._dispatcher.report_volume_change(note)
        if had_variables or left_out:
            self._dispatcher.announce_sandbox_loss(losses.rebuilt(left_out), "memory_lost")
