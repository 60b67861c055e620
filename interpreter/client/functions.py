"""The caller's functions that a cell's code may call: plain callables, or the tools of an MCP client."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextvars import copy_context
from functools import partial
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model
from pydantic.fields import FieldInfo
from pydantic_core import to_json

from interpreter.errors import Invalid

_Parameter = inspect.Parameter


class Function:
    """A function of yours that a cell's code may call.

    Its name, description and schema come from its signature and docstring, unless they are given. Arguments
    are converted to the annotated types. With `input_schema`, they are passed as they come, by name.
    """

    def __init__(
        self,
        handler: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        input_schema: Mapping[str, Any] | None = None,
        awaitable: bool = False,
    ) -> None:
        """`awaitable` makes it an `async def` in the sandbox. The handler itself may be either kind."""
        self.handler, self.awaitable = handler, awaitable
        named = handler.func if isinstance(handler, partial) else handler
        self.name = name or getattr(named, "__name__", type(named).__name__)
        self.description = description or inspect.getdoc(named)
        self._parameters: list[_Parameter] = []
        self._model: type[BaseModel] | None = None
        if input_schema is None:
            input_schema = self._read_signature(named)
        self.input_schema = dict(input_schema)

    def __repr__(self) -> str:
        return f"<Function {self.name}>"

    def _read_signature(self, annotated: Any) -> dict[str, Any]:
        """Build the model that converts arguments, and return its schema."""
        try:
            parameters = inspect.signature(self.handler).parameters.values()
            routine = annotated if inspect.isroutine(annotated) else type(annotated).__call__
            types = get_type_hints(routine, include_extras=True)
            self._parameters = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            takes_others = any(each.kind is each.VAR_KEYWORD for each in parameters)
            # A parameter may have a name that a model cannot, such as `json` or `_id`.
            fields: dict[str, Any] = {
                f"field_{number}": _field(each, types.get(each.name, Any))
                for number, each in enumerate(self._parameters)
            }
            config = ConfigDict(extra="allow" if takes_others else "forbid")
            model: type[BaseModel] = create_model(self.name, __config__=config, **fields)
            self._model = model
            return model.model_json_schema()
        except (PydanticUserError, NameError, TypeError, ValueError) as error:
            why = str(error).partition("\n")[0]
            message = f"{self.name} has no JSON Schema: {why} Wrap it in Function, with an input_schema."
            raise Invalid("invalid_schema", message) from None

    @property
    def declaration(self) -> dict[str, Any]:
        """The function as the native API takes it. A prompt for a model can be made from this."""
        fields = ("name", "description", "input_schema", "awaitable")
        return {field: getattr(self, field) for field in fields}

    def _bind(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        if self._model is None:
            return partial(self.handler, **arguments)
        parsed = self._model.model_validate(arguments)
        values, named = [], dict(parsed.model_extra or {})
        for number, parameter in enumerate(self._parameters):
            value = getattr(parsed, f"field_{number}")
            if parameter.kind is parameter.POSITIONAL_ONLY:
                values.append(value)
            elif parameter.name in arguments or isinstance(parameter.default, FieldInfo):
                named[parameter.name] = value
        return partial(self.handler, *values, **named)

    async def answer(self, arguments: dict[str, Any], threads: Executor) -> bytes:
        """Call the handler, and return its value as JSON. One that blocks runs in a thread."""
        call = self._bind(arguments)
        if inspect.iscoroutinefunction(self.handler):
            value = call()
        else:
            value = await asyncio.get_running_loop().run_in_executor(threads, copy_context().run, call)
        return to_json(
            await value if inspect.isawaitable(value) else value, fallback=_plain, inf_nan_mode="null"
        )


def _field(parameter: _Parameter, kind: Any) -> tuple[Any, Any]:
    """Return the type and the `Field` that stand for a parameter in a model."""
    if isinstance(parameter.default, FieldInfo):
        return Annotated[kind, parameter.default], Field(alias=parameter.name)
    if parameter.default is parameter.empty:
        return kind, Field(alias=parameter.name)
    # As a factory, so that a default such as a connection stays out of the schema.
    return kind, Field(default_factory=lambda: parameter.default, alias=parameter.name)


def _plain(value: Any) -> Any:
    """Convert a data frame to its rows, and an array or a NumPy number to its like in Python."""
    if hasattr(value, "columns") and hasattr(value, "to_dict"):
        return value.to_dict("records")
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it returned a {type(value).__name__}, which is not JSON")


Functions = Sequence[Callable[..., Any] | Function | Mapping[str, Any]]
"""What `functions` takes. A mapping only declares a function, whose calls you then answer yourself."""


def split_functions(functions: Functions) -> tuple[list[dict[str, Any]], dict[str, Function]]:
    """Return the declarations of all the functions, and those that have a handler by name."""
    wrapped = [Function(each) if callable(each) else each for each in functions]
    declarations = [each.declaration if isinstance(each, Function) else dict(each) for each in wrapped]
    return declarations, {each.name: each for each in wrapped if isinstance(each, Function)}
