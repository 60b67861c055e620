"""Tools for a model, bound to one session."""

from pydantic import RootModel

from interpreter.api.base import Services
from interpreter.api.links import Links
from interpreter.api.routing import Json, RequestHeaders, Routes
from interpreter.api.tools import calls, catalog
from interpreter.models import Page, Tool, ToolResult
from interpreter.policy.roles import Principal
from interpreter.sessions.session import Session

routes = Routes()
_TOOLS = "/v1/sessions/{session}/tools"


@routes.add("GET", _TOOLS, "read", {200: Page[Tool]})
async def list_tools(services: Services, session: Session) -> Json:
    """List the tools, as described for this session's image and limits."""
    environment = services.sessions.catalog.describe_session(session.record)
    return Json(Page(items=catalog.describe(environment, services.settings)))


class ToolArguments(RootModel[object]):
    """As the model gave them: an object, or its JSON text."""


@routes.add("POST", _TOOLS + "/{name}", "run", {200: ToolResult})
async def call_tool(
    services: Services,
    principal: Principal,
    session: Session,
    name: str,
    body: ToolArguments,
    headers: RequestHeaders,
    links: Links,
) -> Json:
    """Carry out a model's tool call. What the model got wrong is a result with `is_error`."""
    session.require_usable()
    call = calls.Call(principal, session, links, services.settings.max_text_chars, headers.idempotency_key)

    async def carry_out() -> ToolResult:
        return await call.carry_out(catalog.parse(name, body.root))

    return Json(await calls.with_errors_told(carry_out()))
