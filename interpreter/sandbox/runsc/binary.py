"""Finding a runsc that can do what Cellblock needs, or obtaining Debian's."""

import hashlib
import re
import shutil
import subprocess
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

from interpreter.errors import SetupError
from interpreter.sandbox import host_tools

# Current releases run helper programs from this folder beside the binary.
_HELPERS = "gvisor-bin"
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


@dataclass(frozen=True)
class Runsc:
    """A runsc binary and its version."""

    path: Path
    version: str

    def age_warning(self, today: date) -> str | None:
        """Return a warning if this release is over a year old."""
        found = re.search(r"20\d\d(0[1-9]|1[0-2])[0-3]\d", self.version)
        if found is None or today - date(int(found[0][:4]), int(found[1]), 1) < _OLD_AFTER:
            return None
        return (
            f"runsc {self.version} is over a year old and lacks later security fixes. For production, "
            "install gVisor's current release (gvisor.dev/docs/user_guide/install) on PATH."
        )


def probe(path: Path) -> Runsc:
    """Run a binary to learn its version. Raise `SetupError` unless it is a runsc with all that is needed."""

    def output_of(*arguments: str) -> str:
        try:
            done = subprocess.run([path, *arguments], capture_output=True, timeout=20, check=False)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SetupError(f"{path} does not run: {error}") from None
        return (done.stdout + done.stderr).decode(errors="replace")

    if (version := re.search(r"runsc version (\S+)", output_of("--version"))) is None:
        raise SetupError(f"{path} does not say that it is runsc")
    for arguments, features in _REQUIRED_FEATURES.items():
        answer = output_of(*arguments)
        if lacking := [feature for word, feature in features.items() if word not in answer]:
            raise SetupError(f"{path} (version {version[1]}) lacks {' and '.join(lacking)}")
    return Runsc(path, version[1])


def obtain(configured: Path | None, folder: Path, progress: host_tools.Progress) -> Runsc:
    """Return the configured runsc, else a usable one on PATH, else Debian's, which is fetched once."""
    if configured:
        try:
            return probe(configured)
        except SetupError as error:
            raise SetupError(
                f"runsc_path: {error}. Name a newer runsc, or unset it to use Debian's."
            ) from None
    if installed := shutil.which("runsc"):
        try:
            return probe(Path(installed))
        except SetupError as error:
            progress(f"Passing over the installed runsc: {error}")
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
    """Copy a runsc and its helpers into the assets, and return the copy.

    The copy is named by digest, so that upgrading gVisor changes nothing under a running or saved sandbox.
    """
    source = runsc.path.resolve()
    helpers = [path for path in sorted((source.parent / _HELPERS).rglob("*")) if path.is_file()]
    files = {Path("runsc"): source} | {path.relative_to(source.parent): path for path in helpers}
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
