"""The Bash kernel: one long-lived shell, whose output goes straight to the supervisor's pipes."""

import ctypes
import os
import shlex
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from . import app, standard_input

# Each variable's name, attributes and value, separated by NULs.
_LIST_VARIABLES = (
    "for __name in $(compgen -v); do declare -n __value=$__name; "
    """printf '%s\\0%s\\0%.200s\\0' "$__name" "${__value@a}" "${__value[*]-}"; unset -n __value; done"""
)
_BUILTIN_VARIABLE_PREFIXES = ("_", "BASH", "PIPESTATUS", "OLDPWD", "FUNCNAME")


def _memfd_create(name: bytes) -> int:
    """Create an in-memory file and return its descriptor. Conda's Pythons lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None).memfd_create(name, 0)
    os.set_inheritable(descriptor, False)
    return descriptor


def _exports(env: dict[str, str]) -> str:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in env.items())


class Bash:
    """An interactive bash process, since only that kind abandons a command on an interrupt and lives on.

    Its own stdin carries our commands. Its own stderr, where prompts go, is a terminal: with none, it would
    complain whenever a signal ends a process, as in `yes | head`.
    """

    def __init__(self) -> None:
        reading, writing = os.pipe()
        self._statuses = os.fdopen(reading)
        self._code = _memfd_create(b"cell")
        self._serial = 0
        stderr = os.dup(2)
        self._redirections = f"</dev/null 2>&{stderr} {stderr}>&- {writing}>&-"
        self._unread_end, terminal = os.openpty()
        # Nothing reads the prompts, so once the terminal is full they must be dropped.
        os.set_blocking(terminal, False)
        self._process = subprocess.Popen(
            ["/bin/bash", "--norc", "--noprofile", "--noediting", "+H", "+o", "history", "-i"],
            stdin=subprocess.PIPE,
            stderr=terminal,
            pass_fds=(writing, stderr),
            bufsize=0,
        )
        self.pid = self._process.pid
        for descriptor in (writing, stderr, terminal):
            os.close(descriptor)
        threading.Thread(target=self._exit_with_shell, daemon=True).start()
        # `set -e` ends with its cell, or any later failure would cost the shell and its variables.
        report = f"""builtin echo "$__serial $?" >&{writing}; builtin set +e"""
        self._send_line(f"unset HISTFILE; readonly PROMPT_COMMAND='{report}'")

    def _exit_with_shell(self) -> None:
        """Exit the kernel when the shell exits, with the same code: the shell is the kernel's state."""
        exit_code = self._process.wait()
        os._exit(exit_code if exit_code >= 0 else 128 - exit_code)

    def _send_line(self, line: str) -> int:
        """Send a line to the shell, wait for its next prompt, and return the line's exit status."""
        assert self._process.stdin is not None
        self._serial += 1
        self._process.stdin.write(f"__serial={self._serial}; {line}\n".encode())
        # An interrupt at the prompt repeats the last report.
        for report in self._statuses:
            serial, _, status = report.partition(" ")
            if serial == str(self._serial):
                return int(status)
        threading.Event().wait()
        raise AssertionError("the kernel exits with its shell")

    def run(self, code: str, stdin: int | None = None) -> int:
        """Run a cell's code in the shell and return its exit status. `stdin` is a descriptor of ours."""
        os.ftruncate(self._code, 0)
        os.pwrite(self._code, code.encode(), 0)
        ours = f"/proc/{os.getpid()}/fd"
        redirections = self._redirections + ("" if stdin is None else f" <{ours}/{stdin}")
        return self._send_line(f"""builtin eval "$(<{ours}/{self._code})" {redirections}""")

    @contextmanager
    def environment(self, env: dict[str, str]) -> Iterator[None]:
        """Export `env` for the duration of the block, then restore the earlier values."""
        if names := " ".join(env):
            self.run(f"__before=$(declare -p {names} 2>/dev/null)\n{_exports(env)}")
        yield
        if names:
            self.run(f'unset {names}; eval "$__before"')

    def variables(self) -> dict[str, tuple[str, str]]:
        """Return each shell variable's attribute flags and the start of its value, by name."""
        with os.fdopen(_memfd_create(b"variables"), "rb") as listing:
            self.run(f"(set +ux; {_LIST_VARIABLES}) 2>/dev/null >/proc/{os.getpid()}/fd/{listing.fileno()}")
            fields = listing.read().decode(errors="replace").split("\0")
        return {name: (flags, value) for name, flags, value in zip(*[iter(fields)] * 3, strict=False)}


class BashKernel(app.SandboxKernel):
    """A Jupyter kernel that runs every cell in the same shell."""

    implementation = "cellblock-bash"
    implementation_version = "1"
    banner = "Bash"
    language_info = {"name": "bash", "mimetype": "text/x-sh", "file_extension": ".sh"}  # noqa: RUF012

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._bash = Bash()
        self._shell_lock = threading.Lock()
        self._initial_names = set(self._bash.variables())

    def pre_handler_hook(self) -> None:
        """Leave SIGINT ignored: the shell gets it too, and this process only waits for the outcome."""

    def post_handler_hook(self) -> None:
        """Leave the SIGINT handler as it is. See `pre_handler_hook`."""

    async def do_execute(self, code: str, silent: bool, *_: Any, **__: Any) -> dict[str, Any]:
        self.apply_granted_env()
        with self._shell_lock, ExitStack() as stack:
            path = standard_input.path_for(self.get_parent("shell"))
            try:
                stdin = stack.enter_context(standard_input.opened(path)) if path else None
            except OSError as failure:
                return self.fail_cell(standard_input.failure(failure))
            stack.enter_context(self._bash.environment(self.cell_env()))
            status = self._bash.run(code.replace("\r\n", "\n"), stdin)
        reply = {"execution_count": self.execution_count, "payload": [], "user_expressions": {}}
        if status == 0:
            return {**reply, "status": "ok"}
        error = {"ename": "ExitStatus", "evalue": str(status), "traceback": [f"Exit status {status}"]}
        if not silent:
            self.send_response(self.iopub_socket, "error", error)
        return {**reply, **error, "status": "error"}

    def activity(self) -> dict[str, object]:
        return {"has_work": self._shell_lock.locked(), "helper": self._bash.pid}

    def reinitialize(self, env: dict[str, str], *, reseed: bool) -> None:
        with self._shell_lock:
            self._bash.run(_exports(env) + (f"RANDOM={int.from_bytes(os.urandom(3))}" if reseed else ":"))

    def variables(self) -> list[dict[str, str]] | None:
        if not self._shell_lock.acquire(blocking=False):
            return None
        try:
            found = self._bash.variables()
        finally:
            self._shell_lock.release()
        return [
            {"name": name, "type": "array" if "a" in flags.lower() else "string", "preview": value}
            for name, (flags, value) in found.items()
            if name not in self._initial_names and not name.startswith(_BUILTIN_VARIABLE_PREFIXES)
        ][: app.MAX_VARIABLES]


def main() -> None:
    app.launch(BashKernel)
