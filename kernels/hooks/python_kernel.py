"""The Python kernel."""

import asyncio
import functools
import os
import signal
import site
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import machinery
from traceback import walk_stack
from types import FrameType
from typing import Any

from . import app  # isort: skip
from ipykernel import ipkernel
from ipykernel.ipkernel import IPythonKernel
from ipykernel.zmqshell import ZMQInteractiveShell
from traitlets import Type

from . import activity, randomness, thread_output, variable_previews


class Shell(ZMQInteractiveShell):
    """IPython's shell, adapted to a sandbox that has no terminal."""

    def system_piped(self, cmd: str) -> None:
        """Run `!command` with no terminal: it starts at once, and one that reads stdin sees its end."""
        command = self.var_expand(cmd, depth=1)
        exit_code = subprocess.call(command, shell=True, executable="/bin/bash", stdin=subprocess.DEVNULL)
        self.user_ns["_exit_code"] = exit_code
        if exit_code and getattr(self, "system_raise_on_error", False):
            raise subprocess.CalledProcessError(exit_code, command)

    system = system_piped

    def ask_exit(self) -> None:
        """Make `exit()` end the cell, as it would end a script, and not the kernel under the next cell."""
        raise SystemExit

    @contextmanager
    def _tee(self, channel: str) -> Iterator[None]:
        """Keep no copy of the output. IPython would keep it all for ever, in the session's memory."""
        yield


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
    _is_interrupt_pending = False

    def start(self) -> None:
        super().start()
        # With any such handler set, every signal wakes the loop, whichever thread receives it.
        self._loop = asyncio.get_event_loop()
        self._loop.add_signal_handler(signal.SIGRTMAX, lambda: None)
        activity.record_kernel_threads()
        assert self.shell is not None
        thread_output.attribute_to_cells(self.shell)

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
        """Defer interrupts again."""
        if signal.getsignal(signal.SIGINT) != self._defer_interrupt:
            signal.signal(signal.SIGINT, self._defer_interrupt)

    def _defer_interrupt(self, *_: object) -> None:
        self._is_interrupt_pending = True

    async def do_execute(self, *args: Any, **kwargs: Any) -> Any:
        try:
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                if self._is_interrupt_pending:
                    raise KeyboardInterrupt
                self.apply_granted_env()
                with _environment(self.cell_env()):
                    return await super().do_execute(*args, **kwargs)
            finally:
                self.post_handler_hook()
        except (KeyboardInterrupt, asyncio.CancelledError):
            # The interrupt came just before or after the user's code.
            self.post_handler_hook()
            error = {"ename": "KeyboardInterrupt", "evalue": "", "traceback": ["KeyboardInterrupt"]}
            self.send_response(self.iopub_socket, "error", error)
            return {"status": "error", "execution_count": self.execution_count, **error}

    @contextmanager
    def _cancel_on_sigint(self, future: asyncio.Future[Any]) -> Iterator[None]:
        """Make SIGINT stop a cell that uses `await`, whether it is waiting or running without yielding."""
        loop, waiting = future.get_loop(), asyncio.current_task()

        def on_interrupt(_: int, frame: FrameType | None) -> None:
            running = asyncio.current_task(loop)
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
        return {"has_work": activity.has_work(self._loop)}

    def reinitialize(self, env: dict[str, str], *, reseed: bool) -> None:
        os.environ.update(env)
        if reseed:
            randomness.reseed()

    def variables(self) -> list[dict[str, str]]:
        assert self.shell is not None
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


def _make_system_interruptible() -> None:
    """Make `os.system` raise KeyboardInterrupt when its command is interrupted.

    It ignores an interrupt while it waits, so a loop around it could never be stopped.
    """
    system = os.system

    def interruptible_system(command: str) -> int:
        status = system(command)
        was_interrupted = os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGINT
        if was_interrupted and threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        return status

    os.system = interruptible_system  # type: ignore[assignment]


def _cache_signature_checks() -> None:
    """Cache ipykernel's signature check, which inspects the same method anew for every cell."""
    if inspect_parameters := getattr(ipkernel, "_accepts_parameters", None):
        cached = functools.lru_cache(16)(inspect_parameters)
        vars(ipkernel)["_accepts_parameters"] = lambda method, names: cached(method, tuple(names))


def _add_user_site_to_path() -> None:
    """Put the user's site-packages, where pip installs, on `sys.path` even before it exists.

    Python would ignore that folder for good if it is not there at start.
    """
    if not site.ENABLE_USER_SITE or (folder := site.getusersitepackages()) in sys.path:
        return
    site_indexes = (index for index, path in enumerate(sys.path) if path.endswith("-packages"))
    sys.path.insert(next(site_indexes, len(sys.path)), folder)
    sys.path_importer_cache[folder] = machinery.FileFinder(
        folder,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    )


def main() -> None:
    _add_user_site_to_path()
    _cache_signature_checks()
    _make_system_interruptible()
    app.launch(PythonKernel)
