"""Creates an image's working folder, with its files, when one of the sandbox's empty mounts hides it."""

import os
import shutil
from contextlib import suppress

from .base import WORKSPACE, CallError
from .user import as_user

# A link to the files that the image had where the workspace is, if its working folder is among them.
_IMAGES_FILES = "/.cellblock/workspace"


def fills_workspace() -> bool:
    """Return whether a new workspace starts with files of the image's."""
    return os.path.isdir(_IMAGES_FILES)


def prepare(folder: str) -> None:
    """Copy the image's files for the workspace, if it has any, and make the working folder if need be."""
    with as_user():
        if fills_workspace():
            _copy_files()
        # Whatever starts there says so if it is missing.
        with suppress(OSError):
            os.makedirs(folder, exist_ok=True)


def _copy_files() -> None:
    try:
        shutil.copytree(_IMAGES_FILES, WORKSPACE, symlinks=True, dirs_exist_ok=True)
    except OSError as error:
        is_full = not os.statvfs(WORKSPACE).f_bavail or "No space left" in str(error)
        why = "they need a larger disk_mb" if is_full else str(error)[:500]
        raise CallError(
            "workspace_not_filled", f"the image's files could not be copied to {WORKSPACE}: {why}"
        ) from None
