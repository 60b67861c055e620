"""Parsing of an outbound request's destination. Its request line, Host header and tunnel must all agree."""

from dataclasses import replace

import h11

from interpreter.common import limits
from interpreter.egress import http1
from interpreter.egress.request_record import EgressError
from interpreter.policy.addresses import parse_host
from interpreter.policy.destinations import DEFAULT_PORTS, Destination, split_authority

# Many web frameworks let these headers replace the method.
_METHOD_OVERRIDE_HEADERS = (b"x-http-method-override", b"x-http-method", b"x-method-override")
_MAX_OVERRIDES = 3


def parse_destination(request: h11.Request, tunnel: Destination | None) -> Destination:
    """Return where a request goes, or raise `EgressError`. `tunnel` is the CONNECT that it came through."""
    method, target = request.method.decode(), request.target.decode("latin-1")
    if len(target) > limits.MAX_URL_CHARS:
        raise EgressError(f"its URL has over {limits.MAX_URL_CHARS:,} characters", 414)
    try:
        if method == "CONNECT" and tunnel is None:
            return Destination.from_connect(target)
        return Destination.from_url(
            method, tunnel.origin + target if tunnel and target[:1] == "/" else target
        )
    except ValueError as error:
        raise EgressError(str(error), 400) from None


def require_consistent_host(request: h11.Request, to: Destination, tunnel: Destination | None) -> None:
    """Raise `EgressError` unless a request's URL, Host header and tunnel name the same host and port."""
    if to.scheme and (request.method.upper() == b"CONNECT" or (tunnel and tunnel.origin != to.origin)):
        raise EgressError("it differs from the target of its CONNECT")
    for value in http1.header_values(request.headers, b"host"):
        try:
            host, port = split_authority(value.decode("latin-1"))
            agrees = (parse_host(host), port or DEFAULT_PORTS.get(to.scheme or "", to.port)) == (
                to.host,
                to.port,
            )
        except ValueError:
            agrees = False
        if not agrees:
            raise EgressError("its Host header names another host or port")


def require_matching_sni(server_name: str | None, tunnel: Destination) -> None:
    """Raise `EgressError` unless the SNI name is the tunnel's host. Clients send none to an address."""
    if server_name is None and not isinstance(tunnel.host, str):
        return
    if (server_name or "").lower().removesuffix(".") != str(tunnel.host):
        raise EgressError("its TLS server name (SNI) differs from the target of its CONNECT")


def interpretations(request: h11.Request, to: Destination) -> list[Destination]:
    """Return each way that a server might read a request: as sent, and with each method override."""
    methods = [
        method for name in _METHOD_OVERRIDE_HEADERS for method in http1.header_tokens(request.headers, name)
    ]
    if len(methods) > _MAX_OVERRIDES:
        raise EgressError("it overrides its method too many times", 400)
    return [to, *(replace(to, method=method.decode("latin-1").upper()) for method in methods)]
