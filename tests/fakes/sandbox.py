"""A fake sandbox, which outlives its server, and a server's handle on one."""

import copy
import time
from datetime import UTC, datetime

from interpreter.models import SandboxUsage
from interpreter.sandbox.contract import SandboxError
from tests.fakes.pipe import Fifo, MemoryPipe
from tests.fakes.supervisor import FakeSupervisor


class FakeSandbox:
    """The test's side: it can look inside, and do what the host or the user's code might."""

    def __init__(self, sandbox_id, origin, state, holds):
        self.id, self.origin, self.state = sandbox_id, origin, state
        self.memory_mb = 100
        """What it is said to cost the host. A test may set it."""
        self.is_alive = True
        self.is_frozen = self.is_hung = self.ends_with_server = self.has_reached_memory_cap = False
        self._stdin, self._stdout = Fifo(), Fifo()
        self._supervisor = FakeSupervisor(sandbox_id, state, MemoryPipe(self._stdin, self._stdout), holds)

    def connect(self):
        return MemoryPipe(self._stdout, self._stdin)

    def kill(self):
        self.is_alive = False
        self._supervisor.close()
        self._stdin.end()
        self._stdout.end()

    def kill_kernel(self, kernel_id=None):
        """Kill a kernel's process. By default it is the session's first."""
        self.state.end_kernel(self.state.kernels[kernel_id or self.state.session])
        self._supervisor.notify()

    def hang(self, is_hung=True):
        """Stop it without the server's knowledge, or let it go on."""
        self.is_hung = is_hung
        self._stop_or_go()

    def set_frozen(self, is_frozen):
        self.is_frozen = is_frozen
        self._stop_or_go()

    def _stop_or_go(self):
        self._stdin.is_stopped = self.is_frozen or self.is_hung
        (self._supervisor.is_running.clear if self._stdin.is_stopped else self._supervisor.is_running.set)()
        self._stdin.flow()

    def break_protocol(self):
        self._stdout.put(b"\xff" * 64)


class Memory:
    """A sandbox's state at one moment."""

    def __init__(self, sandbox):
        self._state, self._taken_at = copy.deepcopy(sandbox.state), time.monotonic()

    def restored(self):
        state = copy.deepcopy(self._state)
        state.lag_s += time.monotonic() - self._taken_at
        return state


class SandboxHandle:
    """The server's side: the contract's `Sandbox`."""

    tracing = None

    def __init__(self, backend, sandbox):
        self._backend, self._sandbox = backend, sandbox
        self.id, self.pipe = sandbox.id, sandbox.connect()

    def memory_bytes(self):
        return self._sandbox.memory_mb << 20 if self._sandbox.is_alive else 0

    def usage(self):
        return SandboxUsage(memory_mb=self.memory_bytes() >> 20, cpu_ms=None, measured_at=datetime.now(UTC))

    def reached_memory_cap(self):
        return self._sandbox.has_reached_memory_cap

    def stderr_tail(self):
        return ""

    def freeze(self):
        self._sandbox.set_frozen(self._backend.capabilities.freezes)

    def thaw(self):
        self._sandbox.set_frozen(False)

    def use_spare_cpu_only(self, spare_only):
        pass

    def set_kill_on_server_exit(self, ends):
        self._sandbox.ends_with_server = ends

    async def resize(self, limits):
        if not self._backend.capabilities.resizes:
            raise SandboxError("this backend cannot resize a sandbox")

    async def checkpoint(self):
        async with self._backend.making("checkpoint", self.id) as undo:
            if not self._backend.capabilities.saves_memory:
                raise SandboxError("this backend saves no memory")
            if not self._sandbox.is_alive:
                raise SandboxError("it is no longer running")
            checkpoint = self._backend.stage_memory(self._sandbox.origin, Memory(self._sandbox))
            undo.callback(checkpoint.drop)
        return checkpoint

    async def destroy(self):
        await self._backend.removing("destroy", self.id, self._destroy)

    def _destroy(self):
        self.pipe.close()
        self._backend.drop(self.id)
