"""The functions that a cell's caller has declared. Each call goes to the supervisor, and waits."""

import asyncio
import builtins
import inspect
import json
import socket
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from .. import function_wire

_READ_SIZE = 256 * 1024
_MISSING = object()


class FunctionError(RuntimeError):
    """A function of the caller's failed, or could not be called."""


class _Cell(NamedTuple):
    names: set[str]
    address: str
    is_dry_run: bool


_cell = _Cell(set(), "", is_dry_run=False)
# Each call takes a descriptor, and code may gather thousands.
_slots: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = weakref.WeakKeyDictionary()


def _to_json(value: Any) -> Any:
    """Convert the arrays, dates and sets that data work is full of."""
    for method in ("tolist", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    if isinstance(value, set | frozenset | range):
        return list(value)
    raise TypeError(f"a {type(value).__name__} is not JSON")


def _encode(name: str, parameters: Sequence[str], values: Sequence[Any], named: dict[str, Any]) -> bytes:
    """Return a call's line. Values without a name are taken in the order of the schema's properties."""
    __tracebackhide__ = True
    if name not in _cell.names:
        raise FunctionError(f"{name}() is not among the functions that were sent with this cell.")
    if _cell.is_dry_run:
        raise FunctionError(f"{name}() was not called, because this is a dry run.")
    if len(values) > len(parameters):
        raise TypeError(f"{name}() takes {len(parameters)} arguments by position. Give the others by name.")
    arguments = dict(zip(parameters, values, strict=False))
    if twice := arguments.keys() & named.keys():
        raise TypeError(f"{name}() got two values for the argument {min(twice)!r}.")
    try:
        call = {"name": name, "arguments": arguments | named}
        line = json.dumps(call, default=_to_json, allow_nan=False, ensure_ascii=False).encode() + b"\n"
    except (TypeError, ValueError) as error:
        raise TypeError(f"The arguments of {name}() cannot be sent: {error}.") from None
    if len(line) > function_wire.MAX_CALL_BYTES:
        sizes = f"{len(line):,} bytes, and the limit is {function_wire.MAX_CALL_BYTES:,}"
        raise ValueError(f"The arguments of {name}() take {sizes}. Pass a file's path instead.")
    return line


def _decode(name: str, data: bytearray) -> Any:
    """Return a reply's value, or raise its error."""
    __tracebackhide__ = True
    try:
        reply = json.loads(data)
    except ValueError:
        raise FunctionError(f"{name}() got no answer, because its cell has ended.") from None
    if "error" in reply:
        raise (TypeError if reply["kind"] == "arguments" else FunctionError)(f"{name}(): {reply['error']}")
    return reply["value"]


def _make_function(name: str, parameters: Sequence[str]) -> Callable[..., Any]:
    def call(*values: Any, **named: Any) -> Any:
        __tracebackhide__ = True
        line, reply = _encode(name, parameters, values, named), bytearray()
        with socket.socket(socket.AF_UNIX) as connection, suppress(ConnectionError):
            # Code may have set a default timeout, for its own sockets.
            connection.settimeout(None)
            connection.connect(_cell.address)
            connection.sendall(line)
            while data := connection.recv(_READ_SIZE):
                reply += data
        return _decode(name, reply)

    return call


def _make_coroutine_function(name: str, parameters: Sequence[str]) -> Callable[..., Any]:
    async def call(*values: Any, **named: Any) -> Any:
        __tracebackhide__ = True
        line, reply, address = _encode(name, parameters, values, named), bytearray(), _cell.address
        loop = asyncio.get_running_loop()
        async with _slots.setdefault(loop, asyncio.Semaphore(function_wire.MAX_OPEN_CALLS)):
            with socket.socket(socket.AF_UNIX) as connection, suppress(ConnectionError):
                connection.setblocking(False)
                await loop.sock_connect(connection, address)
                await loop.sock_sendall(connection, line)
                while data := await loop.sock_recv(connection, _READ_SIZE):
                    reply += data
        return _decode(name, reply)

    return call


def _define(declaration: dict[str, Any]) -> Callable[..., Any]:
    """Make a function, with the name, docstring and signature that `help` shows."""
    name, parameters = declaration["name"], declaration["parameters"]
    function: Any = (_make_coroutine_function if declaration["awaitable"] else _make_function)(
        name, parameters
    )
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "__main__", declaration["description"]
    # A property's name need not be one that Python allows.
    with suppress(ValueError):
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        if parameters:
            function.__signature__ = inspect.Signature([inspect.Parameter(each, kind) for each in parameters])
    return function  # type: ignore[no-any-return]


@contextmanager
def declared(request: dict[str, Any], namespace: dict[str, Any], hidden: dict[str, Any]) -> Iterator[None]:
    """Give a cell the functions that its request declares. `hidden` has the names that are no variables.

    A name that was in use gets its value back afterwards. Other functions stay, to explain themselves if a
    later cell calls them.
    """
    global _cell
    if not (declarations := request["metadata"].get("cellblock_functions")):
        yield
        return
    functions = {each["name"]: _define(each) for each in declarations["functions"]}
    shadowed = {name: namespace.get(name, _MISSING) for name in functions}
    variables = {name for name, value in shadowed.items() if hidden.get(name, _MISSING) is not value}
    try:
        address = function_wire.address(request["header"]["msg_id"])
        _cell = _Cell({*functions}, address, declarations["is_dry_run"])
        for names in (namespace, hidden):
            names.update(functions)
            names.setdefault("FunctionError", FunctionError)
        yield
    finally:
        _cell = _Cell(set(), "", is_dry_run=False)
        for name, function in functions.items():
            if namespace.get(name) is not function:
                continue
            if shadowed[name] is not _MISSING:
                namespace[name] = shadowed[name]
                hidden[name] = function if name in variables else shadowed[name]
            elif hasattr(builtins, name):
                del namespace[name]
