"""The operator's settings. A flag beats the environment, which beats the TOML file."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from interpreter.common import limits
from interpreter.errors import SetupError
from interpreter.models import Limits, LimitsRequest

ENV_PREFIX = "CELLBLOCK_"
_DEFAULT = Limits()


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "cellblock")


def _default_docker_host() -> str:
    return os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"


def _check_base_path(path: str) -> str:
    parts = [part for part in path.strip().split("/") if part]
    if not all(re.fullmatch(r"(?!\.+$)[A-Za-z0-9._~-]+", part) for part in parts):
        raise ValueError("a base path looks like /cellblock, with letters, digits and . _ ~ - only")
    return "".join(f"/{part}" for part in parts)


def _split_list(value: object) -> object:
    return re.findall(r"""[^\s,;"'\[\]]+""", value) if isinstance(value, str) else value


def _parse_profiles(value: object) -> object:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError('it must be JSON, such as [{"memory_mb": 512}]') from None
    return [value] if isinstance(value, dict) else value


def _check_origin(origin: str) -> str:
    origin = origin.lower().rstrip("/")
    if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/\s]+", origin):
        raise ValueError("an origin looks like https://chat.example.com, with no path")
    return origin


def _check_url(url: str) -> str:
    if not re.fullmatch(r"https?://[^/\s?#]+[^\s?#]*", url.strip(), re.IGNORECASE):
        raise ValueError("it looks like https://example.com/cellblock, with any base path")
    return url.strip().rstrip("/")


def _check_domain(domain: str) -> str:
    domain = domain.strip().lower().removeprefix("*").strip(".")
    if not re.fullmatch(r"([a-z0-9-]+\.)*[a-z][a-z0-9-]*", domain):
        raise ValueError("it looks like apps.example.net, with no scheme or port")
    return domain


def _check_token(token: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]{8,512}", token.get_secret_value()):
        raise ValueError("a token is 8 to 512 ASCII characters, with no spaces")
    return token


_AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Origins = Annotated[
    list[Annotated[str, AfterValidator(_check_origin)]], NoDecode, BeforeValidator(_split_list)
]
Profiles = Annotated[list[LimitsRequest], NoDecode, BeforeValidator(_parse_profiles)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, allow_inf_nan=False)

    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8888, ge=0, le=65535)
    base_path: Annotated[str, AfterValidator(_check_base_path)] = Field("", max_length=200)
    public_url: Annotated[str, AfterValidator(_check_url)] | None = Field(None, max_length=500)
    ports_domain: Annotated[str, AfterValidator(_check_domain)] = Field("localhost", max_length=180)
    tls_cert_path: AbsolutePath | None = None
    tls_key_path: AbsolutePath | None = None
    data_dir: AbsolutePath = Field(default_factory=_default_data_dir)
    assets_dir: AbsolutePath | None = None
    keys_dir: AbsolutePath | None = None
    staging_dir: AbsolutePath = Path("/dev/shm")
    operator_token: Annotated[SecretStr, AfterValidator(_check_token)] | None = None
    cors_origins: Origins = Field(default_factory=list)
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _AnyCase] = "info"
    otlp_endpoint: Annotated[str, AfterValidator(_check_url)] | None = Field(None, max_length=500)

    allow_package_index: bool = False
    egress_ca_path: AbsolutePath | None = None
    syscall_allowlist: bool = True

    backend: Annotated[Literal["runsc", "docker"], _AnyCase] = "runsc"
    runsc_path: AbsolutePath | None = None
    retire_old_runsc: bool = False
    docker_host: str = Field(default_factory=_default_docker_host)
    docker_runtime: str = "runsc"
    allow_uncapped: bool = False
    default_image: str = "default"

    default_memory_mb: int = Field(_DEFAULT.memory_mb, ge=limits.MIN_MEMORY_MB)
    max_memory_mb: int = Field(8192, ge=limits.MIN_MEMORY_MB)
    default_cpus: float = Field(_DEFAULT.cpus, ge=0.1)
    max_cpus: float = Field(4, ge=0.1)
    default_pids: int = Field(_DEFAULT.pids, ge=limits.MIN_PIDS)
    max_pids: int = Field(1024, ge=limits.MIN_PIDS)
    default_disk_mb: PositiveInt = _DEFAULT.disk_mb
    max_disk_mb: PositiveInt = 4096
    default_execution_timeout_s: PositiveFloat = _DEFAULT.execution_timeout_s
    max_execution_timeout_s: PositiveFloat = 3600
    default_ttl_s: PositiveFloat | None = None
    max_ttl_s: PositiveFloat | None = None

    use_templates: bool = True
    pool_size: int = Field(2, ge=0, le=1000)
    limits_profiles: Profiles = Field(default_factory=list, max_length=limits.MAX_PROFILES)

    max_sessions: PositiveInt | None = None
    max_open_sessions: PositiveInt = 10_000
    total_memory_mb: PositiveInt | None = None
    memory_overcommit: float = Field(16, ge=1)
    admission_wait_s: float = Field(10, ge=0)

    freeze_after_s: PositiveFloat = 2
    hibernate_after_s: PositiveFloat = 600
    idle_timeout_s: PositiveFloat = 7 * 24 * 3600
    ephemeral_idle_timeout_s: PositiveFloat = 3600
    max_snapshots: PositiveInt = 1000
    max_saved_mb: PositiveInt = 100 * 1024
    collect_after_s: float = Field(3600, ge=1)

    stop_grace_s: PositiveFloat = 3
    start_timeout_s: PositiveFloat = 60
    unresponsive_s: PositiveFloat = 20
    busy_wait_s: float = Field(10, ge=0)

    link_ttl_s: float = Field(24 * 3600, gt=0, le=limits.MAX_LINK_TTL_S)
    run_code_image: str | None = None
    run_code_concurrency: PositiveInt | None = None
    run_code_wait_s: PositiveFloat = 600

    max_text_chars: int = Field(16_000, ge=1000)
    max_upload_mb: PositiveInt = 4096
    max_output_mb: PositiveInt = 64
    log_quota_mb: PositiveInt = 256
    ephemeral_log_quota_mb: PositiveInt = 32
    log_retention_s: PositiveFloat = 7 * 24 * 3600

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_stray_booleans(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("cannot be true or false")
        return value

    @model_validator(mode="after")
    def _fit_defaults_under_maxima(self) -> Self:
        for name in Limits.model_fields:
            default, maximum = getattr(self, f"default_{name}"), getattr(self, f"max_{name}")
            if maximum is not None and (default is None or default > maximum):
                if f"default_{name}" in self.model_fields_set and default is not None:
                    raise ValueError(f"default_{name} ({default:g}) is above max_{name} ({maximum:g})")
                setattr(self, f"default_{name}", maximum)
            for profile in self.limits_profiles:
                if maximum is not None and (asked := getattr(profile, name) or 0) > maximum:
                    raise ValueError(f"limits_profiles has {name} {asked:g}, above max_{name} ({maximum:g})")
        return self

    @model_validator(mode="after")
    def _require_a_certificate_for_a_key(self) -> Self:
        if self.tls_key_path and not self.tls_cert_path:
            raise ValueError("tls_key_path is set, and tls_cert_path is not")
        return self

    @model_validator(mode="after")
    def _hibernate_later_where_it_costs_variables(self) -> Self:
        if self.backend == "docker" and "hibernate_after_s" not in self.model_fields_set:
            self.hibernate_after_s = 3600
        return self

    @property
    def assets(self) -> Path:
        return self.assets_dir or self.data_dir


def load(config: Path | None = None, **flags: object) -> Settings:
    if config is None and (named := os.environ.get(f"{ENV_PREFIX}CONFIG")):
        config = Path(named)
    from_file = _read_toml(config) if config else {}
    from_environment = EnvSettingsSource(Settings)()
    from_flags = {name: value for name, value in flags.items() if value is not None}
    sources = {
        **{name: f"{config}, key {name}" for name in from_file},
        **{name: f"{ENV_PREFIX}{name.upper()}" for name in from_environment},
        **{name: f"--{name.replace('_', '-')}" for name in from_flags},
    }
    values: dict[str, Any] = from_file | from_environment | from_flags
    try:
        return Settings(**values)
    except ValidationError as error:
        raise SetupError("\n".join(_describe(problem, sources) for problem in error.errors())) from None


def _describe(problem: Mapping[str, Any], sources: Mapping[str, str]) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    names = problem["loc"][:1] or [name for name in sources if name in message]
    inner = "".join(f", {part}" for part in problem["loc"][1:] if isinstance(part, str))
    return f"{' and '.join(sources.get(name, name) for name in names)}{inner}: {message}."


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limits.MIB + 1)
        if len(text) > limits.MIB:
            raise SetupError(f"{path} is over 1 MiB, too large for a configuration file.")
        document = tomllib.loads(text)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}{_key_on_line(text, str(error))}.") from None
    values: dict[str, Any] = {}
    for key, value in document.items():
        name = key.lower().replace("-", "_")
        if name not in Settings.model_fields:
            similar = difflib.get_close_matches(name, Settings.model_fields, n=1)
            hint = f"Did you mean {similar[0]}?" if similar else "docs/configuration.md lists the settings."
            raise SetupError(f"{path}, key {key}: there is no such setting. {hint}")
        if name in values:
            raise SetupError(f"{path}, key {key}: {name} is set twice.")
        is_relative_path = name.endswith(("_dir", "_path")) and name != "base_path" and isinstance(value, str)
        values[name] = path.parent / Path(value).expanduser() if is_relative_path else value
    return values


def _key_on_line(text: str, error: str) -> str:
    lines = text.split("\n")
    number = int(found[1]) if (found := re.search(r"line (\d+)", error)) else len(lines)
    key = re.match(r"\s*([\w-]+)\s*[=:]", lines[min(number, len(lines)) - 1])
    return f", key {key[1]}" if key else ""
