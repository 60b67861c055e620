"""What every tool is given for one call, and the notices that end its result."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from interpreter.api.signed_links import LinkSigner
from interpreter.api.tools.job_events import JobEvents
from interpreter.models import Link
from interpreter.policy.roles import Principal
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.session import Session


class WatchedJob:
    """The job that a call waits for, so that its output can be passed on meanwhile."""

    def __init__(self) -> None:
        self.events: JobEvents | None = None
        self.is_known = asyncio.Event()

    def set(self, job: Job[Any], after: int = 0) -> None:
        self.events = JobEvents(job, after)
        self.is_known.set()


@dataclass(frozen=True)
class CallContext:
    """Who makes a tool call, in which session, and under which limits."""

    principal: Principal
    session: Session
    links: LinkSigner
    max_chars: int
    """The most characters of output in a result."""
    idempotency_key: str | None
    deadline: float | None = None
    """When, by the event loop's clock, to answer with the output so far if a job has not ended."""
    watched: WatchedJob = field(default_factory=WatchedJob)


def with_notices(body: str, *notices: str) -> str:
    """Append each notice that is not empty to a text, in brackets on a line of its own."""
    lines = [f"[{notice}]" for notice in notices if notice]
    return "\n".join([body.removesuffix("\n")] * bool(body) + lines) if lines else body


def printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def download_notice(link: Link) -> str:
    """Describe a download link. A space follows it, so that no bracket is taken for part of the URL."""
    return f"Download {printable(link.path)[:200]} at {link.url} "
