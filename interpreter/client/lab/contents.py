"""Jupyter's contents manager for a session's workspace."""

import posixpath
import re
from collections import OrderedDict
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import quote

import nbformat
from jupyter_server.services.contents.manager import AsyncContentsManager
from traitlets import default

from interpreter.client.lab.checkpoints import MemoryCheckpoints
from interpreter.client.lab.remote import Json, LabError, RemoteSession

_MAX_KEPT_LISTINGS = 32
_LASTING_REFUSALS = ("file_not_found", "folder_too_large", "invalid_path", "permission_denied")
_COPY_SUFFIX = re.compile(r"-Copy\d+$")
_SAVED_FIELDS = ("type", "format", "content", "chunk")


def workspace_path(path: str) -> str:
    """Normalize a Jupyter path, or raise if it leads out of the workspace other than by a link."""
    normal = posixpath.normpath(path.strip("/"))
    if normal.partition("/")[0] == "..":
        raise LabError(404, "file_not_found", f"{path[:200]!r} is outside the workspace.")
    return "" if normal == "." else normal


def _route(path: str) -> str:
    normal = workspace_path(path)
    return f"/api/contents/{quote(normal, safe='')}" if normal else "/api/contents"


def _with_times(model: Json) -> Json:
    return model | {name: datetime.fromisoformat(model[name]) for name in ("created", "last_modified")}


class _Listing(NamedTuple):
    outcome: Json | LabError
    session_used_at: datetime


class SessionContents(AsyncContentsManager):
    """The files of a session. No method touches the local disk, and no notebook is trusted."""

    remote: RemoteSession
    """Set by a subclass, as Jupyter makes the instance."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.root_dir = "/workspace"
        self._listings: OrderedDict[str, _Listing] = OrderedDict()

    @default("allow_hidden")
    def _default_allow_hidden(self) -> bool:
        return True

    @default("checkpoints")
    def _default_checkpoints(self) -> MemoryCheckpoints:
        return MemoryCheckpoints(parent=self)

    def get_extra_handlers(self) -> list[Any]:
        """Leave /files/ to the extension, which streams."""
        return []

    def info_string(self) -> str:
        return (
            f"Serving the Cellblock session {self.remote.label!r} of {self.remote.url}\n"
            "Its files and kernels stay when Jupyter stops."
        )

    async def is_hidden(self, path: str) -> bool:
        return any(name.startswith(".") for name in workspace_path(path).split("/"))

    async def _type_of(self, path: str) -> str | None:
        try:
            return str((await self.get(path, content=False))["type"])
        except LabError as error:
            if error.code in ("file_not_found", "not_a_directory"):
                return None
            raise

    async def exists(self, path: str) -> bool:
        return await self._type_of(path) is not None

    async def dir_exists(self, path: str) -> bool:
        return await self._type_of(path) == "directory"

    async def file_exists(self, path: str) -> bool:
        return await self._type_of(path) in ("file", "notebook")

    async def get(
        self,
        path: str,
        content: bool = True,
        type: str | None = None,
        format: str | None = None,
        require_hash: bool = False,
    ) -> Json:
        if content and type in (None, "directory"):
            try:
                return _with_times(await self._list(workspace_path(path)))
            except LabError as error:
                if type or error.code != "not_a_directory":
                    raise
        query = {name: value for name, value in (("type", type), ("format", format)) if value}
        model = await self.remote.jupyter(
            "GET", _route(path), content=int(content), hash=int(require_hash), **query
        )
        # The server's list of a file's checkpoints.
        if isinstance(model, list):
            raise LabError(400, "not_a_directory", f"{path[:200]!r}: a part of the path is a file.")
        if model["type"] == "notebook" and content:
            model["content"] = nbformat.from_dict(model["content"])
            for cell in model["content"].cells:
                if cell.get("cell_type") == "code":
                    cell.metadata["trusted"] = False
        return _with_times(model)

    async def _list(self, path: str) -> Json:
        """List a folder without keeping the session awake, as the file browser asks every ten seconds.

        A hibernated session is woken only if it has been used since this folder was last listed.
        """
        session = await self.remote.info()
        if (outcome := await self._list_if_awake(path)) is None:
            kept = self._listings.get(path)
            if kept and kept.session_used_at == session.last_activity:
                outcome = kept.outcome
            else:
                # Woken by a request of its own, so that the time of use is read before the listing.
                await self.remote.native("GET", "/files", limit=1)
                session = await self.remote.info()
                outcome = await self._list_if_awake(path)
        if outcome is None:
            raise LabError(409, "session_hibernated", "The session hibernated again at once. Try again.")
        self._listings[path] = _Listing(outcome, session.last_activity)
        self._listings.move_to_end(path)
        if len(self._listings) > _MAX_KEPT_LISTINGS:
            self._listings.popitem(last=False)
        if isinstance(outcome, LabError):
            raise outcome.with_traceback(None)
        return outcome

    async def _list_if_awake(self, path: str) -> Json | LabError | None:
        """Return a folder's model, or why the folder has none. None means that the session is hibernated."""
        try:
            model: Json = await self.remote.jupyter(
                "GET", _route(path), hidden=int(self.allow_hidden), wake=0
            )
        except LabError as error:
            if error.code == "session_hibernated":
                return None
            if error.code in _LASTING_REFUSALS:
                return error
            raise
        return model

    async def save(self, model: Json, path: str) -> Json:
        """Save a file, a notebook, a folder, or one chunk of an upload."""
        if model.get("chunk") in (None, 1):
            self.run_pre_save_hooks(model=model, path=path)
        body = {name: model[name] for name in _SAVED_FIELDS if name in model}
        saved = await self.remote.jupyter("PUT", _route(path), body)
        self.emit(data={"action": "save", "path": saved["path"]})
        return _with_times(saved)

    async def delete_file(self, path: str) -> None:
        """Delete a file, a link, or a folder with all that is in it."""
        if not (path := workspace_path(path)):
            raise LabError(400, "invalid_path", "The workspace itself cannot be deleted.")
        try:
            await self.remote.jupyter("DELETE", _route(path))
        except LabError as error:
            if error.code != "directory_not_empty":
                raise
            await self.remote.native("DELETE", f"/files/{quote(path, safe='')}", recursive="true")

    async def rename_file(self, old_path: str, new_path: str) -> None:
        source, target = workspace_path(old_path), workspace_path(new_path)
        try:
            await self.remote.jupyter("PATCH", _route(source), {"path": target})
        except LabError as error:
            # A link may lead to another file system, such as a volume, which rename(2) cannot reach.
            if error.code != "invalid_path" or "cross-device link" not in error.message.lower():
                raise
            await self.remote.command("mv", "-n", "-T", f"./{source}", f"./{target}")

    async def copy(self, from_path: str, to_path: str | None = None) -> Json:
        """Copy a file or a folder into a folder, under a free name. No byte leaves the server."""
        source = workspace_path(from_path)
        folder = posixpath.dirname(source) if to_path is None else workspace_path(to_path)
        if await self.dir_exists(source):
            model = await self._copy_folder(source, folder)
        else:
            model = _with_times(await self.remote.jupyter("POST", _route(folder), {"copy_from": source}))
        self.emit(data={"action": "copy", "path": model["path"], "source_path": source})
        return model

    async def _copy_folder(self, source: str, folder: str) -> Json:
        if not source or f"{folder}/".startswith(f"{source}/"):
            raise LabError(400, "invalid_path", "A folder cannot be copied into itself.")
        name = _COPY_SUFFIX.sub("", posixpath.basename(source))
        target = posixpath.join(folder, await self.increment_filename(name, folder, insert="-Copy"))
        # Made first, so that what is removed after a failure is surely our own.
        await self.remote.command("mkdir", f"./{target}")
        try:
            await self.remote.command("cp", "-R", "-P", f"./{source}/.", f"./{target}")
        except LabError:
            with suppress(LabError):
                await self.delete_file(target)
            raise
        return await self.get(target, content=False)
