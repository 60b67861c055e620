"""Exports a session's history as a notebook, a cell at a time."""

from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import datetime

from pydantic_core import to_json

from interpreter import models
from interpreter.common import limits
from interpreter.errors import NotFound
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.messages import Json
from interpreter.sessions.session import Session


def _as_cell(execution: models.Execution, language: str) -> Json:
    source, outputs = execution.code.removeprefix("\ufeff"), execution.outputs
    if (language, execution.language) == ("python", "bash"):
        source = f"%%bash\n{source}"
    if execution.notes:
        notes = "".join(f"[{note}]\n" for note in execution.notes)
        outputs = [*outputs, {"output_type": "stream", "name": "stderr", "text": notes}]
    return {
        "id": execution.id,
        "cell_type": "code",
        "metadata": {"cellblock": execution.model_dump(include={"language", "kernel_id", "status"})},
        "source": source,
        "execution_count": execution.execution_count,
        "outputs": outputs,
    }


async def _ids_in_order_run(session: Session, kernel_id: str | None) -> list[str]:
    """List the cells that left a trace, by their start. Others overtake a cell that awaits approval."""
    starts: dict[str, datetime] = {}
    cursor: str | None = "0"
    while cursor is not None:
        executions, cursor = await session.history.page(Execution, int(cursor), limits.MAX_PAGE_ITEMS)
        for execution in executions:
            left_no_trace = execution.silent or execution.dry_run or execution.rolled_back
            if execution.started_at and not left_no_trace and kernel_id in (None, execution.kernel_id):
                starts[execution.id] = execution.started_at
    return sorted(starts, key=starts.__getitem__)


async def as_notebook(session: Session, kernel_id: str | None, kernelspec: str) -> AsyncIterator[bytes]:
    """Yield a notebook of one kernel's cells, or of all. `kernelspec` is the kernel's name in Jupyter."""
    record = session.record
    spec = record.image.kernelspecs[record.kernels[kernel_id or record.id]]
    metadata = {
        "kernelspec": {"name": kernelspec, "display_name": spec.display_name, "language": spec.language},
        "language_info": {"name": spec.language},
    }
    yield b'{"nbformat": 4, "nbformat_minor": 5, "metadata": %b, "cells": [' % to_json(metadata)
    separator = b"\n"
    for execution_id in await _ids_in_order_run(session, kernel_id):
        # Retention may have removed it meanwhile.
        with suppress(NotFound):
            execution = await session.history.find(Execution, execution_id)
            yield separator + to_json(_as_cell(execution.view(), spec.language), indent=1)
            separator = b",\n"
    yield b"\n]}\n"
