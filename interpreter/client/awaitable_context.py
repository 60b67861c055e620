"""A decorator that lets one call be awaited, or entered with `async with`."""

import functools
from collections.abc import Awaitable, Callable, Generator
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, ParamSpec, TypeVar

Params = ParamSpec("Params")
Resource = TypeVar("Resource", bound=AbstractAsyncContextManager[Any])


class AwaitableContext(Generic[Resource]):
    """A resource being created, which can be awaited or entered with `async with`."""

    def __init__(self, pending: Awaitable[Resource]) -> None:
        self._pending = pending

    def __await__(self) -> Generator[Any, None, Resource]:
        return self._pending.__await__()

    async def __aenter__(self) -> Resource:
        self._resource = await self._pending
        await self._resource.__aenter__()
        return self._resource

    async def __aexit__(self, *exception: Any) -> None:
        await self._resource.__aexit__(*exception)


def awaitable_context(
    function: Callable[Params, Awaitable[Resource]],
) -> Callable[Params, AwaitableContext[Resource]]:
    """Let the call of an async function that returns a context manager be entered directly."""

    @functools.wraps(function)
    def wrapper(*args: Params.args, **kwargs: Params.kwargs) -> AwaitableContext[Resource]:
        return AwaitableContext(function(*args, **kwargs))

    return wrapper
