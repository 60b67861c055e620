"""The tokens that `cellblock login` keeps, in a file that only its user can read."""

import os
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError

from interpreter.common.durable_files import write_secret
from interpreter.errors import SetupError


def _path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "cellblock", "logins.json")


class Logins(BaseModel):
    """A token for each server's URL. The last is that of the latest login."""

    format: Literal[1] = 1
    tokens: dict[str, str] = Field(default_factory=dict, repr=False)

    @classmethod
    def load(cls) -> Self:
        try:
            return cls.model_validate_json(_path().read_text(encoding="utf-8-sig"))
        except (FileNotFoundError, NotADirectoryError, RuntimeError):
            # The last is for a user with no home folder.
            return cls()
        except (ValidationError, UnicodeDecodeError):
            raise SetupError(
                f"{_path()} is not as `cellblock login` wrote it. Delete it, and log in."
            ) from None

    @property
    def latest_url(self) -> str | None:
        return next(reversed(self.tokens), None)

    def store(self, url: str, token: str | None) -> None:
        """Keep a server's token, or with None forget it."""
        self.tokens = {other: kept for other, kept in self.tokens.items() if other != url}
        self.tokens |= {url: token} if token else {}
        _path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_secret(_path(), self.model_dump_json())
