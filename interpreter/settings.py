"""The operator's settings. A flag beats the environment, which beats the TOML file."""

import json
import os
import re
import socket
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import unquote

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    model_validator,
)
from pydantic_settings import NoDecode

from interpreter.common import limits
from interpreter.common.config_sources import load_settings
from interpreter.common.oidc_settings import IssuerSettings, check_issuers
from interpreter.common.shared_settings import AbsolutePath, SharedSettings
from interpreter.models import Limits, LimitsRequest
from interpreter.models.volumes import VolumeName

_DEFAULT_LIMITS = Limits()
_MAX_PROXY_HOSTS = 1000


def _default_docker_host() -> str:
    return os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"


def _check_base_path(path: str) -> str:
    parts = [part for part in path.strip().split("/") if part]
    if not all(re.fullmatch(r"(?!\.+$)[A-Za-z0-9._~-]+", part) for part in parts):
        raise ValueError("a base path looks like /cellblock, with letters, digits and . _ ~ - only")
    return "".join(f"/{part}" for part in parts)


def _split_list(value: object) -> object:
    return re.findall(r"""[^\s,;"'\[\]]+""", value) if isinstance(value, str) else value


def _list_of_tables(example: str) -> BeforeValidator:
    """Read a list of tables, which the environment gives as JSON. A single table counts as a list of one."""

    def parse(value: object) -> object:
        try:
            value = json.loads(value) if isinstance(value, str) else value
        except ValueError:
            raise ValueError(f"it must be JSON, such as {example}") from None
        return [value] if isinstance(value, dict) else value

    return BeforeValidator(parse)


def _check_absolute(path: Path) -> Path:
    if not path.expanduser().is_absolute():
        raise ValueError("it must be an absolute path")
    return path.expanduser().resolve()


class SharedFolder(BaseModel):
    """A folder of the operator's, which sessions can mount as a read-only volume."""

    model_config = ConfigDict(extra="forbid")

    name: VolumeName
    path: Annotated[Path, AfterValidator(_check_absolute)]
    projects: list[str] | None = None
    """Each is an id, a name or `org/name`. None is every project."""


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


def _check_database_url(url: SecretStr) -> SecretStr:
    if not (found := re.fullmatch(r"postgres(?:ql)?(://\S+)", url.get_secret_value().strip(), re.IGNORECASE)):
        raise ValueError("it looks like postgresql://user:password@host/database")
    return SecretStr(f"postgresql{found[1]}")


def _check_store_url(url: str) -> str:
    if not (
        found := re.fullmatch(r"((?:s3|gs|az)://|file:///)([^/\s@][^\s?#]*)", url.strip(), re.IGNORECASE)
    ):
        raise ValueError("it looks like s3://bucket/prefix, gs://bucket, az://container or file:///folder")
    return found[1].lower() + found[2].rstrip("/")


def _check_node_url(url: str) -> str:
    if not re.fullmatch(r"https?://[^/\s?#@]+?(:[0-9]{1,5})?/?", url.strip(), re.IGNORECASE):
        raise ValueError("it looks like http://10.0.0.5:8888, with no path")
    return url.strip().lower().rstrip("/")


def _check_proxy_url(url: SecretStr) -> SecretStr | None:
    if not (text := url.get_secret_value().strip()):
        return None
    form = r"(?:(https?)://|(?!\w+://))((?:\S*@)?(?:[\w.-]+|\[[0-9a-f:.]+\])(?::[0-9]{1,5})?)/?"
    if not (found := re.fullmatch(form, text, re.IGNORECASE)) or "\ufffd" in unquote(text):
        raise ValueError("it looks like http://user:password@proxy.example.com:3128, with no path")
    return SecretStr(f"{(found[1] or 'http').lower()}://{found[2]}")


def _split_hosts(value: object) -> object:
    if not isinstance(value, str):
        return value
    # Brackets around all of it make a JSON list. Others belong to an IPv6 address.
    listed = re.fullmatch(r"""\s*\[\s*(["'].*|)\]\s*""", value, re.DOTALL)
    return re.findall(r"""[^\s,;"']+""", listed[1] if listed else value)


def _check_sts_url(url: str) -> str:
    if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?/?", url.strip(), re.IGNORECASE):
        raise ValueError("it looks like https://sts.eu-west-1.amazonaws.com, with no path")
    return url.strip().lower().rstrip("/")


def _check_node_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,127}", name := name.strip().lower()):
        raise ValueError("a node's name has up to 128 letters, digits and . _ -")
    return name


def _check_kubernetes_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", name := name.strip()):
        raise ValueError("a name in Kubernetes has up to 253 of a-z, 0-9, '.' and '-'")
    return name


def _check_kubernetes_url(url: str) -> str:
    if not re.fullmatch(r"https://[^/\s?#@]+[^\s?#]*", url.strip(), re.IGNORECASE):
        raise ValueError("it looks like https://10.0.0.1:6443")
    return url.strip().rstrip("/")


def _parse_image_references(value: object) -> object:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("{"):
        try:
            return json.loads(value)
        except ValueError:
            raise ValueError('it must be JSON, such as {"default": "team/kernel:1"}') from None
    pairs = [word.partition("=") for word in re.findall(r"[^\s,]+", value)]
    return {name: reference for name, _, reference in pairs}


def _check_image_references(references: dict[str, str]) -> dict[str, str]:
    for name, reference in references.items():
        if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,62}=[\w][\w.:/@\[\]-]{0,500}", f"{name}={reference}"):
            raise ValueError("each entry is a name and a container image, as in default=team/kernel:1")
    return references


_AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Origins = Annotated[
    list[Annotated[str, AfterValidator(_check_origin)]], NoDecode, BeforeValidator(_split_list)
]
Hosts = Annotated[list[str], NoDecode, BeforeValidator(_split_hosts)]
Profiles = Annotated[list[LimitsRequest], NoDecode, _list_of_tables('[{"memory_mb": 512}]')]
SharedFolders = Annotated[list[SharedFolder], NoDecode, _list_of_tables('[{"name": "data", "path": "/srv"}]')]
Issuers = Annotated[
    list[IssuerSettings],
    NoDecode,
    _list_of_tables('{"issuer": "https://login.example.com", "client_id": "cellblock"}'),
    AfterValidator(check_issuers),
]
KubernetesName = Annotated[str, AfterValidator(_check_kubernetes_name)]
KubernetesNames = Annotated[list[KubernetesName], NoDecode, BeforeValidator(_split_list)]
ImageReferences = Annotated[
    dict[str, str],
    NoDecode,
    BeforeValidator(_parse_image_references),
    AfterValidator(_check_image_references),
]


class Settings(SharedSettings):
    """All of a server's settings. docs/reference/settings.md explains each.

    `port`, `tls_cert_path`, `data_dir` and `operator_token` are inherited, as the SDK reads them too.
    """

    host: str = Field("127.0.0.1", min_length=1)
    base_path: Annotated[str, AfterValidator(_check_base_path)] = Field("", max_length=200)
    public_url: Annotated[str, AfterValidator(_check_url)] | None = Field(None, max_length=500)
    ports_domain: Annotated[str, AfterValidator(_check_domain)] = Field("localhost", max_length=180)
    tls_key_path: AbsolutePath | None = None
    assets_dir: AbsolutePath | None = None
    keys_dir: AbsolutePath | None = None
    staging_dir: AbsolutePath = Path("/dev/shm")
    cors_origins: Origins = Field(default_factory=list)
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _AnyCase] = "info"
    otlp_endpoint: Annotated[str, AfterValidator(_check_url)] | None = Field(None, max_length=500)

    oidc: Issuers = Field(default_factory=list, max_length=limits.MAX_ISSUERS)
    audit_retention_s: float | None = Field(None, ge=1)
    audit_archive_url: Annotated[str, AfterValidator(_check_store_url)] | None = Field(None, max_length=500)

    allow_package_index: bool = False
    egress_ca_path: AbsolutePath | None = None
    egress_proxy_url: Annotated[SecretStr, AfterValidator(_check_proxy_url)] | None = None
    egress_proxy_bypass: Hosts = Field(default_factory=list, max_length=_MAX_PROXY_HOSTS)
    egress_proxy_resolves: Hosts = Field(default_factory=list, max_length=_MAX_PROXY_HOSTS)
    aws_sts_endpoint_url: Annotated[str, AfterValidator(_check_sts_url)] | None = Field(
        default_factory=lambda: os.environ.get("AWS_ENDPOINT_URL_STS") or None
    )
    syscall_allowlist: bool = True

    backend: Annotated[Literal["runsc", "docker", "kubernetes"], _AnyCase] = "runsc"
    runsc_path: AbsolutePath | None = None
    retire_old_runsc: bool = False
    docker_host: str = Field(default_factory=_default_docker_host)
    docker_runtime: str = "runsc"
    allow_uncapped: bool = False
    default_image: str = "default"
    image_registries: Hosts = Field(default_factory=list, max_length=_MAX_PROXY_HOSTS)

    runtime_class: KubernetesName | None = None
    kubernetes_images: ImageReferences = Field(default_factory=dict)
    kubernetes_pull_secrets: KubernetesNames = Field(default_factory=list)
    kubernetes_namespace: KubernetesName | None = None
    kubernetes_pod_name: KubernetesName | None = None
    kubernetes_url: Annotated[str, AfterValidator(_check_kubernetes_url)] | None = Field(None, max_length=500)
    kubernetes_token_path: AbsolutePath | None = None
    kubernetes_ca_path: AbsolutePath | None = None
    kubernetes_orphan_timeout_s: float = Field(3600, ge=10, le=30 * 24 * 3600)

    cluster_database_url: Annotated[SecretStr, AfterValidator(_check_database_url)] | None = None
    object_store_url: Annotated[str, AfterValidator(_check_store_url)] | None = Field(None, max_length=500)
    node_name: Annotated[str, AfterValidator(_check_node_name)] = Field(
        default_factory=lambda: socket.gethostname().lower(), validate_default=False
    )
    node_url: Annotated[str, AfterValidator(_check_node_url)] | None = Field(None, max_length=500)
    lease_s: float = Field(30, ge=2, le=3600)

    default_memory_mb: int = Field(_DEFAULT_LIMITS.memory_mb, ge=limits.MIN_MEMORY_MB)
    max_memory_mb: int = Field(8192, ge=limits.MIN_MEMORY_MB)
    default_cpus: float = Field(_DEFAULT_LIMITS.cpus, ge=0.1)
    max_cpus: float = Field(4, ge=0.1)
    default_pids: int = Field(_DEFAULT_LIMITS.pids, ge=limits.MIN_PIDS)
    max_pids: int = Field(1024, ge=limits.MIN_PIDS)
    default_disk_mb: PositiveInt = _DEFAULT_LIMITS.disk_mb
    max_disk_mb: PositiveInt = 4096
    default_execution_timeout_s: PositiveFloat = _DEFAULT_LIMITS.execution_timeout_s
    max_execution_timeout_s: PositiveFloat = 3600
    default_ttl_s: PositiveFloat | None = None
    max_ttl_s: PositiveFloat | None = None

    volumes_dir: AbsolutePath | None = None
    default_volume_mb: PositiveInt = 4096
    max_volume_mb: PositiveInt = 1024 * 1024
    volume_quota_path: AbsolutePath | None = None
    allow_uncapped_volumes: bool = False
    shared_folders: SharedFolders = Field(default_factory=list, max_length=limits.MAX_SHARED_FOLDERS)

    use_templates: bool = True
    pool_size: int = Field(2, ge=0, le=1000)
    max_pool_size: int | None = Field(None, ge=0, le=1000)
    keep_spare_runsc: bool = True
    limits_profiles: Profiles = Field(default_factory=list, max_length=limits.MAX_PROFILES)

    max_sessions: PositiveInt | None = None
    max_open_sessions: PositiveInt = 100_000
    total_memory_mb: PositiveInt | None = None
    memory_overcommit: float = Field(16, ge=1)
    admission_wait_s: float = Field(10, ge=0)

    autosave_after_s: PositiveFloat = 30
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
    librechat_image: str | None = None
    run_code_image: str | None = None
    run_code_concurrency: PositiveInt | None = None
    run_code_wait_s: PositiveFloat = 600
    batch_concurrency: PositiveInt | None = None
    max_batch_storage_mb: PositiveInt = 4096

    max_text_chars: int = Field(16_000, ge=1000)
    max_upload_mb: PositiveInt = 4096
    max_output_mb: PositiveInt = 64
    log_quota_mb: PositiveInt = 256
    ephemeral_log_quota_mb: PositiveInt = 32
    log_retention_s: PositiveFloat = 7 * 24 * 3600

    @model_validator(mode="after")
    def _fit_defaults_under_maxima(self) -> Self:
        for name in Limits.model_fields:
            default, maximum = getattr(self, f"default_{name}"), getattr(self, f"max_{name}")
            if maximum is not None and (default is None or default > maximum):
                if f"default_{name}" in self.model_fields_set and default is not None:
                    raise ValueError(f"default_{name} ({default:g}) is above max_{name} ({maximum:g})")
                setattr(self, f"default_{name}", maximum)
            for profile in self.limits_profiles:
                if maximum is not None and (requested := getattr(profile, name) or 0) > maximum:
                    raise ValueError(
                        f"limits_profiles has {name} {requested:g}, above max_{name} ({maximum:g})"
                    )
        return self

    @model_validator(mode="after")
    def _fit_default_volume(self) -> Self:
        default, maximum = self.default_volume_mb, self.max_volume_mb
        if default > maximum and "default_volume_mb" in self.model_fields_set:
            raise ValueError(f"default_volume_mb ({default}) is above max_volume_mb ({maximum})")
        self.default_volume_mb = min(default, maximum)
        return self

    @model_validator(mode="after")
    def _require_a_certificate_for_a_key(self) -> Self:
        if self.tls_key_path and not self.tls_cert_path:
            raise ValueError("tls_key_path is set, and tls_cert_path is not")
        return self

    @model_validator(mode="after")
    def _require_a_proxy_to_resolve(self) -> Self:
        if self.egress_proxy_resolves and not self.egress_proxy_url:
            raise ValueError("egress_proxy_resolves is set, and egress_proxy_url is not")
        return self

    @model_validator(mode="after")
    def _require_both_stores(self) -> Self:
        if (self.cluster_database_url is None) != (self.object_store_url is None):
            raise ValueError("a cluster needs both cluster_database_url and object_store_url")
        return self

    @model_validator(mode="after")
    def _hibernate_later_in_containers(self) -> Self:
        """Lengthen the default idle time on Docker and Kubernetes, where hibernation loses variables."""
        if self.backend != "runsc" and "hibernate_after_s" not in self.model_fields_set:
            self.hibernate_after_s = 3600
        return self

    @property
    def is_in_cluster(self) -> bool:
        return self.cluster_database_url is not None

    @property
    def assets(self) -> Path:
        """The folder that holds runsc and the images."""
        return self.assets_dir or self.data_dir

    @property
    def volumes(self) -> Path:
        """The folder that holds the projects' volumes."""
        return self.volumes_dir or self.data_dir / "volumes"


def load(config: Path | None = None, **flags: object) -> Settings:
    """Load the settings from flags, the environment and a TOML file, or raise `SetupError`."""
    return load_settings(Settings, config, flags)
