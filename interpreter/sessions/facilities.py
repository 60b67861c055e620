"""What all of a server's sessions share."""

import math
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from interpreter.common.tasks import Background
from interpreter.egress.gateway import Gateway
from interpreter.errors import Conflict, Unavailable
from interpreter.policy.authority import Authority
from interpreter.sandbox.contract import Backend
from interpreter.sandbox.supervisor import Supervisor
from interpreter.sessions.attachment import Launcher
from interpreter.sessions.saving.vault import Vault
from interpreter.sessions.stock.admission import Admission
from interpreter.sessions.stock.supply import Supply
from interpreter.settings import Settings
from interpreter.store.blobs import Blobs
from interpreter.store.queries import Store


def shutting_down() -> Unavailable:
    return Unavailable(
        "shutting_down", "The server is shutting down. Try again when it is back.", retry_after_s=5
    )


class Visit(Protocol):
    """Lends a session's sandbox, for what runs no code."""

    def __call__(self, *, wake: bool = True) -> AbstractAsyncContextManager[Supervisor]: ...


class Facilities:
    def __init__(
        self,
        settings: Settings,
        backend: Backend,
        store: Store,
        ephemeral_store: Store,
        blobs: Blobs,
        authority: Authority,
        gateway: Gateway,
    ) -> None:
        self.saves_memory = backend.capabilities.saves_memory
        settings = settings.model_copy(
            update={
                "use_templates": settings.use_templates and self.saves_memory,
                "freeze_after_s": settings.freeze_after_s if backend.capabilities.freezes else math.inf,
            }
        )
        self.settings, self.backend = settings, backend
        self.store, self.ephemeral_store = store, ephemeral_store
        self.authority, self.gateway = authority, gateway
        self.background = Background()
        self.admission = Admission(settings, backend.host_memory_bytes())
        self.vault = Vault(blobs, backend)
        self.launcher = Launcher(settings, backend, self.background, gateway.certificates.certificate)
        self.supply = Supply(settings, backend, self.vault, self.launcher, self.admission, self.background)
        self.is_closing = False

    def require_checkpoints(self, in_order_to: str) -> None:
        if not self.saves_memory:
            raise Conflict(
                "unsupported_by_backend",
                f"This backend cannot {in_order_to}: {self.settings.backend} keeps a session's files, "
                "but cannot copy its memory. Do without, or use a server on the runsc backend.",
            )

    def require_serving(self) -> None:
        if self.is_closing:
            raise shutting_down()
