"""Functions that a caller offers to a cell's code: their declarations, their calls and the answers."""

import keyword
from collections import Counter
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator
from pydantic_core import to_json

from interpreter.common import limits
from interpreter.models.base import Identifier, Request, Result


def _check_name(name: str) -> str:
    if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
        raise ValueError(f"{name!r} cannot be a function's name in Python: use letters, digits and '_'")
    return name


class FunctionDeclaration(Request):
    """A function of the caller's, which the cell's code may call."""

    name: Annotated[Identifier, AfterValidator(_check_name)]
    description: str | None = Field(None, max_length=limits.MAX_FUNCTION_DESCRIPTION_CHARS)
    """Its docstring in the sandbox."""
    input_schema: dict[str, Any] | None = None
    """A JSON Schema for its arguments, as an object. Arguments by position follow its `properties`."""
    awaitable: bool = False
    """Define it with `async def`, for `await` and `asyncio.gather`."""


def _check_together(functions: list[FunctionDeclaration]) -> list[FunctionDeclaration]:
    for name, count in Counter(function.name for function in functions).most_common(1):
        if count > 1:
            raise ValueError(f"{count} functions are named {name!r}")
    if (size := len(to_json(functions))) > limits.MAX_FUNCTIONS_BYTES:
        raise ValueError(f"they take {size:,} bytes, and the limit is {limits.MAX_FUNCTIONS_BYTES:,}")
    return functions


FunctionDeclarations = Annotated[
    list[FunctionDeclaration], Field(max_length=limits.MAX_FUNCTIONS), AfterValidator(_check_together)
]


class FunctionCall(Result):
    """A call of one of the caller's functions, which waits for its answer."""

    id: str
    name: str
    arguments: dict[str, Any]
    """The arguments by name. They fit the function's schema, but untrusted code chose them."""


class FunctionResultRequest(Request):
    """The answer to a function call: a `value` or an `error`."""

    id: Identifier
    value: Any = None
    """What the call returns in the code: any JSON, or null."""
    error: str | None = Field(None, max_length=limits.MAX_FUNCTION_ERROR_CHARS)
    """The message of the `FunctionError` that the call raises instead."""
    wait: bool = True
    """Wait until the execution ends or needs another answer."""

    @model_validator(mode="after")
    def _require_one_answer(self) -> Self:
        if self.error is None and "value" not in self.model_fields_set:
            raise ValueError("give a value, which may be null, or an error")
        if self.error is not None and self.value is not None:
            raise ValueError("give a value or an error, not both")
        return self
