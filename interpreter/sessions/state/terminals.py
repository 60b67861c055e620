"""A terminal as its session's record keeps it."""

from pydantic import Field

from interpreter.models.terminals import EndReason, Terminal


class StoredTerminal(Terminal):
    """What lists show of a terminal, even while its session sleeps. Its output is in the sandbox alone."""

    retry_name: str | None = None
    """The name by which a retry finds it, if its request had an Idempotency-Key."""
    closing: tuple[EndReason, dict[str, str | None] | None] | None = Field(None, exclude=True)
    """Why it is being closed just now, and by which actor."""

    @property
    def is_running(self) -> bool:
        return self.status == "running"

    def view(self) -> Terminal:
        return Terminal.model_validate(self.model_dump())

    def copy_for(self, session_id: str) -> "StoredTerminal":
        """Return it as a fork or a snapshot has it: with the same id, in another session."""
        return self.model_copy(update={"session_id": session_id, "retry_name": None, "closing": None})
