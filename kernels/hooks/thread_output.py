"""Attribution of a thread's output to the cell that gave it its work, not to a cell that runs later."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from typing import Any

from ipykernel.zmqshell import ZMQInteractiveShell

from ..stack import with_deep_stack


def _set_thread_parent(shell: ZMQInteractiveShell, request: dict[str, Any], sender: bytes) -> None:
    """Attribute this thread's output to a request, and leave other threads' as it is.

    ipykernel has a method for this only since 7.4. All of version 7 keeps it in these variables.
    """
    shell._parent_header.set(request)
    for publisher in (shell.displayhook, shell.display_pub):
        if variable := getattr(publisher, "_parent_header", None):
            variable.set(request.get("header", {}))
    # ipykernel 7.0 has no default for a thread, so a widget or `input()` would fail in one.
    kernel = shell.kernel
    if not hasattr(kernel, "_shell_context"):
        kernel._shell_parent.set(request)
        kernel._shell_parent_ident.set(sender)
    # Not through sys.stdout, which user code may have replaced.
    kernel.iopub_socket.set_owner(request, is_default=False)


def attribute_to_cells(shell: ZMQInteractiveShell) -> None:
    """Patch threads and thread pools to remember the cell that started or submitted their work."""

    def for_this_cell(work: Callable[..., Any]) -> Callable[..., Any]:
        # Not `get_parent`: in ipykernel 7.0 it raises in a thread that was not started here.
        request = shell._parent_header.get(getattr(shell, "_parent_header_global", {}))
        sender = shell.kernel._shell_parent_ident.get(b"")

        def work_for_cell(*args: Any, **kwargs: Any) -> Any:
            _set_thread_parent(shell, request, sender)
            return work(*args, **kwargs)

        return work_for_cell

    start_thread = threading.Thread.start

    @functools.wraps(start_thread)
    def start(thread: threading.Thread) -> None:
        run = for_this_cell(thread.run)

        def run_once() -> None:
            # The wrapper refers to its thread, and would keep it and its arguments alive.
            vars(thread).pop("run", None)
            with_deep_stack(run)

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
