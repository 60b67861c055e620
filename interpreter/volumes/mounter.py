"""Turns the volumes that a session asks for into its sandbox's mounts."""

import errno
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from interpreter.common.tasks import in_thread
from interpreter.errors import Invalid, NotFound, RequestError, TooLarge, Unavailable
from interpreter.models import MountRequest, VolumeMount
from interpreter.sandbox.contract import Mount
from interpreter.volumes.catalog import VolumeCatalog
from interpreter.volumes.disks import OWNER
from interpreter.volumes.paths import resolve

Purpose = Literal["new", "later", "dry_run"]
"""Which of a session's sandboxes is being made. Only a new session is refused for a volume that is gone."""


@dataclass
class MountPlan:
    """What one sandbox is to mount."""

    project_id: str
    purpose: Purpose
    mounts: list[Mount] = field(default_factory=list)
    shared: set[str] = field(default_factory=set)
    """The names of those that are the operator's folders."""
    notes: list[str] = field(default_factory=list)
    """What the session should be told of its volumes."""


def _subpath_error(error: OSError, wanted: VolumeMount) -> RequestError:
    what = f"The subpath {wanted.subpath!r} of the volume {wanted.name!r}"
    if error.errno == errno.ENOENT:
        return NotFound("file_not_found", f"{what} does not exist, and only a writable mount makes it.")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return TooLarge("volume_full", f"{what} cannot be made, as the volume is full.")
    if error.errno in (errno.EINVAL, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EACCES):
        return Invalid("invalid_path", f"{what} cannot be mounted: {error.strerror}.")
    return Unavailable("volume_unavailable", f"{what} cannot be reached: {error.strerror}.", retry_after_s=30)


def _require_subpath(root: Path, wanted: VolumeMount, *, may_create: bool) -> None:
    try:
        with resolve(root, f"{wanted.subpath}/", "none", make_folders=may_create, owner=OWNER):
            pass
    except OSError as error:
        raise _subpath_error(error, wanted) from None


class Mounter:
    """Checks requests for volumes, and prepares the mounts of each sandbox."""

    def __init__(self, catalog: VolumeCatalog) -> None:
        self.catalog = catalog

    def resolve(self, project_id: str, requests: Sequence[MountRequest]) -> list[VolumeMount]:
        """Return what a new session would have for its request, or refuse that."""
        mounts = []
        for request in requests:
            self.catalog.require_mountable()
            volume = self.catalog.named(project_id, request.name)
            if request.read_only is False:
                volume.require_writable()
            read_only = bool(request.read_only) or volume.stored is None
            mounts.append(VolumeMount(**request.model_dump(exclude={"read_only"}), read_only=read_only))
        return mounts

    async def plan(
        self, project_id: str, session_id: str, volumes: Sequence[VolumeMount], purpose: Purpose
    ) -> MountPlan:
        """Prepare a sandbox's mounts. A volume that is only out of reach for now raises `Unavailable`."""
        plan = MountPlan(project_id, purpose)
        for wanted in volumes:
            self.catalog.require_mountable()
            try:
                await self._add(plan, session_id, wanted)
            except (NotFound, Invalid, TooLarge) as error:
                if purpose == "new":
                    raise
                plan.notes.append(f"The session goes on without {wanted.path}. {error.message}")
        return plan

    async def _add(self, plan: MountPlan, session_id: str, wanted: VolumeMount) -> None:
        volume = self.catalog.named(plan.project_id, wanted.name)
        root, subpath = await self.catalog.open(volume), wanted.subpath or ""
        access: Literal["read", "write", "scratch"] = "read"
        if volume.stored and not wanted.read_only:
            access = "scratch" if plan.purpose == "dry_run" else "write"
        if subpath:
            await in_thread(lambda: _require_subpath(root, wanted, may_create=access == "write"))
        if volume.stored:
            await self.catalog.users.add(volume.stored, session_id)
        else:
            # No code can change a shared folder, so the path that was checked can be trusted.
            root, subpath = root / subpath, ""
            plan.shared.add(wanted.name)
        plan.mounts.append(Mount(wanted.name, root, subpath, access))
