"""Looks at the user's processes through /proc, from a forked helper that has become the user.

gVisor shows a process's files only to one with the same real id. The user could signal us if we took that.
A helper sees the /proc that the user's processes do.
"""

import asyncio
import json
import os
import resource
import signal
from collections.abc import Callable
from typing import NoReturn, TypeVar, cast

from ..link.pipe import ready
from . import forking, user
from .processes import send_signal

_TIMEOUT_S = 5
_EXIT_S = 1
_READ_SIZE = 64 * 1024
Item = TypeVar("Item", int, str)


def _report_as_user(find: Callable[[], set[Item]], output: int) -> NoReturn:
    """Be the helper: become the user for good, and write what is found as JSON."""
    try:
        signal.set_wakeup_fd(-1)
        os.closerange(0, output)
        os.closerange(output + 1, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        os.setresgid(*[user.account.gid] * 3)
        os.setresuid(*[user.account.uid] * 3)
        with open(output, "w") as pipe:
            pipe.write(json.dumps([*find()]))
    finally:
        os._exit(0)


class UserHelpers:
    """Starts helpers, and knows which processes they are."""

    def __init__(self) -> None:
        self.pids: set[int] = set()
        """The processes that are looking, which are none of the user's activity."""

    async def ask(self, find: Callable[[], set[Item]]) -> set[Item] | None:
        """Return what `find` returns in a helper, or None if that was killed or stopped."""
        try:
            return cast(set[Item], set(json.loads(await self._run(find))))
        except (OSError, ValueError, TypeError, RecursionError):
            return None

    async def _run(self, find: Callable[[], set[Item]]) -> bytes:
        reading, writing = os.pipe()
        with open(reading, "rb", buffering=0) as pipe:
            try:
                with forking.withholding_descriptors():
                    if (helper := os.fork()) == 0:
                        _report_as_user(find, writing)
            finally:
                os.close(writing)
            self.pids.add(helper)
            answer = b""
            try:
                async with asyncio.timeout(_TIMEOUT_S):
                    while True:
                        await ready(reading)
                        if not (data := pipe.read(_READ_SIZE)):
                            return answer
                        answer += data
            except BaseException:
                send_signal(helper, signal.SIGKILL)
                raise
            finally:
                asyncio.get_running_loop().call_later(_EXIT_S, self.pids.discard, helper)
