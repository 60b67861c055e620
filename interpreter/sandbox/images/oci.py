"""The documents of a container image: its index, manifest and configuration, in OCI's or Docker's form."""

import hashlib
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError

from interpreter.common import limits
from interpreter.models.base import NO_NUL, SandboxPath
from interpreter.sandbox.images.layers import Layer
from interpreter.sandbox.images.tracking import ImportFailed

Document = TypeVar("Document")
Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_MAX_INDEX_DEPTH = 4
_MAX_ENV_CHARS = 128 * limits.KIB
# Go writes null for an empty list or object.
_OR_NO_ITEMS = BeforeValidator(lambda value: value or [])
_OR_NO_FIELDS = BeforeValidator(lambda value: value or {})


@dataclass(frozen=True)
class SourceImage:
    """An image in an archive or a registry, whose layers may not have been read yet."""

    id: str
    """The digest of its configuration, or of a root filesystem's archive."""
    read_layers: Callable[[], Sequence[Layer]]
    env: Mapping[str, str] = field(default_factory=dict)
    workdir: str | None = None
    has_whiteouts: bool = True
    registry_digest: str | None = None


class Platform(BaseModel):
    """The system and the processor that an image is for."""

    os: str = Field(max_length=64)
    architecture: str = Field(max_length=64)
    variant: str | None = Field(None, max_length=64)

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"

    @property
    def is_this_hosts(self) -> bool:
        return self.os == "linux" and self.architecture in (host_platform().architecture, platform.machine())


def host_platform() -> Platform:
    return Platform(os="linux", architecture=_ARCHITECTURES.get(platform.machine(), platform.machine()))


class Descriptor(BaseModel):
    """A reference to a blob or a manifest."""

    digest: Digest
    size: int = Field(ge=0)
    urls: Annotated[list[str], _OR_NO_ITEMS] = []
    platform: Platform | None = None


class Manifest(BaseModel):
    """An image's manifest or, if it has `manifests`, an index of several."""

    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: Annotated[list[Descriptor], _OR_NO_ITEMS] = []


class _Execution(BaseModel):
    """What a configuration says of the image's processes."""

    env: Annotated[list[Annotated[str, NO_NUL]], _OR_NO_ITEMS] = Field([], alias="Env")
    workdir: SandboxPath | None = Field(None, alias="WorkingDir")


class _RootFilesystem(BaseModel):
    """The digests of an image's uncompressed layers, lowest first."""

    diff_ids: Annotated[list[Digest], _OR_NO_ITEMS] = Field(max_length=limits.MAX_IMAGE_LAYERS)


class Config(Platform):
    """An image's configuration."""

    config: Annotated[_Execution, _OR_NO_FIELDS] = _Execution.model_validate({})
    rootfs: _RootFilesystem

    def require_usable(self, layer_count: int) -> None:
        if not self.is_this_hosts:
            raise wrong_platform([self])
        if len(self.rootfs.diff_ids) != layer_count:
            counts = f"{layer_count} layers, and its configuration {len(self.rootfs.diff_ids)}"
            raise ImportFailed("invalid_image", f"The image's manifest lists {counts}.")
        if sum(map(len, self.config.env)) > _MAX_ENV_CHARS:
            raise ImportFailed("invalid_image", f"The image's ENV has over {_MAX_ENV_CHARS:,} characters.")


def environment(entries: Sequence[str]) -> dict[str, str]:
    """Turn a configuration's `Env` into a mapping."""
    pairs = (entry.partition("=") for entry in entries)
    return {key: value for key, equals, value in pairs if key and equals}


def wrong_platform(offered: Sequence[Platform]) -> ImportFailed:
    names = ", ".join(list(dict.fromkeys(map(str, offered)))[:20]) or "no platform"
    return ImportFailed("wrong_platform", f"The image is for {names}, and this host is {host_platform()}.")


def parse(kind: type[Document], content: bytes, title: str) -> Document:
    if len(content) > limits.MAX_IMAGE_DOCUMENT_BYTES:
        megabytes = limits.MAX_IMAGE_DOCUMENT_BYTES // limits.MIB
        raise ImportFailed("invalid_image", f"The image's {title} has over {megabytes} MB.")
    try:
        return TypeAdapter(kind).validate_json(content)
    except ValidationError as error:
        problem: Any = error.errors()[0]
        where = "".join(f"{str(step)[:80]}: " for step in problem["loc"])
        raise ImportFailed(
            "invalid_image", f"The image's {title} is not valid: {where}{problem['msg']}."
        ) from None


def digest_of(content: bytes | Path) -> str:
    if isinstance(content, bytes):
        return f"sha256:{hashlib.sha256(content).hexdigest()}"
    with content.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def require_digest(content: bytes | Path, digest: str, title: str) -> None:
    if (actual := digest_of(content)) != digest:
        raise ImportFailed(
            "digest_mismatch", f"The image's {title} should have the digest {digest}, but has {actual}."
        )


def for_this_host(index: Sequence[Descriptor]) -> list[Descriptor]:
    """Return the entries of an index that may suit this host, the least demanding variant first."""
    suitable = [entry for entry in index if entry.platform is None or entry.platform.is_this_hosts]
    if not suitable:
        # A build's attestations are listed as `unknown/unknown`.
        raise wrong_platform([e.platform for e in index if e.platform and e.platform.os != "unknown"])
    return sorted(suitable, key=lambda e: (e.platform is None, (e.platform and e.platform.variant) or ""))


def find_manifest(
    digest: str, content: bytes, fetch: Callable[[str], bytes]
) -> tuple[str, Descriptor, list[Descriptor]]:
    """Follow indexes to this host's manifest, verifying each. Return its digest, configuration and layers."""
    for _ in range(_MAX_INDEX_DEPTH):
        manifest = parse(Manifest, content, "manifest")
        require_digest(content, digest, "manifest")
        if manifest.manifests is None:
            break
        digest = for_this_host(manifest.manifests)[0].digest
        content = fetch(digest)
    if manifest.config is None or manifest.manifests is not None:
        raise ImportFailed(
            "invalid_image",
            "The manifest names no configuration: it is no container image's, or has Docker's old schema 1.",
        )
    return digest, manifest.config, manifest.layers
