"""Route tables and reply types. A route's handler, checks and OpenAPI entry come from one declaration."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self, TypeVar, get_type_hints

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import to_json
from tornado.httputil import HTTPHeaders

from interpreter.common import limits
from interpreter.common.archives.streams import Archive
from interpreter.errors import Invalid
from interpreter.models import FileEntry
from interpreter.policy import roles
from interpreter.sessions.idempotency import SentKey
from interpreter.sessions.state.log import LoggedEvent, SessionLog

Permission = roles.Permission | Literal["public"]
MAX_SEQ = 2**62
AGE_HEADER = "Idempotency-Age"
ZIP = "application/zip"


class Query(BaseModel):
    """The base of query-string models. Unknown parameters are refused."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class Paging(Query):
    """The query of a paged list."""

    limit: int = Field(100, ge=1, le=limits.MAX_PAGE_ITEMS)


def _restore_plus(text: object) -> object:
    """Put back the + of a time zone, which a URL turns into a space unless it is escaped."""
    return (
        re.sub(r"(?<=[T ]\d\d:\d\d)(\S*) (\d\d:?\d\d)$", r"\1+\2", text.strip())
        if isinstance(text, str)
        else text
    )


def _in_utc(time: datetime) -> datetime:
    if not 1970 <= time.year < 9000:
        raise ValueError("its year must be from 1970 to 8999")
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


_Time = Annotated[datetime, BeforeValidator(_restore_plus), AfterValidator(_in_utc)]


class PeriodQuery(Query):
    """A query that may be limited to a period."""

    since: _Time | None = None
    """A time or a date in ISO 8601, which is UTC unless it says otherwise, or a Unix time."""
    until: _Time | None = None
    """The first time that is left out."""

    @model_validator(mode="after")
    def _require_order(self) -> Self:
        if self.since and self.until and self.until < self.since:
            raise ValueError("until is before since")
        return self


class WakeQuery(Query):
    """The query of a read that may leave a hibernated session asleep."""

    wake: bool = True
    """With false, this does not count as use: a hibernated session stays so, and the answer is a 409."""


class AgePaging(Paging):
    """The query of a list that is paged by creation time."""

    after: float | None = Field(None, ge=0)


@dataclass(frozen=True)
class JsonReply:
    """A JSON reply, from a model or from bytes that are already encoded."""

    document: BaseModel | bytes
    status: int = 200
    location: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class EmptyReply:
    """A reply with a status and no body."""

    status: int


@dataclass(frozen=True)
class EventStreamReply:
    """Pages of a session's event log, sent as server-sent events."""

    log: SessionLog
    pages: AsyncGenerator[list[LoggedEvent], None]
    location: str | None = None


@dataclass(frozen=True)
class StreamReply:
    """A stream of a job's events, in another protocol's framing."""

    log: SessionLog
    content_type: str
    chunks: AsyncGenerator[bytes, None]
    keepalive: bytes = b""
    """The bytes to send at intervals, if the protocol has a keep-alive."""


@dataclass(frozen=True)
class DownloadReply:
    """A file from a sandbox or a volume, sent as an attachment."""

    open_file: AbstractAsyncContextManager[tuple[FileEntry, AsyncIterator[bytes]]]


@dataclass(frozen=True)
class ArchiveReply:
    """A folder as a zip, sent as an attachment. Its length is not known beforehand."""

    open_archive: AbstractAsyncContextManager[Archive]


@dataclass(frozen=True)
class GeneratedFileReply:
    """An attachment that is generated as it is sent."""

    name: str
    content_type: str
    chunks: AsyncIterator[bytes]


@dataclass(frozen=True)
class BytesReply:
    """A reply of any content type, held whole in memory."""

    content_type: str
    content: bytes


@dataclass(frozen=True)
class RedirectReply:
    """A reply that sends a browser on."""

    url: str


Reply = (
    JsonReply
    | EmptyReply
    | EventStreamReply
    | StreamReply
    | DownloadReply
    | ArchiveReply
    | GeneratedFileReply
    | BytesReply
    | RedirectReply
    | None
)


def _sent_key(headers: HTTPHeaders) -> str | None:
    if (value := headers.get("Idempotency-Key")) is None:
        return None
    key = SentKey(value)
    if (age := headers.get(AGE_HEADER)) is not None:
        if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,20})?", age):
            raise Invalid("invalid_request", f"{AGE_HEADER} must be a number of seconds.")
        key.age_s = float(age)
    return key


class RequestHeaders:
    """The request headers that endpoints use, parsed."""

    def __init__(self, headers: HTTPHeaders) -> None:
        self.get = headers.get
        self.wants_events = "text/event-stream" in headers.get("Accept", "").lower()
        self.idempotency_key = _sent_key(headers)
        self.user_agent = headers.get("User-Agent", "")
        last_event = headers.get("Last-Event-ID", "")
        if not re.fullmatch(r"[0-9]{0,18}", last_event):
            raise Invalid("invalid_request", "Last-Event-ID must be the seq of an event.")
        self._last_event = int(last_event) if last_event else None

    def cursor(self, log: SessionLog, after: int) -> int:
        """Return the seq after which to read the log: Last-Event-ID if it was sent, or else `after`.

        A browser that reconnects repeats its first URL, so the header wins.
        """
        cursor = after if self._last_event is None else self._last_event
        log.check_cursor(cursor)
        return cursor


@dataclass(frozen=True)
class Route:
    """One method and path, with its permission, its responses and its endpoint function.

    The handler fills the endpoint's parameters by name: `session`, `body` (a model, or `bytes`), `upload`,
    `query`, `headers`, `manager`, `principal`, `services`, `access_control`, `links`, `verify_ticket`,
    `base_path`, `base_url`, `client`, `others` and Jupyter's `scope`. Any other is a path parameter.
    """

    method: str
    path: str
    permission: Permission
    responses: Mapping[int, Any]
    """The response body for each status: a model, `bytes`, `ZIP`, the media type of a text, or None."""
    endpoint: Callable[..., Awaitable[Reply]]
    streams_events: bool = False
    needs: dict[str, Any] = field(default_factory=dict)
    """The types of the endpoint's parameters, by name."""
    is_for_users: bool = False
    """Whether a signed-in user needs no permission. The endpoint then keeps them to what is their own."""


Endpoint = TypeVar("Endpoint", bound=Callable[..., Awaitable[Reply]])


class Routes(list[Route]):
    """A table of routes."""

    def add(
        self,
        method: str,
        path: str,
        permission: Permission,
        responses: Mapping[int, Any],
        *,
        events: bool = False,
        for_users: bool = False,
    ) -> Callable[[Endpoint], Endpoint]:
        """Return a decorator that registers an endpoint. `events` marks one that can stream events."""

        def register(endpoint: Endpoint) -> Endpoint:
            needs = {name: kind for name, kind in get_type_hints(endpoint).items() if name != "return"}
            self.append(Route(method, path, permission, responses, endpoint, events, needs, for_users))
            return endpoint

        return register


class LenientModel(BaseModel):
    """A model that ignores unknown fields, as other projects' clients send some that we do not use."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)


def json_reply(document: object, status: int = 200, location: str | None = None) -> JsonReply:
    """Encode plain data as a JSON reply."""
    return JsonReply(to_json(document), status, location)


def path_regex(path: str) -> str:
    """Convert a route's path to a regex with named groups. Only `{path}` may match slashes."""
    return re.sub(
        r"\{(\w+)\}", lambda m: f"(?P<{m[1]}>{'.+' if m[1] == 'path' else '[^/]+'})", path.replace(".", r"\.")
    )
