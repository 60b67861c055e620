"""Jupyter's /files/ and /nbconvert/, which give the browser a session's files and exported notebooks."""

import asyncio
import mimetypes
import posixpath
from typing import Any
from urllib.parse import quote

import aiohttp
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import path_regex
from jupyter_server.nbconvert.handlers import get_exporter, respond_zip
from tornado.http1connection import HTTP1Connection
from tornado.iostream import StreamClosedError
from tornado.web import authenticated

from interpreter.client.lab.base_handlers import JsonHandler, SessionHandler
from interpreter.client.lab.contents import workspace_path
from interpreter.client.lab.page import SandboxedHandler
from interpreter.client.lab.remote import LabError

# The others give the notebook to LaTeX, pandoc or a browser on this machine, which can read local files.
_EXPORT_FORMATS = {
    "html": "text/html",
    "markdown": "text/markdown",
    "notebook": "application/json",
    "python": "text/x-python",
    "script": "text/plain",
    "slides": "text/html",
}
_SHOWN_TYPES = ("text/html", "text/css", "application/json", "application/pdf")
_PLAIN_TEXT = "text/plain; charset=UTF-8"


def content_type(name: str) -> str:
    """Return the type to serve a file as. It is never one that a browser would load as a script."""
    guessed, compression = mimetypes.guess_type(f"/{name}")
    if guessed is None or compression:
        return "application/octet-stream"
    if guessed in _SHOWN_TYPES or guessed.startswith(("image/", "audio/", "video/", "font/")):
        return guessed
    return _PLAIN_TEXT if guessed.startswith("text/") else "application/octet-stream"


class FileHandler(SandboxedHandler, SessionHandler):
    """A file of any size, streamed."""

    auth_resource = "contents"

    @authenticated
    @authorized
    async def head(self, path: str) -> None:
        path = await self._check(path)
        self._describe(path, (await self.contents.get(path, content=False, type="file"))["size"])

    @authenticated
    @authorized
    async def get(self, path: str) -> None:
        path, has_begun = await self._check(path), False

        async def send(response: aiohttp.ClientResponse) -> None:
            nonlocal has_begun
            has_begun = True
            self._describe(path, response.content_length)
            async for chunk in response.content.iter_any():
                self.write(chunk)
                await self.flush()

        try:
            await self.remote.download(f"/files/{quote(path, safe='')}", send)
        except (LabError, StreamClosedError):
            if not has_begun:
                raise
            # Hanging up is the only way left to show that the file is incomplete.
            self.clear_header("Content-Length")
            assert isinstance(self.request.connection, HTTP1Connection)
            self.request.connection.close()

    async def _check(self, path: str) -> str:
        # Another site's page may not embed a file.
        self.check_xsrf_cookie()
        path = workspace_path(path)
        if not path or (not self.contents.allow_hidden and await self.contents.is_hidden(path)):
            raise LabError(404, "file_not_found", f"There is no file {path[:200]!r}.")
        return path

    def _describe(self, path: str, size: int | None) -> None:
        name = posixpath.basename(path)
        self.set_header("Content-Type", content_type(name))
        self.set_header("Cache-Control", "no-cache")
        if size is not None:
            self.set_header("Content-Length", size)
        if self.get_argument("download", None):
            self.set_attachment_header(name)

    def set_attachment_header(self, filename: str) -> None:
        # Jupyter's own turns a space into a plus.
        self.set_header("Content-Disposition", f"attachment; filename*=utf-8''{quote(filename, safe='')}")

    def compute_etag(self) -> None:
        return None


class ExportFormatsHandler(JsonHandler):
    auth_resource = "nbconvert"

    @authenticated
    @authorized
    async def get(self) -> None:
        self.reply({name: {"output_mimetype": kind} for name, kind in _EXPORT_FORMATS.items()})


class ExportHandler(FileHandler):
    """A notebook in another format, always as an attachment."""

    SUPPORTED_METHODS = ("GET",)
    auth_resource = "nbconvert"

    @authenticated
    @authorized
    async def get(self, format: str, path: str) -> None:
        if format not in _EXPORT_FORMATS:
            offered = ", ".join(_EXPORT_FORMATS)
            message = f"A notebook in a sandbox is exported only as {offered}. For more, run nbconvert there."
            raise LabError(403, "not_supported", message)
        model = await self.contents.get(await self._check(path), type="notebook")
        stem = posixpath.splitext(model["name"])[0]
        output, resources = await asyncio.to_thread(self._convert, format, model["content"], stem)
        if not respond_zip(self, model["name"], output, resources):
            self.set_attachment_header(stem + resources["output_extension"])
            self.set_header("Content-Type", "application/octet-stream")
            self.finish(output)

    def _convert(self, format: str, notebook: Any, title: str) -> Any:
        # With no configuration: a local one might have it run the cells, or embed the files that they name.
        exporter = get_exporter(format, log=self.log)
        if format == "html":
            exporter.sanitize_html = self.get_argument("sanitize_html", "").lower() == "true"
        try:
            language = notebook.metadata.get("language_info", {})
            # nbconvert would import and call whatever this names.
            if language.get("nbconvert_exporter") != "python":
                language.pop("nbconvert_exporter", None)
            return exporter.from_notebook_node(notebook, resources={"metadata": {"name": title}})
        except Exception as error:
            raise LabError(400, "export_failed", f"nbconvert failed: {str(error)[:300]}") from None


ROUTES = [
    ("/files/(.*)", FileHandler),
    ("/api/nbconvert", ExportFormatsHandler),
    (rf"/nbconvert/(?P<format>\w+){path_regex}", ExportHandler),
]
