"""The keys that blobs are encrypted with: files of 64 hex digits. The last by name encrypts new blobs."""

import hashlib
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from interpreter.common.durable_files import write_secret
from interpreter.errors import SetupError

KEY_ID_BYTES = 8


class KeyMissing(Exception):
    """A failure to find a blob's key in the folder. The blob is whole as far as can be told."""


class Key(NamedTuple):
    """A 256-bit master key. A blob names it by its `id`."""

    secret: bytes

    @property
    def id(self) -> bytes:
        return hashlib.sha256(b"cellblock key id" + self.secret).digest()[:KEY_ID_BYTES]


class Keyring:
    """The keys in a folder. A first one is created if there is none."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            if not _paths(self._folder):
                self._create_first()
            keys = list(map(_read, _paths(self._folder)))
        except OSError as error:
            raise SetupError(f"Cannot use the keys in {folder}: {error.strerror}.") from None
        self._by_id = {key.id: key for key in keys}
        self.current = keys[-1]

    def _create_first(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_secret(self._folder / "1.key", secrets.token_hex(32))

    def find(self, key_id: bytes) -> Key:
        """Return the key with this id, or raise `KeyMissing`.

        A key that is put back in the folder is found at once.
        """
        for path in _paths(self._folder) if key_id not in self._by_id else ():
            with suppress(SetupError, OSError):
                key = _read(path)
                self._by_id[key.id] = key
        if key_id not in self._by_id:
            raise KeyMissing(f"the key with the id {key_id.hex()} is not among the server's keys")
        return self._by_id[key_id]


def read_folder(folder: Path) -> dict[Path, Key]:
    """Return the keys in a folder, by their files. Unlike a `Keyring`, this creates none."""
    return {path: _read(path) for path in _paths(folder)}


def _paths(folder: Path) -> list[Path]:
    def in_natural_order(path: Path) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(20), path.name.lower())

    return sorted(folder.glob("*.[kK][eE][yY]"), key=in_natural_order)


def _read(path: Path) -> Key:
    text = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text):
        raise SetupError(f"{path} is no key. A key is 64 hex digits, as `openssl rand -hex 32` gives.")
    return Key(bytes.fromhex(text))
