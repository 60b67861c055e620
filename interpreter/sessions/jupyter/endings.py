"""The last messages of a cell: what the kernel said, completed and explained wherever it fell short."""

from dataclasses import dataclass

from interpreter.sessions import notes
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jupyter.letters import compose, failure, notice, reply_to, status
from interpreter.sessions.messages import Message


@dataclass
class Progress:
    """The reply and `idle` are held until the cell has ended, since clients read nothing after them."""

    was_busy: bool = False
    reply: Message | None = None
    idle: Message | None = None


def last_messages(cell: Execution, progress: Progress) -> list[tuple[str, Message]]:
    """Each with its channel."""
    model, parent, reply = cell.model, cell.header, progress.reply
    told = [] if progress.was_busy else [status("busy", parent)]
    count = {"execution_count": model.execution_count}
    if notes.ABORTED in model.notes:
        reply = reply_to(parent, {"status": "aborted"})
    elif reply is None and model.status == "ok":
        # A server that has since died had the kernel's own.
        reply = reply_to(parent, {"status": "ok", **count, "payload": [], "user_expressions": {}})
    elif reply is None:
        error = failure(model.cause or model.status, cell.explanation)
        if model.status == "error" and model.error:
            error = model.error.model_dump()
        told.append(compose("error", parent, error))
        reply = reply_to(parent, {"status": "error", **count, **error})
    elif (model.cause or model.state_lost or cell.egress_notes) and not model.silent:
        told.append(notice(cell.explanation, parent))
    idle = progress.idle or status("idle", parent)
    return [*(("iopub", message) for message in told), ("shell", reply), ("iopub", idle)]
