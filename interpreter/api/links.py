"""Signed URLs, each of which downloads one file of one session for a time."""

import time
from datetime import UTC, datetime
from urllib.parse import quote

from tornado.httputil import HTTPServerRequest

from interpreter.api.base import Services
from interpreter.errors import Forbidden, Gone
from interpreter.models import Link
from interpreter.sessions.session import Session

LINK_PATH = "/v1/links/{session_id}/{ticket}/{path}"


class Links:
    def __init__(self, services: Services, request: HTTPServerRequest) -> None:
        self._signer, self._manager, settings = services.signer, services.sessions, services.settings
        self._base = settings.public_url or f"{request.protocol}://{request.host}{settings.base_path}"
        self._ttl_s = settings.link_ttl_s

    def to(self, session: Session, path: str, size: int, ttl_s: float | None = None) -> Link:
        expiry = int(time.time() + (ttl_s or self._ttl_s)) + 1
        ticket = f"{expiry}.{self._signer.sign('link', session.id, str(expiry), path)}"
        url = self._base + LINK_PATH.format(session_id=session.id, ticket=ticket, path=quote(path, safe=""))
        return Link(path=path, size=size, url=url, expires_at=datetime.fromtimestamp(expiry, UTC))

    def session_of(self, session_id: str, ticket: str, path: str) -> Session:
        expiry, _, signature = ticket.partition(".")
        if not self._signer.has_signed(signature, "link", session_id, expiry, path):
            raise Forbidden(
                "link_invalid", "This link was altered, or is not this server's. Ask for a new one."
            )
        if int(expiry) <= time.time():
            raise Gone("link_expired", "This link has expired. Ask for a new one.")
        if (session := self._manager.vouched_for(session_id)) is None:
            raise Gone("session_closed", "This link's session has ended, and its files are gone.")
        return session
