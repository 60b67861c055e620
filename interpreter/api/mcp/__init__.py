"""The Model Context Protocol over streamable HTTP, with no state but the sessions."""

from interpreter.api.mcp.transport import McpHandler, routes

__all__ = ["McpHandler", "routes"]
