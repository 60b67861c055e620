"""Pulling an image. Its manifest and configuration are checked before any layer is downloaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from interpreter.common import limits
from interpreter.models import RegistryCredentials
from interpreter.sandbox.images import oci, skopeo
from interpreter.sandbox.images.layer_store import Incoming
from interpreter.sandbox.images.layers import Layer
from interpreter.sandbox.images.oci import Descriptor, SourceImage
from interpreter.sandbox.images.references import AllowedRegistry, Reference, require_allowed
from interpreter.sandbox.images.tracking import ImportFailed, size_of_files

_LAYOUT = "layout"
# For the manifest and the configuration, which are copied with the layers.
_SLACK_BYTES = 4 * limits.MAX_IMAGE_DOCUMENT_BYTES


@dataclass(frozen=True)
class Pull:
    """A pull that the operator allows."""

    source: str
    reference: Reference
    credentials: RegistryCredentials | None
    is_insecure: bool

    @classmethod
    def check(
        cls, source: str, credentials: RegistryCredentials | None, allowed: Sequence[AllowedRegistry]
    ) -> "Pull":
        """Raise unless this server can and may pull a reference. It makes no connection."""
        entry = require_allowed(reference := Reference.parse(source), allowed)
        skopeo.require_installed()
        return cls(source, reference, credentials, entry.is_insecure)

    def resolve(self, incoming: Incoming) -> SourceImage:
        """Ask the registry which image the reference stands for. Blocking."""
        reference = self.reference
        incoming.tracker.begin("resolving", f"looking up {reference.at(reference.digest)}")
        (folder := incoming.folder / "pull").mkdir()
        tool = skopeo.Skopeo(reference, self.credentials, self.is_insecure, folder, incoming.tracker)
        content = tool.manifest(reference.digest)
        top_digest = reference.digest or oci.digest_of(content)
        # From here on only digests are asked for, so a tag that moves cannot swap what has been checked.
        digest, config_blob, blobs = oci.find_manifest(top_digest, content, tool.manifest)
        if any(blob.urls for blob in (config_blob, *blobs)):
            raise ImportFailed(
                "invalid_image",
                "The image has foreign layers, which lie outside its registry. None is pulled.",
            )
        content = tool.config(digest)
        config = oci.parse(oci.Config, content, "configuration")
        oci.require_digest(content, config_blob.digest, "configuration")
        config.require_usable(len(blobs))
        wanted = list(zip(config.rootfs.diff_ids, blobs, strict=True))
        return SourceImage(
            config_blob.digest,
            partial(_download, tool, digest, wanted, incoming),
            oci.environment(config.config.env),
            config.config.workdir,
            registry_digest=top_digest,
        )


def _download(
    tool: skopeo.Skopeo, digest: str, wanted: Sequence[tuple[str, Descriptor]], incoming: Incoming
) -> list[Layer]:
    tracker, layout = incoming.tracker, tool.folder / _LAYOUT
    (layout / "blobs/sha256").mkdir(parents=True)

    def path_of(blob: Descriptor) -> Path:
        return layout / "blobs" / blob.digest.replace(":", "/")

    def verified(blob: Descriptor) -> Path:
        oci.require_digest(path_of(blob), blob.digest, "layer")
        return path_of(blob)

    needed = {blob.digest: blob.size for diff_id, blob in wanted if not incoming.has_layer(diff_id)}
    total = sum(needed.values())
    tracker.require_room(total)
    for _, blob in wanted:
        if blob.digest not in needed:
            # skopeo skips a blob whose file is there, and does not read it.
            path_of(blob).touch()

    def measure() -> int:
        if (size := size_of_files(layout)) > total + _SLACK_BYTES:
            raise ImportFailed("digest_mismatch", "The registry sent more than the image's manifest lists.")
        return min(size, total)

    counts = f"{len(needed)} of {len(wanted)} layers"
    if needed:
        tracker.begin("downloading", f"downloading {counts}", total)
        tool.copy(digest, _LAYOUT, measure)
    tracker.begin("unpacking", f"unpacking {counts}", total)
    return [incoming.layer(diff_id, partial(verified, blob)) for diff_id, blob in wanted]
