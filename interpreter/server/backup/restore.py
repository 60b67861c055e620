"""Restores a backup into an empty data folder. Nothing is moved into place until all is checked."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from interpreter.common.durable_files import sync_folder, write_secret
from interpreter.errors import SetupError
from interpreter.sandbox import assets, host_tools
from interpreter.server.backup import archive
from interpreter.server.backup.create import keys_folder
from interpreter.settings import Settings
from interpreter.store import audit_archive, database_copy, keys, lock

_UNFINISHED = ".unfinished-restore"


def restore(settings: Settings, source: BinaryIO, progress: host_tools.Progress) -> archive.Manifest:
    """Restore a backup where these settings say. Keys and assets that are already there are kept."""
    data_dir = settings.data_dir
    owner = hashlib.sha256(bytes(data_dir.resolve())).hexdigest()[:16]
    with lock.exclusive(data_dir):
        _require_empty(settings)
        data_dir.chmod(0o700)
        # One on each file system, so that the last step is only renaming.
        with (
            _scratch(data_dir / _UNFINISHED) as new_data,
            _scratch(settings.assets / f"{_UNFINISHED}-{owner}") as new_assets,
        ):
            progress("Unpacking the backup")
            manifest = archive.extract(source, new_data, new_assets, unless_in=settings.assets)
            database_copy.prepare_for_new_server(new_data / archive.DATABASE)
            progress(database_copy.describe_audit_log(new_data / archive.DATABASE))
            new_keys = _keys_to_add(new_data / archive.KEYS, keys_folder(settings))
            host_tools.run("write the backup to disk", ["sync", "--file-system", new_data, new_assets])
            for path, key in new_keys.items():
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                write_secret(path, key.secret.hex())
            _move_assets(settings, manifest, new_assets)
            # The database is last: with it, the folder is a server's.
            for name in (archive.BLOBS, audit_archive.FOLDER, archive.TOKEN, archive.DATABASE):
                if (new_data / name).exists():
                    (new_data / name).rename(data_dir / name)
                    sync_folder(data_dir)
    _report_missing(settings, manifest, progress)
    return manifest


def _require_empty(settings: Settings) -> None:
    """Refuse a data folder that has anything but keys, assets, or what an interrupted restore left."""
    data_dir = settings.data_dir
    allowed = {data_dir / "server.lock", data_dir / "lost+found", keys_folder(settings), settings.assets}
    found = (path for path in data_dir.iterdir() if not path.name.startswith(_UNFINISHED))
    if others := sorted(path.name for path in found if path not in allowed):
        raise SetupError(
            f"{data_dir} is not empty: it has {others[0]}. A restore replaces nothing, so move the folder "
            "aside, or change --data-dir."
        )


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    shutil.rmtree(folder, ignore_errors=True)
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _keys_to_add(unpacked: Path, folder: Path) -> dict[Path, keys.Key]:
    """Return the backup's keys that a folder lacks, by the paths that they will have there."""
    present = keys.read_folder(folder).values()
    lacking = {
        folder / path.name: key for path, key in keys.read_folder(unpacked).items() if key not in present
    }
    for path in filter(Path.exists, lacking):
        raise SetupError(f"{path} is not the backup's key of that name. Rename it. Nothing was restored.")
    return lacking


def _move_assets(settings: Settings, manifest: archive.Manifest, unpacked: Path) -> None:
    folder, sandboxes = settings.assets, settings.data_dir / "sandboxes"
    # Or another server that shares the folder would collect them before this one's first start.
    sandboxes.mkdir(mode=0o700)
    assets.claim(folder, sandboxes, {Path(asset).name for asset in manifest.assets})
    for asset in manifest.assets:
        if (unpacked / asset).exists() and not (folder / asset).exists():
            (folder / asset).parent.mkdir(exist_ok=True)
            (unpacked / asset).rename(folder / asset)
            sync_folder((folder / asset).parent)
    for name, digest in manifest.links.items():
        link, target = folder / name, folder / name.partition("/")[0] / digest
        if target.exists() and not link.is_symlink():
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(os.path.relpath(target, link.parent))
            sync_folder(link.parent)


def _report_missing(settings: Settings, manifest: archive.Manifest, progress: host_tools.Progress) -> None:
    folder = keys_folder(settings)
    if lacking := {*manifest.key_ids} - {key.id.hex() for key in keys.read_folder(folder).values()}:
        progress(
            f"NOTE: {folder} lacks {len(lacking)} of the server's keys. Put them there before you start it: "
            "saved sessions and secrets cannot be read without them."
        )
    if absent := [asset for asset in manifest.assets if not (settings.assets / asset).exists()]:
        progress(
            f"NOTE: {settings.assets} lacks {len(absent)} of the server's images, supervisors and runscs. "
            "Copy them there before you start it, or sessions that need them wake with their files only."
        )
