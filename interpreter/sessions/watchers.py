"""Watches folders in a session's sandbox. A watcher lives there, so it is saved and forked with it."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from interpreter import errors
from interpreter.common import file_errors, limits
from interpreter.models import FileEntry
from interpreter.sandbox.supervisor import EmptyReply, LinkLost, Refused, Supervisor
from interpreter.sessions.control.sandbox_access import SandboxAccess
from interpreter.sessions.state.context import SessionContext

_PAGE_CHANGES = 250
_PAUSE_S = 0.01
"""The least time between a stream's pages, so that no sandbox can keep the server busy."""
_LIMITS = {
    "folders": limits.MAX_WATCHED_FOLDERS,
    "changes": limits.MAX_UNREAD_CHANGES,
    "name_chars": limits.MAX_UNREAD_NAME_CHARS,
}
_REFUSALS: file_errors.Refusals = {
    **file_errors.REFUSALS,
    "ENOTDIR": (errors.Invalid, "not_a_directory", "Only a folder can be watched."),
    "over_limit": (errors.Invalid, "watch_too_large", "Watch a smaller folder."),
    "too_many_watchers": (errors.TooMany, "too_many_watchers", "Stop one first."),
}


class Watch(NamedTuple):
    """What is to be watched."""

    path: str
    recursive: bool = False
    with_entries: bool = False
    """Whether each change is to come with its file's entry."""


class Change(BaseModel):
    """One change in a watched folder. A rename names the old name, and the new one is then created."""

    kind: Literal["create", "write", "remove", "rename", "chmod"]
    name: str
    """The path below the folder, or "." for the folder itself."""
    entry: FileEntry | None = None
    """The file as it was when the change was taken. Its path starts with the one that is watched."""


class _Changes(BaseModel):
    """The reply to `take_changes`."""

    changes: list[Change] = Field(max_length=_PAGE_CHANGES)


@contextmanager
def _watcher_refusals() -> Iterator[None]:
    """Turn the sandbox's refusals about a watcher into errors for the client."""
    try:
        yield
    except Refused as refusal:
        if refusal.code in ("unknown_watcher", "unknown_call"):
            message = "There is no such watcher. It was stopped, or was lost with the session's memory."
            raise errors.NotFound("watcher_not_found", message) from None
        message = f"The watcher has stopped: {refusal.message[:200]}. Start a new one."
        raise errors.Conflict("watcher_failed", message) from None


class Watchers:
    """Starts, reads and stops a session's watchers."""

    def __init__(self, context: SessionContext, access: SandboxAccess) -> None:
        self._context, self._access = context, access
        self._streams: set[str] = set()
        """The watchers that a stream is reading. The sandbox removes those of streams that are gone."""

    async def create(self, watch: Watch) -> str:
        """Start a watcher that lasts until it is removed, and return its id."""
        await self._start(watcher_id := uuid.uuid4().hex, watch)
        return watcher_id

    async def _start(self, watcher_id: str, watch: Watch) -> None:
        file_errors.check_path(watch.path)
        arguments = {"watcher": watcher_id, "max_watchers": limits.MAX_WATCHERS, "limits": _LIMITS}
        async with self._access.borrow() as supervisor:
            try:
                await supervisor.call(
                    "watch", {**arguments, **watch._asdict(), "streams": [*self._streams]}, EmptyReply
                )
            except Refused as refusal:
                if refusal.code == "unknown_call":
                    message = "The session was started by an earlier release, and cannot watch a folder."
                    raise errors.Conflict("session_too_old", message) from None
                raise file_errors.refusal_error(
                    _REFUSALS, refusal.code, watch.path, refusal.message
                ) from None

    async def take(self, watcher_id: str) -> list[Change]:
        """Return the changes since the last call. A watcher's failure is raised only after them."""
        async with self._access.borrow() as supervisor:
            changes = page = await _take_page(supervisor, watcher_id)
            chars = _chars(page)
            with suppress(errors.Conflict):
                while (
                    len(page) == _PAGE_CHANGES
                    and len(changes) < limits.MAX_UNREAD_CHANGES
                    and chars < limits.MAX_UNREAD_NAME_CHARS
                ):
                    page = await _take_page(supervisor, watcher_id)
                    changes, chars = changes + page, chars + _chars(page)
        return changes

    async def remove(self, watcher_id: str, *, wake: bool = True) -> None:
        async with self._access.borrow(wake=wake) as supervisor:
            with _watcher_refusals():
                await supervisor.call("unwatch", {"watcher": watcher_id}, EmptyReply)

    async def follow(self, watch: Watch) -> AsyncGenerator[list[Change], None]:
        """Yield an empty page once the folder is watched, and then pages of changes as they come.

        This is no use of the session, which may hibernate meanwhile. The pages go on when it is woken.
        """
        self._streams.add(watcher_id := uuid.uuid4().hex)
        try:
            await self._start(watcher_id, watch)
            yield []
            while True:
                if page := await self._next_page(watcher_id):
                    yield page
                await asyncio.sleep(_PAUSE_S)
        finally:
            self._streams.remove(watcher_id)
            self._context.background.spawn(self.remove(watcher_id, wake=False))

    async def _next_page(self, watcher_id: str) -> list[Change]:
        """Take a page of changes. If there are none, wait for a reason to look again, and return none."""
        if error := self._context.log.blocked_by:
            raise error.with_traceback(None)
        try:
            async with self._access.borrow(wake=False) as supervisor:
                if page := await _take_page(supervisor, watcher_id):
                    return page
        except errors.Conflict as conflict:
            if conflict.code != "session_hibernated":
                raise
            await self._wait_while_state_is("hibernated")
        else:
            await self._wait_for_changes(supervisor, watcher_id)
        return []

    async def _wait_for_changes(self, supervisor: Supervisor, watcher_id: str) -> None:
        async def ask() -> None:
            # A checkpoint cuts the call. What else may be wrong shows when the changes are taken.
            with suppress(LinkLost, Refused):
                await supervisor.wait("wait_for_changes", {"watcher": watcher_id})

        waits = [asyncio.create_task(ask()), asyncio.create_task(self._wait_while_state_is("running"))]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()

    async def _wait_while_state_is(self, state: str) -> None:
        """Wait for another state, or for what ends all streams, such as a move or a shutdown."""
        record, log = self._context.record, self._context.log
        while record.state == state and not log.blocked_by:
            await log.next_write.wait()


def _chars(page: list[Change]) -> int:
    return sum(len(change.model_dump_json()) if change.entry else len(change.name) for change in page)


async def _take_page(supervisor: Supervisor, watcher_id: str) -> list[Change]:
    with _watcher_refusals():
        arguments = {"watcher": watcher_id, "limit": _PAGE_CHANGES}
        return (await supervisor.call("take_changes", arguments, _Changes)).changes
