"""Reports the exception of an asyncio task that outlives its cell, as a thread would its own.

asyncio does so only when the task is collected, which a variable or `Out` prevents.
"""

import asyncio
import sys
import traceback
import weakref
from typing import Any

_watched: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()


def _report_unless_retrieved(task: Any) -> None:
    if task._log_traceback:
        lines = traceback.format_exception(task.exception())
        print(f"Exception in task {task.get_name()}:\n", *lines, sep="", end="", file=sys.stderr)


def watch_unfinished() -> None:
    """Watch the tasks that are still running. Call it as a cell ends, so that reports belong to that cell."""
    for task in asyncio.all_tasks() - {asyncio.current_task(), *_watched}:
        _watched.add(task)
        # A turn later, so that whoever awaits the task has had the exception.
        task.add_done_callback(lambda done: done.get_loop().call_soon(_report_unless_retrieved, done))
