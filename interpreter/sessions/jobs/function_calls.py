"""A cell's function calls, from the journal entry that opens one to the entry that ends it.

A call is `unchecked`, then either pending or refused. The sandbox gets a refusal like any other reply.
"""

import asyncio
import hashlib
import secrets
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from pydantic_core import to_json

from interpreter.common import limits
from interpreter.common.clock import now
from interpreter.errors import Conflict
from interpreter.kernels.function_wire import MAX_OPEN_CALLS
from interpreter.models import FunctionCall, FunctionResultRequest
from interpreter.sandbox.journal import FunctionCalled, FunctionReturned, StopReason
from interpreter.sessions import notes
from interpreter.sessions.argument_schemas import problem_with
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.jobs.metadata import Functions, OpenCall
from interpreter.sessions.messages import Json, parse_object


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class FunctionCalls:
    """Checks, logs and audits one cell's calls, and keeps their replies until the sandbox has them."""

    def __init__(self, job: Job[Any], stored: Functions) -> None:
        self._job, self._stored, self._open = job, stored, stored.open_calls
        self._answers: dict[int, FunctionResultRequest] = {}
        """Not stored, as they may be large. A caller's request succeeds only once the code has its answer."""
        self._unsent = {number for number, call in self._open.items() if call.refusal}
        self.changed = asyncio.Event()
        """Set when there may be a call to check or a reply to send, or when the cell's status changes."""

    @property
    def pending(self) -> list[FunctionCall]:
        """The calls that wait for the caller."""
        return [call.checked for call in self._open.values() if call.checked]

    @property
    def waits_for_caller(self) -> bool:
        """Whether calls are open, and the server can do nothing for any of them."""
        return bool(self._open) and not self._answers and all(call.checked for call in self._open.values())

    @property
    def wait_left_s(self) -> float:
        """The time until the oldest open call has waited too long."""
        oldest = min(call.made_at for call in self._open.values())
        return (oldest + timedelta(seconds=self._stored.timeout_s) - now()).total_seconds()

    def kernel_metadata(self) -> Json:
        """Return what the kernel needs in order to define the functions."""
        functions = [
            function.model_dump(exclude={"input_schema"})
            | {"parameters": [*(function.input_schema or {}).get("properties", ())]}
            for function in self._stored.declarations
        ]
        return {"cellblock_functions": {"functions": functions, "is_dry_run": self._job.is_dry_run}}

    def receive(self, entry: FunctionCalled) -> None:
        """Take a new call from the journal."""
        stored = self._stored
        # Only a sandbox that breaks the link's rules gets here with these.
        if self._job.is_dry_run or entry.number in self._open or len(self._open) >= MAX_OPEN_CALLS:
            return
        if stored.calls_made >= limits.MAX_FUNCTION_CALLS:
            self._stop("output_limit", notes.TOO_MANY_FUNCTION_CALLS)
            return
        stored.calls_made += 1
        call = self._open[entry.number] = OpenCall(made_at=now(), size=len(entry.call))
        if sum(each.size for each in self._open.values()) <= limits.MAX_PENDING_ARGUMENT_BYTES:
            call.unchecked = entry.call.decode(errors="replace")
        else:
            self._refuse(entry.number, None, notes.TOO_MANY_PENDING_ARGUMENTS)
        self._job.context.record.touch()
        self._job.save()
        self.changed.set()

    async def check_new(self) -> None:
        """Check the new calls, and show the caller all those that pass together."""
        verdicts = {}
        while new := [(n, c) for n, c in self._open.items() if c.unchecked is not None and n not in verdicts]:
            for number, call in new:
                if self._job.should_stop.is_set():
                    return
                verdicts[number] = await self._check(parse_object((call.unchecked or "").encode()))
        for number, (name, arguments, problem) in verdicts.items():
            if number not in self._open:
                continue
            if name is None or problem:
                self._refuse(number, name, problem or notes.UNDECLARED_FUNCTION)
            else:
                self._offer(
                    number, FunctionCall(id=f"call_{secrets.token_hex(12)}", name=name, arguments=arguments)
                )

    async def _check(self, call: Json) -> tuple[str | None, Json, str | None]:
        """Return a call's name, unless it is undeclared, its arguments, and what is wrong with those."""
        function = next((each for each in self._stored.declarations if each.name == call.get("name")), None)
        if function is None or not isinstance(arguments := call.get("arguments"), dict):
            return None, {}, None
        return (
            function.name,
            arguments,
            await problem_with(self._job.context.record.project_id, arguments, function),
        )

    def _offer(self, number: int, checked: FunctionCall) -> None:
        call, encoded = self._open[number], to_json(checked.arguments)
        if not self._job.should_stop.is_set():
            self._job.emit_output("function_call", checked.model_dump(), len(encoded))
        # Past the limit on output, the event was not logged and has stopped the cell.
        if self._job.should_stop.is_set():
            self._refuse(number, checked.name, notes.FUNCTION_CALL_STOPPED)
            return
        call.checked, call.unchecked = checked, None
        facts: Json = {"call_id": checked.id, "name": checked.name, "arguments_sha256": _digest(encoded)}
        if len(encoded) <= limits.AUDITED_ARGUMENT_BYTES and not self._job.context.record.is_ephemeral:
            facts["arguments"] = encoded.decode()
        self._audit("function_called", verdict="allow", **facts)

    def _refuse(self, number: int, name: str | None, why: str) -> None:
        call = self._open[number]
        call.refusal, call.unchecked, call.size = why, None, 0
        self._unsent.add(number)
        # The reason may quote the arguments.
        reason = {} if self._job.context.record.is_ephemeral else {"reason": why}
        self._audit("function_called", verdict="deny", name=name, **reason)

    def _audit(self, kind: str, **facts: object) -> None:
        job = self._job
        job.context.log.audit(kind, **{"execution_id": job.id, "actor": job.metadata.actor, **facts})
        job.save()

    def number_of(self, call_id: str) -> int:
        """Return a pending call's number. Raise `Conflict` if no call with this id is pending."""
        for number, call in self._open.items():
            if call.checked and call.checked.id == call_id:
                return number
        raise not_pending(self._job, call_id)

    def is_open(self, number: int) -> bool:
        return number in self._open

    def take_answer(self, answer: FunctionResultRequest, actor: Json) -> bool:
        """Audit a caller's answer, and queue it for the sandbox. Return False if the call has one already."""
        number = self.number_of(answer.id)
        if number in self._answers:
            return False
        self._answers[number] = answer
        self._unsent.add(number)
        reply = self._reply(number)
        facts = {"is_error": answer.error is not None, "bytes": len(reply), "reply_sha256": _digest(reply)}
        self._audit("function_answered", call_id=answer.id, actor=actor, **facts)
        self._job.context.record.touch()
        self.changed.set()
        return True

    def _reply(self, number: int) -> bytes:
        if (answer := self._answers.get(number)) is None:
            return to_json({"error": self._open[number].refusal, "kind": "arguments"})
        return to_json(
            {"value": answer.value} if answer.error is None else {"error": answer.error, "kind": "caller"}
        )

    @property
    def unsent(self) -> list[int]:
        """The numbers of the calls whose replies have yet to be sent."""
        return sorted(self._unsent)

    def replies(self, numbers: list[int]) -> Iterator[tuple[int, bytes]]:
        """Yield the replies of the calls that are still open. Each is sent before the next is asked for."""
        for number in numbers:
            if number in self._open:
                yield number, self._reply(number)
            self._unsent.discard(number)

    def confirm_return(self, entry: FunctionReturned) -> None:
        """Close a call, whose code has got its reply or has stopped waiting."""
        call, answer = self._open.pop(entry.number, None), self._answers.pop(entry.number, None)
        self._unsent.discard(entry.number)
        if call and call.checked:
            fields = {"id": call.checked.id, "name": call.checked.name, "was_answered": entry.was_answered}
            self._job.emit(
                "function_result", fields | {"is_error": bool(answer and answer.error is not None)}
            )
        self._job.save()
        self.changed.set()

    def time_out(self) -> None:
        """Stop the cell, because a call has waited too long."""
        self._stop("timeout", notes.function_timed_out(self.pending[0].name, self._stored.timeout_s))

    def _stop(self, reason: StopReason, note: str) -> None:
        if not self._job.should_stop.is_set():
            self._job.metadata.stop_note = note
            self._job.stop(reason)

    def close(self) -> None:
        """Drop the open calls and the declarations, as the cell's code is over."""
        self._open.clear()
        self._answers.clear()
        self._job.metadata.functions = None


def not_pending(job: Job[Any], call_id: str) -> Conflict:
    message = (
        f"No function call {call_id!r} is pending: it has its answer, the code has stopped waiting, or "
        f"the id is wrong. The execution's status is {job.model.status}."
    )
    return Conflict("call_not_pending", message)
