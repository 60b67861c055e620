"""A project's policy: its rules, quotas and rate limits."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, StringConstraints

from interpreter.common import limits
from interpreter.models.base import ANY_CASE, NO_NUL, Request

Action = Literal["allow", "approve", "deny"]
Mask = Literal["email", "card", "key"]
Pattern = Annotated[str, Field(min_length=1, max_length=limits.MAX_PATTERN_CHARS)]
Method = Annotated[str, StringConstraints(strip_whitespace=True, to_upper=True, pattern=r"^[A-Za-z-]{1,32}$")]
Count = Annotated[int, Field(ge=0, le=10**9)]
Rate = Annotated[int, Field(ge=1, le=10**9)]
Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=256), NO_NUL]

AlertType = Literal[
    "egress_refused",
    "placeholder_misused",
    "process_burst",
    "out_of_memory",
    "execution_denied",
    "approval_waiting",
    "quota_nearly_spent",
]

MAX_TCP_RULES = 64
MAX_ALERT_RULES = 16
_PROTOCOL_SPELLING = BeforeValidator(lambda value: "postgres" if value == "postgresql" else value)


class EgressRule(Request):
    """A rule that allows or denies outbound requests, or holds them for approval."""

    match: Pattern
    """A host pattern, such as `*.example.com`, or a URL prefix."""
    methods: list[Method] | None = Field(None, min_length=1, max_length=32)
    action: Annotated[Action, ANY_CASE] = "allow"


class TcpRule(Request):
    """A rule that gives each session a local port, which leads to one host and port."""

    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=64)]
    """Code finds the local port at `$NAME_HOST` and `$NAME_PORT`, in upper case."""
    host: Word
    """A host name or an IP address."""
    port: int = Field(ge=1, le=65535)
    addresses: list[Word] | None = Field(None, min_length=1, max_length=32)
    """The addresses or networks that `host` may resolve to, private ones too. By default, any public one."""
    protocol: Annotated[Literal["tcp", "postgres"], _PROTOCOL_SPELLING, ANY_CASE] = "tcp"
    """With `postgres`, the proxy logs in and audits each statement, and code has `$NAME_URL`."""
    user: Word | None = None
    """The PostgreSQL user to log in as."""
    database: Word | None = None
    """The PostgreSQL database. By default, the one that has the user's name."""
    secret: Word | None = None
    """The name of the project's secret that holds the user's password."""
    tls: Annotated[Literal["auto", "require", "off"], ANY_CASE] = "auto"
    """Whether the proxy uses TLS, which it always verifies, with PostgreSQL. `auto`: if the server has it."""


class Judge(Request):
    """An HTTP service that decides whether code may run."""

    url: Pattern
    timeout_s: float = Field(10, gt=0, le=60)


class AlertRule(Request):
    """A webhook, and the alerts that it is sent."""

    on: list[Annotated[AlertType, ANY_CASE]] = Field(min_length=1, max_length=32)
    url: Pattern


class Policy(Request):
    """A project's rules, quotas and rate limits."""

    egress: list[EgressRule] = Field([], max_length=limits.MAX_EGRESS_RULES)
    """The rules for outbound requests. Where several match a request, the strictest holds."""
    tcp: list[TcpRule] = Field([], max_length=MAX_TCP_RULES)
    """The databases and other TCP servers that code may connect to."""
    deny: list[Pattern] = Field([], max_length=limits.MAX_CODE_RULES)
    """Regular expressions, in RE2's syntax. Code that has a match is rejected."""
    approve: list[Pattern] = Field([], max_length=limits.MAX_CODE_RULES)
    """Regular expressions, as in `deny`. Code that has a match waits for an approver."""
    judge: Judge | None = None
    mask: list[Annotated[Mask, ANY_CASE]] = Field([], max_length=16)
    allow_terminals: bool | None = None
    """Whether sessions may have terminals. By default, only with no `deny`, `approve`, `judge` or `mask`."""
    allow_root: bool = False
    """Whether the project's own tokens may ask for `root`, as the operator always may."""
    trace: bool = False
    """Whether gVisor's own record of processes, files and connections goes into the audit log."""
    alerts: list[AlertRule] = Field([], max_length=MAX_ALERT_RULES)
    approval_timeout_s: float = Field(900, gt=0, le=7 * 24 * 3600)
    max_sessions: Count | None = None
    """The most open sessions, hibernated or not."""
    total_memory_mb: Count | None = None
    """The most that the open sessions' `memory_mb` may add up to."""
    max_awake_sessions: Count | None = None
    """The most sessions that are not hibernated. Its idle ones hibernate to make room for its others."""
    max_saved_mb: Count | None = None
    """The most that its saved sessions and snapshots may take on the disk."""
    max_snapshots: Count | None = None
    total_volume_mb: Count | None = None
    """The most that its volumes' `size_mb` may add up to. With it, every new volume has a cap."""
    total_image_mb: Count | None = None
    """The most that its own images may take on the disk."""
    requests_per_minute: Rate = 120_000
    executions_per_minute: Rate = 60_000
    """The rate limit of cells and commands together."""
    egress_requests_per_minute: Rate = 6000
    statements_per_minute: Rate = 600_000
    """The rate limit of statements to PostgreSQL. Repeats that share an audit record count once."""
    egress_upload_mb: Rate = 256
    """The most that one outbound request, tunnel, TCP connection or statement to PostgreSQL may send."""
    egress_download_mb: Rate = 2048

    @property
    def needs_trace(self) -> bool:
        """Whether its sandboxes are traced: for the audit log, or only to notice a burst of processes."""
        return self.trace or any("process_burst" in rule.on for rule in self.alerts)

    @property
    def has_terminals(self) -> bool:
        is_guarded = self.deny or self.approve or self.judge or self.mask
        return not is_guarded if self.allow_terminals is None else self.allow_terminals
