"""The handlers of the host's calls that watch folders."""

from functools import cached_property
from typing import TYPE_CHECKING

from ..files.names import unescape
from ..link.channels import Channel
from .base import CallError
from .file_calls import Arguments

if TYPE_CHECKING:
    from .folder_watcher import FolderWatcher


class WatchCalls:
    """The part of `Service` that keeps watchers. They outlive calls, and so a checkpoint and a server."""

    @cached_property
    def _watchers(self) -> dict[str, "FolderWatcher"]:
        return {}

    @cached_property
    def _streamed_watchers(self) -> set[str]:
        return set()

    def _watcher(self, call: Arguments) -> "FolderWatcher":
        if (watcher := self._watchers.get(call["watcher"])) is None:
            raise CallError("unknown_watcher", "there is no such watcher")
        return watcher

    def _remove_watcher(self, watcher_id: str) -> None:
        self._streamed_watchers.discard(watcher_id)
        if watcher := self._watchers.pop(watcher_id, None):
            watcher.close()
            watcher.has_news.set()

    async def call_watch(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        """Start a watcher. `streams` names those with an open stream: any other stream's is removed."""
        # Imported late, since most sandboxes never need it.
        from .folder_watcher import FolderWatcher, Limits

        for abandoned in self._streamed_watchers - {*call["streams"]}:
            self._remove_watcher(abandoned)
        if len(self._watchers) >= call["max_watchers"]:
            raise CallError("too_many_watchers", f"The session has {len(self._watchers)} watchers")
        watcher_id, limits = call["watcher"], Limits._make(call["limits"][name] for name in Limits._fields)
        watcher = self._watchers[watcher_id] = FolderWatcher(
            unescape(call["path"]), limits, recursive=call["recursive"], with_entries=call["with_entries"]
        )
        if watcher_id in call["streams"]:
            self._streamed_watchers.add(watcher_id)
        try:
            await watcher.start()
        except BaseException:
            self._remove_watcher(watcher_id)
            raise
        return {}

    async def call_wait_for_changes(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        """Reply when a watcher has news. This takes nothing, so a checkpoint may cut it."""
        await self._watcher(call).has_news.wait()
        return {}

    async def call_take_changes(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        return {"changes": await self._watcher(call).take(call["limit"])}

    async def call_unwatch(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        self._watcher(call)
        self._remove_watcher(call["watcher"])
        return {}
