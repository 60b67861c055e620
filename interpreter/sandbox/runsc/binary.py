"""Finding a runsc that can do what Cellblock needs, or obtaining Debian's, and keeping copies of it."""

import hashlib
import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cache
from pathlib import Path

from interpreter.errors import SetupError
from interpreter.sandbox import host_tools

SIDECARS = "gvisor-bin"
"""The folder beside runsc from which current releases run programs of theirs."""
CURRENT = "current"
"""The link, among the copies, to the one that `cellblock runsc update` installed."""

# The one sidecar that every sandbox needs, and the first release that has it.
_SENTRY, _SENTRY_SINCE = "gvisor_sentry", date(2026, 8, 10)
_OLD_AFTER = timedelta(days=365)
# What a runsc must mention in its help, and what it lacks otherwise.
_REQUIRED_FEATURES = {
    ("flags",): {
        "systrap": "the systrap platform",
        "-ignore-cgroups": "--ignore-cgroups",
        "-overlay2": "--overlay2",
    },
    ("help", "checkpoint"): {
        "-compression": "checkpoint --compression",
        "-leave-running": "checkpoint --leave-running",
    },
}


class SidecarsMissing(SetupError):
    """The refusal of a runsc that was installed without its sidecars."""


@dataclass(frozen=True)
class Runsc:
    """A runsc binary and its version."""

    path: Path
    version: str

    @property
    def released(self) -> date | None:
        """The date in its version, which a build of one's own may lack."""
        with suppress(ValueError):
            if found := re.search(r"(?<!\d)20\d{6}", self.version):
                return date.fromisoformat(found[0])
        return None

    def age_warning(self, today: date) -> str | None:
        """Return a warning if this release is over a year old."""
        if self.released is None or today - self.released < _OLD_AFTER:
            return None
        return (
            f"runsc {self.version} is over a year old and lacks later security fixes. For production, "
            "install gVisor's current release: run `cellblock runsc update`, and restart the server."
        )


def _output_of(path: Path, *arguments: str) -> str:
    done = subprocess.run([path, *arguments], capture_output=True, timeout=20, check=False)
    return (done.stdout + done.stderr).decode(errors="replace")


@cache
def has_flag(copy: Path, name: str) -> bool:
    """Return whether a runsc among the assets, which never changes, has a flag. Blocking the first time."""
    try:
        listed = subprocess.run([copy, "flags"], capture_output=True, timeout=20, check=True)
    except subprocess.SubprocessError as error:
        raise OSError(f"runsc does not list its flags: {error}") from None
    return f"-{name}".encode() in (listed.stdout + listed.stderr).split()


def probe(path: Path) -> Runsc:
    """Run a binary to learn its version. Raise `SetupError` unless it is a runsc with all that is needed."""
    try:
        version = re.search(r"runsc version (\S+)", _output_of(path, "--version"))
        if version is None:
            raise SetupError(f"{path} does not say that it is runsc")
        answers = {arguments: _output_of(path, *arguments) for arguments in _REQUIRED_FEATURES}
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(f"{path} does not run: {error}") from None
    for arguments, features in _REQUIRED_FEATURES.items():
        if lacking := [feature for word, feature in features.items() if word not in answers[arguments]]:
            raise SetupError(f"{path} (version {version[1]}) lacks {' and '.join(lacking)}")
    runsc = Runsc(path, version[1])
    if "-sidecar-" in answers["flags",] and (runsc.released or date.max) >= _SENTRY_SINCE:
        _require_sidecars(runsc)
    return runsc


def _require_sidecars(runsc: Runsc) -> None:
    sentry = runsc.path.resolve().parent / SIDECARS / _SENTRY
    if not (sentry.is_file() and os.access(sentry, os.X_OK)):
        raise SidecarsMissing(
            f"{runsc.path} (version {runsc.version}) lacks its sidecars: {sentry} is missing or not "
            f"executable. Put the release's whole {SIDECARS} folder beside runsc, or have "
            "`cellblock runsc update` install both"
        )


def obtain(configured: Path | None, folder: Path, progress: host_tools.Progress) -> Runsc:
    """Return the configured runsc, else the newer of the updated one and that on PATH, else Debian's."""
    if configured:
        try:
            return probe(configured)
        except SetupError as error:
            raise SetupError(f"runsc_path: {error}. Name another runsc, or unset it.") from None
    found = [_probe_updated(folder / CURRENT)] if (folder / CURRENT).is_symlink() else []
    if installed := shutil.which("runsc"):
        try:
            found.append(probe(Path(installed)))
        except SetupError as error:
            # Whoever installed a current release does not want Debian's old one in its place.
            if isinstance(error, SidecarsMissing) and not found:
                raise
            progress(f"Passing over the installed runsc: {error}")
    if found:
        return max(found, key=lambda runsc: runsc.released or date.min)
    return obtain_debians(folder, progress)


def _probe_updated(link: Path) -> Runsc:
    try:
        return probe(link.resolve() / "runsc")
    except SetupError as error:
        raise SetupError(
            f"{error}. Remove {link.resolve()}, and run `cellblock runsc update` again."
        ) from None


def obtain_debians(folder: Path, progress: host_tools.Progress) -> Runsc:
    """Return Debian's runsc, which is fetched once."""
    own = folder / f"debian-{host_tools.DEBIAN_SUITE}"
    if not own.exists():
        with host_tools.locked_scratch(folder, progress) as scratch:
            if not own.exists():
                progress("Obtaining runsc from Debian 13")
                host_tools.bootstrap_debian("obtain runsc", "extract", ["runsc"], scratch / "root", progress)
                fetched = probe(scratch / "root/usr/bin/runsc").path
                host_tools.run("write runsc to disk", ["sync", fetched])
                fetched.rename(own)
    return probe(own)


def copy_to_assets(runsc: Runsc, folder: Path, progress: host_tools.Progress) -> Runsc:
    """Copy a runsc and its sidecars into the assets, and return the copy.

    The copy is named by digest, so that upgrading gVisor changes nothing under a running or saved sandbox.
    """
    source = runsc.path.resolve()
    sidecars = [path for path in sorted((source.parent / SIDECARS).rglob("*")) if path.is_file()]
    files = {Path("runsc"): source} | {path.relative_to(source.parent): path for path in sidecars}
    digest = hashlib.sha256()
    for name, path in files.items():
        with path.open("rb") as file:
            digest.update(bytes(name) + hashlib.file_digest(file, "sha256").digest())
    target = folder / digest.hexdigest()
    if not target.exists():
        with host_tools.locked_scratch(folder, progress) as scratch:
            for name, path in files.items():
                (scratch / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, scratch / "copy" / name)
            host_tools.run("write runsc to disk", ["sync", *(scratch / "copy").rglob("*")])
            if not target.exists():
                (scratch / "copy").rename(target)
    return Runsc(target / "runsc", runsc.version)
