"""The staging area for checkpoints. They hold users' memory unencrypted, so they are only ever on a tmpfs."""

import hashlib
import secrets
import shutil
import subprocess
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from interpreter.common.tasks import in_thread
from interpreter.errors import SetupError
from interpreter.sandbox.contract import SandboxError
from interpreter.sandbox.runsc.reaper import KEEP, is_private_folder

_ORIGIN = ".origin"


class StagedCheckpoint:
    """A `Checkpoint` that is a folder in the staging area."""

    def __init__(self, path: Path, origin: str, on_discard: Callable[[str], None]) -> None:
        self.path, self.id, self.origin = path, path.name, origin
        self._on_discard = on_discard

    def parts(self) -> dict[str, int]:
        return {
            path.name: path.stat().st_size
            for path in sorted(self.path.iterdir())
            if not path.name.startswith(".")
        }

    def read(self, part: str) -> BinaryIO:
        return (self.path / part).open("rb")

    def write(self, part: str) -> BinaryIO:
        return (self.path / Path(part).name).open("xb")

    def keep_for_next_server(self) -> None:
        (self.path / KEEP).touch()

    async def discard(self) -> None:
        # Freeing gigabytes takes a while.
        await in_thread(self.remove)

    def remove(self) -> None:
        """Discard the checkpoint. Blocking."""
        shutil.rmtree(self.path, ignore_errors=True)
        self._on_discard(self.id.partition("-")[0])


class Staging:
    """One data folder's staged checkpoints."""

    def __init__(self, tmpfs: Path, owner: Path, on_discard: Callable[[str], None]) -> None:
        """Check that `tmpfs` is one.

        `on_discard` is called in a thread, with the id of the sandbox that wrote the discarded checkpoint.
        """
        kind = subprocess.run(
            ["stat", "--file-system", "--format=%T", "--", tmpfs], capture_output=True, text=True, check=False
        ).stdout.strip()
        if kind not in ("tmpfs", "ramfs"):
            raise SetupError(
                f"staging_dir: {tmpfs} is {f'on {kind}' if kind else 'missing'}. It must be a folder on a "
                "tmpfs, since it holds sessions' memory unencrypted."
            )
        self.folder = tmpfs / f"cellblock-{hashlib.sha256(bytes(owner.resolve())).hexdigest()[:16]}"
        self._on_discard = on_discard

    def _require_own_folder(self) -> None:
        """Create the staging folder if need be, and check that only this user can use it.

        Anyone may make folders in /dev/shm, and systemd empties it when a user logs out.
        """
        self.folder.mkdir(mode=0o700, exist_ok=True)
        if not is_private_folder(self.folder):
            raise SandboxError(f"{self.folder} is not this user's alone")

    def create(self, origin: str, writer: str = "loaded") -> StagedCheckpoint:
        """Create an empty checkpoint. `writer` is the id of the sandbox that will write it, if one will."""
        self._require_own_folder()
        path = self.folder / f"{writer}-{secrets.token_hex(6)}"
        path.mkdir()
        try:
            (path / _ORIGIN).write_text(origin)
        except OSError:
            (path / _ORIGIN).unlink(missing_ok=True)
            path.rmdir()
            raise
        return StagedCheckpoint(path, origin, self._on_discard)

    def find(self, checkpoint_id: str) -> StagedCheckpoint | None:
        path = self.folder / checkpoint_id
        with suppress(OSError, SandboxError):
            self._require_own_folder()
            return StagedCheckpoint(path, (path / _ORIGIN).read_text(), self._on_discard)
        return None

    def written_by(self, sandbox_id: str) -> int:
        """Return the size of a sandbox's staged checkpoints."""
        size = 0
        for checkpoint in self.folder.glob(f"{sandbox_id}-*"):
            # A thread may be discarding it.
            with suppress(FileNotFoundError):
                size += sum(part.stat().st_size for part in checkpoint.iterdir())
        return size

    def clear(self, keep: Collection[str]) -> None:
        """Discard every checkpoint, but keep those whose ids are in `keep` for the next server. Blocking."""
        with suppress(OSError, SandboxError):
            self._require_own_folder()
            for path in list(self.folder.iterdir()):
                checkpoint = StagedCheckpoint(path, "", self._on_discard)
                (checkpoint.keep_for_next_server if path.name in keep else checkpoint.remove)()
            self.folder.rmdir()
