"""Container images for tests, made in memory from entries or folders, and the archives that carry them."""

import gzip
import hashlib
import io
import json
import platform
import subprocess
import tarfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import zstandard

LINK, HARD, FOLDER = tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.DIRTYPE
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
OTHER_ARCHITECTURE = "s390x"
MANIFEST, INDEX = "application/vnd.oci.image.manifest.v1+json", "application/vnd.oci.image.index.v1+json"
_COMPRESSORS = {
    "gzip": lambda data: gzip.compress(data, 1, mtime=0),
    "zstd": zstandard.compress,
    None: bytes,
}

with Path("/bin/sh").open("rb") as _program:
    ELF = _program.read(64)
IPYKERNEL = "usr/local/lib/python3.12/site-packages/ipykernel-7.1.0.dist-info/METADATA"
USABLE = {
    "bin": (LINK, "usr/bin"),
    "usr/bin/bash": ELF,
    "usr/local/bin/python3.12": ELF,
    "usr/local/bin/python3": (LINK, "/usr/local/bin/python3.12"),
    IPYKERNEL: b"",
}
"""The least that passes for a root filesystem with Python. Nothing in it can run."""


def archive(entries, mode=0o755, uid=0):
    """Each entry is a file's bytes, or a type and a link's target. None leaves it out."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, entry in entries.items() if isinstance(entries, dict) else entries:
            member = tarfile.TarInfo(name)
            member.mode, member.uid = mode, uid
            if isinstance(entry, bytes):
                member.size = len(entry)
                tar.addfile(member, io.BytesIO(entry))
            elif entry:
                member.type, member.linkname = entry
                tar.addfile(member)
    return packed.getvalue()


def archive_of_folder(folder):
    argv = ["tar", "--create", "--numeric-owner", "--owner=0", "--group=0", f"--directory={folder}", "."]
    return subprocess.run(argv, capture_output=True, check=True).stdout


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def encoded(document):
    return json.dumps(document).encode()


def descriptor(media_type, content, **fields):
    return {"mediaType": media_type, "digest": digest(content), "size": len(content), **fields}


@dataclass
class ContainerImage:
    """Each layer is a folder, a tar archive's bytes, or entries as `archive` takes them."""

    layers: list
    env: dict = field(default_factory=dict)
    workdir: str = ""
    architecture: str = ARCHITECTURE
    compression: str | None = "gzip"
    is_docker_format: bool = False
    diff_ids: list | None = None
    """What the configuration says of the layers, if that is to be wrong."""
    layer_fields: dict = field(default_factory=dict)
    """More fields for each layer's descriptor."""

    @cached_property
    def tars(self):
        makers = {dict: archive, list: archive, bytes: bytes}
        return [makers.get(type(layer), archive_of_folder)(layer) for layer in self.layers]

    @cached_property
    def blobs(self):
        return [_COMPRESSORS[self.compression](tar) for tar in self.tars]

    @property
    def platform(self):
        return {"os": "linux", "architecture": self.architecture}

    @cached_property
    def config(self):
        execution = {"Env": [f"{k}={v}" for k, v in self.env.items()] or None, "WorkingDir": self.workdir}
        rootfs = {"type": "layers", "diff_ids": self.diff_ids or list(map(digest, self.tars))}
        return encoded({**self.platform, "config": execution, "rootfs": rootfs})

    @property
    def media_type(self):
        return "application/vnd.docker.distribution.manifest.v2+json" if self.is_docker_format else MANIFEST

    @cached_property
    def manifest(self):
        config = "application/vnd.oci.image.config.v1+json"
        layer = "application/vnd.oci.image.layer.v1.tar" + (
            f"+{self.compression}" if self.compression else ""
        )
        if self.is_docker_format:
            config = "application/vnd.docker.container.image.v1+json"
            layer = "application/vnd.docker.image.rootfs.diff.tar.gzip"
        return encoded(
            {
                "schemaVersion": 2,
                "mediaType": self.media_type,
                "config": descriptor(config, self.config),
                "layers": [descriptor(layer, blob, **self.layer_fields) for blob in self.blobs],
            }
        )


def index_of(*images):
    entries = [descriptor(image.media_type, image.manifest, platform=image.platform) for image in images]
    return encoded({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries})


def blob_name(content):
    return f"blobs/{digest(content).replace(':', '/')}"


def oci_layout(*images):
    """The entries of an OCI archive, whose index leads to another with these images."""
    index = index_of(*images)
    blobs = [index, *(blob for image in images for blob in (image.manifest, image.config, *image.blobs))]
    return {
        **{blob_name(blob): blob for blob in blobs},
        "index.json": encoded({"schemaVersion": 2, "manifests": [descriptor(INDEX, index)]}),
        "oci-layout": encoded({"imageLayoutVersion": "1.0.0"}),
    }


def docker_save(image):
    """The entries that `docker save` writes since Docker 25: a layout, with a list of its own."""
    listed = {"Config": blob_name(image.config), "Layers": list(map(blob_name, image.blobs))}
    return oci_layout(image) | {"manifest.json": encoded([listed])}


def old_docker_save(image):
    """The entries that earlier versions write. A layer that comes again is a link."""
    config = f"{digest(image.config).removeprefix('sha256:')}.json"
    names = [f"{number:064x}/layer.tar" for number in range(len(image.tars))]
    layers = {
        name: tar if (first := names[image.tars.index(tar)]) == name else (LINK, f"../{first}")
        for name, tar in zip(names, image.tars, strict=True)
    }
    return {**layers, config: image.config, "manifest.json": encoded([{"Config": config, "Layers": names}])}
