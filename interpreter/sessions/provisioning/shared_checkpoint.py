"""A staged checkpoint with a reference count."""

from typing import Self

from interpreter.common.tasks import Background
from interpreter.sandbox.contract import Checkpoint
from interpreter.sessions.state.saved import SandboxIdentity


class SharedCheckpoint:
    """A checkpoint that several may use. Each leaves a `with` block, and the last to leave discards it."""

    def __init__(self, checkpoint: Checkpoint, identity: SandboxIdentity, background: Background) -> None:
        self.checkpoint, self.identity, self._background = checkpoint, identity, background
        self.memory_bytes = sum(checkpoint.parts().values())
        self._holders = 1

    @property
    def is_discarded(self) -> bool:
        return not self._holders

    @property
    def blobs(self) -> tuple[str | None, ...]:
        """The names of the blobs that a sandbox restored from it refers to."""
        return (self.identity.template,)

    def share(self) -> Self:
        """Add a holder, who must leave a `with` block of their own."""
        self._holders += 1
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._holders -= 1
        if self.is_discarded:
            self._background.spawn(self.checkpoint.discard())
