"""JSON-RPC messages, and what differs between MCP's revisions."""

from typing import Any, Literal

from pydantic import StrictInt, StrictStr, ValidationError

from interpreter import __version__
from interpreter.api.request_body import format_validation_errors
from interpreter.api.routing import LenientModel
from interpreter.models import ToolResult
from interpreter.sessions.messages import Json

HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_VERSIONS = ("2026-07-28",)
DEFAULT_VERSION = "2025-03-26"
"""The revision that is assumed for a request that names none."""
_FIRST_VERSION_WITH_LINKS = "2025-06-18"
_MAX_TOKEN_CHARS = 1024
_VERSION_KEY = "io.modelcontextprotocol/protocolVersion"

PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND, INVALID_PARAMS = -32700, -32600, -32601, -32602
REFUSED, CANCELLED, HEADER_MISMATCH, UNSUPPORTED_VERSION = -32000, -32800, -32020, -32022

SERVER_INFO = {"name": "cellblock", "title": "Cellblock", "version": __version__}
_SERVER_DESCRIPTION = {
    "capabilities": {"tools": {"listChanged": False}},
    "instructions": "A sandbox that runs Python and Bash, and keeps variables and files between calls.",
}
CACHE_HINTS = {"cacheScope": "private", "ttlMs": 60_000}


class JsonRpcError(Exception):
    """An error that is sent to the client as a JSON-RPC error object."""

    def __init__(self, code: int, message: str, data: Json | None = None) -> None:
        super().__init__(message)
        self.code = code
        self._error = {"code": code, "message": message, **({"data": data} if data else {})}

    def as_reply(self, request_id: str | int | None) -> Json:
        return {"jsonrpc": "2.0", "id": request_id, "error": self._error}


class Message(LenientModel):
    """A JSON-RPC request, notification or response from a client."""

    jsonrpc: Literal["2.0"]
    id: StrictStr | StrictInt | None = None
    method: str | None = None
    """The method's name. None in a client's response, though this server sends no requests."""
    params: dict[str, Any] | None = None

    @classmethod
    def parse(cls, document: object) -> "Message":
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            raise JsonRpcError(
                INVALID_REQUEST, f"No JSON-RPC message. {format_validation_errors(error, 'field')}"
            ) from None

    def param(self, name: str) -> Any:
        return (self.params or {}).get(name)

    @property
    def progress_token(self) -> str | int | None:
        """The token by which a tool call asks for progress, if it has a valid one."""
        meta = self.param("_meta") if self.method == "tools/call" else None
        token = meta.get("progressToken") if isinstance(meta, dict) else None
        is_valid = type(token) in (str, int) and len(str(token)) <= _MAX_TOKEN_CHARS
        return token if is_valid else None

    def progress_notification(self, progress: float, message: str) -> Json:
        params = {"progressToken": self.progress_token, "progress": progress, "message": message}
        return {"jsonrpc": "2.0", "method": "notifications/progress", "params": params}

    def version(self, in_header: str | None) -> str:
        """Return the MCP revision that the message uses. Refuse an unsupported or contradictory one."""
        meta = self.param("_meta")
        stated = meta.get(_VERSION_KEY) if isinstance(meta, dict) else None
        if stated and in_header and stated != in_header:
            raise JsonRpcError(
                HEADER_MISMATCH, "The MCP-Protocol-Version header is not the version in _meta."
            )
        version = str(stated or in_header or DEFAULT_VERSION)
        if (
            version not in (supported := [*HANDSHAKE_VERSIONS, *STATELESS_VERSIONS])
            and self.method != "initialize"
        ):
            data = {"supported": supported, "requested": version[:40]}
            raise JsonRpcError(UNSUPPORTED_VERSION, f"This server speaks MCP {', '.join(supported)}.", data)
        return version

    def result_reply(self, result: Json, version: str) -> Json:
        """Wrap a result in the JSON-RPC response to this message."""
        if version in STATELESS_VERSIONS:
            result = {
                **result,
                "resultType": "complete",
                "_meta": {**result.get("_meta", {}), "io.modelcontextprotocol/serverInfo": SERVER_INFO},
            }
        return {"jsonrpc": "2.0", "id": self.id, "result": result}


def initialize_result(requested_version: object) -> Json:
    """Build the result of `initialize`, with the client's revision or else the latest that has it."""
    agreed = requested_version if requested_version in HANDSHAKE_VERSIONS else HANDSHAKE_VERSIONS[-1]
    return {"protocolVersion": agreed, "serverInfo": SERVER_INFO, **_SERVER_DESCRIPTION}


def discover_result() -> Json:
    """Build the result of `server/discover`."""
    return {
        "supportedVersions": [*HANDSHAKE_VERSIONS, *STATELESS_VERSIONS],
        **_SERVER_DESCRIPTION,
        **CACHE_HINTS,
    }


def as_meta(result: ToolResult) -> Json:
    """Return what a program needs of a result. Some clients show `structuredContent` in place of the text."""
    facts = {"cellblock/execution_id": result.execution_id, "cellblock/is_running": result.is_running}
    return {"_meta": facts} if result.execution_id else {}


def as_content(result: ToolResult, version: str) -> list[Json]:
    """Convert a tool's result to the content blocks that an MCP revision has."""
    content: list[Json] = [{"type": "text", "text": result.text}]
    content += [{"type": "image", "mimeType": image.mime_type, "data": image.data} for image in result.images]
    if version >= _FIRST_VERSION_WITH_LINKS:
        content += [
            {"type": "resource_link", "uri": link.url, "name": link.path, "size": link.size}
            for link in result.links
        ]
    return content
