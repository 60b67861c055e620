"""Turns the tools of an MCP client into functions that a cell's code may call."""

import asyncio
import keyword
import re
from typing import Any

from interpreter.client.functions import Function


class ToolError(Exception):
    """An MCP tool reported an error."""


def _as_json(model: Any) -> Any:
    """Return a result with the protocol's own field names, which the package's versions spell differently."""
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


def _python_name(name: str) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
    return f"{name}_" if keyword.iskeyword(name) else name


def _value_of(result: dict[str, Any]) -> Any:
    """Return a tool's structured content, or else its text, or else its list of contents."""
    contents = result.get("content", [])
    text = "\n".join(content["text"] for content in contents if content["type"] == "text")
    if result.get("isError"):
        raise ToolError(text)
    if "structuredContent" in result:
        return result["structuredContent"]
    return text if all(content["type"] == "text" for content in contents) else contents


async def mcp_functions(client: Any, *, awaitable: bool = False) -> list[Function]:
    """Return a function for each tool of a connected `mcp.Client`. In a name, `_` replaces `-` and the like.

    The calls run on this event loop, which must therefore stay free while a cell runs.
    """
    loop = asyncio.get_running_loop()

    def wrap(tool: dict[str, Any]) -> Function:
        async def call(**arguments: Any) -> Any:
            calling = asyncio.run_coroutine_threadsafe(client.call_tool(tool["name"], arguments), loop)
            return _value_of(_as_json(await asyncio.wrap_future(calling)))

        name, description = _python_name(tool["name"]), tool.get("description")
        return Function(
            call, name=name, description=description, input_schema=tool["inputSchema"], awaitable=awaitable
        )

    page = _as_json(await client.list_tools())
    tools = page["tools"]
    while cursor := page.get("nextCursor"):
        page = _as_json(await client.list_tools(cursor=cursor))
        tools += page["tools"]
    return list(map(wrap, tools))
