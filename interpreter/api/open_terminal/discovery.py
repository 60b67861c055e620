"""What Open WebUI asks before a chat uses a tool: the features, the tools and the system prompt."""

from functools import cache

from pydantic_core import to_json

from interpreter.api.open_terminal import commands, files, searches, terminals, tools
from interpreter.api.open_terminal.caller import HOME
from interpreter.api.routing import JsonReply, Routes, json_reply
from interpreter.policy.access_control import AccessControl
from interpreter.policy.roles import Principal

routes = Routes()
_PROMPT = (
    f"You have a private Linux sandbox with Bash and Python, and no root. Keep files in {HOME}, where they "
    "last and the user can see them. The network reaches only what the operator allows. To show the user a "
    "file, such as a chart, call display_file."
)


@routes.add("GET", "/health", "public", {})
async def get_health() -> JsonReply:
    return json_reply({"status": "ok"})


@routes.add("GET", "/api/config", "read", {})
async def get_config(access_control: AccessControl, principal: Principal) -> JsonReply:
    """List the features. It takes a token, so that Open WebUI's check of a connection tests that too."""
    policy = access_control.projects.get(principal.project_id).policy
    return json_reply({"features": {"terminal": policy.has_terminals, "notebooks": True, "system": True}})


@routes.add("GET", "/system", "read", {})
async def get_system_prompt() -> JsonReply:
    return json_reply({"prompt": _PROMPT})


@routes.add("GET", "/openapi.json", "read", {})
async def get_tools() -> JsonReply:
    return JsonReply(_tools_json())


@cache
def _tools_json() -> bytes:
    return to_json(tools.document([*commands.routes, *files.routes, *searches.routes, *terminals.routes]))
