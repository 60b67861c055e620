"""The steps by which a session leaves a node of a cluster, and by which it arrives after a node's death."""

import asyncio
import time

from interpreter.common.tasks import first_of
from interpreter.sessions import notes
from interpreter.sessions.closing import SessionCloser
from interpreter.sessions.control.journal_dispatcher import JournalDispatcher
from interpreter.sessions.control.sandbox_controller import SandboxController
from interpreter.sessions.execution.scheduler import JobScheduler
from interpreter.sessions.jobs.active import ActiveJobs
from interpreter.sessions.saver import Saver
from interpreter.sessions.state import losses
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.log import Move
from interpreter.sessions.state.machine import State
from interpreter.sessions.state.notices import RETRIES_AUDIENCE
from interpreter.store.rows import UnreadMessage

_SOCKETS_CLOSE_WITHIN_S, _POLL_S = 2, 0.01
_UNSAVABLE_WAIT_S = 60


class Departure:
    """Moves one session away: `prepare`, and then either `finish` or `call_off`."""

    def __init__(
        self,
        context: SessionContext,
        jobs: ActiveJobs,
        scheduler: JobScheduler,
        controller: SandboxController,
        dispatcher: JournalDispatcher,
        saver: Saver,
        closer: SessionCloser,
    ) -> None:
        self._record, self._state, self._log = context.record, context.state, context.log
        self._jobs, self._scheduler, self._controller = jobs, scheduler, controller
        self._dispatcher, self._saver, self._closer = dispatcher, saver, closer

    async def wait_for_unsavable_jobs(self) -> None:
        """Give the jobs that a move would end some time to finish. The session serves as usual meanwhile."""
        deadline = time.monotonic() + _UNSAVABLE_WAIT_S
        while (jobs := self._scheduler.unsavable()) and (left_s := deadline - time.monotonic()) > 0:
            await first_of(jobs[0].has_ended, within_s=left_s)

    async def prepare(self, move: Move) -> list[UnreadMessage]:
        """Hibernate, in mid-cell if need be. Return what Jupyter's clients have yet to receive."""
        self._log.move = move
        await self._close_notebooks()
        move.refuses_work = True
        self._log.wake_waiters()
        self._scheduler.cancel_unsavable(notes.CANCELLED_BY_MOVE)
        await self._scheduler.suspend()
        await self._controller.wait_for_startup()
        if self._record.state == "running":
            await self._saver.save_for_move()
        if self._record.is_one_shot and not self._jobs.unfinished():
            self._closer.close("finished")
        self._log.save()
        await self._log.commit()
        return [message for clients in self._jobs.relays.clients for message in clients.unread()]

    async def _close_notebooks(self) -> None:
        """Close Jupyter's sockets, and take what their clients send until those have noticed."""
        deadline = time.monotonic() + _SOCKETS_CLOSE_WITHIN_S
        for clients in (all_clients := self._jobs.relays.clients):
            clients.disconnect_all()
        while any(clients.open_sockets for clients in all_clients) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)

    async def call_off(self) -> None:
        """Go on here, after a move that failed."""
        move, self._log.move = self._log.move, None
        if move and move.refuses_work:
            await self._scheduler.stop_following()
            self._scheduler.resume()

    async def finish(self, move: Move) -> None:
        """Stop for good, storing nothing more. The session is another node's now, or no node's."""
        self._log.move = move
        move.refuses_work = move.has_left = True
        self._log.wake_waiters()
        for clients in self._jobs.relays.clients:
            clients.disconnect_all()
        await self._scheduler.stop_following()
        await self._controller.evict()
        # A write that had begun must not bring its rows back.
        await self._log.commit(retry_forever=True)

    def report_dead_node(self) -> None:
        """End what a dead node may have run, and tell of the loss. The session wakes from its last save."""
        record = self._record
        if (node := record.lost_with_node) is None:
            return
        record.lost_with_node = None
        if record.is_ephemeral:
            self._closer.close("shutdown")
            return
        loss = losses.sandbox_lost(record, notes.node_died(node))
        # Even one that was only queued at the last save may have run since.
        for job in reversed(self._jobs.unfinished()):
            job.note(loss.notice.note)
            job.model.state_lost = True
            job.end("killed", "sandbox_lost", None if job.model.started_at else notes.MAY_HAVE_RUN)
        self._dispatcher.announce_sandbox_loss(loss)
        record.pending_notices.add(RETRIES_AUDIENCE, loss.notice)
        if self._state.is_in(State.LOST):
            self._controller.enter_hibernation()
