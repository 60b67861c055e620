"""Wrappers that turn async methods into blocking ones, and keep their types.

The methods run on an event loop in a background thread, so the caller's thread may have a loop of its own, as
in a notebook.
"""

import asyncio
import functools
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

Params = ParamSpec("Params")
Inner = TypeVar("Inner", covariant=True)
T = TypeVar("T")
Wrapped = TypeVar("Wrapped")
_CLEAN_UP_S = 15
_loops: dict[int, asyncio.AbstractEventLoop] = {}
"""The background loops by process id, since a thread does not survive a fork."""


def _background_loop() -> asyncio.AbstractEventLoop:
    if (pid := os.getpid()) not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(pid, loop) is loop:
            threading.Thread(target=loop.run_forever, name="cellblock", daemon=True).start()
        else:
            loop.close()
    return _loops[pid]


def wait(awaitable: Awaitable[T]) -> T:
    """Run an awaitable on the background loop, and block until its result.

    On Ctrl-C the awaitable is cancelled, and is given time to cancel what it started on the server.
    """
    has_ended = threading.Event()

    async def run() -> T:
        try:
            return await awaitable
        finally:
            has_ended.set()

    future = asyncio.run_coroutine_threadsafe(run(), _background_loop())
    try:
        return future.result()
    finally:
        if future.cancel():
            has_ended.wait(_CLEAN_UP_S)


def iterate(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    """Turn an async generator into a blocking one."""
    try:
        while True:
            yield wait(anext(items))
    except StopAsyncIteration:
        return
    finally:
        # The garbage collector may close this from the loop's own thread, or when that is gone.
        if threading.current_thread().name != "cellblock" and threading.main_thread().is_alive():
            wait(items.aclose())


class Blocking(Generic[Inner]):
    """The base of a blocking class that wraps an async object."""

    def __init__(self, inner: Inner) -> None:
        self._inner = inner


def method(
    async_method: Callable[Concatenate[Inner, Params], Awaitable[T]],
) -> Callable[Concatenate[Blocking[Inner], Params], T]:
    """Make the blocking version of an async method."""
    return _wrap_method(async_method, wait)


def handle(
    async_method: Callable[Concatenate[Inner, Params], Awaitable[T]], wrap: Callable[[T], Wrapped]
) -> Callable[Concatenate[Blocking[Inner], Params], Wrapped]:
    """Make the blocking version of an async method whose result needs a blocking wrapper too."""
    return _wrap_method(async_method, lambda awaitable: wrap(wait(awaitable)))


def iterator(
    async_method: Callable[Concatenate[Inner, Params], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Blocking[Inner], Params], Generator[T, None, None]]:
    """Make the blocking version of a method that returns an async generator."""
    return _wrap_method(async_method, iterate)


def _wrap_method(async_method: Callable[..., Any], convert: Callable[[Any], Any]) -> Callable[..., Any]:
    @functools.wraps(async_method)
    def call(self: Blocking[Any], /, *args: Any, **kwargs: Any) -> Any:
        return convert(async_method(self._inner, *args, **kwargs))

    return call
