"""The operator's token, in its setting or its file. Clients read it too, so this knows no database."""

import secrets
from pathlib import Path

from interpreter.common.durable_files import write_secret
from interpreter.errors import SetupError
from interpreter.settings import Settings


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
    write_secret(token_path(settings), token)
    return token
