"""The handlers of the host's calls that concern files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..files.names import unescape
from ..link.channels import Channel
from . import files, working_folder
from .base import WORKSPACE
from .jobs import Job, Services
from .labels import Labels
from .mappable_files import MappableFiles

Arguments = dict[str, Any]


class FileCalls:
    """The part of `Service` that answers calls about files and workspace archives."""

    _services: Services
    _labels: Labels
    _mappable_files: MappableFiles
    _jobs: dict[str, Job]
    _transfers = 0

    @contextmanager
    def _transferring(self) -> Iterator[None]:
        self._transfers += 1
        try:
            yield
        finally:
            self._transfers -= 1

    async def call_read_file(self, channel: Channel, call: Arguments, _: list[bytes]) -> None:
        with self._transferring():
            await files.send_file(channel, unescape(call["path"]))

    async def call_write_file(self, channel: Channel, call: Arguments, _: list[bytes]) -> Arguments:
        with self._transferring():
            return await files.receive_file(channel, unescape(call["path"]), call["size"])

    async def call_append_file(self, _: Channel, call: Arguments, parts: list[bytes]) -> Arguments:
        files.append(unescape(call["path"]), parts[0])
        return {}

    async def call_stat_file(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        return files.describe(unescape(call["path"]), follow=call.get("follow", True))

    async def call_make_folder(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        files.make_folder(unescape(call["path"]))
        return {}

    async def call_move_file(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        files.move(unescape(call["path"]), unescape(call["to"]), replace=call["replace"])
        return {}

    async def call_delete_file(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        files.delete(unescape(call["path"]))
        return {}

    async def call_list_files(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        return files.list_folder(unescape(call["path"]), call["after"], call["limit"], follow=call["follow"])

    async def call_disk_usage(self, _: Channel, __: Arguments, ___: list[bytes]) -> Arguments:
        space = os.statvfs(WORKSPACE)
        return {"used_bytes": (space.f_blocks - space.f_bfree) * space.f_frsize}

    async def call_read_folder(self, channel: Channel, call: Arguments, _: list[bytes]) -> None:
        # Imported late, since most sandboxes never need it.
        from . import folders

        with self._transferring():
            path = unescape(call["path"])
            await folders.send_folder(channel, path, call["limits"], measure_only=call["measure_only"])

    async def call_delete_tree(self, channel: Channel, call: Arguments, _: list[bytes]) -> None:
        from . import folders

        with self._transferring():
            await folders.delete_tree(channel, unescape(call["path"]))

    async def call_search_files(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        from . import searches

        return await searches.search(self._services.launcher, call)

    async def call_query(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        from . import queries

        return await queries.answer(self._services, call)

    async def call_pack(self, channel: Channel, call: Arguments, _: list[bytes]) -> None:
        # Imported late, since most sandboxes are never saved.
        from . import archive

        def should_give_way() -> bool:
            return bool(call["in_background"] and (self._jobs or self._transfers))

        request = archive.Request._make(call[name] for name in archive.Request._fields)
        await archive.pack(channel, self._labels, self._mappable_files, request, should_give_way)

    async def call_unpack(self, channel: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        from . import unpacking

        # What the image put there, and code had deleted by the time of the save, must not come back.
        replaces = call.get("is_first", False) and working_folder.fills_workspace()
        await unpacking.unpack(channel, self._labels, self._mappable_files, call["label"], replaces=replaces)
        return {}
