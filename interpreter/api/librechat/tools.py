"""Turns LibreChat's tools into functions, under the names that it tells its model."""

import keyword
import re
from collections.abc import Sequence
from typing import Any

from pydantic import Field, ValidationError

from interpreter.api.request_body import format_validation_errors
from interpreter.api.routing import LenientModel
from interpreter.common import limits
from interpreter.errors import Invalid
from interpreter.models import ExecutionRequest, FunctionDeclaration
from interpreter.sessions.argument_schemas import require_usable_schemas

_BASH_WORDS = re.compile(
    "case|coproc|declare|do|done|elif|else|esac|export|fi|for|function|if|in|local|readonly|select|then|time"
    "|typeset|unset|until|while"
)
_BRIDGE = "_cellblock.hooks.bash_functions"


class Tool(LenientModel):
    """A tool of LibreChat's that code may call."""

    name: str = Field(min_length=1, max_length=1024)
    parameters: dict[str, Any] | None = None


def _identifier(name: str, separators: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9_]", "", re.sub(separators, "_", name))
    return f"_{plain}" if plain[:1].isdigit() else plain


def python_name(name: str) -> str:
    plain = _identifier(name, r"[-\s]")
    return f"{plain}_tool" if keyword.iskeyword(plain) else plain


def bash_name(name: str) -> str:
    plain = _identifier(name, r"[-\s.]")
    return f"{plain}_tool" if _BASH_WORDS.fullmatch(plain) else plain


async def _declare(project_id: str, name: str, tool: Tool) -> FunctionDeclaration:
    function = FunctionDeclaration(name=name, input_schema=tool.parameters, awaitable=True)
    try:
        await require_usable_schemas(project_id, [function])
    except Invalid:
        # LibreChat checks the arguments too, and one odd schema must not cost a model all its tools.
        function.input_schema = None
    return function


async def cell_for(
    project_id: str, lang: str, code: str, tools: Sequence[Tool], **fields: Any
) -> tuple[ExecutionRequest, dict[str, str]]:
    """Return a cell that runs Python or bash with these tools, and the tools' names by their functions'."""
    if lang not in ("py", "bash"):
        raise Invalid("unknown_language", "Only Python and bash can call tools.")
    named = [((bash_name if lang == "bash" else python_name)(tool.name), tool) for tool in tools]
    if len(named) > limits.MAX_FUNCTIONS:
        words = {*re.findall(r"\w+", code)}
        named = [(name, tool) for name, tool in named if name in words]
    if lang == "bash":
        functions = ", ".join(f"{name!r}: {python_name(name)}" for name, _ in named)
        code = f"import {_BRIDGE}\nawait {_BRIDGE}.run({code!r}, {{{functions}}})"
    elif "asyncio" in code or "json" in code:
        # LibreChat's examples use these without importing them.
        code = f"import asyncio, json\n{code}"
    try:
        declared = [await _declare(project_id, python_name(name), tool) for name, tool in named]
        cell = ExecutionRequest(code=code, functions=declared, **fields)
    except ValidationError as error:
        message = f"The code cannot be run with these tools. {format_validation_errors(error, 'field')}"
        raise Invalid("invalid_request", message) from None
    return cell, {python_name(name): tool.name for name, tool in named}
