"""Ships images, runscs and supervisors between nodes, as blobs.

A restore compares the times of an image's files, so a session can move only between copies of one build.
"""

from contextlib import closing
from pathlib import Path
from typing import BinaryIO, NamedTuple

from interpreter.sandbox import host_tools
from interpreter.sandbox.contract import Image
from interpreter.sandbox.origin import Origin
from interpreter.sessions.state.saved import SavedState
from interpreter.store.blobs import Blobs

_PREFIX = "asset-1-"
"""The number is the format: a POSIX tar archive of the asset's folder."""


class Asset(NamedTuple):
    """A folder among a server's assets."""

    kind: str
    digest: str

    @property
    def blob(self) -> str:
        return f"{_PREFIX}{self.kind}-{self.digest}"

    @classmethod
    def of_blob(cls, name: str) -> "Asset | None":
        return cls(*name.removeprefix(_PREFIX).split("-")) if name.startswith(_PREFIX) else None

    def path(self, assets: Path) -> Path:
        return assets / self.kind / self.digest


def needed_by(image: Image, saved: SavedState | None) -> list[Asset]:
    """List the assets that a session or a snapshot needs in order to go on."""
    needed = {Asset("images", image.digest)}
    if saved and saved.origin:
        origin = Origin.model_validate_json(saved.origin)
        needed |= {
            Asset("images", origin.image),
            Asset("runsc", origin.runsc),
            Asset("supervisors", origin.supervisor),
        }
    return sorted(needed)


def build_time(assets: Path, image_digest: str) -> int:
    """Return when an image was built, which tells two builds of the same digest apart."""
    return int((Asset("images", image_digest).path(assets) / "root/etc/hostname").stat().st_mtime)


def pack(asset: Asset, assets: Path, blobs: Blobs) -> None:
    """Write an asset as a blob. Blocking."""
    argv = [
        "tar",
        "--create",
        "--format=posix",
        "--pax-option=delete=atime,delete=ctime",
        f"--directory={asset.path(assets)}",
        ".",
    ]
    archive = host_tools.stream(f"read {asset.path(assets)}", argv)
    with closing(blobs.create(asset.blob)) as writer, closing(archive):
        for chunk in archive:
            writer.write(chunk)
        writer.finish(is_durable=False)


def unpack(asset: Asset, assets: Path, archive: BinaryIO) -> None:
    """Install an asset from its blob's contents, unless it is there by now. Blocking."""
    target = asset.path(assets)
    with host_tools.locked_scratch(target.parent, lambda _: None) as scratch:
        if target.exists():
            return
        (copy := scratch / "copy").mkdir()
        argv = ["tar", "--extract", "--no-same-owner", "--same-permissions", f"--directory={copy}"]
        host_tools.feed(f"write {target}", argv, archive)
        host_tools.run("write an asset to disk", ["sync", "--file-system", copy])
        copy.rename(target)
