"""Writes a job's result, or its refusal, as LibreChat reads them."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from interpreter import models
from interpreter.api.librechat import sessions
from interpreter.api.librechat.ids import new_id
from interpreter.api.librechat.outputs import Delivery
from interpreter.api.librechat.stored_files import StoredFiles
from interpreter.api.librechat.users import ChatPrincipal
from interpreter.errors import RequestError
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.messages import Json
from interpreter.sessions.results import tracebacks
from interpreter.sessions.results.clipping import join_lines
from interpreter.sessions.session import Session


@contextmanager
def stopping_on_hang_up(session: Session, job: Job[Any]) -> Iterator[None]:
    """Stop a job if LibreChat hangs up during the block, as it does when its user presses Stop."""
    try:
        yield
    except asyncio.CancelledError:
        if not session.log.blocked_by:
            job.stop("cancel")
        raise


def _streams(job: models.Job, max_text_chars: int) -> tuple[str, str]:
    """Return what LibreChat shows as stdout, and as stderr."""
    if isinstance(job, models.Command):
        remarks = [f"Exit code {job.exit_code}"] * bool(job.exit_code) + job.notes
        return job.stdout, join_lines(job.stderr, _in_brackets(remarks))
    assert isinstance(job, models.Execution)
    if job.started_at is None:
        return "", job.text
    # The core words the error within this share of the text.
    error = tracebacks.describe(job.error, max_text_chars // 3) if job.error else ""
    start = job.text.rfind(error) if error else -1
    return (job.text, "") if start < 0 else (job.text[:start], job.text[start:])


def _in_brackets(remarks: Sequence[str]) -> str:
    return "\n".join(f"[{remark}]" for remark in remarks)


async def describe(
    principal: ChatPrincipal, session: Session, stored: StoredFiles, job: models.Job, notes: Sequence[str]
) -> Json:
    """Deliver an ended job's files, and return the reply."""
    delivery = Delivery(principal, session, stored)
    await delivery.add(job)
    stdout, stderr = _streams(job, session.context.settings.max_text_chars)
    reply = {"stdout": stdout, "stderr": join_lines(stderr, _in_brackets([*notes, *delivery.notes]))}
    if sessions.purpose_of(session) == "workspace":
        is_new = session.record.jobs_made == 1 or job.state_lost
        reply |= {"runtime_session_id": session.id, "runtime_status": "new" if is_new else "reused"}
    return reply | delivery.reply_fields()


def describe_refusal(error: RequestError) -> Json:
    """Return a refusal as a result, since LibreChat shows its model no error reply's message.

    Raise it again if LibreChat's own words will do: for a wrong token, or what a retry may get past.
    """
    if error.code != "quota_exceeded" and (error.status in (401, 403, 429) or error.status >= 500):
        raise error
    return {"session_id": new_id(), "stdout": "", "stderr": f"[{error.message}]", "files": []}
