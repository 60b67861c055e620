"""Carries a kernel's messages to its Jupyter clients: output to all, a reply to the one that asked."""

import asyncio
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from interpreter.common import limits
from interpreter.common.tasks import Background
from interpreter.errors import TooMany
from interpreter.sessions import notes
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.jupyter.clients import Clients
from interpreter.sessions.jupyter.endings import Progress, last_messages
from interpreter.sessions.jupyter.letters import compose, failure, notice, reply_to, status
from interpreter.sessions.messages import Json, Message

# A handler that fails makes the kernel go idle with no reply.
_REPLY_WAIT_S = 5


@dataclass(eq=False)
class Question:
    client: str
    header: Json
    was_answered: bool = False
    is_over: asyncio.Event = field(default_factory=asyncio.Event)


class Relay:
    def __init__(self, kernel_id: str, jobs: Mapping[str, Job[Any]], background: Background) -> None:
        self._kernel_id, self._jobs, self._background = kernel_id, jobs, background
        self.clients = Clients(kernel_id)
        self._questions: list[Question] = []
        self._errands = 0
        self._progress = Progress()
        self.is_busy = False
        """By the kernel's own account, which covers code outside cells."""

    def pass_on(self, channel: str, message: Message, dropped_bytes: int, cell: Execution | None) -> None:
        """`cell` is the running execution, if it is the message's parent."""
        if channel == "iopub" and message.type == "status":
            self._pass_on_status(message, cell)
        elif channel == "iopub":
            self.clients.publish(
                notice(notes.too_large(dropped_bytes), message.parent_header) if dropped_bytes else message
            )
        elif cell and message.type == "execute_reply":
            self._progress.reply = message if "status" in message.content else None
        elif cell and channel == "stdin":
            if cell.books.origin and cell.model.allow_input:
                self.clients.send(cell.books.origin.client, channel, message)
        elif channel != "stdin" and (question := self._question_of(message)):
            question.was_answered = True
            question.is_over.set()
            if dropped_bytes:
                error = failure("too_large", notes.too_large(dropped_bytes))
                message = reply_to(question.header, {"status": "error", **error})
            self.clients.send(question.client, channel, message)

    def _pass_on_status(self, message: Message, cell: Execution | None) -> None:
        state = message.content.get("execution_state")
        if message.parent_header.get("session") == "supervisor" or state not in ("busy", "idle"):
            return
        # That one may come on the control channel, while something else is running.
        if message.parent_header.get("msg_type") != "kernel_info_request":
            self.is_busy = state == "busy"
        if cell and state == "idle":
            self._progress.idle = message
            return
        if cell:
            self._progress.was_busy = True
        elif state == "idle" and (question := self._question_of(message)):
            asyncio.get_running_loop().call_later(_REPLY_WAIT_S, question.is_over.set)
        self.clients.publish(message)

    def _question_of(self, message: Message) -> Question | None:
        still_open = (question for question in self._questions if not question.is_over.is_set())
        return next(
            (question for question in still_open if question.header["msg_id"] == message.parent_id), None
        )

    @contextmanager
    def question(self, client: str, header: Json) -> Iterator[Question]:
        self._questions.append(question := Question(client, header))
        try:
            yield question
        finally:
            self._questions.remove(question)

    def run_errand(self, work: Coroutine[Any, Any, None]) -> None:
        """Work for a request, which goes on if its connection drops."""
        if self._errands >= limits.MAX_JUPYTER_REQUESTS:
            work.close()
            raise TooMany("too_many_requests", f"The kernel has {self._errands} requests waiting. Try again.")

        def on_done(_: object) -> None:
            self._errands -= 1

        self._errands += 1
        self._background.spawn(work).add_done_callback(on_done)

    def cells_of(self, client: str) -> list[Execution]:
        """Those that have not ended."""
        cells = (job for job in self._jobs.values() if isinstance(job, Execution))
        own = (cell for cell in cells if cell.books.origin and cell.books.origin.client == client)
        return [
            cell for cell in own if cell.model.kernel_id == self._kernel_id and not cell.has_ended.is_set()
        ]

    def conclude(self, cell: Execution) -> None:
        origin, model, progress = cell.books.origin, cell.model, Progress()
        if model.started_at:
            progress, self._progress = self._progress, progress
        if self.clients and (origin or model.started_at):
            for channel, message in last_messages(cell, progress):
                if channel == "iopub":
                    self.clients.publish(message)
                elif origin:
                    self.clients.send(origin.client, channel, message)
        if origin is None or model.status == "ok" or notes.ABORTED in model.notes:
            return
        if (origin.stop_on_error and not model.silent) or (model.state_lost and progress.reply is None):
            # Only the same client's: a notebook's failure must not cost a model its tool calls.
            for queued in self.cells_of(origin.client):
                if queued.books.number > cell.books.number:
                    queued.end("cancelled", None, notes.ABORTED)

    def lose_process(self) -> None:
        self.is_busy = False
        for question in self._questions:
            question.is_over.set()

    def announce(self, state: str) -> None:
        self.clients.publish(status(state, {}))

    def announce_restart(self) -> None:
        """As a kernel would. `restarting` is for a death, and makes front ends raise an alarm."""
        self.clients.publish(compose("shutdown_reply", {}, {"status": "ok", "restart": True}))
        self.announce("starting")
        self.announce("idle")

    def close(self) -> None:
        self.lose_process()
        self.announce("dead")
        self.clients.dismiss()


class Relays:
    """One for each of a session's kernels."""

    def __init__(self, jobs: Mapping[str, Job[Any]], background: Background) -> None:
        self._jobs, self._background = jobs, background
        self._relays: dict[str, Relay] = {}

    def of(self, kernel_id: str) -> Relay:
        if kernel_id not in self._relays:
            self._relays[kernel_id] = Relay(kernel_id, self._jobs, self._background)
        return self._relays[kernel_id]

    @property
    def has_connections(self) -> bool:
        return any(relay.clients.connections for relay in self._relays.values())

    def follow(self, job: Job[Any]) -> None:
        if isinstance(job, Execution) and not job.model.dry_run:
            relay = self.of(job.model.kernel_id)
            job.on_end = lambda: relay.conclude(job)

    def expect_return(self, job: Job[Any]) -> None:
        """The client of a cell that a new server has taken over will come back for the rest."""
        if isinstance(job, Execution) and job.books.origin:
            self.of(job.model.kernel_id).clients.mailbox(job.books.origin.client)

    def close(self, kernel_id: str) -> None:
        if relay := self._relays.pop(kernel_id, None):
            relay.close()
