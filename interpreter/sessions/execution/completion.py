"""Asks a session's kernels to complete code, for clients that do not speak Jupyter's protocol."""

from contextlib import suppress

from pydantic import ValidationError

from interpreter.common import limits
from interpreter.common.tasks import first_of
from interpreter.errors import Conflict, Unavailable
from interpreter.models import CompletionRequest, Completions
from interpreter.policy.masks import mask
from interpreter.policy.projects import Projects
from interpreter.sessions.execution.kernels import Kernels
from interpreter.sessions.jobs.active import ActiveJobs
from interpreter.sessions.messages import Json, Message, new_header
from interpreter.sessions.state.record import SessionRecord


class Completer:
    """Puts one `complete_request` at a time to each kernel, and checks the reply."""

    def __init__(self, record: SessionRecord, jobs: ActiveJobs, kernels: Kernels, projects: Projects) -> None:
        self._record, self._jobs, self._kernels, self._projects = record, jobs, kernels, projects
        self._asked: set[str] = set()

    async def complete(self, request: CompletionRequest) -> Completions:
        """Return the kernel's first matches, without those that the project's masks would hide."""
        kernel_id = self._kernels.choose(request.kernel_id, request.language)
        if kernel_id in self._asked or any(not cell.is_deferred for cell in self._jobs.in_kernel(kernel_id)):
            raise Conflict("kernel_busy", "The kernel is busy, and cannot complete code now. Try again.")
        cursor = len(request.code[: request.cursor_pos])
        reply = await self._ask(kernel_id, {"code": request.code, "cursor_pos": cursor})
        with suppress(ValidationError):
            found = Completions.model_validate(reply)
            kinds = self._projects.get(self._record.project_id).policy.mask
            matches = (m for m in found.matches[: limits.MAX_COMPLETIONS] if len(m) <= limits.MAX_PATH_CHARS)
            found.matches = [match for match in matches if mask(match, kinds) == match]
            return found
        raise Unavailable("no_reply", "The kernel gave no completions in time. Try again.", retry_after_s=1)

    async def _ask(self, kernel_id: str, content: Json) -> Json | None:
        request = Message(new_header("complete_request", self._record.id), {}, {}, content)
        self._asked.add(kernel_id)
        try:
            with self._jobs.relays.of(kernel_id).expect_reply(None, request.header) as pending:
                await self._kernels.forward(kernel_id, "shell", request)
                await first_of(pending.is_over, within_s=limits.COMPLETION_TIMEOUT_S)
        finally:
            self._asked.remove(kernel_id)
        return pending.reply.content if pending.reply else None
