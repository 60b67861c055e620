"""Finds or creates Lab's session, before Jupyter serves anything."""

import os
from pathlib import Path

from interpreter.client.options import SessionOptions
from interpreter.client.sync import Client, FileTree, Session
from interpreter.errors import NotFound, RequestError, SetupError


def open_session(client: Client, id_or_name: str, options: SessionOptions) -> tuple[Session, bool]:
    """Return the open session with this id or name, or else a new one with this name. Say if it is new."""
    if not (wanted := id_or_name.strip()):
        raise SetupError("The session's name is empty. Give one, such as `lab`.")
    try:
        found = client.get_session(wanted)
    except NotFound:
        return client.session(wanted, **options), True
    info, is_id = found.info(), found.id == wanted.lower()
    if info.state == "closed":
        if is_id:
            raise SetupError(f"The session {wanted} is closed ({info.close_reason}). Name another.")
        return client.session(wanted, **options), True
    if options and is_id:
        raise SetupError(f"The session {wanted} exists, and cannot be given another {', '.join(options)}.")
    # The server refuses options that the session does not have.
    return client.session(wanted, **options) if options else found, False


def link_volumes(session: Session) -> None:
    """Give each volume a link in the workspace, where Lab's file browser finds it."""
    if paths := [mount.path for mount in session.info().volumes]:
        linking = session.command(["ln", "--symbolic", "--target-directory=/workspace", *paths])
        if linking.exit_code != 0:
            raise SetupError(f"The session's volumes could not be linked into its workspace: {linking}")


def copy_folder(folder: Path, target: FileTree) -> int:
    """Upload a folder's files, but for hidden ones and links. Return how many."""
    count = 0
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for file in sorted(Path(parent, name) for name in names if not name.startswith(".")):
            if file.is_symlink() or not file.is_file():
                continue
            try:
                target.upload(file, file.relative_to(folder).as_posix())
            except (RequestError, OSError, UnicodeError) as error:
                raise SetupError(
                    f"Only the first {count} files were copied, and not {str(file)!r}: {error}"
                ) from None
            count += 1
    return count
