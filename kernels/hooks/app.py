"""The base kernel class and the ipykernel application that the Python and Bash kernels share."""

import logging
import os
import signal
import sys
import tempfile
from collections import deque
from typing import Any

from .ipykernel_patches import FastSession, NoShellThread, ShellStream, pack_json  # isort: skip
import zmq
from ipykernel.kernelapp import IPKernelApp
from ipykernel.kernelbase import Kernel
from traitlets.config import Config

from . import randomness, streams

MAX_VARIABLES = 1000
MAX_PREVIEW_CHARS = 200


class SandboxKernel(Kernel):
    """The base of the built-in kernels, which also answers the supervisor's own control requests."""

    # A subshell would also run code outside the kernel's queue.
    _supports_kernel_subshells = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # ipykernel pauses so that iopub gets ahead of the reply. In-band output is never behind it.
        self._execute_sleep = 0.0
        self._granted_env = dict(os.environ)
        self._resizes: deque[dict[str, tuple[str, str]]] = deque()
        self.control_handlers["resize_request"] = self._handle_resize_request
        self.control_handlers["variables_request"] = self._reply_with_variables
        self.control_handlers["activity_request"] = self._reply_with_activity
        self.control_handlers["renew_request"] = self._handle_renew_request

    def _publish_status(self, status: str, channel: str, parent: Any = None) -> None:
        """Publish a status, except for the supervisor's control requests.

        One of those changes the marker that in-band output carries.
        """
        if channel == "shell" or self.get_parent(channel)["header"].get("session") != "supervisor":
            super()._publish_status(status, channel, parent)

    def set_parent(self, ident: Any, parent: Any, channel: str = "shell") -> None:
        super().set_parent(ident, parent, channel)
        # Not through sys.stdout, which user code may have replaced.
        if channel == "shell":
            self.iopub_socket.set_owner(parent, is_default=True)

    def cell_env(self) -> dict[str, str]:
        """Return the environment variables that apply to the current cell only."""
        env: dict[str, str] = self.get_parent("shell")["metadata"].get("cellblock_env", {})
        return env

    def fail_cell(self, error: dict[str, Any]) -> dict[str, Any]:
        """Show an error that the cell's own code did not raise, and return the cell's reply."""
        self.send_response(self.iopub_socket, "error", error)
        return {"status": "error", "execution_count": self.execution_count, **error}

    def apply_granted_env(self) -> None:
        """Apply the changes in the session's limits and in its project's variables, before a cell."""
        while self._resizes:
            self.resize(self._resizes.popleft())
        granted = self.get_parent("shell")["metadata"].get("cellblock_granted_env", {})
        if changed := {
            name: value for name, value in granted.items() if self._granted_env.get(name) != value
        }:
            self.reinitialize(changed, reseed=False)
            self._granted_env |= changed

    async def _handle_resize_request(self, stream: Any, identity: Any, request: Any) -> None:
        """Keep a change for the next cell. A pool of threads must not change under code that is using it."""
        assert self.session is not None
        self._resizes.append(request["content"]["env"])
        self.session.send(stream, "resize_reply", {}, request, identity)

    def resize(self, changes: dict[str, tuple[str, str]]) -> None:
        """Give variables their new values. By its old value, one that code has set can be told apart."""
        self.reinitialize({name: new for name, (_, new) in changes.items()}, reseed=False)

    def variables(self) -> list[dict[str, str]] | None:
        """Return the variables' names, types and previews, or None if they cannot be read now.

        It must not run user code.
        """
        raise NotImplementedError

    async def _reply_with_variables(self, stream: Any, identity: Any, request: Any) -> None:
        assert self.session is not None
        self.session.send(stream, "variables_reply", {"items": self.variables()}, request, identity)

    def activity(self) -> dict[str, object]:
        """Return `has_work` and, as `helper`, the id of any other process that is part of the kernel."""
        raise NotImplementedError

    async def _reply_with_activity(self, stream: Any, identity: Any, request: Any) -> None:
        assert self.session is not None
        self.session.send(stream, "activity_reply", self.activity(), request, identity)

    def reinitialize(self, env: dict[str, str], *, reseed: bool) -> None:
        """Apply `env` and, if asked, reseed random numbers, as a cloned kernel must."""
        raise NotImplementedError

    async def _handle_renew_request(self, stream: Any, identity: Any, request: Any) -> None:
        """Give a cloned kernel its own signing key, output marker, environment and random state."""
        assert isinstance(self.session, FastSession)
        content = request["content"]
        randomness.reseed_openssl()
        self.reinitialize(content["env"], reseed=content["reseed"])
        if content["marker"]:
            self.iopub_socket.marker = bytes.fromhex(content["marker"])
            randomness.renew_multiprocessing_key()
        self.session.rekey(content["key"])
        self.session.send(stream, "renew_reply", {}, request, identity)


class SandboxApp(IPKernelApp):
    """ipykernel's application, with the shell and iopub sockets and the standard streams replaced."""

    def _session_default(self) -> FastSession:
        # With a history, a client's repeated message would be dropped unanswered.
        return FastSession(parent=self, check_pid=False, digest_history_size=0, pack=pack_json)

    def init_kernel(self) -> None:
        # Otherwise each debug line is built, only for the handler to drop it.
        self.log.setLevel(logging.WARNING)
        super().init_kernel()
        self.kernel.shell_stream.io_loop.remove_handler(self.shell_socket)
        self.kernel.shell_stream = ShellStream(self.shell_socket, self.iopub_socket)

    def init_iopub(self, context: zmq.Context[Any]) -> None:
        super().init_iopub(context)
        self.iopub_socket = streams.InbandWriter()

    def init_control(self, context: zmq.Context[Any]) -> None:
        super().init_control(context)
        self.shell_channel_thread = NoShellThread()

    def init_io(self) -> None:
        self.outstream_class = None  # type: ignore[assignment]
        streams.install(self.iopub_socket)
        super().init_io()

    def init_signal(self) -> None:
        # Not SIG_IGN, which child processes would inherit. gVisor sends SIGHUP when a stopped child dies.
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

    def start(self) -> None:
        """Run the kernel's loop, and run it again if a task's `sys.exit` has ended it."""
        run = super().start
        while True:
            try:
                run()
                return
            except SystemExit:
                run = self.io_loop.start

    def init_heartbeat(self) -> None:
        """Start no heartbeat: the supervisor watches the process itself."""

    def write_connection_file(self, **_: Any) -> None:
        """Write nothing: the supervisor has written the connection file."""

    def log_connection_info(self) -> None:
        """Log nothing: only the supervisor connects."""


def launch(kernel_class: type[SandboxKernel]) -> None:
    """Run a kernel of this class until its process ends."""
    # tempfile would probe for its folder by writing, so every cell would fail while the disks are full.
    tempfile.tempdir = os.environ.get("TMPDIR", "/tmp")
    config = Config()
    config.HistoryManager.hist_file = ":memory:"
    app = SandboxApp.instance(config=config, kernel_class=kernel_class)
    app.initialize(sys.argv[1:])
    # Scripts that parse their arguments should find none.
    del sys.argv[1:]
    app.start()
