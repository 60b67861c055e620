"""Requests and results for volumes, and for mounting them in sessions."""

from datetime import datetime
from typing import Annotated

from pydantic import AfterValidator, Field

from interpreter.common import limits
from interpreter.models.base import NO_NUL, Request, Result, SessionName

MOUNT_FOLDER = "/mnt/volumes"
_MAX_NAME_BYTES = 255


def _check_subpath(subpath: str) -> str:
    """Return a subpath without its spare slashes."""
    parts = [part for part in subpath.split("/") if part not in ("", ".")]
    if not parts:
        raise ValueError("a subpath names a folder in the volume; leave it out to mount the whole volume")
    if ".." in parts or subpath.startswith("/"):
        raise ValueError("a subpath is relative to the volume, and cannot hold '..'")
    if any(len(part.encode()) > _MAX_NAME_BYTES for part in parts):
        raise ValueError(f"a folder's name has up to {_MAX_NAME_BYTES} bytes")
    return "/".join(parts)


VolumeName = Annotated[SessionName, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")]
Subpath = Annotated[str, Field(max_length=limits.MAX_SUBPATH_CHARS), NO_NUL, AfterValidator(_check_subpath)]


class VolumeRequest(Request):
    """A request to create a volume."""

    name: VolumeName
    size_mb: int | None = Field(None, ge=1)
    """The most that it may hold. The default is the operator's `default_volume_mb`."""


class Volume(Result):
    """Files on the host's disk that outlast sessions: a project's volume, or a folder of the operator's."""

    id: str
    project_id: str
    name: str
    size_mb: int | None
    """The cap on its size. None if it has none."""
    used_mb: int | None = None
    """Given only for a volume with a cap, and not in a list."""
    read_only: bool
    """Whether it is one of the operator's shared folders."""
    created_at: datetime | None


class MountRequest(Request):
    """A volume for a new session to have at /mnt/volumes/NAME."""

    name: VolumeName
    read_only: bool | None = None
    """The default is false for a volume, and true for a shared folder."""
    subpath: Subpath | None = None
    """A folder of the volume, to mount in place of the whole. Unless read-only, it is made if missing."""
    packages: bool = False
    """Keep what pip installs in this volume, and import from there."""


class VolumeMount(Result):
    """A volume that a session has at /mnt/volumes/NAME."""

    name: str
    read_only: bool
    subpath: str | None
    packages: bool

    @property
    def path(self) -> str:
        return f"{MOUNT_FOLDER}/{self.name}"


def _check_mounts(mounts: list[MountRequest]) -> list[MountRequest]:
    names = [mount.name for mount in mounts]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"{twice!r} is named twice, and a session can mount a volume only once")
    if sum(mount.packages for mount in mounts) > 1:
        raise ValueError("only one volume can have `packages`")
    return mounts


MountRequests = Annotated[
    list[MountRequest], Field(max_length=limits.MAX_SESSION_VOLUMES), AfterValidator(_check_mounts)
]
