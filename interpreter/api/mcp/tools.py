"""The tools as MCP offers them: each call names its session, unless the URL has."""

import hashlib
import secrets
from dataclasses import dataclass

from pydantic import ValidationError

from interpreter.api.base import Services
from interpreter.api.bodies import name_problems
from interpreter.api.links import Links
from interpreter.api.mcp import protocol
from interpreter.api.tools import calls, catalog
from interpreter.errors import Invalid, NotFound
from interpreter.models import SessionRequest, Tool, ToolResult
from interpreter.policy.roles import Principal
from interpreter.sessions.messages import Json
from interpreter.sessions.session import Session

_TO_BE_GIVEN = (
    "The sandbox's name. Leave it out in a connection's first call, to get a new sandbox and its name. "
    "Pass that name in every later call, or the variables and files will not be there."
)
_HAS_DEFAULT = (
    "Leave it out to stay in the usual sandbox. Any other name is a separate one, made on first use."
)


@dataclass(frozen=True)
class Toolbox:
    services: Services
    principal: Principal
    links: Links
    pinned: str | None
    """The only session that calls can reach."""
    default: str | None
    image: str | None
    """For new sessions."""

    async def list_all(self) -> list[Json]:
        manager, usual = self.services.sessions, self.pinned or self.default
        session = await manager.directory.lookup(self.principal, usual) if usual else None
        if session and session.record.state != "closed":
            environment = manager.catalog.describe_session(session.record)
        else:
            environment = manager.catalog.describe_new_session(self.principal, self.image)
        is_open = bool(environment.reachable or environment.can_install)
        return [
            self._entry(tool, is_open=is_open)
            for tool in catalog.describe(environment, self.services.settings)
        ]

    def _entry(self, tool: Tool, *, is_open: bool) -> Json:
        schema = tool.input_schema
        if not self.pinned:
            is_needed = not (self.default or catalog.KINDS[tool.name].can_come_first)
            words = _HAS_DEFAULT if self.default else "The sandbox's name." if is_needed else _TO_BE_GIVEN
            schema["properties"]["session"] = {"type": "string", "description": words}
            schema["required"] += ["session"] * is_needed
        hints = {"readOnlyHint": tool.is_read_only, "openWorldHint": is_open and tool.name.startswith("run_")}
        return {
            "name": tool.name,
            "description": tool.description,
            "inputSchema": schema,
            "annotations": hints,
        }

    async def call(self, name: object, arguments: object, key: str | None, version: str) -> Json:
        try:
            kind = catalog.kind_of(str(name))
        except Invalid as error:
            raise protocol.Fault(protocol.INVALID_PARAMS, error.message) from None
        remarks: list[str] = []

        async def carry_out() -> ToolResult:
            named = arguments.pop("session", None) if isinstance(arguments, dict) else None
            parsed = catalog.parse(kind.name, arguments or {})
            session, remark = await self._session(named, kind, key)
            remarks.extend(filter(None, [remark]))
            call = calls.Call(self.principal, session, self.links, self.services.settings.max_text_chars, key)
            return await call.carry_out(parsed)

        result = await calls.with_errors_told(carry_out())
        content = protocol.as_content(result, version) + [{"type": "text", "text": f"[{r}]"} for r in remarks]
        return {"content": content, "isError": result.is_error}

    async def _session(
        self, named: object, kind: type[catalog.Arguments], key: str | None
    ) -> tuple[Session, str]:
        """With what the model must be told about it, if anything."""
        if not isinstance(named, str | None):
            raise Invalid("invalid_request", "session: it must be a string.")
        if self.pinned and named and named != self.pinned:
            raise Invalid("invalid_request", "These tools have one sandbox only. Leave `session` out.")
        manager, usual = self.services.sessions, self.pinned or self.default
        remark = ""
        if (name := named or usual) is None:
            if not kind.can_come_first:
                raise Invalid("invalid_request", "session: give the name that your first call's result had.")
            # A retry must come to the same one.
            name = f"mcp-{hashlib.sha256(key.encode()).hexdigest()[:16] if key else secrets.token_hex(8)}"
            remark = f'This is a new sandbox. To keep its variables and files, pass session "{name}"'
        found = await manager.directory.lookup(self.principal, name)
        if found and found.record.state != "closed":
            return found, remark
        if not (kind.can_come_first or name == usual):
            message = f"The sandbox {name[:128]!r} is unknown or has expired. Start one with run_code."
            raise NotFound("session_not_found", message)
        try:
            request = SessionRequest(name=name, image=self.image)
        except ValidationError as error:
            raise Invalid(
                "invalid_request", f"No such session can be made. {name_problems(error, 'field')}"
            ) from None
        if found and found.record.close_reason != "start_failed":
            remark = "The sandbox of this name had ended, with its variables and files. This is a new one"
        return (await manager.creator.create(self.principal, request))[0], remark
