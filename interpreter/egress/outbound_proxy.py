"""The operator's own HTTP proxy, for a network that lets nothing out directly.

It is asked for the very addresses that the policy checked, so that its own DNS cannot lead elsewhere. Only
the hosts that the operator lists in `egress_proxy_resolves` go to it by name.
"""

import asyncio
import base64
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from ipaddress import IPv4Network, IPv6Network, ip_network
from urllib.parse import unquote_to_bytes

import h11

from interpreter.egress.http1 import Headers, HttpConnection
from interpreter.egress.request_record import EgressError
from interpreter.egress.upstream import ADDRESSES_TRIED, CONNECT_TIMEOUT_S, Dialer, UpstreamSocket
from interpreter.errors import SetupError
from interpreter.policy.addresses import Address, Host, format_host
from interpreter.policy.destinations import Destination, UrlPattern

_NAME = "the server's outbound proxy"
_INNER_DOMAINS = (".localhost", ".localdomain", ".local", ".internal")
_MAYBE_ITS_OWN = (401, 403, 500, 502, 503, 504)


class HostList:
    """Hosts as NO_PROXY lists them: names, each with all that are under it, addresses and networks."""

    def __init__(self, setting: str, entries: Sequence[str]) -> None:
        self._patterns: list[UrlPattern] = []
        self._networks: list[IPv4Network | IPv6Network] = []
        for entry in entries:
            try:
                self._add(entry.strip())
            except ValueError:
                raise SetupError(
                    f"{setting}: {entry[:100]!r} is no host, such as example.com, 10.0.0.5 or 10.0.0.0/8."
                ) from None

    def _add(self, entry: str) -> None:
        if "/" in entry:
            self._networks.append(ip_network(entry, strict=False))
            return
        self._patterns.append(pattern := UrlPattern.parse(entry.removeprefix(".")))
        if isinstance(pattern.host, str) and not pattern.host.startswith("*"):
            self._patterns.append(replace(pattern, host=f"*.{pattern.host}"))

    def matching(self, host: Host, port: int) -> list[UrlPattern]:
        return [pattern for pattern in self._patterns if pattern.matches_strictly(Destination(host, port))]

    def has(self, host: Host, port: int) -> bool:
        is_in_network = not isinstance(host, str) and any(host in network for network in self._networks)
        return is_in_network or bool(self.matching(host, port))


def _is_loopback(host: Host) -> bool:
    return host == "localhost" if isinstance(host, str) else host.is_loopback


class OutboundProxy:
    """An HTTP proxy that the egress proxy connects through. No addresses means that it resolves the name."""

    def __init__(self, url: str, bypass: Sequence[str], resolves: Sequence[str], dialer: Dialer) -> None:
        scheme, _, rest = url.partition("://")
        login, _, authority = rest.rpartition("@")
        try:
            self._place = Destination.from_url("CONNECT", f"{scheme}://{authority}")
        except ValueError:
            raise SetupError("egress_proxy_url: its host or port is not valid.") from None
        self._bypass = HostList("egress_proxy_bypass", bypass)
        self._resolves = HostList("egress_proxy_resolves", resolves)
        self._dialer = dialer
        self.login = unquote_to_bytes(login if ":" in login else f"{login}:") if login else None
        """Its `user:password`."""

    def resolves(self, to: Destination) -> bool:
        """Return whether a destination's name is left to the proxy, and so its addresses are not checked."""
        if not isinstance(to.host, str) or self._bypass.has(to.host, to.port):
            return False
        may_be_inner = "." not in to.host or to.host.endswith(_INNER_DOMAINS)
        patterns = self._resolves.matching(to.host, to.port)
        return any(pattern.host != "*" or not may_be_inner for pattern in patterns)

    def carries(self, to: Destination, addresses: Sequence[Address]) -> bool:
        """Return whether a connection goes through the proxy, and not directly."""
        # To a proxy on another machine, a loopback address would mean that machine.
        if any(map(_is_loopback, addresses)) and not _is_loopback(self._place.host):
            return False
        is_listed = bool(addresses) and all(self._bypass.has(address, to.port) for address in addresses)
        return not (is_listed or self._bypass.has(to.host, to.port))

    def forwards(self, to: Destination, addresses: Sequence[Address]) -> bool:
        """Return whether a request is handed to the proxy as it is, and not sent in a tunnel.

        The proxy reads the host from the URL, so only a tunnel can tie a name to a checked address.
        """
        is_tied = bool(addresses) and isinstance(to.host, str)
        return to.scheme == "http" and not is_tied and self.carries(to, addresses)

    @property
    def login_headers(self) -> Headers:
        return [(b"Proxy-Authorization", b"Basic " + base64.b64encode(self.login))] if self.login else []

    def require_login_accepted(self, status: int) -> None:
        """Raise `EgressError` if a reply's status is the proxy's demand for a login."""
        if status == 407:
            raise self._login_error(status)

    def _login_error(self, status: int) -> EgressError:
        problem = "refused the login in" if self.login else "wants a login, and there is none in"
        return EgressError(f"{_NAME} {problem} egress_proxy_url ({status})", 502)

    def note_for(self, to: Destination, status: int) -> str | None:
        """Return a note for a forwarded request's reply, if the proxy may have made it and not the host."""
        return (
            f"{to.origin} got a {status}, from its host or from {_NAME}."
            if status in _MAYBE_ITS_OWN
            else None
        )

    async def open(self) -> UpstreamSocket:
        """Connect to the proxy itself, or raise `EgressError`."""
        place = self._place
        try:
            return await self._dialer.dial(place, [place.host], with_tls=place.scheme == "https")
        except EgressError as error:
            raise EgressError(f"{_NAME} is not available: {error}", 502) from None

    async def tunnel(
        self, to: Destination, addresses: Sequence[Address], *, with_tls: bool
    ) -> UpstreamSocket:
        """Open a tunnel to the first address that the proxy reaches, or raise `EgressError`."""
        hosts: Sequence[Host] = addresses[:ADDRESSES_TRIED] or [to.host]
        for host in hosts:
            with ExitStack() as cleanup:
                cleanup.callback((socket := await self.open()).close)
                status = await self._ask_for_tunnel(socket, f"{format_host(host)}:{to.port}")
                # Some proxies answer a wrong password with 401.
                if status in (401, 407):
                    raise self._login_error(status)
                if 200 <= status < 300:
                    if with_tls:
                        await self._dialer.start_tls(socket, to)
                    cleanup.pop_all()
                    return socket
        if status >= 500:
            raise EgressError(f"{_NAME} could not reach it ({status})", 502)
        advice = ". If that allows only names, list this host in egress_proxy_resolves"
        raise EgressError(f"{_NAME} refused a tunnel to it ({status})" + advice * (host != to.host), 502)

    async def _ask_for_tunnel(self, socket: UpstreamSocket, authority: str) -> int:
        proxy, headers = HttpConnection(h11.CLIENT, socket), [(b"Host", authority.encode())]
        request = h11.Request(method="CONNECT", target=authority, headers=[*headers, *self.login_headers])
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                await proxy.send(request, h11.EndOfMessage())
                while isinstance(reply := await proxy.receive(), h11.InformationalResponse):
                    pass
        except TimeoutError:
            raise EgressError(f"{_NAME} opened no tunnel to it in {CONNECT_TIMEOUT_S} s", 502) from None
        except (OSError, h11.RemoteProtocolError):
            reply = None
        # In HTTP and TLS the client speaks first, so a tunnel starts empty.
        if not isinstance(reply, h11.Response) or (reply.status_code < 300 and proxy.http.trailing_data[0]):
            raise EgressError(f"{_NAME} broke off, or did not answer in HTTP", 502)
        return reply.status_code
