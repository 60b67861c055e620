"""The one way in which a session gets a sandbox, and room on the host for it."""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager

from interpreter.errors import Invalid, Unavailable
from interpreter.sandbox.contract import HostDiskFull
from interpreter.sessions.provisioning.admission import Admission, Reservation
from interpreter.sessions.provisioning.connected_sandbox import (
    SANDBOX_FAULTS,
    ConnectedSandbox,
    describe_fault,
)
from interpreter.sessions.provisioning.launcher import Launcher
from interpreter.sessions.provisioning.provisioner import Provisioner
from interpreter.sessions.provisioning.restore import NewSandbox, Restorer, RestoreSource
from interpreter.sessions.provisioning.shared_checkpoint import SharedCheckpoint
from interpreter.sessions.state.record import SessionRecord
from interpreter.store.database import disk_full
from interpreter.volumes.mounter import Mounter, MountPlan, Purpose

logger = logging.getLogger(__name__)


@contextmanager
def start_faults_as_errors(session_id: str) -> Iterator[None]:
    """Turn a fault in starting a sandbox into an error for the client."""
    try:
        yield
    except HostDiskFull:
        raise disk_full() from None
    except SANDBOX_FAULTS as error:
        why = describe_fault(error)
        logger.error("a sandbox could not start", extra={"session": session_id, "why": why})
        message = f"A sandbox could not be started: {why}. Try again, or run `cellblock doctor`."
        raise Unavailable("sandbox_start_failed", message, retry_after_s=5) from None


def _require_fit_for_root(plan: MountPlan) -> None:
    """Refuse the mounts through which root in a sandbox would act as root on the host's files."""
    for mount in plan.mounts:
        if mount.name in plan.shared:
            why = "root could read files there that the operator has not opened to all"
        elif mount.access != "read":
            why = "root could leave root's own files on the host. Mount it with read_only"
        else:
            continue
        raise Invalid("not_supported", f"A session with root cannot mount {mount.name!r} so: {why}.")


class SandboxFactory:
    """Makes a session's sandboxes: empty, restored, adopted, or as a throwaway copy."""

    def __init__(
        self,
        admission: Admission,
        launcher: Launcher,
        provisioner: Provisioner,
        restorer: Restorer,
        mounter: Mounter,
    ) -> None:
        self._admission, self._launcher = admission, launcher
        self._provisioner, self._restorer, self._mounter = provisioner, restorer, mounter

    async def reserve_for_wake(self, record: SessionRecord) -> Reservation:
        """Wait for room on the host for a hibernated session."""
        expected_bytes = record.saved.memory_bytes if record.saved else 0
        return await self._admission.admit(record, expected_bytes, is_waking=True)

    def reserve_for_adoption(self, record: SessionRecord) -> Reservation:
        """Count a session that an earlier server admitted, whether or not there is room."""
        return self._admission.reserve(record)

    async def create(self, record: SessionRecord, source: RestoreSource | None) -> NewSandbox:
        """Make a sandbox from a source, or an empty one."""
        is_new = record.state == "starting" and source is None
        return await self._create(record, source, "new" if is_new else "later")

    async def _create(
        self, record: SessionRecord, source: RestoreSource | None, purpose: Purpose
    ) -> NewSandbox:
        plan = await self._mounter.plan(record.project_id, record.id, record.volumes, purpose)
        if record.image.has_root:
            _require_fit_for_root(plan)
        if source is None:
            new = NewSandbox(await self._provisioner.obtain(record, plan.mounts))
        else:
            new = await self._restorer.restore(record, source, plan)
        return new._replace(notes=plan.notes)

    async def adopt(self, record: SessionRecord) -> ConnectedSandbox:
        """Reconnect to the sandbox that a record names, with its journal open at the stored position."""
        assert record.sandbox_id is not None
        return await self._launcher.adopt(record.sandbox_id, record.limits, record.sandbox_identity)

    @asynccontextmanager
    async def throwaway_copy(
        self, record: SessionRecord, checkpoint: SharedCheckpoint
    ) -> AsyncIterator[ConnectedSandbox]:
        """Restore a sandbox that lasts as long as the block. The checkpoint is released once it is up."""
        with ExitStack() as cleanup:
            with checkpoint, start_faults_as_errors(record.id):
                reservation = await self._admission.admit(record, checkpoint.memory_bytes, is_copy=True)
                cleanup.callback(reservation.release)
                copy = (await self._create(record, RestoreSource(checkpoint), "dry_run")).connected
                cleanup.callback(copy.destroy_in_background)
                copy.sandbox.set_kill_on_server_exit(True)
                copy.supervisor.open_journal(copy.journal_end)
            reservation.track(copy.sandbox)
            yield copy
