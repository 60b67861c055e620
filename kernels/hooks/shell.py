"""IPython's shell, adapted to a sandbox. Cells from the native API end more like scripts."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ipykernel.displayhook import ZMQShellDisplayHook
from ipykernel.zmqshell import ZMQDisplayPublisher, ZMQInteractiveShell
from IPython.core.autocall import ZMQExitAutocall
from traitlets import Type

from . import background_tasks, shell_commands, streams, tracebacks

# As the last command of its line, whose exit code is then pip's.
_PIP_INSTALL = re.compile(r"\bpip[\d.]*\s+(-\S+\s+)*install\b(>&|[^;&|])*$")


class InstallError(Exception):
    """pip failed."""


class _Exit(ZMQExitAutocall):
    """`exit` and `quit`, which end the cell as they would a script, and not the kernel under the next one."""

    def __call__(self, code: object = None, keep_kernel: bool = False) -> None:  # type: ignore[override]
        __tracebackhide__ = True
        raise SystemExit if code is None else SystemExit(code)


class _DisplayHook(ZMQShellDisplayHook):
    def finish_displayhook(self) -> None:
        streams.repair(self.pub_socket)
        super().finish_displayhook()


class _DisplayPublisher(ZMQDisplayPublisher):
    def _flush_streams(self) -> None:
        streams.repair(self.pub_socket)


def _is_clean_exit(error: BaseException | None) -> bool:
    return isinstance(error, SystemExit) and (
        error.code is None or (isinstance(error.code, int) and not error.code)
    )


class Shell(ZMQInteractiveShell):
    """The shell of the Python kernel."""

    displayhook_class = Type(_DisplayHook)
    display_pub_class = Type(_DisplayPublisher)

    is_native = False
    """Whether the cell came from any client but a Jupyter one."""
    _failed_exit_code = 0

    def _exiter_default(self) -> _Exit:
        return _Exit(self)

    def init_builtins(self) -> None:
        """Give `exit` and `quit` to scripts and modules too. IPython hides them there."""
        super().init_builtins()
        self.builtin_trap.auto_builtins.update(exit=self.exiter, quit=self.exiter)

    def ask_exit(self) -> None:
        raise SystemExit

    def begin_cell(self, *, is_native: bool) -> None:
        self.is_native, self._failed_exit_code = is_native, 0
        streams.repair(self.kernel.iopub_socket)

    def end_cell(self, reply: dict[str, Any]) -> dict[str, Any]:
        """Return a cell's reply. A native one counts a clean exit as ok, and tells of a failed command."""
        if not self.is_native:
            return reply
        background_tasks.watch_unfinished()
        result = self.last_execution_result
        if reply["status"] != "ok" and result and _is_clean_exit(result.error_in_exec):
            reply = {"status": "ok", "execution_count": reply["execution_count"], "payload": reply["payload"]}
        return {**reply, "cellblock_failed_exit_code": self._failed_exit_code}

    def system_piped(self, cmd: str) -> None:
        """Run `!command` with no terminal: it starts at once, and one that reads stdin sees its end."""
        command = self.var_expand(cmd, depth=1)
        exit_code = self.user_ns["_exit_code"] = shell_commands.run(command)
        if exit_code and getattr(self, "system_raise_on_error", False):
            raise subprocess.CalledProcessError(exit_code, command)
        if exit_code and self.is_native and _PIP_INSTALL.search(command):
            # Shown, which fails the cell, but not raised: the rest of the cell may not need the package.
            error = InstallError(f"pip install failed with exit code {exit_code}. The cell went on.")
            self._showtraceback(InstallError, error, [f"InstallError: {error}"])
        elif exit_code:
            self._failed_exit_code = exit_code

    system = system_piped

    def showtraceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        streams.repair(self.kernel.iopub_socket)
        try:
            kind, error, _ = self._get_exc_info(exc_tuple)
        except ValueError:
            error = None
        if self.is_native and isinstance(error, SystemExit):
            if not _is_clean_exit(error):
                self._showtraceback(kind, error, [f"SystemExit: {error.code}"])
        elif error and tracebacks.is_too_slow_for_ipython(error, self.compile):
            self._showtraceback(kind, error, tracebacks.plain(error, self.compile))
        else:
            super().showtraceback(exc_tuple, *args, **kwargs)

    def _format_exception_for_storage(self, exception: BaseException, *_: Any, **__: Any) -> dict[str, Any]:
        """Give the history the traceback that was shown. IPython would format it all over again."""
        shown = self._last_traceback or []
        return {"ename": type(exception).__name__, "evalue": str(exception), "traceback": shown}

    @contextmanager
    def _tee(self, channel: str) -> Iterator[None]:
        """Keep no copy of the output. IPython would keep it all for ever, in the session's memory."""
        yield


# Code tells a notebook from a terminal by these names.
Shell.__module__ = ZMQInteractiveShell.__module__
Shell.__name__ = Shell.__qualname__ = ZMQInteractiveShell.__name__
