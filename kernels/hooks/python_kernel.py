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

from . import activity, previews, randomness, threads


class Shell(ZMQInteractiveShell):
    def system_piped(self, cmd: str) -> None:
        """`!command`, with no terminal: it starts at once, and one that reads stdin sees its end."""
        command = self.var_expand(cmd, depth=1)
        exit_code = subprocess.call(command, shell=True, executable="/bin/bash", stdin=subprocess.DEVNULL)
        self.user_ns["_exit_code"] = exit_code
        if exit_code and getattr(self, "system_raise_on_error", False):
            raise subprocess.CalledProcessError(exit_code, command)

    system = system_piped

    def ask_exit(self) -> None:
        """`exit()` ends the cell, as it would end a script, and not the kernel under the next cell."""
        raise SystemExit

    @contextmanager
    def _tee(self, channel: str) -> Iterator[None]:
        """IPython would keep a copy of all output for ever, in the session's memory."""
        yield


@contextmanager
def _environment(env: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in env if name in os.environ}
    try:
        os.environ.update(env)
        yield
    finally:
        for name in env:
            os.environ.pop(name, None)
        os.environ.update(before)


class PythonKernel(app.SandboxKernel, IPythonKernel):
    shell_class = Type(Shell)
    _is_interrupt_pending = False

    def start(self) -> None:
        super().start()
        # With any such handler set, every signal wakes the loop, whichever thread receives it.
        self._loop = asyncio.get_event_loop()
        self._loop.add_signal_handler(signal.SIGRTMAX, lambda: None)
        activity.note_own_threads()
        assert self.shell is not None
        threads.attribute_to_cells(self.shell)

    def set_parent(self, ident: Any, parent: Any, channel: str = "shell") -> None:
        """It comes before `busy`, so an interrupt that is pending by now was for an earlier request."""
        if channel == "shell":
            self._is_interrupt_pending = False
        super().set_parent(ident, parent, channel)

    def pre_handler_hook(self) -> None:
        """ipykernel would allow KeyboardInterrupt from here on, where one can end the whole kernel."""
        if self.get_parent("shell")["header"]["msg_type"] != "execute_request":
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def post_handler_hook(self) -> None:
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
                self.take_granted_env()
                with _environment(self.cell_env()):
                    return await super().do_execute(*args, **kwargs)
            finally:
                self.post_handler_hook()
        except (KeyboardInterrupt, asyncio.CancelledError):
            # It came just before or after the user's code.
            self.post_handler_hook()
            error = {"ename": "KeyboardInterrupt", "evalue": "", "traceback": ["KeyboardInterrupt"]}
            self.send_response(self.iopub_socket, "error", error)
            return {"status": "error", "execution_count": self.execution_count, **error}

    @contextmanager
    def _cancel_on_sigint(self, future: asyncio.Future[Any]) -> Iterator[None]:
        """Stops a cell that uses `await`, whether it is waiting or running, and so never yielding."""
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

    def renew(self, env: dict[str, str], *, reseed: bool) -> None:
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
                "type": previews.type_name(type(named[name]))[: app.MAX_PREVIEW_CHARS],
                "preview": previews.preview(named[name])[: app.MAX_PREVIEW_CHARS],
            }
            for name in sorted(named)[: app.MAX_VARIABLES]
        ]


def _make_system_interruptible() -> None:
    """`os.system` ignores an interrupt while it waits, so a loop around it could never be stopped."""
    system = os.system

    def interruptible_system(command: str) -> int:
        status = system(command)
        was_interrupted = os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGINT
        if was_interrupted and threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        return status

    os.system = interruptible_system  # type: ignore[assignment]


def _remember_signatures() -> None:
    """ipykernel inspects the same method anew for every cell."""
    if inspect_parameters := getattr(ipkernel, "_accepts_parameters", None):
        remembered = functools.lru_cache(16)(inspect_parameters)
        vars(ipkernel)["_accepts_parameters"] = lambda method, names: remembered(method, tuple(names))


def _await_installed_packages() -> None:
    """pip installs into the user's folder. Python would ignore that for good if it is not there at start."""
    if not site.ENABLE_USER_SITE or (folder := site.getusersitepackages()) in sys.path:
        return
    shared = (place for place, path in enumerate(sys.path) if path.endswith("-packages"))
    sys.path.insert(next(shared, len(sys.path)), folder)
    sys.path_importer_cache[folder] = machinery.FileFinder(
        folder,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    )


def main() -> None:
    _await_installed_packages()
    _remember_signatures()
    _make_system_interruptible()
    app.launch(PythonKernel)
