"""The ids that LibreChat keeps. Its download route takes only those of 21 letters, digits, `-` and `_`."""

import base64
import hashlib
import json
import re
import secrets
from dataclasses import dataclass
from typing import Self

from interpreter.errors import NotFound

_FORMAT = 1
_ID_CHARS, STORE_KEY_CHARS = 21, 12
_ID = re.compile(f"[A-Za-z0-9_-]{{{_ID_CHARS}}}")
_SHARED, _PRIVATE = "s", "p"


def digest(*parts: str | None) -> str:
    """Derive an id from texts. Sessions are stored under such ids, so the way is fixed."""
    hashed = hashlib.sha256(json.dumps([_FORMAT, *parts]).encode()).digest()
    return base64.urlsafe_b64encode(hashed).decode()[:_ID_CHARS]


def new_id() -> str:
    return secrets.token_urlsafe(_ID_CHARS)[:_ID_CHARS]


def no_such_file() -> NotFound:
    return NotFound("file_not_found", "There is no such file. It may have expired: upload it again.")


def check_id(text: str) -> str:
    if not _ID.fullmatch(text):
        raise no_such_file()
    return text


@dataclass(frozen=True)
class Batch:
    """The files of one upload or one run, which LibreChat calls a storage session.

    Its id is the key of its store, a letter that says whether other users may read it, and random characters.
    """

    id: str

    def __post_init__(self) -> None:
        check_id(self.id)

    @classmethod
    def new(cls, store_key: str, *, is_shared: bool = False) -> Self:
        return cls(f"{store_key}{_SHARED if is_shared else _PRIVATE}{new_id()}"[:_ID_CHARS])

    @property
    def store_key(self) -> str:
        return self.id[:STORE_KEY_CHARS]

    @property
    def name(self) -> str:
        """What tells it from its store's other batches."""
        return self.id[STORE_KEY_CHARS:]

    @property
    def is_shared(self) -> bool:
        return self.name.startswith(_SHARED)
