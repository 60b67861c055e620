"""Finds or starts the sessions that serve LibreChat. Each has its purpose in its metadata."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Literal, TypeVar

from interpreter.api.base_handlers import Services
from interpreter.api.librechat import ids
from interpreter.api.librechat.users import ChatPrincipal
from interpreter.errors import Conflict
from interpreter.models import LimitsRequest, SessionRequest
from interpreter.sessions.session import Session
from interpreter.sessions.state.coordinator import SessionMoving

Outcome = TypeVar("Outcome")
Purpose = Literal["workspace", "call", "files"]
# One call's session is deleted when the call ends. This ends one that a dead server or client has left.
_CALL_TTL_S = 3600


def purpose_of(session: Session) -> object:
    return session.record.metadata.get("librechat")


def is_users(session: Session, principal: ChatPrincipal) -> bool:
    """Whether a session is one that runs this user's code."""
    metadata = session.record.metadata
    owner = metadata.get("tenant"), metadata.get("user")
    return purpose_of(session) in ("workspace", "call") and owner == (principal.tenant, principal.user)


def capped_ttl(services: Services, ttl_s: float) -> float:
    return min(ttl_s, services.settings.max_ttl_s or ttl_s)


async def find(services: Services, principal: ChatPrincipal, purpose: Purpose, key: str) -> Session | None:
    """Return a session that is open and has started."""
    for session in await services.sessions.directory.find_in_project(principal, name=_name(purpose, key)):
        await session.has_started.wait()
        if session.record.state != "closed":
            return session
    return None


def _name(purpose: Purpose, key: str) -> str:
    return f"librechat-{purpose}-{key}"


async def find_or_start(
    services: Services, principal: ChatPrincipal, purpose: Purpose, key: str, ttl_s: float | None = None
) -> Session:
    """Return a session, starting it if need be. One that exists is kept, though the settings have changed."""
    if session := await find(services, principal, purpose, key):
        return session
    request = SessionRequest(
        name=_name(purpose, key),
        image=None if purpose == "files" else services.settings.librechat_image,
        limits=LimitsRequest(ttl_s=ttl_s and capped_ttl(services, ttl_s)),
        metadata={"librechat": purpose, **principal.user_fields},
    )
    return (await services.sessions.creator.create(principal, request))[0]


async def for_code(
    services: Services, principal: ChatPrincipal, hint: str | None, idempotency_key: str | None
) -> Session:
    """Return the session of the user or conversation that `hint` stands for, or else one for this call."""
    user = principal.tenant, principal.user
    if hint:
        return await find_or_start(services, principal, "workspace", ids.digest(*user, hint))
    key = ids.digest(*user, idempotency_key) if idempotency_key else ids.new_id()
    return await find_or_start(services, principal, "call", key, _CALL_TTL_S)


@asynccontextmanager
async def in_use(services: Services, principal: ChatPrincipal, session: Session) -> AsyncIterator[None]:
    """Delete one call's session after the block, unless a later request will go on with its code."""
    is_needed = False
    try:
        yield
        is_needed = bool(session.jobs.unfinished())
    except SessionMoving:
        is_needed = True
        raise
    finally:
        if purpose_of(session) == "call" and not is_needed:
            await services.sessions.delete(principal, session)


async def despite_loss(request: Callable[[], Awaitable[Outcome]]) -> Outcome:
    """Make a request for files, and again if it was refused only to tell of a loss.

    The next result tells the model of that loss, and LibreChat uploads again what a store has lost.
    """
    try:
        return await request()
    except Conflict as error:
        if error.code != "sandbox_lost":
            raise
    return await request()
