"""Records that a terminal has ended."""

from interpreter.models.terminals import EndReason
from interpreter.sessions.state.log import SessionLog
from interpreter.sessions.state.terminals import StoredTerminal


def end_terminal(
    log: SessionLog, terminal: StoredTerminal, reason: EndReason, exit_code: int | None = None
) -> None:
    """Mark a terminal as ended and audit that, unless it has ended already.

    If it was being closed, that is the reason, whichever news of its end comes first.
    """
    if terminal.is_running:
        reason, actor = terminal.closing or (reason, None)
        terminal.status, terminal.end_reason, terminal.exit_code = "ended", reason, exit_code
        log.audit("terminal_closed", terminal_id=terminal.id, reason=reason, exit_code=exit_code, actor=actor)
