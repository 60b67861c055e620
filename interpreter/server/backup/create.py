"""Makes a backup of a data folder, whether or not its server is running."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from interpreter import __version__
from interpreter.common.clock import now
from interpreter.common.durable_files import sync_folder
from interpreter.errors import SetupError
from interpreter.sandbox.host_tools import Progress
from interpreter.server.backup import archive
from interpreter.settings import Settings
from interpreter.store import audit_archive, audit_file, blobs, database_copy, keys


class Contents(NamedTuple):
    """Which of the parts that may live outside the data folder go into a backup."""

    keys: bool
    assets: bool

    @classmethod
    def choose(cls, settings: Settings, keys: bool | None, assets: bool | None) -> "Contents":
        """Unless told otherwise, take what is in the data folder. What was put elsewhere is kept apart."""
        data_dir = settings.data_dir.resolve()
        return cls(
            keys_folder(settings).resolve().is_relative_to(data_dir) if keys is None else keys,
            settings.assets.resolve().is_relative_to(data_dir) if assets is None else assets,
        )


def keys_folder(settings: Settings) -> Path:
    return settings.keys_dir or settings.data_dir / archive.KEYS


def back_up(settings: Settings, target: Path | BinaryIO, contents: Contents, progress: Progress) -> None:
    """Write a backup to a new file, or to a stream."""
    if settings.is_in_cluster:
        raise SetupError(
            "A node's data folder is only a cache. Back up the cluster's database, object store and keys."
        )
    if not (database := settings.data_dir / archive.DATABASE).is_file():
        raise SetupError(f"There is no database at {database}. Give the server's --data-dir.")
    if any(settings.volumes.glob("*/")):
        progress(
            f"NOTE: a backup has no volume's files. Copy {settings.volumes} too, with the server stopped."
        )
    if not isinstance(target, Path):
        with _scratch(settings.data_dir) as scratch:
            _write(settings, target, contents, scratch, progress)
        return
    if not target.parent.is_dir():
        raise SetupError(f"There is no folder {target.parent} to put the backup in.")
    _require_free(target)
    with _scratch(target.parent) as scratch:
        with os.fdopen(os.open(scratch / "backup", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            _write(settings, file, contents, scratch, progress)
            file.flush()
            os.fsync(file.fileno())
        _require_free(target)
        (scratch / "backup").rename(target)
        sync_folder(target.parent)


def _require_free(target: Path) -> None:
    if os.path.lexists(target):
        raise SetupError(f"{target} exists, and a backup replaces nothing. Name a new file.")


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=".unfinished-backup-", dir=parent) as folder:
        yield Path(folder).absolute()


def _write(
    settings: Settings, target: BinaryIO, contents: Contents, scratch: Path, progress: Progress
) -> None:
    copy, saved = scratch / archive.DATABASE, settings.data_dir / archive.BLOBS
    with ExitStack() as keeping:
        # First, so that no blob that the copy names can have been deleted.
        keeping.enter_context(
            blobs.keeping_all(saved, lambda: progress("Waiting for another process that is using the blobs"))
        )
        progress("Copying the database")
        created_at = now()
        database_copy.make(settings.data_dir / archive.DATABASE, copy)
        progress(database_copy.describe_audit_log(copy))
        key_files, links = keys.read_folder(keys_folder(settings)), _links(settings.assets)
        manifest = archive.Manifest(
            release=__version__,
            created_at=created_at,
            key_ids=[key.id.hex() for key in key_files.values()],
            assets=_needed_assets(settings.assets, {*database_copy.digests(copy), *links.values()}),
            links=links,
        )
        with archive.writing(target, manifest) as writer:
            writer.add_file(archive.DATABASE, copy)
            _add_blobs(writer, saved, database_copy.blob_names(copy), progress)
            keeping.close()
            _add_audit_archive(writer, settings, copy, progress)
            if (token := settings.data_dir / archive.TOKEN).exists():
                writer.add_file(archive.TOKEN, token)
            for path in key_files if contents.keys else ():
                writer.add_file(f"{archive.KEYS}/{path.name}", path)
            for asset in manifest.assets if contents.assets else ():
                progress(f"Copying {asset[:24]}")
                writer.add_tree(f"{archive.ASSETS}/{asset}", settings.assets / asset)
    if not key_files:
        progress(f"NOTE: there are no keys in {keys_folder(settings)}. Give the server's keys_dir.")
    elif not contents.keys:
        progress(f"NOTE: the keys in {keys_folder(settings)} are left out, and saved sessions need them.")
    if not contents.assets:
        progress(
            f"NOTE: the images and runsc in {settings.assets} are left out, and saved memory needs them."
        )


def _add_blobs(
    writer: archive.ArchiveWriter, folder: Path, names: list[str] | None, progress: Progress
) -> None:
    names = blobs.names_in(folder) if names is None else names
    progress(f"Copying {len(names):,} blobs")
    for name in names:
        if (folder / name).exists():
            writer.add_file(f"{archive.BLOBS}/{name}", folder / name)
        else:
            progress(f"NOTE: the database names the blob {name}, which the data folder itself lacks.")


def _add_audit_archive(
    writer: archive.ArchiveWriter, settings: Settings, copy: Path, progress: Progress
) -> None:
    names = [f"{audit_archive.FOLDER}/{segment.name}" for segment in audit_file.archived_segments(copy)]
    present = [name for name in names if (settings.data_dir / name).exists()]
    for name in present:
        writer.add_file(name, settings.data_dir / name)
    if elsewhere := len(names) - len(present):
        progress(
            f"NOTE: {elsewhere:,} segments of the audit log are outside the data folder, and are left out."
        )


def _paths_like(assets: Path, pattern: str) -> list[str]:
    found = (*assets.glob("images/names/*"), *assets.glob("*/*"))
    return sorted(name for path in found if re.fullmatch(pattern, name := str(path.relative_to(assets))))


def _links(assets: Path) -> dict[str, str]:
    links = (name for name in _paths_like(assets, archive.LINK) if (assets / name).is_symlink())
    return {name: (assets / name).readlink().name for name in links}


def _needed_assets(assets: Path, digests: set[str]) -> list[str]:
    """List the assets that have these digests, and Debian's runsc, which it takes a network to get again."""
    return [
        name for name in _paths_like(assets, archive.ASSET) if Path(name).name in digests or "debian" in name
    ]
