"""The last messages of a cell: the kernel's own, with whatever it failed to send made up and explained."""

from dataclasses import dataclass
from typing import NamedTuple

from interpreter import models
from interpreter.sessions import notes
from interpreter.sessions.jupyter.outbound_messages import compose, error_content, notice, reply_to, status
from interpreter.sessions.messages import Json, Message


class EndedCell(NamedTuple):
    """What Jupyter's clients need to know of an execution that has ended."""

    model: models.Execution
    header: Json
    """The header of its `execute_request`."""
    client: str | None
    """The Jupyter client that sent it, if one did."""
    explanation: str
    has_news: bool
    """Whether the explanation must be shown even after a good run: it tells of a loss or of egress."""


@dataclass
class CellProgress:
    """What the kernel has sent for the running cell. Clients read nothing after the reply and `idle`."""

    was_busy: bool = False
    reply: Message | None = None
    idle: Message | None = None


def final_messages(cell: EndedCell, progress: CellProgress) -> list[tuple[str, Message]]:
    """List the messages that end a cell, each with its channel."""
    model, parent, reply = cell.model, cell.header, progress.reply
    iopub = [] if progress.was_busy else [status("busy", parent)]
    count = {"execution_count": model.execution_count}
    if notes.ABORTED in model.notes:
        reply = reply_to(parent, {"status": "aborted"})
    elif reply is None and model.status == "ok":
        # The kernel's own reply went to a server that has since died.
        reply = reply_to(parent, {"status": "ok", **count, "payload": [], "user_expressions": {}})
    elif reply is None:
        error = error_content(model.cause or model.status, cell.explanation)
        if model.status == "error" and model.error:
            error = model.error.model_dump()
        iopub.append(compose("error", parent, error))
        reply = reply_to(parent, {"status": "error", **count, **error})
    elif (model.cause or model.state_lost or cell.has_news) and not model.silent:
        iopub.append(notice(cell.explanation, parent))
    idle = progress.idle or status("idle", parent)
    return [*(("iopub", message) for message in iopub), ("shell", reply), ("iopub", idle)]
