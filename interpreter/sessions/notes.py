"""The notes in a job's result, for each stop and loss: what happened, what survived, and what to do next."""

import signal
from collections.abc import Sequence
from datetime import datetime

from interpreter.common import limits
from interpreter.common.limits import MIB
from interpreter.kernels.link.records import MAX_MESSAGE
from interpreter.models import Approval
from interpreter.sandbox.journal import Overrun, StopReason

STATE_KEPT = "Variables and files are intact."
KERNEL_RESTARTED = (
    "The kernel was restarted, so all variables and imports are gone. Files are intact. "
    "Run your set-up code again before going on."
)
_GOES_ON = "The session goes on"
SANDBOX_REPLACED = (
    f"{_GOES_ON} in a new, empty sandbox: all variables and files are gone. "
    "Upload your files and run your set-up code again."
)
FORCED = "It did not respond to the interrupt, and was killed."
CANCELLED = "Cancelled before it started. Nothing was run."
ABORTED = "Not run, because an earlier cell from the same notebook failed."
RESTARTED_BY_ANOTHER = f"Another client asked for a restart. {KERNEL_RESTARTED}"
NOT_STORED = "The server could not store this request. Nothing was run."
FILES_INCOMPLETE = (
    "The workspace has too many files, or too many changed, for the list of changes to be complete."
)
EXPIRED = "Its code and output have been dropped, as the session's log reached its quota."
LOG_GAP = "Some earlier output is missing, as the session's log reached its quota."
MALFORMED_OUTPUT = "An output was dropped because it was not a valid Jupyter message."
DRY_RUN = "This was a dry run, on a copy that is now gone. The session's variables and files are unchanged."
DRY_RUN_LOST = "The server restarted while it ran."
CANCELLED_BY_SHUTDOWN = "The server shut down. Send it again."
ROLLED_BACK = "Rolled back: variables and files are as they were before this cell."
DRY_RUN_VOLUMES = "What it wrote in {} went to the copy too, and no volume has changed."
VOLUMES_NOT_ROLLED_BACK = "A rollback does not undo changes to a volume: what the cell did in {} stands."
FILES_ONLY = "The session was hibernated on a backend that saves files only."
SAVE_UNUSABLE = "The session could not go on from its last save."
NO_PREVIEW = "There is no dry run, as this backend cannot copy a session's memory."
MORE_EGRESS = "More outbound requests were refused or failed. The audit log has them."
SERVER_FAULT = (
    "The server met an unexpected fault, and could not see this through. Its operator's log has the cause."
)
LEAVES_OUT = "This result leaves out"
NO_INPUT = "No one can answer input() here. Put the value in the code, or send it with allow_input set."


def stopped(reason: StopReason, timeout_s: float, max_output_mb: int) -> str:
    return {
        "timeout": f"Stopped at its time limit of {timeout_s:g} s. Do less at a time, or raise timeout_s.",
        "interrupt": "Interrupted on request.",
        "cancel": "Cancelled while it was running.",
        "restart": "Interrupted because the kernel was restarted or removed.",
        "output_limit": f"Stopped for over {max_output_mb} MB of output. Print less, or write to a file.",
    }[reason]


TOO_MANY_FUNCTION_CALLS = (
    f"Stopped after {limits.MAX_FUNCTION_CALLS:,} function calls. Do more in each call, or use several cells."
)
# The code gets these three as errors, after the function's name.
TOO_MANY_PENDING_ARGUMENTS = (
    f"the calls that wait would have over {limits.MAX_PENDING_ARGUMENT_BYTES // limits.MIB} MiB of "
    "arguments. Make fewer at a time."
)
UNDECLARED_FUNCTION = "the call is malformed, or no such function was sent with this cell."
FUNCTION_CALL_STOPPED = "its cell is being stopped."


def function_timed_out(name: str, timeout_s: float) -> str:
    return f"Stopped, as {name}() got no answer in {timeout_s:g} s. Raise function_timeout_s if need be."


def out_of_memory(overrun: Overrun, victim: str | None = None) -> str:
    return (
        f"Out of memory: use peaked at {overrun.used_mb} MB against a limit of {overrun.limit_mb} MB, so "
        f"{victim or f'the process {overrun.process!r}'} was killed. Work on less data at a time, or "
        "give the session a larger memory_mb."
    )


def kernel_exited(exit_code: int) -> str:
    if exit_code >= 0:
        return f"The kernel exited with code {exit_code}."
    names = {number.value: number.name for number in signal.Signals}
    return f"The kernel was ended by signal {-exit_code} ({names.get(-exit_code, 'unnamed')})."


def lost_by_another(cause: str | None) -> str:
    return f"Another client's cell ended the kernel{f' ({cause})' if cause else ''}. {KERNEL_RESTARTED}"


def kernel_start_failed(detail: str) -> str:
    return f"The kernel could not start, so nothing was run. Files are intact. {detail}"


def sandbox_lost(why: str, consequence: str = SANDBOX_REPLACED) -> str:
    return f"The sandbox was lost: {why}. {consequence}"


def _save(saved_at: datetime, now: datetime) -> str:
    age_s = max((now - saved_at).total_seconds(), 0)
    unit, unit_s = ("h", 3600) if age_s >= 7200 else ("min", 60) if age_s >= 120 else ("s", 1)
    return f"save of {saved_at:%Y-%m-%d %H:%M:%S} UTC, {age_s / unit_s:.0f} {unit} earlier"


def goes_on_with_memory(saved_at: datetime, now: datetime, *, has_changed: bool) -> str:
    since = "Uploads and background work since then are gone." if has_changed else "No cell has run since."
    return (
        f"{_GOES_ON} from its {_save(saved_at, now)}. "
        f"Variables, processes and files are as they were then. {since}"
    )


def goes_on_with_files(saved_at: datetime, now: datetime, left_out: int, *, has_changed: bool) -> str:
    lacking = f", but for {left_out:,} that could not be saved" if left_out else ""
    since = " Any later changes to them are gone." if has_changed else ""
    return (
        f"{_GOES_ON} from its {_save(saved_at, now)}. The workspace's files are back{lacking}.{since} "
        "All variables, processes and files outside the workspace are gone. Run your set-up code again."
    )


def rebuilt(left_out: int) -> str:
    lacking = f", but for {left_out:,} that could not be copied" if left_out else ""
    return (
        f"The session got a new sandbox for its new limits. The workspace's files were kept{lacking}. "
        "All variables, processes and files outside the workspace and volumes are gone. "
        "Run your set-up code again."
    )


def memory_not_restored(why: str) -> str:
    return f"The saved memory could not be restored: {why}."


def nothing_restored(cause: str, why_not_files: str) -> str:
    return (
        f"{cause} The saved files could not all be restored ({why_not_files}). All variables are gone, "
        "and files may be missing or cut short. Upload them and set up again."
    )


def not_rolled_back(why: str) -> str:
    return f"It could NOT be rolled back ({why.rstrip('.')}), so what it did before it failed stands."


def session_stayed_busy(timeout_s: float) -> str:
    return (
        f"Nothing was run. It needs the session to itself for a moment, and other cells, commands or "
        f"transfers kept it busy for {timeout_s:g} s. Wait for those or cancel them, then try again."
    )


def without_consequences(note: str) -> str:
    """Strip from a note what became of the sandbox, for a cell whose sandbox is thrown away."""
    for consequence in (STATE_KEPT, KERNEL_RESTARTED):
        note = note.removesuffix(consequence)
    return note.partition(_GOES_ON)[0].strip()


def between_runs(note: str) -> str:
    """Word a note for a result that comes after the loss."""
    return f"Since the last result: {note[0].lower()}{note[1:]}"


def too_large(size: int) -> str:
    return (
        f"An output of {size / MIB:.1f} MB was dropped: one output may have {MAX_MESSAGE // MIB} MB. "
        "Write it to a file instead."
    )


def discarded(size: int) -> str:
    return f"{size:,} bytes of output past the limit were discarded."


def _amount(chars: int, outputs: int) -> str:
    what = [f"{chars:,} characters"] * bool(chars) + [f"{outputs:,} rich outputs or updates"] * bool(outputs)
    return " and ".join(what)


def left_out(chars: int, outputs: int) -> str:
    return f"{LEAVES_OUT} {_amount(chars, outputs)}, which are in the session's event log."


def background_left_out(chars: int, outputs: int) -> str:
    return f"Of the background output, {_amount(chars, outputs)} are left out."


def shell_command_failed(exit_code: int) -> str:
    return f"A shell command in this cell ended with exit code {exit_code}."


def rejected(reason: str) -> str:
    return f"Rejected by policy: {reason}. Nothing was run."


def awaiting_approval(approval: Approval) -> str:
    what = f" of {approval.request[:200]}" if approval.request else ""
    return (
        f"Waiting for an approval{what} until {approval.expires_at:%Y-%m-%d %H:%M:%S} UTC: {approval.reason}."
    )


def not_approved(approval: Approval) -> str:
    if approval.status == "rejected":
        return "an approver rejected it" + (f", saying {approval.comment!r}" if approval.comment else "")
    return f"no approver answered in {(approval.expires_at - approval.created_at).total_seconds():.0f} s"


def session_closed(reason: str) -> str:
    return f"The session was closed ({reason}) before this ended. Its variables and files are gone."


def unchecked(
    status: str, timeout_s: float, files_complete: bool, *, has_volumes: bool, functions: Sequence[str]
) -> list[str]:
    """List what a dry run that ended with this status has not looked at."""
    stop = f"its {timeout_s:g} s were over" if status == "timeout" else "it failed"
    return [
        *[f"What the code would go on to do. The dry run ended when {stop}."] * (status != "ok"),
        *["Some files in the workspace. More may change than are listed."] * (not files_complete),
        *[f"Calls of the sender's functions, which a dry run does not make: {', '.join(functions)}."]
        * bool(functions),
        "Files outside the workspace, as in /tmp.",
        *["Files in volumes. The code may change or delete those, for every session."] * has_volumes,
        "In the workspace: .local and __pycache__, empty folders, and permissions.",
        "Variables, and what threads and processes do in the background.",
        "The network, which the copy lacks. Code can tell that it is in a dry run, and act otherwise.",
    ]


CANCELLED_BY_MOVE = (
    "The session had to move to another node, which a dry run or a rollback cannot. Send it again."
)
MAY_HAVE_RUN = "Its node died, and may have run it before that. It is not run again."


def node_died(name: str) -> str:
    return f"its node, {name}, died or was cut off"
