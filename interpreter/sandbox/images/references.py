"""References to images in registries, and which of them the operator allows. Nothing here connects."""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass

from interpreter.errors import SetupError
from interpreter.sandbox.images.tracking import ImportFailed

DOCKER_HUB = "docker-hub"
"""The word in `image_registries` for the registry of short names, such as `ubuntu:24.04`."""
_LABEL = r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"
_HOST = re.compile(rf"(?P<name>{_LABEL}(?:\.{_LABEL})*|\[[0-9a-f:]+\])(?::[1-9][0-9]{{0,4}})?")
_STEP = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_PATH = re.compile(rf"{_STEP}(?:/{_STEP})*")
_VERSIONED_PATH = re.compile(
    rf"(?P<path>{_PATH.pattern})(?::(?P<tag>\w[\w.-]{{0,127}}))?(?:@(?P<digest>sha256:[0-9a-f]{{64}}))?",
    re.ASCII,
)


def _canonical(host: str | None) -> str:
    """Return a registry's one name. None stands for Docker Hub, whose names Docker's SDK knows."""
    # It is slow to import, and most servers never pull.
    from docker import auth

    return str(auth.resolve_index_name(host) if host else auth.INDEX_NAME)


def _is_host(word: str) -> bool:
    """Return whether a reference's first word names a registry, by Docker's rule."""
    return "." in word or ":" in word or word == "localhost"


@dataclass(frozen=True)
class Reference:
    """An image's place, in full. The pulling tool is given only this, never the text that it came from."""

    registry: str
    path: str
    tag: str
    digest: str | None

    @classmethod
    def parse(cls, text: str) -> "Reference":
        first, slash, rest = text.partition("/")
        host = first.lower() if slash and _is_host(first.lower()) else None
        found = _VERSIONED_PATH.fullmatch(rest if host else text)
        if not found or (host and not _HOST.fullmatch(host)):
            # It is not repeated, as it may hold a password.
            raise ImportFailed(
                "invalid_reference",
                "The source is no reference to an image. Write it as `docker pull` takes it, such as "
                "registry.example.com/team/task:1.2 or with @sha256:DIGEST, with no scheme and no login.",
            )
        registry, path = _canonical(host), found["path"]
        if registry == _canonical(None) and "/" not in path:
            path = f"library/{path}"
        return cls(registry, path, found["tag"] or "latest", found["digest"])

    def at(self, digest: str | None) -> str:
        """Return the text for a digest in the same repository, or with None for the tag."""
        return f"{self.registry}/{self.path}{f'@{digest}' if digest else f':{self.tag}'}"


@dataclass(frozen=True)
class AllowedRegistry:
    """An entry of `image_registries`: a registry, or the repositories below a path in it."""

    registry: str
    path: str
    is_insecure: bool
    """Whether it may be reached over plain HTTP, or with a certificate that is not checked."""

    @classmethod
    def parse(cls, entry: str) -> "AllowedRegistry":
        scheme, _, rest = entry.lower().rpartition("://")
        host, _, path = rest.rstrip("/").partition("/")
        found = _HOST.fullmatch(host)
        is_valid = scheme in ("", "http", "https") and (not path or _PATH.fullmatch(path))
        if not (found and is_valid and (_is_host(host) or host == DOCKER_HUB)):
            raise SetupError(
                f"image_registries: {entry.rpartition('@')[2][:100]!r} is no registry. Write HOST or "
                f"HOST:PORT, or {DOCKER_HUB}, with /PATH after it or http:// before it if need be."
            )
        registry = _canonical(None if host == DOCKER_HUB else host)
        return cls(registry, path, scheme == "http" or (not scheme and _is_loopback(found["name"])))

    def covers(self, reference: Reference) -> bool:
        is_below = not self.path or f"{reference.path}/".startswith(f"{self.path}/")
        return reference.registry == self.registry and is_below


def allowed_registries(entries: Sequence[str]) -> list[AllowedRegistry]:
    """Parse the setting `image_registries`, or raise `SetupError`."""
    return [AllowedRegistry.parse(entry) for entry in entries]


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name.strip("[]")).is_loopback
    except ValueError:
        return name == "localhost"


def require_allowed(reference: Reference, allowed: Sequence[AllowedRegistry]) -> AllowedRegistry:
    """Return the entry that allows a reference, or raise."""
    if entry := next((entry for entry in allowed if entry.covers(reference)), None):
        return entry
    word = DOCKER_HUB if reference.registry == _canonical(None) else reference.registry
    raise ImportFailed(
        "registry_not_allowed",
        f"This server may not pull {reference.path} from {word}. Its operator can add {word} to "
        "image_registries, or you can upload the image as an archive.",
    )
