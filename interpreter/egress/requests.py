"""Reads where a request from a sandbox is going. Its request line, Host and tunnel must all agree."""

from dataclasses import replace

import h11

from interpreter.common import limits
from interpreter.egress import wire
from interpreter.egress.request_record import Refusal
from interpreter.policy.addresses import parse_host
from interpreter.policy.destinations import DEFAULT_PORTS, Destination, split_authority

# Many frameworks take these for the method.
_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
_MAX_OVERRIDES = 3


def destination(request: h11.Request, tunnel: Destination | None) -> Destination:
    method, target = request.method.decode(), request.target.decode("latin-1")
    if len(target) > limits.MAX_URL_CHARS:
        raise Refusal(f"its URL has over {limits.MAX_URL_CHARS:,} characters", 414)
    try:
        if method == "CONNECT" and tunnel is None:
            return Destination.of_tunnel(target)
        return Destination.of_url(method, tunnel.origin + target if tunnel and target[:1] == "/" else target)
    except ValueError as error:
        raise Refusal(str(error), 400) from None


def require_agreement(request: h11.Request, to: Destination, tunnel: Destination | None) -> None:
    if to.scheme and (request.method.upper() == b"CONNECT" or (tunnel and tunnel.origin != to.origin)):
        raise Refusal("it differs from the target of its CONNECT")
    for value in wire.values(request.headers, b"host"):
        try:
            host, port = split_authority(value.decode("latin-1"))
            agrees = (parse_host(host), port or DEFAULT_PORTS.get(to.scheme or "", to.port)) == (
                to.host,
                to.port,
            )
        except ValueError:
            agrees = False
        if not agrees:
            raise Refusal("its Host header names another host or port")


def require_same_name(server_name: str | None, tunnel: Destination) -> None:
    """Clients send no name to an address."""
    if server_name is None and not isinstance(tunnel.host, str):
        return
    if (server_name or "").lower().removesuffix(".") != str(tunnel.host):
        raise Refusal("its TLS server name (SNI) differs from the target of its CONNECT")


def views(request: h11.Request, to: Destination) -> list[Destination]:
    methods = [method for name in _OVERRIDES for method in wire.tokens(request.headers, name)]
    if len(methods) > _MAX_OVERRIDES:
        raise Refusal("it overrides its method too many times", 400)
    return [to, *(replace(to, method=method.decode("latin-1").upper()) for method in methods)]
