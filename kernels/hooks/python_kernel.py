"""The Python kernel."""

import asyncio
import functools
import os
import re
import signal
import site
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import machinery
from traceback import walk_stack
from types import FrameType
from typing import Any

from . import ipykernel_patches  # isort: skip
from ipykernel.ipkernel import IPythonKernel
from traitlets import Type

from .. import heap
from . import (
    activity,
    app,
    extracted_data,
    functions,
    randomness,
    script_cells,
    standard_input,
    streams,
    thread_pools,
    variable_previews,
)
from .library_patches import (
    event_loops,
    figures,
    frames,
    process_pools,
    progress_bars,
    spawning,
    system,
    threads,
)
from .shell import Shell

_LINE_END = re.compile(r"\r\n?")
# During a cell, ipykernel puts `raw_input` in its place.
_read_line = input


@contextmanager
def _environment(env: dict[str, str]) -> Iterator[None]:
    """Set environment variables for the duration of the block."""
    before = {name: os.environ[name] for name in env if name in os.environ}
    try:
        os.environ.update(env)
        yield
    finally:
        for name in env:
            os.environ.pop(name, None)
        os.environ.update(before)


class PythonKernel(app.SandboxKernel, IPythonKernel):
    """IPython's kernel, changed so that an interrupt always stops the cell and never the kernel."""

    shell_class = Type(Shell)
    shell: Shell
    _is_interrupt_pending = False

    def start(self) -> None:
        super().start()
        self._loop = asyncio.get_event_loop()
        activity.record_kernel_threads()
        ipykernel_patches.cache_signature_checks()
        ipykernel_patches.drop_exit_advice(when=lambda: self.shell.is_native)
        event_loops.apply(self._loop)
        threads.apply(functools.partial(ipykernel_patches.for_this_cell, self.shell))
        for patch in (figures, frames, process_pools, progress_bars, spawning, system):
            patch.apply()
        # The working folder. Only now, so that no file of the user's can keep the kernel from starting.
        if "" not in sys.path:
            _insert_before_packages("")

    def set_parent(self, ident: Any, parent: Any, channel: str = "shell") -> None:
        """Begin a request, and drop any pending interrupt.

        This comes before `busy`, so an interrupt that is pending by now was for an earlier request.
        """
        if channel == "shell":
            self._is_interrupt_pending = False
        super().set_parent(ident, parent, channel)

    def pre_handler_hook(self) -> None:
        """Allow KeyboardInterrupt, except in an execute request, for which `do_execute` does it.

        ipykernel would allow it from here on, where one can end the whole kernel.
        """
        if self.get_parent("shell")["header"]["msg_type"] != "execute_request":
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def post_handler_hook(self) -> None:
        """Defer interrupts again, and see that ipykernel can flush the streams, which it does next."""
        if signal.getsignal(signal.SIGINT) != self._defer_interrupt:
            signal.signal(signal.SIGINT, self._defer_interrupt)
        streams.repair(self.iopub_socket)

    def _defer_interrupt(self, *_: object) -> None:
        self._is_interrupt_pending = True

    async def do_execute(self, code: str, *args: Any, **kwargs: Any) -> Any:
        request, shell = self.get_parent("shell"), self.shell
        shell.begin_cell(is_native=request["header"].get("cellblock_native", False))
        if stdin_path := standard_input.path_for(request):
            try:
                standard_input.install(stdin_path)
            except OSError as error:
                return self.fail_cell(standard_input.failure(error))
            # IPython's own refuses descriptor 0.
            shell.user_ns.pop("open", None)
        if script_cells.is_asked_for(request):
            return self._run_as_script(code, has_stdin=bool(stdin_path))
        try:
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                if self._is_interrupt_pending:
                    raise KeyboardInterrupt
                self.apply_granted_env()
                with (
                    _environment(self.cell_env()),
                    functions.declared(request, shell.user_ns, shell.user_ns_hidden),
                    extracted_data.added_if_asked(self),
                ):
                    # Python reads all line ends alike. A cell magic would pass them on.
                    reply = await super().do_execute(_LINE_END.sub("\n", code), *args, **kwargs)
                return shell.end_cell(reply)
            finally:
                self.post_handler_hook()
        except (KeyboardInterrupt, asyncio.CancelledError):
            # The interrupt came just before or after the user's code.
            self.post_handler_hook()
            name = "KeyboardInterrupt"
            return self.fail_cell({"ename": name, "evalue": "", "traceback": [name]})

    def _run_as_script(self, code: str, *, has_stdin: bool) -> dict[str, Any]:
        """Run a cell in a process of its own. An interrupt reaches that too, and here it stays deferred."""
        self.apply_granted_env()
        failure = script_cells.run(code)
        if has_stdin:
            standard_input.uninstall()
        reply = {
            "status": "ok",
            "execution_count": self.execution_count,
            "payload": [],
            "user_expressions": {},
        }
        return self.fail_cell(failure) if failure else reply

    @property
    def raw_input(self) -> Callable[..., str]:
        """The cell's `input`: Python's own if a run has stdin, and else ipykernel's, which asks the client.

        A method that called either would show in their tracebacks.
        """
        return _read_line if standard_input.path_for(self.get_parent("shell")) else super().raw_input

    @contextmanager
    def _cancel_on_sigint(self, future: asyncio.Future[Any]) -> Iterator[None]:
        """Make SIGINT stop a cell that uses `await`, whether it is waiting or running without yielding."""
        loop, waiting = future.get_loop(), asyncio.current_task()

        def on_interrupt(_: int, frame: FrameType | None) -> None:
            suspended = event_loops.suspended_tasks
            running = suspended[-1] if suspended else asyncio.current_task(loop)
            # Only there does IPython catch it. Elsewhere, KeyboardInterrupt would end the kernel's loop.
            if running is future and any(f.f_code.co_name == "run_code" for f, _ in walk_stack(frame)):
                raise KeyboardInterrupt
            loop.call_soon_threadsafe(future.cancel)
            if running not in (None, waiting, future) and not future.done():
                raise asyncio.CancelledError

        previous = signal.signal(signal.SIGINT, on_interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)

    def activity(self) -> dict[str, object]:
        if not (has_work := activity.has_work(self._loop)):
            # It is about to be frozen.
            heap.give_back()
        return {"has_work": has_work}

    def reinitialize(self, env: dict[str, str], *, reseed: bool) -> None:
        os.environ.update(env)
        if reseed:
            randomness.reseed()

    def resize(self, changes: dict[str, tuple[str, str]]) -> None:
        env = {name: new for name, (old, new) in changes.items() if os.environ.get(name) == old}
        os.environ.update(env)
        thread_pools.resize(env)

    def variables(self) -> list[dict[str, str]]:
        hidden = self.shell.user_ns_hidden
        named = {
            name: value
            for name, value in self.shell.user_ns.copy().items()
            if type(name) is str and not name.startswith("_") and hidden.get(name, hidden) is not value
        }
        return [
            {
                "name": name[: app.MAX_PREVIEW_CHARS],
                "type": variable_previews.type_name(type(named[name]))[: app.MAX_PREVIEW_CHARS],
                "preview": variable_previews.preview(named[name])[: app.MAX_PREVIEW_CHARS],
            }
            for name in sorted(named)[: app.MAX_VARIABLES]
        ]


def _insert_before_packages(folder: str) -> None:
    """Put a folder on `sys.path`, after the standard library."""
    site_indexes = (index for index, path in enumerate(sys.path) if path.endswith("-packages"))
    sys.path.insert(next(site_indexes, len(sys.path)), folder)


def _add_user_site_to_path() -> None:
    """Put the user's site-packages, where pip installs, on `sys.path` even before it exists.

    Python would ignore that folder for good if it is not there at start.
    """
    if not site.ENABLE_USER_SITE or (folder := site.getusersitepackages()) in sys.path:
        return
    _insert_before_packages(folder)
    sys.path_importer_cache[folder] = machinery.FileFinder(
        folder,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    )


def main() -> None:
    _add_user_site_to_path()
    app.launch(PythonKernel)
