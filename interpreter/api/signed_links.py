"""Signed URLs, each good for one file or one port of one session, for a time."""

import time
from datetime import UTC, datetime
from urllib.parse import quote, urlsplit

from tornado.httputil import HTTPServerRequest

from interpreter.api.base_handlers import Services, base_url
from interpreter.errors import Gone
from interpreter.models import Link, PortLink
from interpreter.policy.roles import Principal
from interpreter.sessions.session import Session
from interpreter.settings import Settings

LINK_PATH = "/v1/links/{session_id}/{ticket}/{path}"
FILE_PURPOSE, PORT_PURPOSE = "link", "port"
TICKET_PARAMETER = "cellblock_ticket"


def port_origin(settings: Settings, request: HTTPServerRequest, session_id: str, port: int) -> str:
    """Return the origin of a session's port, with the scheme and port by which users reach the server."""
    base = urlsplit(base_url(settings, request))
    port_suffix = f":{base.port}" if base.port not in (None, 443 if base.scheme == "https" else 80) else ""
    return f"{base.scheme}://{port}-{session_id}.{settings.ports_domain}{port_suffix}"


async def open_session_for_link(services: Services, principal: Principal, session_id: str) -> Session:
    """Return the session that a link points to. Raise `Gone` if it has closed."""
    if (session := await services.sessions.directory.find_open(principal, session_id)) is None:
        raise Gone("session_closed", "This link's session has ended, and its files are gone.")
    return session


class LinkSigner:
    """A maker of signed links for one principal. No link outlasts that principal's token."""

    def __init__(self, services: Services, principal: Principal, request: HTTPServerRequest) -> None:
        self._access_control, self._settings = services.access_control, services.settings
        self._principal, self._request = principal, request

    def _issue_ticket(self, ttl_s: float | None, purpose: str, *claims: str) -> tuple[str, datetime]:
        expiry = int(time.time() + (ttl_s or self._settings.link_ttl_s)) + 1
        return self._access_control.issue_ticket(
            self._principal, expiry, purpose, *claims
        ), datetime.fromtimestamp(expiry, UTC)

    def to_file(self, session: Session, path: str, size: int, ttl_s: float | None = None) -> Link:
        """Sign a URL that downloads one file."""
        ticket, expires_at = self._issue_ticket(ttl_s, FILE_PURPOSE, session.id, path)
        link_path = LINK_PATH.format(session_id=session.id, ticket=ticket, path=quote(path, safe=""))
        return Link(
            path=path,
            size=size,
            url=base_url(self._settings, self._request) + link_path,
            expires_at=expires_at,
        )

    def to_port(self, session: Session, port: int, ttl_s: float | None) -> PortLink:
        """Sign a URL that opens one port of a session."""
        ticket, expires_at = self._issue_ticket(ttl_s, PORT_PURPOSE, session.id, str(port))
        origin = port_origin(self._settings, self._request, session.id, port)
        url = f"{origin}/?{TICKET_PARAMETER}={ticket}"
        return PortLink(port=port, url=url, origin=origin, ticket=ticket, expires_at=expires_at)
