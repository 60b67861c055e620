"""Garbage collection of assets: the images, supervisors and copies of runsc that nothing needs.

Servers may share their assets, and a stopped one still has saved sessions. So each data folder leaves a
claim, and an asset goes only when it has stood unclaimed for a while.
"""

import hashlib
import json
import logging
import re
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from interpreter.sandbox import host_tools
from interpreter.sandbox.images import layer_store

logger = logging.getLogger(__name__)
_KINDS = ("images", "supervisors", "runsc")
_NAMES = ("images/names/*", "runsc/current")
_DIGEST = re.compile(r"[0-9a-f]{64}")
_UNCLAIMED = ".unclaimed-"


def _claim_of(assets: Path, owner: Path) -> Path:
    return assets / "claims" / hashlib.sha256(bytes(owner)).hexdigest()


def release(assets: Path, owner: Path) -> None:
    _claim_of(assets, owner).unlink(missing_ok=True)


def claim(assets: Path, owner: Path, digests: Collection[str]) -> None:
    """Record the digests that one data folder needs, replacing its earlier claim."""
    path = _claim_of(assets, owner)
    text = json.dumps({"format": 1, "owner": str(owner), "digests": sorted(digests)})
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(exist_ok=True)
        path.with_suffix(".new").write_text(text)
        path.with_suffix(".new").replace(path)


def _claimed(assets: Path) -> set[str]:
    """Return every digest that is named or claimed, dropping the claims of folders that are gone.

    A claim that cannot be read raises, and then nothing is removed.
    """
    digests = {link.readlink().name for links in _NAMES for link in assets.glob(links)}
    for path in assets.glob("claims/*"):
        if not _DIGEST.fullmatch(path.name):
            continue
        # Another server may have just dropped it.
        with suppress(FileNotFoundError):
            document = json.loads(path.read_bytes())
            if Path(document["owner"]).exists():
                digests.update(document["digests"])
            else:
                path.unlink()
    return digests


def collect(assets: Path, after_s: float) -> None:
    """Remove the assets that have been unclaimed for `after_s` seconds. Blocking."""
    for kind in filter(lambda kind: (assets / kind).exists(), _KINDS):
        with host_tools.try_locked_scratch(assets / kind) as scratch:
            if scratch:
                claimed = _claimed(assets)
                for path in (assets / kind).iterdir():
                    if _DIGEST.fullmatch(path.name):
                        _mark_or_remove(path, path.name in claimed, after_s, scratch)
                if kind == "images":
                    layer_store.collect(assets / kind, scratch)


def _mark_or_remove(path: Path, is_claimed: bool, after_s: float, scratch: Path) -> None:
    """Mark or unmark an asset as unclaimed, and remove it once its mark is old enough."""
    mark = path.with_name(f"{_UNCLAIMED}{path.name}")
    if is_claimed:
        mark.unlink(missing_ok=True)
    elif not mark.exists():
        mark.touch()
    elif time.time() - mark.stat().st_mtime >= after_s:
        logger.info("removing an unused asset", extra={"kind": path.parent.name, "digest": path.name})
        # Renamed first, so that no crash leaves half of it under its digest.
        shutil.rmtree(path.rename(scratch / path.name))
        mark.unlink()
