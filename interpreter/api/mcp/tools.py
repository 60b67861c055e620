"""The tools as MCP offers them: each call names its session, unless the URL has."""

import hashlib
import secrets
from dataclasses import dataclass, field

from pydantic import ValidationError

from interpreter.api.base_handlers import Services
from interpreter.api.mcp import protocol
from interpreter.api.request_body import format_validation_errors
from interpreter.api.signed_links import LinkSigner
from interpreter.api.tools import calls, catalog
from interpreter.api.tools.context import WatchedJob
from interpreter.errors import Invalid, NotFound
from interpreter.models import SessionRequest, Tool, ToolResult
from interpreter.policy.roles import Principal
from interpreter.sessions.messages import Json
from interpreter.sessions.session import Session

_SESSION_HELP_WITHOUT_DEFAULT = (
    "The sandbox's name. Leave it out in a connection's first call, to get a new sandbox and its name. "
    "Pass that name in every later call, or the variables and files will not be there."
)
_SESSION_HELP_WITH_DEFAULT = (
    "Leave it out to stay in the usual sandbox. Any other name is a separate one, made on first use."
)


@dataclass(frozen=True)
class McpTools:
    """The tools of one MCP request, with the rules for choosing each call's session."""

    services: Services
    principal: Principal
    links: LinkSigner
    pinned: str | None
    """The only session that calls can reach."""
    default_session: str | None
    image: str | None
    """The image of any session that a call creates."""
    deadline: float | None
    """When, by the event loop's clock, a call stops waiting for its job, before its client gives up."""
    watched: WatchedJob = field(default_factory=WatchedJob)

    async def list_all(self) -> list[Json]:
        """Describe the tools for `tools/list`, for the default session or else for a new one."""
        manager, default_name = self.services.sessions, self.pinned or self.default_session
        session = await manager.directory.lookup(self.principal, default_name) if default_name else None
        if session and session.record.state != "closed":
            environment = manager.catalog.describe_session(session.record)
        else:
            environment = manager.catalog.describe_new_session(self.principal, self.image)
        has_network = bool(environment.reachable or environment.can_install)
        return [
            self._tool_entry(tool, has_network=has_network)
            for tool in catalog.describe(environment, self.services.settings)
        ]

    def _tool_entry(self, tool: Tool, *, has_network: bool) -> Json:
        """Build a tool's MCP definition, with a `session` argument unless the URL pins one."""
        schema = tool.input_schema
        if not self.pinned:
            is_required = not (self.default_session or catalog.TOOLS[tool.name].can_start_session)
            if self.default_session:
                description = _SESSION_HELP_WITH_DEFAULT
            else:
                description = "The sandbox's name." if is_required else _SESSION_HELP_WITHOUT_DEFAULT
            schema["properties"]["session"] = {"type": "string", "description": description}
            schema["required"] += ["session"] * is_required
        hints = {
            "readOnlyHint": tool.is_read_only,
            "openWorldHint": has_network and tool.name.startswith("run_"),
        }
        return {
            "name": tool.name,
            "description": tool.description,
            "inputSchema": schema,
            "annotations": hints,
        }

    async def call(self, name: object, arguments: object, idempotency_key: str | None, version: str) -> Json:
        """Run a tool in the session that its arguments name, and return the result of `tools/call`."""
        try:
            tool_class = catalog.find_tool(str(name))
        except Invalid as error:
            raise protocol.JsonRpcError(protocol.INVALID_PARAMS, error.message) from None
        notices: list[str] = []

        async def run() -> ToolResult:
            requested_name = arguments.pop("session", None) if isinstance(arguments, dict) else None
            parsed = catalog.parse(tool_class.name, arguments or {})
            session, notice = await self._find_or_create_session(requested_name, tool_class, idempotency_key)
            notices.extend(filter(None, [notice]))
            max_chars = self.services.settings.max_text_chars
            call = calls.ToolCall(
                self.principal, session, self.links, max_chars, idempotency_key, self.deadline, self.watched
            )
            return await call.run(parsed)

        result = await calls.errors_as_results(run())
        content = protocol.as_content(result, version) + [
            {"type": "text", "text": f"[{text}]"} for text in notices
        ]
        return {"content": content, "isError": result.is_error, **protocol.as_meta(result)}

    async def _find_or_create_session(
        self, requested_name: object, tool_class: type[catalog.Arguments], idempotency_key: str | None
    ) -> tuple[Session, str]:
        """Return a call's session, with a notice for the model if the session is new to it."""
        if not isinstance(requested_name, str | None):
            raise Invalid("invalid_request", "session: it must be a string.")
        if self.pinned and requested_name and requested_name != self.pinned:
            raise Invalid("invalid_request", "These tools have one sandbox only. Leave `session` out.")
        manager, default_name = self.services.sessions, self.pinned or self.default_session
        notice = ""
        if (name := requested_name or default_name) is None:
            if not tool_class.can_start_session:
                raise Invalid("invalid_request", "session: give the name that your first call's result had.")
            # A retry with the same idempotency key must reach the same session.
            digest = idempotency_key and hashlib.sha256(idempotency_key.encode()).hexdigest()[:16]
            name = f"mcp-{digest or secrets.token_hex(8)}"
            notice = f'This is a new sandbox. To keep its variables and files, pass session "{name}"'
        found = await manager.directory.lookup(self.principal, name)
        if found and found.record.state != "closed":
            return found, notice
        if not (tool_class.can_start_session or name == default_name):
            message = f"The sandbox {name[:128]!r} is unknown or has expired. Start one with run_code."
            raise NotFound("session_not_found", message)
        try:
            request = SessionRequest(name=name, image=self.image)
        except ValidationError as error:
            raise Invalid(
                "invalid_request", f"No such session can be made. {format_validation_errors(error, 'field')}"
            ) from None
        if found and found.record.close_reason != "start_failed":
            notice = "The sandbox of this name had ended, with its variables and files. This is a new one"
        return (await manager.creator.create(self.principal, request))[0], notice
