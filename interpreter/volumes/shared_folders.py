"""The operator's shared folders: whether they are safe to share, and which projects have them."""

import errno
import os
import stat

from interpreter.errors import SetupError
from interpreter.policy.projects import Projects
from interpreter.settings import Settings, SharedFolder
from interpreter.volumes.disks import OWNER


def check(settings: Settings) -> None:
    """Raise `SetupError` for a folder that is missing, closed to code, or holds the server's own files."""
    names = [folder.name for folder in settings.shared_folders]
    for folder in settings.shared_folders:
        if names.count(folder.name) > 1:
            raise SetupError(f"shared_folders has the name {folder.name!r} twice.")
        if problem := _problem_with(folder, settings):
            raise SetupError(f"shared_folders, {folder.name}: {folder.path} {problem}.")


def _problem_with(folder: SharedFolder, settings: Settings) -> str | None:
    if not folder.path.is_dir():
        return "is not a folder"
    private = {
        "data_dir": settings.data_dir,
        "keys_dir": settings.keys_dir,
        "volumes_dir": settings.volumes_dir,
        "staging_dir": settings.staging_dir,
        "tls_key_path": settings.tls_key_path,
    }
    for setting, path in private.items():
        if path and path.resolve().is_relative_to(folder.path):
            return f"holds the server's {setting}. Share a folder that does not"
        if path and setting != "staging_dir" and folder.path.is_relative_to(path.resolve()):
            return f"is inside the server's {setting}. Share a folder that is not"
    if not _is_open_to_code(folder.path.stat()):
        return "is closed to other users, and code runs as one. Open it with `chmod -R o+rX`"
    return None


def _is_open_to_code(status: os.stat_result) -> bool:
    # In a plain user's sandboxes, that user's files are root's.
    user, group = OWNER if os.geteuid() == 0 else (None, None)
    rights = status.st_mode >> (6 if status.st_uid == user else 3 if status.st_gid == group else 0)
    needed = stat.S_IROTH | stat.S_IXOTH * stat.S_ISDIR(status.st_mode)
    return rights & needed == needed


def require_open_to_code(status: os.stat_result) -> None:
    """Raise `PermissionError` for what code could not read. The server could, and must not pass it on."""
    if not _is_open_to_code(status):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


def for_project(folders: list[SharedFolder], projects: Projects, project_id: str) -> list[SharedFolder]:
    """Return a project's folders."""
    project = projects.get(project_id)
    return [f for f in folders if f.projects is None or project in map(projects.labelled, f.projects)]
