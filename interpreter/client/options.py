"""The SDK's keyword arguments. Each means what the native API's field of that name does."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Required, TypedDict

from interpreter.client.functions import Functions

Metadata = Mapping[str, str | int | float | bool | None]


class LimitOptions(TypedDict, total=False):
    """A session's resource limits."""

    memory_mb: int
    cpus: float
    pids: int
    disk_mb: int
    execution_timeout_s: float
    ttl_s: float


class MountOptions(TypedDict, total=False):
    """A volume for a new sandbox to mount."""

    name: Required[str]
    read_only: bool
    subpath: str | None
    packages: bool


class SandboxOptions(TypedDict, total=False):
    """The options of any new sandbox."""

    image: str | None
    root: bool
    limits: LimitOptions
    env: Mapping[str, str]
    metadata: Metadata
    ephemeral: bool
    egress: bool
    volumes: Sequence[MountOptions]


class SessionOptions(SandboxOptions, total=False):
    """The options of a new session."""

    snapshot_id: str | None
    reseed: bool


class ForkOptions(TypedDict, total=False):
    """The options of a fork."""

    env: Mapping[str, str]
    metadata: Metadata
    ephemeral: bool
    reseed: bool


class TokenOptions(TypedDict, total=False):
    """The options of a new token."""

    project_id: str | None
    ttl_s: float | None
    session_id: str | None
    name: str | None
    personal: bool


class SecretOptions(TypedDict, total=False):
    """A secret's kind, and the options of the kind `aws`."""

    kind: str
    access_key_id: str | None
    region: str | None
    endpoint_url: str | None
    services: list[str] | None
    role_arn: str | None
    session_policy: dict[str, object] | str | None
    external_id: str | None
    sts_endpoint_url: str | None


class _PeriodOptions(TypedDict, total=False):
    since: date | str | None
    """A `datetime`, a date in UTC, or either as ISO 8601."""
    until: date | str | None
    """The first time to leave out."""


class AuditOptions(_PeriodOptions, total=False):
    """The filters of the audit log."""

    project_id: str | None
    session_id: str | None
    execution_id: str | None
    type: str | list[str] | None
    after: int


class UsageOptions(_PeriodOptions, total=False):
    """The options of a report on usage."""

    group_by: str
    """`project` or `user`."""
    interval: str | None
    """`hour` or `day`, for an item for each."""
    project_id: str | None


class CodeOptions(TypedDict, total=False):
    """The options of any code that is run."""

    language: str | None
    timeout_s: float | None
    functions: Functions
    function_timeout_s: float


class _RunFileOptions(TypedDict, total=False):
    files: Mapping[str, bytes | str]
    """Contents by path. Text is written as UTF-8, and the SDK does the base64."""
    stdin: str | None
    fetch_files: Sequence[str]


class RunOptions(CodeOptions, SandboxOptions, _RunFileOptions, total=False):
    """The options of code that runs in a fresh sandbox."""


class BatchRun(SandboxOptions, _RunFileOptions, total=False):
    """One run of a batch."""

    code: Required[str]
    language: str | None
    timeout_s: float | None


class CellOptions(CodeOptions, total=False):
    """The options of a cell in a session."""

    kernel_id: str | None
    env: Mapping[str, str]
    dry_run: bool
    rollback_on_error: bool


class CommandOptions(TypedDict, total=False):
    """The options of a command."""

    stdin: str | None
    cwd: str | None
    user: str | None
    env: Mapping[str, str]
    timeout_s: float | None
