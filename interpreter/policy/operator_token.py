"""Creation of the operator's token, on a server's first start."""

import secrets

from interpreter.common.durable_files import write_secret
from interpreter.common.shared_settings import stored_token, token_path
from interpreter.settings import Settings


def ensure_token(settings: Settings) -> str:
    """Return the operator's token, first generating and storing one if there is none."""
    if token := stored_token(settings):
        return token
    token = f"cb_{secrets.token_hex(24)}"
    write_secret(token_path(settings), token)
    return token
