"""The settings that both the server and the SDK read: a local server's port, TLS and token."""

import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, SecretStr, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from interpreter.common.config_sources import ENV_PREFIX, load_settings
from interpreter.errors import SetupError

AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "cellblock")


def _check_token(token: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]{8,512}", token.get_secret_value()):
        raise ValueError("a token is 8 to 512 ASCII characters, with no spaces")
    return token


class SharedSettings(BaseSettings):
    """The part of the server's `Settings` that a client on the same host needs in order to connect."""

    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, allow_inf_nan=False)

    port: int = Field(8888, ge=0, le=65535)
    tls_cert_path: AbsolutePath | None = None
    data_dir: AbsolutePath = Field(default_factory=_default_data_dir)
    operator_token: Annotated[SecretStr, AfterValidator(_check_token)] | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _reject_stray_booleans(cls, value: object, info: ValidationInfo) -> object:
        """Reject true and false for other types of setting, as pydantic would read them as 1 and 0."""
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("cannot be true or false")
        return value


def load() -> SharedSettings:
    """Load these settings as the server would. The others are left for the server to check."""
    return load_settings(SharedSettings, None, {}, skip_unknown_keys=True)


def token_path(settings: SharedSettings) -> Path:
    """Return the path of the file that holds the operator's token."""
    return settings.data_dir / "operator-token"


def stored_token(settings: SharedSettings) -> str | None:
    """Return the operator's token from its setting, or else from its file, or None if it has neither."""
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
