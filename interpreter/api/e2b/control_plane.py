"""E2B's control plane: creating, listing, pausing, forking, snapshotting and killing sandboxes."""

from datetime import UTC, datetime, timedelta
from operator import attrgetter
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

from pydantic import AwareDatetime, ConfigDict, Field
from pydantic.alias_generators import to_camel
from pydantic_core import to_json

from interpreter.api.base_handlers import Services
from interpreter.api.e2b.handlers import ACCESS_TOKEN_PURPOSE, API_PREFIX, DEFAULT_TIMEOUT_S, unsupported
from interpreter.api.request_body import parse_json
from interpreter.api.routing import JsonReply, LenientModel, RequestHeaders, Routes, json_reply
from interpreter.common import limits
from interpreter.common.clock import now
from interpreter.errors import Conflict, Invalid, NotFound, RequestError
from interpreter.models import (
    Environment,
    ForkRequest,
    Identifier,
    Metadata,
    SessionRequest,
    SnapshotRequest,
    paging,
)
from interpreter.policy.roles import Principal
from interpreter.sessions import messages
from interpreter.sessions.manager import SessionManager
from interpreter.sessions.session import Session
from interpreter.sessions.state.record import E2bTimeout, SessionRecord
from interpreter.sessions.usage_history import Sample

routes = Routes()
_SANDBOX_PATH = API_PREFIX + "/sandboxes/{session}"
_DEFAULT_TEMPLATES = ("base", "code-interpreter-v1")
# The version of E2B's daemon that is reported. The SDK itself refuses later features, with a clear error.
_ENVD_VERSION = "0.6.4"
_NOT_SUPPORTED = {
    "network": "network rules for one sandbox: its project's policy holds",
    "mcp": "an MCP gateway inside a sandbox",
    "iam": "workload identities",
    "volumeMounts": "volumes",
    "pausedRetentionSeconds": "a retention for one sandbox: the server's idle_timeout_s holds for all",
}
_NEVER_EXPIRES = 10**11
TimeoutSeconds = Annotated[float, Field(ge=0, le=10**9)]


class ControlRequest(LenientModel):
    """The base of the control plane's request bodies. Unknown fields are kept, to be checked."""

    model_config = ConfigDict(alias_generator=to_camel, extra="allow")
    memory: bool = True

    def require_supported(self) -> None:
        """Refuse a request that asks for an E2B feature that Cellblock lacks."""
        for name, value in (self.model_extra or {}).items():
            if value and name in _NOT_SUPPORTED:
                raise unsupported(_NOT_SUPPORTED[name])
        if not self.memory:
            raise unsupported("saving or resuming the files alone: memory is kept where the backend can")


class AutoResume(LenientModel):
    """The option that resumes a paused sandbox when it is used."""

    enabled: bool


class SizedRequest(ControlRequest):
    """A request that may give a CPU count and a memory size."""

    cpu_count: float | None = None
    memory_mb: int | None = Field(None, alias="memoryMB")


class CreateSandboxRequest(SizedRequest):
    """The body of `Sandbox.create`."""

    template_id: Identifier = Field(alias="templateID")
    timeout: TimeoutSeconds = DEFAULT_TIMEOUT_S
    metadata: Metadata = Field(default_factory=dict)
    env_vars: Environment = Field(default_factory=dict)
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")
    auto_pause: bool = False
    memory: bool = Field(True, alias="autoPauseMemory")
    auto_resume: AutoResume = AutoResume(enabled=False)


class ConnectRequest(SizedRequest):
    """The body of `Sandbox.connect`."""

    timeout: TimeoutSeconds = DEFAULT_TIMEOUT_S


class SetTimeoutRequest(ControlRequest):
    """The body of `Sandbox.set_timeout`."""

    timeout: TimeoutSeconds


class ForkSandboxRequest(ControlRequest):
    """The body of a request to fork a sandbox."""

    timeout: TimeoutSeconds = DEFAULT_TIMEOUT_S
    count: int = Field(1, ge=1, le=limits.MAX_E2B_FORKS)


class CreateSnapshotRequest(ControlRequest):
    """The body of a request to snapshot a sandbox."""

    name: str | None = None


class E2bPaging(LenientModel):
    """The query of a paged list, in E2B's names."""

    model_config = ConfigDict(alias_generator=to_camel)
    limit: int = Field(100, ge=1, le=limits.MAX_PAGE_ITEMS)
    next_token: float | None = None


class SandboxFilter(E2bPaging):
    """The query of the list of sandboxes."""

    metadata: str = ""
    state: str = "running,paused"
    template: str | None = None
    started_after: AwareDatetime | None = None
    order: Literal["asc", "desc"] = "desc"


class SnapshotFilter(E2bPaging):
    """The query of the list of snapshots."""

    sandbox_id: str | None = Field(None, alias="sandboxID")
    name: str | None = None


class MetricsFilter(LenientModel):
    """The query of a sandbox's metrics: a span of time, in seconds since 1970."""

    start: int = Field(0, ge=0)
    end: int = Field(_NEVER_EXPIRES, ge=0)


def _timeout_ends_at(record: SessionRecord) -> datetime | None:
    assert record.e2b_timeout is not None
    return record.e2b_timeout.ends_at


def _state(record: SessionRecord) -> str:
    """Return E2B's state for a session. One that hibernated when idle wakes unnoticed, so is "running"."""
    return "paused" if _timeout_ends_at(record) is None else "running"


def _sandbox_info(record: SessionRecord) -> messages.Json:
    ends_at = _timeout_ends_at(record) or record.last_activity
    if record.limits.ttl_s:
        ends_at = min(ends_at, record.created_at + timedelta(seconds=record.limits.ttl_s))
    return {
        "sandboxID": record.id,
        "templateID": record.image.name,
        "clientID": "cellblock",
        "envdVersion": _ENVD_VERSION,
        "state": _state(record),
        "startedAt": record.created_at,
        "endAt": ends_at,
        "cpuCount": max(1, round(record.limits.cpus)),
        "memoryMB": record.limits.memory_mb,
        "diskSizeMB": record.limits.disk_mb,
        "metadata": record.metadata,
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }


def _sandbox_info_with_tokens(services: Services, principal: Principal, session: Session) -> messages.Json:
    token = services.access_control.issue_ticket(principal, _NEVER_EXPIRES, ACCESS_TOKEN_PURPOSE, session.id)
    return {**_sandbox_info(session.record), "envdAccessToken": token, "trafficAccessToken": token}


def _page(items: list[messages.Json], cursor: str | None) -> JsonReply:
    return JsonReply(to_json(items), headers={"X-Next-Token": cursor} if cursor else {})


def _template_fields(manager: SessionManager, principal: Principal, template: str) -> dict[str, str]:
    """Resolve an E2B template to the `image` or `snapshot_id` field of a session request."""
    images = manager.catalog.names(principal.project_id) if template not in _DEFAULT_TEMPLATES else []
    if template in _DEFAULT_TEMPLATES or template in images:
        return {"image": template} if images else {}
    try:
        return {"snapshot_id": manager.snapshots.find(principal, template).id}
    except NotFound:
        message = f"There is no template {template!r}. Name a snapshot, or an image: {', '.join(images)}."
        raise Invalid("unknown_image", message) from None


@routes.add("POST", API_PREFIX + "/v2/sandboxes", "run", {})
async def create(
    services: Services, principal: Principal, body: CreateSandboxRequest, headers: RequestHeaders
) -> JsonReply:
    body.require_supported()
    fields: dict[str, Any] = {"env": body.env_vars, "metadata": body.metadata}
    fields["egress"] = body.allow_internet_access is not False
    if (
        body.allow_internet_access
        and not services.access_control.projects.get(principal.project_id).egress.allows_anything
    ):
        raise unsupported("internet access without egress rules in the project's policy")
    fields["limits"] = {"cpus": body.cpu_count, "memory_mb": body.memory_mb}
    fields |= _template_fields(services.sessions, principal, body.template_id)
    request = parse_json(SessionRequest.model_validate_json, to_json(fields))
    e2b_timeout = E2bTimeout(
        length_s=body.timeout, pauses_at_end=body.auto_pause, resumes_on_use=body.auto_resume.enabled
    )
    session, _ = await services.sessions.creator.create(
        principal, request, headers.idempotency_key, e2b_timeout
    )
    return json_reply(_sandbox_info_with_tokens(services, principal, session), 201)


@routes.add("POST", API_PREFIX + "/sandboxes", "run", {})
async def create_for_older_sdk(
    services: Services, principal: Principal, body: CreateSandboxRequest, headers: RequestHeaders
) -> JsonReply:
    """Create a sandbox. These SDKs ask for internet access by default, so that is left to the policy."""
    if body.allow_internet_access:
        body.allow_internet_access = None
    return await create(services, principal, body, headers)


@routes.add("GET", API_PREFIX + "/v2/sandboxes", "read", {})
async def list_sandboxes(manager: SessionManager, principal: Principal, query: SandboxFilter) -> JsonReply:
    # The SDK percent-encodes the metadata twice.
    metadata = {
        unquote(key): unquote(value) for key, value in parse_qsl(query.metadata, keep_blank_values=True)
    }
    template = (
        manager.catalog.image(principal.project_id, None).name
        if query.template in _DEFAULT_TEMPLATES
        else query.template
    )

    def matches_filter(record: SessionRecord) -> bool:
        return (
            record.e2b_timeout is not None
            and record.state != "starting"
            and _state(record) in query.state.split(",")
            and metadata.items() <= record.metadata.items()
            and template in (None, record.image.name)
            and (query.started_after is None or record.created_at > query.started_after)
        )

    after, limit, newest_first = query.next_token, query.limit, query.order != "asc"
    found = await manager.directory.first_open(
        principal, after, limit + 1, newest_first=newest_first, only_e2b=True, matching=matches_filter
    )
    records = [listed.record for listed in found]
    page = paging.paginate(
        records, attrgetter("created_at"), _sandbox_info, after, limit, newest_first=newest_first
    )
    return _page(page.items, page.next)


@routes.add("GET", _SANDBOX_PATH, "read", {})
async def get_sandbox(manager: SessionManager, session: Session) -> JsonReply:
    project = manager.access_control.projects.get(session.record.project_id)
    e2b_timeout = session.e2b_timer.timeout
    lifecycle = {
        "onTimeout": "pause" if e2b_timeout.pauses_at_end else "kill",
        "autoResume": e2b_timeout.resumes_on_use,
    }
    has_network = session.record.has_egress and project.egress.allows_anything
    return json_reply(
        {**_sandbox_info(session.record), "allowInternetAccess": has_network, "lifecycle": lifecycle}
    )


@routes.add("GET", _SANDBOX_PATH + "/metrics", "read", {})
async def get_metrics(session: Session, query: MetricsFilter) -> JsonReply:
    samples = await session.usage_history.read()
    return json_reply([_metric(sample) for sample in samples if query.start <= int(sample.time) <= query.end])


def _metric(sample: Sample) -> messages.Json:
    return {
        "timestamp": datetime.fromtimestamp(sample.time, UTC),
        "timestampUnix": int(sample.time),
        "cpuCount": max(1, round(sample.limits.cpus)),
        "cpuUsedPct": round(min(100.0, 100 * sample.busy_cpus / sample.limits.cpus), 2),
        "memUsed": sample.memory_mb * limits.MIB,
        "memTotal": sample.limits.memory_mb * limits.MIB,
        # The page cache is the host's, and is not counted.
        "memCache": 0,
        "diskUsed": sample.disk_bytes,
        "diskTotal": sample.limits.disk_mb * limits.MIB,
    }


@routes.add("DELETE", _SANDBOX_PATH, "run", {})
async def kill(manager: SessionManager, principal: Principal, session: Session) -> None:
    await manager.delete(principal, session)


@routes.add("POST", _SANDBOX_PATH + "/connect", "run", {})
@routes.add("POST", API_PREFIX + "/v2/sandboxes/{session}/connect", "run", {})
async def connect(
    services: Services, principal: Principal, session: Session, body: ConnectRequest
) -> JsonReply:
    """Resume a sandbox or extend its timeout, and return its tokens. A timeout is never shortened."""
    body.require_supported()
    if body.cpu_count or body.memory_mb:
        raise unsupported("resizing a sandbox")
    ends_at = session.e2b_timer.timeout.ends_at
    if ends_at is None or ends_at < now() + timedelta(seconds=body.timeout):
        await session.e2b_timer.renew(body.timeout)
    return json_reply(
        _sandbox_info_with_tokens(services, principal, session), 201 if ends_at is None else 200
    )


@routes.add("POST", _SANDBOX_PATH + "/timeout", "run", {})
async def set_timeout(session: Session, body: SetTimeoutRequest) -> None:
    if session.e2b_timer.is_paused:
        raise Conflict("session_conflict", "The sandbox is paused. Resume it with connect(timeout=...).")
    await session.e2b_timer.renew(body.timeout)


@routes.add("POST", _SANDBOX_PATH + "/pause", "run", {})
async def pause(session: Session, body: ControlRequest) -> None:
    body.require_supported()
    if session.e2b_timer.is_paused:
        raise Conflict("already_paused", "The sandbox is paused already.")
    await session.e2b_timer.pause()


@routes.add("POST", _SANDBOX_PATH + "/fork", "run", {})
async def fork(
    services: Services, principal: Principal, session: Session, body: ForkSandboxRequest
) -> JsonReply:
    """Fork a sandbox `count` times. Each entry of the reply is a sandbox or an error."""
    e2b_timeout = session.e2b_timer.timeout.model_copy(update={"length_s": body.timeout, "ends_at": None})

    async def fork_once() -> messages.Json:
        try:
            child = await services.sessions.creator.fork(principal, session, ForkRequest(), None, e2b_timeout)
        except RequestError as error:
            return {"error": {"code": error.status, "message": error.message}}
        return {"sandbox": _sandbox_info_with_tokens(services, principal, child)}

    return json_reply([await fork_once() for _ in range(body.count)], 201)


@routes.add("POST", _SANDBOX_PATH + "/snapshots", "run", {})
async def take_snapshot(
    manager: SessionManager, principal: Principal, session: Session, body: CreateSnapshotRequest
) -> JsonReply:
    body.require_supported()
    request = parse_json(SnapshotRequest.model_validate_json, to_json({"name": body.name}))
    snapshot = await manager.snapshots.create(principal, session, request)
    return json_reply(_snapshot_info(snapshot.id, snapshot.name), 201)


def _snapshot_info(snapshot_id: str, name: str | None) -> messages.Json:
    return {"snapshotID": snapshot_id, "names": [name] if name else []}


@routes.add("GET", API_PREFIX + "/snapshots", "read", {})
async def list_snapshots(manager: SessionManager, principal: Principal, query: SnapshotFilter) -> JsonReply:
    page = manager.snapshots.page(principal, query.next_token, query.limit, query.sandbox_id, query.name)
    return _page([_snapshot_info(snapshot.id, snapshot.name) for snapshot in page.items], page.next)


@routes.add("DELETE", API_PREFIX + "/templates/{snapshot}", "run", {})
async def delete_snapshot(manager: SessionManager, principal: Principal, snapshot: str) -> None:
    await manager.snapshots.delete(principal, manager.snapshots.find(principal, snapshot))
