"""Following one import: its progress, its limits, and why it failed."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from interpreter.common import limits
from interpreter.errors import SetupError
from interpreter.models.images import ImportProgress, ImportStep
from interpreter.sandbox.host_tools import Progress

Cause = Literal[
    "invalid_image",
    "invalid_reference",
    "digest_mismatch",
    "wrong_platform",
    "image_too_large",
    "registry_not_allowed",
    "registry_denied",
    "source_not_found",
    "pull_failed",
    "pull_tool_missing",
    "own_python_unavailable",
]
_REPORT_EVERY_S = 5


class ImportFailed(SetupError):
    """A failed import. `cause` is the code that the API gives for it."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


def size_of_files(tree: Path) -> int:
    """Return the bytes of all files below a folder, which may be changing."""
    size = 0
    for folder, _, names in os.walk(tree):
        for name in names:
            # skopeo renames each blob once it is whole.
            with suppress(FileNotFoundError):
                size += Path(folder, name).lstat().st_size
    return size


class Tracker:
    """Counts what an import has done. Another thread may read `progress` and `size`, and call `stop`."""

    def __init__(
        self, report: Progress = lambda _: None, require_quota: Callable[[int], None] = lambda _: None
    ) -> None:
        """`report` gets each step in words. `require_quota` raises if so many bytes are too many."""
        self.report, self._require_quota = report, require_quota
        self.progress = ImportProgress(step="waiting")
        self.size = self._entries = 0
        self._title, self._reported_at = "", 0.0
        self._stop: Exception | None = None

    def begin(self, step: ImportStep, title: str, total_bytes: int | None = None) -> None:
        self.check()
        self.progress = ImportProgress(step=step, total_bytes=total_bytes)
        self._title, self._reported_at = title, time.monotonic()
        self.report(title)

    def advance(self, byte_count: int) -> None:
        self.check()
        progress = self.progress
        progress.done_bytes += byte_count
        if time.monotonic() - self._reported_at >= _REPORT_EVERY_S:
            self._reported_at = time.monotonic()
            of_total = f" of {progress.total_bytes // limits.MIB:,}" if progress.total_bytes else ""
            self.report(f"{self._title}: {progress.done_bytes // limits.MIB:,}{of_total} MB")

    def count(self, byte_count: int, entries: int = 0) -> None:
        """Add to the image's size, before it is written. Raise if that passes a limit."""
        self.require_room(byte_count, entries)
        self.size += byte_count
        self._entries += entries

    def require_room(self, byte_count: int, entries: int = 0) -> None:
        self.check()
        size = self.size + byte_count
        if size > limits.MAX_IMAGE_BYTES or self._entries + entries > limits.MAX_IMAGE_ENTRIES:
            raise ImportFailed(
                "image_too_large",
                f"An image may have {limits.MAX_IMAGE_ENTRIES:,} entries and "
                f"{limits.MAX_IMAGE_BYTES >> 30} GB. This one has more.",
            )
        self._require_quota(size)

    def reset_count(self) -> None:
        self.size = self._entries = 0

    def stop(self, error: Exception) -> None:
        """Have the import raise this error at its next step. The first reason stands."""
        self._stop = self._stop or error

    def check(self) -> None:
        if self._stop:
            raise self._stop
