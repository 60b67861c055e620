"""Attribution of a thread's output to the cell that gave it its work, not to a cell that runs later."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from typing import Any

from ...stack import with_deep_stack
from ..tracebacks import is_ours


def apply(for_this_cell: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Pass all work for threads and thread pools through `for_this_cell`, when it is started or submitted."""
    start_thread = threading.Thread.start

    @functools.wraps(start_thread)
    def start(thread: threading.Thread) -> None:
        run = for_this_cell(thread.run)

        def run_once() -> None:
            # The wrapper refers to its thread, and would keep it and its arguments alive.
            vars(thread).pop("run", None)
            try:
                with_deep_stack(run)
            except BaseException as error:
                # The thread prints this traceback itself, so our frames have to go here.
                while (trace := error.__traceback__) and is_ours(trace.tb_frame.f_code.co_filename):
                    error.__traceback__ = trace.tb_next
                raise

        vars(thread)["run"] = run_once
        start_thread(thread)

    threading.Thread.start = start  # type: ignore[method-assign, assignment]

    def wrap_submission(pool_class: type, name: str) -> None:
        submit = getattr(pool_class, name)

        @functools.wraps(submit)
        def submit_for_cell(pool: object, /, *args: Any, **kwargs: Any) -> Any:
            if args:
                args = (for_this_cell(args[0]), *args[1:])
            return submit(pool, *args, **kwargs)

        setattr(pool_class, name, submit_for_cell)

    wrap_submission(ThreadPoolExecutor, "submit")
    for method in ("apply_async", "_map_async", "imap", "imap_unordered"):
        wrap_submission(ThreadPool, method)
