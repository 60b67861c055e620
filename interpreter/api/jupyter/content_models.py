"""Conversion between files and the JSON models of /api/contents."""

import asyncio
import base64
import hashlib
import mimetypes
import posixpath
from datetime import datetime
from typing import Any, Literal

from pydantic_core import from_json, to_json

from interpreter.api.routing import LenientModel
from interpreter.errors import Invalid
from interpreter.models import FileEntry
from interpreter.sessions.messages import Json, timestamp

ContentType = Literal["directory", "file", "notebook"]
EMPTY_NOTEBOOK = to_json({"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}, indent=1) + b"\n"
_NULL_FIELDS = dict.fromkeys(("content", "format", "hash", "hash_algorithm"))


def base_model(path: str, entry: FileEntry, requested_type: ContentType | None = None) -> Json:
    """Build a file's or folder's contents model, without its content."""
    is_folder = entry.type == "directory"
    kind = requested_type or ("directory" if is_folder else "notebook" if path.endswith(".ipynb") else "file")
    if is_folder != (kind == "directory"):
        raise Invalid("bad type", f"{path[:200]!r} is not a {kind}.")
    return {
        "name": posixpath.basename(path),
        "path": path,
        "type": kind,
        "writable": True,
        "created": timestamp(entry.modified_at),
        "last_modified": timestamp(entry.modified_at),
        "size": None if is_folder else entry.size,
        "mimetype": mimetypes.guess_type(f"/{path}")[0] if kind == "file" else None,
        **_NULL_FIELDS,
    }


def folder_model(path: str, time: datetime) -> Json:
    """Build a folder's contents model, without its content."""
    return base_model(path, FileEntry(name="", path=path, type="directory", size=0, modified_at=time))


def listing_fields(path: str, entries: list[FileEntry], *, with_hidden: bool) -> Json:
    """Return the content and format fields of a folder's model."""
    shown = (entry for entry in entries if with_hidden or not entry.name.startswith("."))
    content = [base_model(posixpath.join(path, entry.name), entry) for entry in shown]
    return {"content": content, "format": "json"}


def empty_root(time: datetime) -> Json:
    """Build the model of an empty, read-only root folder, for a URL that names no session."""
    return folder_model("", time) | {"writable": False, "content": [], "format": "json"}


def hash_fields(data: bytes) -> Json:
    return {"hash": hashlib.sha256(data).hexdigest(), "hash_algorithm": "sha256"}


async def content_fields(model: Json, data: bytes, wanted_format: str | None) -> Json:
    """Return a model's content, format and mimetype fields for a file's bytes."""
    if model["type"] == "notebook":
        return {"content": await asyncio.to_thread(_read_notebook, data), "format": "json"}
    if wanted_format != "base64":
        try:
            return {"content": data.decode(), "format": "text", "mimetype": model["mimetype"] or "text/plain"}
        except UnicodeDecodeError:
            if wanted_format == "text":
                raise Invalid("bad format", f"{model['path'][:200]!r} is not UTF-8 text.") from None
    mimetype = model["mimetype"] or "application/octet-stream"
    return {"content": base64.b64encode(data).decode(), "format": "base64", "mimetype": mimetype}


# nbformat is imported late, as it is slow to load. On a malformed notebook it raises errors of any kind.
def _read_notebook(data: bytes) -> Any:
    from nbformat import v4

    try:
        notebook = from_json(data.decode("utf-8-sig"))
        if notebook["nbformat"] != 4:
            raise ValueError(f"its nbformat is {notebook['nbformat']}, not 4")
        return v4.to_notebook_json(notebook)
    except Exception as error:
        raise Invalid("bad format", f"Unreadable notebook: {repr(error)[:200]}. Open it as a file.") from None


def _write_notebook(notebook: Any) -> bytes:
    from nbformat import from_dict, v4

    try:
        return f"{v4.writes(from_dict(notebook))}\n".encode()
    except Exception as error:
        raise Invalid("bad format", f"The content is no notebook: {repr(error)[:200]}.") from None


class SaveRequest(LenientModel):
    """The body of PUT /api/contents/{path}."""

    type: ContentType
    format: Literal["text", "base64", "json"] | None = None
    content: Any = None
    chunk: int | None = None
    """The chunk's number in a chunked upload: 1, 2, 3 and so on, and -1 for the last."""

    async def as_bytes(self) -> bytes:
        """Decode the content to the bytes to write."""
        if self.type == "directory":
            return b""
        if self.type == "notebook":
            return await asyncio.to_thread(_write_notebook, self.content)
        if not isinstance(self.content, str) or self.format not in ("text", "base64"):
            raise Invalid(
                "invalid_request", "A file needs a string as content, and the format text or base64."
            )
        if self.format == "text":
            return self.content.encode()
        try:
            return base64.b64decode("".join(self.content.split()), validate=True)
        except ValueError as error:
            raise Invalid("bad format", f"The content is not base64: {error}.") from None
