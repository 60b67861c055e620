"""Requests and results for a session's files, and for signed links to its files and ports."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from interpreter.common import limits
from interpreter.models.base import (
    Request,
    Result,
    SandboxPath,
)


class LinkRequest(Request):
    """A request for a signed link to a file or a folder."""

    path: SandboxPath
    archive: bool = False
    """Whether the path is a folder's, to be downloaded as a zip."""
    ttl_s: float | None = Field(None, gt=0, le=limits.MAX_LINK_TTL_S)
    """The link's lifetime. The default is the server's `link_ttl_s`."""


class PortRequest(Request):
    """A request for a signed link to a port in a sandbox."""

    port: int = Field(ge=1, le=65535)
    ttl_s: float | None = Field(None, gt=0, le=limits.MAX_LINK_TTL_S)
    """The link's lifetime. The default is the server's `link_ttl_s`."""


class FileEntry(Result):
    """A file, folder or symbolic link in a sandbox or a volume."""

    name: str
    path: str
    type: Literal["file", "directory", "symlink", "other"]
    size: int
    modified_at: datetime
    mode: int = Field(0, ge=0, le=0o7777)
    """The permission bits."""
    uid: int | None = None
    link_target: str | None = None


class Link(Result):
    """A signed link to one file or folder. Its URL downloads that as it then is, with no token."""

    path: str
    """A folder's ends in a slash."""
    size: int
    """For a folder, the size of its files before they are compressed."""
    url: str
    expires_at: datetime


class PortLink(Result):
    """A signed link to one port in a sandbox. Whoever has the ticket can reach that port."""

    port: int
    url: str
    """The URL with the ticket in it, for a browser."""
    origin: str
    ticket: str
    """The credential that other clients send, in the header X-Cellblock-Ticket."""
    expires_at: datetime
