"""Routes that list and call a model's tools in one session."""

from pydantic import RootModel

from interpreter.api.base_handlers import Services
from interpreter.api.routing import EventStreamReply, JsonReply, Reply, RequestHeaders, Routes
from interpreter.api.signed_links import LinkSigner
from interpreter.api.tools import calls, catalog, streaming
from interpreter.models import Page, Tool, ToolResult
from interpreter.policy.roles import Principal
from interpreter.sessions.session import Session

routes = Routes()
_TOOLS = "/v1/sessions/{session}/tools"


@routes.add("GET", _TOOLS, "read", {200: Page[Tool]})
async def list_tools(services: Services, session: Session) -> JsonReply:
    """List the tools, as described for this session's image and limits."""
    environment = services.sessions.catalog.describe_session(session.record)
    return JsonReply(Page(items=catalog.describe(environment, services.settings)))


class ToolArguments(RootModel[object]):
    """A tool's arguments as the model gave them: an object, or its JSON text."""


@routes.add("POST", _TOOLS + "/{name}", "run", {200: ToolResult}, events=True)
async def call_tool(
    services: Services,
    principal: Principal,
    session: Session,
    name: str,
    body: ToolArguments,
    headers: RequestHeaders,
    links: LinkSigner,
) -> Reply:
    """Carry out a model's tool call. What the model got wrong is a result with `is_error`.

    A stream has the events of the call's execution or command, if any, and then one `tool_result` event.
    """
    session.require_usable()
    call = calls.ToolCall(
        principal, session, links, services.settings.max_text_chars, headers.idempotency_key
    )

    async def run() -> ToolResult:
        return await call.run(catalog.parse(name, body.root))

    if headers.wants_events:
        after = headers.cursor(session.log, 0)
        pages = streaming.events_then_result(lambda: calls.errors_as_results(run()), call.watched, after)
        return EventStreamReply(session.log, pages)
    return JsonReply(await calls.errors_as_results(run()))
