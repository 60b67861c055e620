"""The operator's token, and who a token stands for."""

import hmac
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from interpreter.errors import SetupError, Unauthorized
from interpreter.settings import Settings

DEFAULT_PROJECT = "default"


@dataclass(frozen=True)
class Principal:
    project_id: str


def token_path(settings: Settings) -> Path:
    return settings.data_dir / "operator-token"


def stored_token(settings: Settings) -> str | None:
    if settings.operator_token:
        return settings.operator_token.get_secret_value()
    path = token_path(settings)
    if not path.exists():
        return None
    token = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    if not (len(token) >= 8 and token.isascii() and token.isprintable()):
        raise SetupError(
            f"{path} does not hold a token of 8 or more ASCII characters. Delete it for a new one."
        )
    return token


def ensure_token(settings: Settings) -> str:
    if token := stored_token(settings):
        return token
    token = f"cb_{secrets.token_hex(24)}"
    scratch = token_path(settings).with_suffix(".new")
    with open(scratch, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(f"{token}\n")
        file.flush()
        os.fsync(file.fileno())
    scratch.replace(token_path(settings))
    return token


class Authenticator:
    def __init__(self, operator_token: str) -> None:
        self._operator_token = operator_token.encode()

    def identify(self, token: str | None) -> Principal:
        if not token:
            raise Unauthorized(
                "token_missing",
                "Send the token that `cellblock serve` printed: 'Authorization: Bearer TOKEN'.",
            )
        if not hmac.compare_digest(token.encode(errors="replace"), self._operator_token):
            raise Unauthorized(
                "token_invalid", "The token is wrong. Use the one that `cellblock serve` printed."
            )
        return Principal(DEFAULT_PROJECT)
