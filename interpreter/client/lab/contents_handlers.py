"""Jupyter's /api/contents, with room for folders that are named `checkpoints`."""

import json
import re
from datetime import datetime

from jupyter_core.utils import ensure_async
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import path_regex
from jupyter_server.services.contents import handlers as stock
from tornado.web import authenticated

from interpreter.client.lab.base_handlers import JsonHandler
from interpreter.client.lab.remote import LabError

_CHECKPOINTS = re.compile(r"(?P<file>/.+)/checkpoints(/(?P<id>checkpoint))?")


class ContentsHandler(JsonHandler, stock.ContentsHandler):
    """Files, folders and checkpoints.

    Jupyter's own routes take every `checkpoints` in a path for a file's, but training runs make folders of
    that name.
    """

    async def _checkpoint_at(self, path: str) -> re.Match[str] | None:
        found = _CHECKPOINTS.fullmatch(path)
        return found if found and await self.contents.file_exists(found["file"]) else None

    def _reply_with_times(self, document: object, status: int) -> None:
        self.set_status(status)
        self.finish(json.dumps(document, default=datetime.isoformat))

    async def _finish_error(self, code: int, message: str) -> None:
        """Refuse in JSON, from which Lab takes the message."""
        raise LabError(code, "file_not_found", message)

    @authenticated
    @authorized
    async def get(self, path: str = "") -> None:
        if found := await self._checkpoint_at(path):
            self._reply_with_times(await self.contents.list_checkpoints(found["file"]), 200)
        else:
            await ensure_async(super().get(path))

    @authenticated
    @authorized
    async def post(self, path: str = "") -> None:
        if not (found := await self._checkpoint_at(path)):
            await ensure_async(super().post(path))
        elif found["id"]:
            await self.contents.restore_checkpoint(found["id"], found["file"])
            self.reply(None, 204)
        else:
            self._reply_with_times(await self.contents.create_checkpoint(found["file"]), 201)

    @authenticated
    @authorized
    async def delete(self, path: str = "") -> None:
        if found := await self._checkpoint_at(path):
            await self.contents.delete_checkpoint(found["id"], found["file"])
            self.reply(None, 204)
        else:
            await ensure_async(super().delete(path))


ROUTES = [(f"/api/contents{path_regex}", ContentsHandler)]
