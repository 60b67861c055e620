"""The destination of an outbound request, and the patterns that rules and secrets match it with."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self
from urllib.parse import quote, unquote, unquote_to_bytes

from interpreter.policy.addresses import Host, format_host, parse_host

DEFAULT_PORTS = {"http": 80, "https": 443}
_URL = re.compile(r"(https?)://([^/?#]*)([^#]*)", re.IGNORECASE)
_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:]*)(?::([0-9]{1,5}))?")
_DECODINGS = 4


def split_authority(authority: str) -> tuple[str, int | None]:
    """Split a URL's `host:port` into its host and any port, or raise `ValueError`."""
    if "@" in authority:
        raise ValueError("it cannot hold a user name or a password")
    if not (found := _AUTHORITY.fullmatch(authority)) or (found[2] and not 0 < int(found[2]) < 65536):
        raise ValueError(f"{authority[:100]!r} is no host, or host and port")
    return found[1], int(found[2]) if found[2] else None


# Cached, as a request is checked for each of its addresses and methods, and its path may be long.
@lru_cache(8)
def _loose_segments(path: str) -> list[str]:
    """Split a path into segments, as the most forgiving server would read them."""
    for _ in range(_DECODINGS):
        path = unquote(path)
    parts = (re.split(r"[;\0]", part)[0].strip().casefold() for part in re.split(r"[/\\]", path))
    return [part for part in parts if part]


@lru_cache(8)
def _strict_segments(path: str) -> list[bytes]:
    return list(map(unquote_to_bytes, path.split("/")))


@dataclass(frozen=True)
class Destination:
    """The target of an outbound request. A tunnel's has only a host and a port, until it is intercepted."""

    host: Host
    port: int
    scheme: str | None = None
    method: str | None = None
    target: str | None = None
    """The path and the query, as sent."""

    @classmethod
    def from_url(cls, method: str, url: str) -> Self:
        """Parse an absolute http or https URL, or raise `ValueError`."""
        if not (found := _URL.fullmatch(url)):
            raise ValueError("the proxy takes whole http and https URLs only")
        scheme, (host, port), rest = found[1].lower(), split_authority(found[2]), found[3]
        target = rest if rest.startswith("/") else f"/{rest}"
        return cls(parse_host(host), port or DEFAULT_PORTS[scheme], scheme, method, target)

    @classmethod
    def from_connect(cls, authority: str) -> Self:
        """Parse the `host:port` of a CONNECT, or raise `ValueError`."""
        host, port = split_authority(authority)
        if port is None:
            raise ValueError("CONNECT needs a port")
        return cls(parse_host(host), port)

    @property
    def authority(self) -> str:
        is_default = self.port == DEFAULT_PORTS.get(self.scheme or "")
        return format_host(self.host) + ("" if is_default else f":{self.port}")

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.authority}" if self.scheme else self.authority

    @property
    def url(self) -> str:
        return self.origin + (self.target or "")

    @cached_property
    def strict_path(self) -> list[bytes]:
        """The path's segments, percent-decoded once."""
        return _strict_segments((self.target or "").partition("?")[0])

    @cached_property
    def loose_path(self) -> list[str]:
        """The path's segments, as the most forgiving server would read them."""
        return _loose_segments((self.target or "").partition("?")[0])

    @property
    def has_dot_segments(self) -> bool:
        return any(not part.strip(".") for part in self.loose_path)


@dataclass(frozen=True)
class UrlPattern:
    """A host pattern or a URL prefix."""

    host: Host
    """An address or a name. A name may be `*`, or start with `*.`."""
    port: int | None = None
    scheme: str | None = None
    path: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a host pattern or a URL prefix, or raise `ValueError`."""
        text = text.strip()
        if "://" not in text:
            if "/" in text.rstrip("/"):
                raise ValueError("a path needs a scheme before it, as in https://example.com/api")
            return cls(*_parse_host_pattern(text.rstrip("/")))
        if not (found := _URL.fullmatch(text)) or "?" in text:
            raise ValueError("a URL prefix starts with http:// or https://, and has no query or fragment")
        path = found[3].removesuffix("/*").rstrip("/")
        if "*" in path or any(not part.strip(".") for part in _loose_segments(path)):
            raise ValueError("its path is a plain prefix, with no * or .. in it")
        return cls(*_parse_host_pattern(found[2]), found[1].lower(), quote(path, safe="/%"))

    @property
    def is_literal(self) -> bool:
        """Whether the host is an IP address."""
        return not isinstance(self.host, str)

    @cached_property
    def _paths(self) -> tuple[list[bytes], list[str]]:
        return _strict_segments(self.path), _loose_segments(self.path)

    def matches_host(self, host: Host) -> bool:
        if isinstance(self.host, str) and self.host.startswith("*"):
            return self.host == "*" or (isinstance(host, str) and host.endswith(self.host[1:]))
        return host == self.host

    def matches_strictly(self, to: Destination) -> bool:
        """Return whether a destination certainly matches, which is the test for allowing it.

        What is not yet known of a tunnel counts as matching.
        """
        port = self.port or DEFAULT_PORTS.get(self.scheme or "")
        if not self.matches_host(to.host) or port not in (None, to.port):
            return False
        if self.scheme and to.scheme not in (None, self.scheme):
            return False
        prefix = self._paths[0]
        return to.target is None or not self.path or to.strict_path[: len(prefix)] == prefix

    def matches_loosely(self, to: Destination) -> bool:
        """Return whether a destination might match, which is the test for restricting it.

        Any spelling of the path counts, and either scheme.
        """
        if not self.matches_host(to.host) or self.port not in (None, to.port):
            return False
        prefix = self._paths[1]
        return to.target is None or not self.path or to.loose_path[: len(prefix)] == prefix


def _parse_host_pattern(authority: str) -> tuple[Host, int | None]:
    if authority.count(":") > 1 and not authority.startswith("["):
        authority = f"[{authority}]"
    text, port = split_authority(authority)
    if text == "*":
        return text, port
    name = text.removeprefix("*.")
    if "*" in name:
        raise ValueError("a * stands alone, or at the start as in *.example.com")
    # Raises UnicodeError, which is a ValueError.
    host = parse_host(name if name.isascii() else name.encode("idna").decode())
    if name != text and not isinstance(host, str):
        raise ValueError("an address cannot have a * before it")
    return host if name == text else f"*.{host}", port
