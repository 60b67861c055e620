"""Sees to a running cell's function calls: has them checked, sends their replies, and parks the cell."""

from contextlib import suppress

from interpreter.common.tasks import first_of
from interpreter.sandbox.supervisor import EmptyReply, Refused, Supervisor
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.function_calls import FunctionCalls

# Most answers come sooner, and so cost no second delivery of the cell.
_PARK_AFTER_S = 0.5


async def serve_calls(
    cell: Execution, calls: FunctionCalls, supervisor: Supervisor, backstop_s: float
) -> None:
    """Return when the cell is over, is to be stopped, is parked, or has run for `backstop_s` with no call."""
    wake_ups = (calls.changed, cell.should_stop, cell.has_stopped)
    while True:
        calls.changed.clear()
        await calls.check_new()
        if cell.should_stop.is_set() or cell.has_stopped.is_set():
            return
        cell.update_status()
        await _send_replies(cell, calls, supervisor)
        if not calls.waits_for_caller:
            await first_of(*wake_ups, within_s=backstop_s)
            if not any(event.is_set() for event in wake_ups):
                return
        elif calls.wait_left_s <= 0:
            calls.time_out()
        else:
            await first_of(
                *wake_ups,
                within_s=min(calls.wait_left_s, _PARK_AFTER_S) if _may_park(cell) else calls.wait_left_s,
            )
            if _may_park(cell) and not any(event.is_set() for event in wake_ups):
                cell.is_parked.set()
                return


async def _send_replies(cell: Execution, calls: FunctionCalls, supervisor: Supervisor) -> None:
    unsent = calls.unsent
    # Callers see new calls the sooner, and no code gets a reply before its audit record is stored.
    if unsent or calls.waits_for_caller:
        await cell.context.log.commit(retry_forever=True)
    for number, reply in calls.replies(unsent):
        # The cell may have ended just now, which the journal will tell.
        with suppress(Refused):
            await supervisor.call(
                "answer_function", {"job": cell.id, "number": number}, EmptyReply, parts=[reply]
            )


def _may_park(cell: Execution) -> bool:
    """Whether the cell could go on after its session has hibernated."""
    context, model = cell.context, cell.model
    is_savable = context.capabilities.saves_memory and not context.record.is_ephemeral
    return is_savable and not model.rollback_on_error and model.status == "waiting_for_function"


async def wait_while_parked(cell: Execution, calls: FunctionCalls) -> None:
    """Wait, with no need of the sandbox, until there is something to do for the cell."""
    try:
        while calls.waits_for_caller and _may_park(cell) and not cell.should_stop.is_set():
            if calls.wait_left_s <= 0:
                calls.time_out()
            calls.changed.clear()
            cell.is_parked.set()
            await first_of(calls.changed, cell.should_stop, cell.has_stopped, within_s=calls.wait_left_s)
    finally:
        cell.is_parked.clear()
