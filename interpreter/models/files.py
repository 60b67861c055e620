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
    path: SandboxPath
    ttl_s: float | None = Field(None, gt=0, le=limits.MAX_LINK_TTL_S)
    """The default is the server's `link_ttl_s`."""


class PortRequest(Request):
    port: int = Field(ge=1, le=65535)
    ttl_s: float | None = Field(None, gt=0, le=limits.MAX_LINK_TTL_S)
    """The default is the server's `link_ttl_s`."""


class FileEntry(Result):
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
    """Whoever has the URL can download this one file, as it then is, with no token."""

    path: str
    size: int
    url: str
    expires_at: datetime


class PortLink(Result):
    """Whoever has the ticket can reach this one port."""

    port: int
    url: str
    """With the ticket, for a browser."""
    origin: str
    ticket: str
    """For other clients, in the header X-Cellblock-Ticket."""
    expires_at: datetime
