"""LibreChat's /exec: run code beside a conversation's files, and return its output and the files it made."""

from typing import Annotated, Any

from pydantic import Field

from interpreter.api.base_handlers import Services
from interpreter.api.librechat import inputs, languages, results, sessions
from interpreter.api.librechat.stored_files import StoredFiles
from interpreter.api.librechat.users import ChatPrincipal
from interpreter.api.routing import JsonReply, LenientModel, RequestHeaders, Routes, json_reply
from interpreter.common import limits
from interpreter.errors import RequestError
from interpreter.models import ExecutionRequest
from interpreter.models.base import NO_NUL
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.session import Session

routes = Routes()
_MAX_ARGUMENTS = 1000


class CodeRequest(LenientModel):
    """The fields of all requests that start code.

    A model can add any field to its tool call, but LibreChat sets the hint itself. So only the hint chooses
    the session, and `session_id` and `user_id` are not read.
    """

    code: str = Field(max_length=limits.MAX_CODE_CHARS)
    lang: str = Field("py", max_length=64)
    files: list[inputs.FileRef] | None = Field(None, max_length=limits.MAX_LIBRECHAT_FILES)
    runtime_session_hint: str | None = Field(None, max_length=1024)
    timeout: float | None = Field(None, ge=1)
    """In milliseconds."""

    def timeout_s(self, session: Session) -> float | None:
        """Return the time limit, which may be shorter than the session's, but not longer."""
        return self.timeout and min(self.timeout / 1000, session.record.limits.execution_timeout_s)


class ExecRequest(CodeRequest):
    """The body of POST /exec."""

    args: list[Annotated[str, Field(max_length=limits.MAX_ARGUMENT_CHARS), NO_NUL]] | None = Field(
        None, max_length=_MAX_ARGUMENTS
    )


@routes.add("POST", "/librechat/exec", "run", {})
async def execute(
    services: Services,
    principal: ChatPrincipal,
    stored: StoredFiles,
    body: ExecRequest,
    headers: RequestHeaders,
) -> JsonReply:
    key = headers.idempotency_key
    try:
        lang = languages.canonical(body.lang)
        session = await sessions.for_code(services, principal, body.runtime_session_hint, key)
        async with sessions.in_use(services, principal, session):
            notes = await inputs.place(principal, session, stored, body.files or [])
            request = languages.request_for(
                session, lang, body.code, body.args or [], body.timeout_s(session)
            )
            job: Job[Any]
            if isinstance(request, ExecutionRequest):
                job = await session.submitter.execute(principal, request, key)
            else:
                job = await session.submitter.run_command(principal, request, key, script=request.stdin)
            with results.stopping_on_hang_up(session, job):
                result = await job.wait_for_result()
            return json_reply(await results.describe(principal, session, stored, result, notes))
    except RequestError as error:
        return json_reply(results.describe_refusal(error))
