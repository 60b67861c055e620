"""JSON-RPC messages, and what differs between MCP's revisions."""

from typing import Any, Literal

from pydantic import StrictInt, StrictStr, ValidationError

from interpreter import __version__
from interpreter.api.bodies import name_problems
from interpreter.api.routing import Lenient
from interpreter.models import ToolResult
from interpreter.sessions.messages import Json

WITH_HANDSHAKE = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS = ("2026-07-28",)
UNSTATED = "2025-03-26"
"""What a request that names no revision is taken for."""
_FIRST_WITH_LINKS = "2025-06-18"
_VERSION_KEY = "io.modelcontextprotocol/protocolVersion"

PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND, INVALID_PARAMS = -32700, -32600, -32601, -32602
REFUSED, CANCELLED, HEADER_MISMATCH, UNSUPPORTED_VERSION = -32000, -32800, -32020, -32022

SERVER = {"name": "cellblock", "title": "Cellblock", "version": __version__}
_ABOUT = {
    "capabilities": {"tools": {"listChanged": False}},
    "instructions": "A sandbox that runs Python and Bash, and keeps variables and files between calls.",
}
FRESH_FOR_A_MINUTE = {"cacheScope": "private", "ttlMs": 60_000}


class Fault(Exception):
    def __init__(self, code: int, message: str, data: Json | None = None) -> None:
        super().__init__(message)
        self.code = code
        self._error = {"code": code, "message": message, **({"data": data} if data else {})}

    def as_reply(self, request_id: str | int | None) -> Json:
        return {"jsonrpc": "2.0", "id": request_id, "error": self._error}


class Message(Lenient):
    jsonrpc: Literal["2.0"]
    id: StrictStr | StrictInt | None = None
    method: str | None = None
    """None in a client's answer, though we never ask."""
    params: dict[str, Any] | None = None

    @classmethod
    def parse(cls, document: object) -> "Message":
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            raise Fault(INVALID_REQUEST, f"No JSON-RPC message. {name_problems(error, 'field')}") from None

    def param(self, name: str) -> Any:
        return (self.params or {}).get(name)

    def version(self, in_header: str | None) -> str:
        meta = self.param("_meta")
        stated = meta.get(_VERSION_KEY) if isinstance(meta, dict) else None
        if stated and in_header and stated != in_header:
            raise Fault(HEADER_MISMATCH, "The MCP-Protocol-Version header is not the version in _meta.")
        version = str(stated or in_header or UNSTATED)
        if version not in (supported := [*WITH_HANDSHAKE, *STATELESS]) and self.method != "initialize":
            data = {"supported": supported, "requested": version[:40]}
            raise Fault(UNSUPPORTED_VERSION, f"This server speaks MCP {', '.join(supported)}.", data)
        return version

    def answer(self, result: Json, version: str) -> Json:
        if version in STATELESS:
            result = {
                **result,
                "resultType": "complete",
                "_meta": {"io.modelcontextprotocol/serverInfo": SERVER},
            }
        return {"jsonrpc": "2.0", "id": self.id, "result": result}


def greeting(asked: object) -> Json:
    agreed = asked if asked in WITH_HANDSHAKE else WITH_HANDSHAKE[-1]
    return {"protocolVersion": agreed, "serverInfo": SERVER, **_ABOUT}


def discovery() -> Json:
    return {"supportedVersions": [*WITH_HANDSHAKE, *STATELESS], **_ABOUT, **FRESH_FOR_A_MINUTE}


def as_content(result: ToolResult, version: str) -> list[Json]:
    content: list[Json] = [{"type": "text", "text": result.text}]
    content += [{"type": "image", "mimeType": image.mime_type, "data": image.data} for image in result.images]
    if version >= _FIRST_WITH_LINKS:
        content += [
            {"type": "resource_link", "uri": link.url, "name": link.path, "size": link.size}
            for link in result.links
        ]
    return content
