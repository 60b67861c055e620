"""Starts, restores or adopts a backend's sandbox, and connects to its supervisor."""

import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from interpreter.common.tasks import Background
from interpreter.models import Limits
from interpreter.sandbox.contract import Backend, Checkpoint, Image, Mount, Sandbox
from interpreter.sandbox.supervisor import Binding
from interpreter.sessions.provisioning.connected_sandbox import SANDBOX_FAULTS, ConnectedSandbox
from interpreter.sessions.state.saved import SandboxIdentity
from interpreter.settings import Settings

OnCreated = Callable[[Sandbox], None] | None
"""Configures a sandbox as soon as it exists, long before it answers."""


class Launcher:
    """Makes connected sandboxes. If the block of `start` or `restore` fails, the sandbox is destroyed."""

    def __init__(
        self, settings: Settings, backend: Backend, background: Background, proxy_certificate: str
    ) -> None:
        self._settings, self._backend, self._background = settings, backend, background
        self._proxy_certificate = proxy_certificate

    def _wrap(
        self, sandbox: Sandbox, limits: Limits, session: str, template: str | None, **of_image: str | None
    ) -> ConnectedSandbox:
        settings = self._settings
        binding = Binding.from_limits(
            limits,
            session=session,
            env={},
            grace_s=settings.stop_grace_s,
            start_timeout_s=settings.start_timeout_s,
            syscall_allowlist=settings.syscall_allowlist,
            certificate=self._proxy_certificate,
            **of_image,
        )
        return ConnectedSandbox(sandbox, binding, template, settings, self._background)

    @asynccontextmanager
    async def start(
        self,
        image: Image,
        limits: Limits,
        session: str,
        env: dict[str, str],
        on_created: OnCreated = None,
        mounts: Sequence[Mount] | None = None,
    ) -> AsyncIterator[ConnectedSandbox]:
        """Start a sandbox from its image. It has no kernel yet."""
        sandbox = await self._backend.start(secrets.token_hex(8), image, limits, mounts)
        python = None if image.python_problem else image.python
        connected = self._wrap(sandbox, limits, session, None, workdir=image.workdir, python=python)
        with connected.destroyed_on_error():
            if on_created:
                on_created(sandbox)
            await connected.connect(self._settings.start_timeout_s, env=image.env | env, resuming=False)
            yield connected

    @asynccontextmanager
    async def restore(
        self,
        checkpoint: Checkpoint,
        identity: SandboxIdentity,
        limits: Limits,
        on_created: OnCreated = None,
        mounts: Sequence[Mount] = (),
        is_traced: bool = False,
    ) -> AsyncIterator[ConnectedSandbox]:
        """Start a sandbox from a checkpoint. It has the original's identity until it is rebound."""
        sandbox = await self._backend.restore(
            secrets.token_hex(8), checkpoint, limits, mounts, is_traced=is_traced
        )
        with self._wrap(
            sandbox, limits, identity.session, identity.template
        ).destroyed_on_error() as connected:
            if on_created:
                on_created(sandbox)
            size = sum(checkpoint.parts().values())
            await connected.connect(connected.copy_timeout_s(size), resuming=False)
            yield connected

    async def adopt(self, sandbox_id: str, limits: Limits, identity: SandboxIdentity) -> ConnectedSandbox:
        """Reconnect to a sandbox that an earlier server left running. If that fails, remove it."""
        try:
            sandbox = await self._backend.adopt(sandbox_id)
            connected = self._wrap(sandbox, limits, identity.session, identity.template)
            with connected.destroyed_on_error():
                position = identity.journal_position
                await connected.connect(self._settings.unresponsive_s, position=position, resuming=True)
                if connected.can_resize and self._backend.capabilities.resizes:
                    # The earlier server may have died in the middle of a change.
                    await sandbox.resize(limits)
        except SANDBOX_FAULTS:
            await self._backend.remove(sandbox_id)
            raise
        return connected
