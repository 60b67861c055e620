"""Lets one call be awaited, or entered with `async with`."""

import functools
from collections.abc import Awaitable, Callable, Generator
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Resource = TypeVar("Resource", bound=AbstractAsyncContextManager[Any])


class Opening(Generic[Resource]):
    def __init__(self, making: Awaitable[Resource]) -> None:
        self._making = making

    def __await__(self) -> Generator[Any, None, Resource]:
        return self._making.__await__()

    async def __aenter__(self) -> Resource:
        self._resource = await self._making
        await self._resource.__aenter__()
        return self._resource

    async def __aexit__(self, *exception: Any) -> None:
        await self._resource.__aexit__(*exception)


def opening(make: Callable[Arguments, Awaitable[Resource]]) -> Callable[Arguments, Opening[Resource]]:
    @functools.wraps(make)
    def begin(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Opening[Resource]:
        return Opening(make(*args, **kwargs))

    return begin
