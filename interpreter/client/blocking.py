"""Turns async methods into blocking ones, with their types.

They run on a loop in a thread of its own, so the caller's thread may have one, as in a notebook.
"""

import asyncio
import functools
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Inner = TypeVar("Inner", covariant=True)
Outcome = TypeVar("Outcome")
Wrapped = TypeVar("Wrapped")
_CLEAN_UP_S = 15
_loops: dict[int, asyncio.AbstractEventLoop] = {}
"""By process, since a thread does not survive a fork."""


def _loop() -> asyncio.AbstractEventLoop:
    if (pid := os.getpid()) not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(pid, loop) is loop:
            threading.Thread(target=loop.run_forever, name="cellblock", daemon=True).start()
        else:
            loop.close()
    return _loops[pid]


def wait(work: Awaitable[Outcome]) -> Outcome:
    """On Ctrl-C the work is cancelled, and has time to cancel what it started on the server."""
    has_ended = threading.Event()

    async def run() -> Outcome:
        try:
            return await work
        finally:
            has_ended.set()

    future = asyncio.run_coroutine_threadsafe(run(), _loop())
    try:
        return future.result()
    finally:
        if future.cancel():
            has_ended.wait(_CLEAN_UP_S)


def iterate(items: AsyncGenerator[Outcome, None]) -> Generator[Outcome, None, None]:
    try:
        while True:
            yield wait(anext(items))
    except StopAsyncIteration:
        return
    finally:
        # The collector may close this from the loop's own thread, or when that is gone.
        if threading.current_thread().name != "cellblock" and threading.main_thread().is_alive():
            wait(items.aclose())


class Blocking(Generic[Inner]):
    def __init__(self, inner: Inner) -> None:
        self._inner = inner


def method(
    original: Callable[Concatenate[Inner, Arguments], Awaitable[Outcome]],
) -> Callable[Concatenate[Blocking[Inner], Arguments], Outcome]:
    return converted(original, wait)


def handle(
    original: Callable[Concatenate[Inner, Arguments], Awaitable[Outcome]], wrap: Callable[[Outcome], Wrapped]
) -> Callable[Concatenate[Blocking[Inner], Arguments], Wrapped]:
    """For one whose result has async methods in its turn."""
    return converted(original, lambda work: wrap(wait(work)))


def iterator(
    original: Callable[Concatenate[Inner, Arguments], AsyncGenerator[Outcome, None]],
) -> Callable[Concatenate[Blocking[Inner], Arguments], Generator[Outcome, None, None]]:
    return converted(original, iterate)


def converted(original: Callable[..., Any], convert: Callable[[Any], Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(self: Blocking[Any], /, *args: Any, **kwargs: Any) -> Any:
        return convert(original(self._inner, *args, **kwargs))

    return call
