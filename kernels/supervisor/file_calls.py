"""The handlers of the host's calls that concern files."""

from typing import Any

from ..link.channels import Channel
from . import files
from .jobs import Services

Arguments = dict[str, Any]


class FileCalls:
    """The part of `Service` that answers calls about files and workspace archives."""

    _services: Services

    async def call_read_file(self, channel: Channel, call: Arguments, _: list[bytes]) -> None:
        await files.send_file(channel, call["path"])

    async def call_write_file(self, channel: Channel, call: Arguments, _: list[bytes]) -> Arguments:
        return await files.receive_file(channel, call["path"], call["size"])

    async def call_append_file(self, _: Channel, call: Arguments, parts: list[bytes]) -> Arguments:
        files.append(call["path"], parts[0])
        return {}

    async def call_stat_file(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        return files.describe(call["path"], follow=call.get("follow", True))

    async def call_make_folder(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        files.make_folder(call["path"])
        return {}

    async def call_move_file(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        files.move(call["path"], call["to"], replace=call["replace"])
        return {}

    async def call_delete_file(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        files.delete(call["path"])
        return {}

    async def call_list_files(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        return files.list_folder(call["path"], call["after"], call["limit"], follow=call["follow"])

    async def call_pack(self, channel: Channel, call: Arguments, _: list[bytes]) -> None:
        # Imported late, since most sandboxes are never saved.
        from . import archive

        await archive.pack(channel, call["max_bytes"])

    async def call_unpack(self, channel: Channel, _: Arguments, __: list[bytes]) -> Arguments:
        from . import archive

        await archive.unpack(channel, self._services.launcher)
        return {}
