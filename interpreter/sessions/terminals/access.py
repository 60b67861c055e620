"""What opening, using and watching a terminal share: the project's verdict, and the way to the sandbox."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

from interpreter.errors import Conflict, Forbidden, Invalid, RequestError, TooMany, Unavailable
from interpreter.models.policy import Mask
from interpreter.policy.projects import Project, Projects
from interpreter.sandbox.supervisor import Refused, Supervisor
from interpreter.sessions.control.sandbox_access import Effect, SandboxAccess
from interpreter.sessions.control.terminal_endings import end_terminal
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.terminals import StoredTerminal


def terminal_ended() -> Conflict:
    return Conflict("terminal_ended", "The terminal has ended. Open a new one.")


def as_error(refusal: Refused) -> RequestError:
    """Turn the supervisor's refusal of a call on a terminal into an error for the client."""
    match refusal.code:
        case "terminal_ended" | "terminal_unknown":
            return terminal_ended()
        case "start_failed":
            return Invalid("terminal_start_failed", f"The terminal could not start: {refusal.message[:500]}.")
        case "input_full":
            message = "The terminal's program is not reading its input, so none of this was written."
            return TooMany("terminal_input_full", message, retry_after_s=1)
        case "unknown_call":
            message = "The session was started by an earlier release, and has no terminals. Create a new one."
            return Conflict("session_too_old", message)
    return Unavailable(
        "sandbox_unresponsive", "The sandbox's answer made no sense. Try again.", retry_after_s=5
    )


class TerminalAccess:
    """Checks the project's policy at each use, since that can change while a terminal is open."""

    def __init__(self, context: SessionContext, access: SandboxAccess, projects: Projects) -> None:
        self._context, self._access, self._projects = context, access, projects
        self.typed: dict[str, str] = {}
        """The line that is being typed in each terminal, while the project has masks."""

    @property
    def project(self) -> Project:
        return self._projects.get(self._context.record.project_id)

    @property
    def masks(self) -> Collection[Mask]:
        return self.project.policy.mask

    @property
    def is_allowed(self) -> bool:
        policy = self.project.policy
        is_guarded = policy.deny or policy.approve or policy.judge or policy.mask
        return not is_guarded if policy.allow_terminals is None else policy.allow_terminals

    def require_allowed(self) -> None:
        if self.is_allowed:
            return
        why = (
            "The project has guards or masks, and keystrokes cannot be screened, so it has no terminals."
            if self.project.policy.allow_terminals is None
            else "The project's policy turns terminals off."
        )
        advice = "Run commands instead, or ask the operator to set allow_terminals to true."
        raise Forbidden("terminals_not_allowed", f"{why} {advice}")

    @asynccontextmanager
    async def borrow(
        self, terminal: StoredTerminal | None, *, changes: Effect, wake: bool = True
    ) -> AsyncIterator[Supervisor]:
        """Yield the sandbox's supervisor. A terminal that it does not know went with an earlier sandbox."""
        async with self._access.borrow(changes=changes, wake=wake) as supervisor:
            try:
                yield supervisor
            except Refused as refusal:
                if terminal and refusal.code == "terminal_unknown":
                    end_terminal(self._context.log, terminal, "sandbox_lost")
                raise as_error(refusal) from None
