"""The images of one installation: `<digest>/` holds an image, and `names/<name>` links to one."""

import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, Literal

from pydantic import Field, ValidationError

from interpreter.errors import SetupError
from interpreter.sandbox import guest_code, host_tools
from interpreter.sandbox.contract import Image, KernelSpec, Runtime, Software
from interpreter.sandbox.images import build, inspection, pins
from interpreter.sandbox.images.adaptation import Contents, adapt
from interpreter.sandbox.images.recipe import Recipe, builtin, builtin_names
from interpreter.sandbox.images.rootfs import prepare_rootfs
from interpreter.sandbox.images.software import find_software
from interpreter.sandbox.images.unpack import unpack

_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,62}")


class Manifest(Runtime):
    """An image's manifest.json."""

    format: Literal[1] = 1
    description: str
    recipe_fingerprint: str | None = None
    """The fingerprint of the recipe that built the image, or None if it was imported."""
    source_id: str | None = None
    created_at: datetime
    size_bytes: int
    packages: dict[str, str]
    requested_packages: list[str] = Field(default_factory=list)
    """The Python packages that `image build --pip` listed."""
    kernelspecs: dict[str, KernelSpec]


@dataclass(frozen=True)
class Source:
    """A root filesystem to import, as a tar stream."""

    title: str
    open: Callable[[], AbstractContextManager[BinaryIO]]
    env: Mapping[str, str] = field(default_factory=dict)
    id: str | None = None
    """An id of the contents, if the source has one: the same id is not imported again."""


def _require_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise SetupError(f"{name!r} cannot name an image: use up to 63 of a-z, 0-9, '.', '_' and '-'.")


class ImageLibrary:
    """The folder of images: finding, building and importing them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._names = self.folder / "names"
        self._software: dict[tuple[str, ...], Software] = {}

    def names(self) -> list[str]:
        return sorted(link.name for link in self._names.glob("*") if link.exists())

    def qualified_names(self) -> list[str]:
        return self.names()

    def named_digests(self) -> set[str]:
        """Return the digests of the images that have a name."""
        return {(self._names / name).readlink().name for name in self.names()}

    def find(self, name: str) -> Image | None:
        link = self._names / name
        if not _NAME.fullmatch(name) or not link.exists():
            return None
        digest = link.readlink().name
        manifest = self.manifest(digest)
        return Image(
            name=name,
            digest=digest,
            kernelspecs=guest_code.with_builtin_kernels(manifest, manifest.kernelspecs),
            **manifest.model_dump(include=set(Runtime.model_fields)),
        )

    def root(self, digest: str) -> Path:
        return self.folder / digest / "root"

    def manifest(self, digest: str) -> Manifest:
        path = self.folder / digest / "manifest.json"
        try:
            return Manifest.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise SetupError(f"{path} is damaged or from a newer release. Rebuild the image.") from error

    def kernel_logos(self, image: Image, kernelspec: str) -> dict[str, bytes]:
        files = inspection.kernelspec_files(self.root(image.digest), image.python).items()
        own = ((path, real) for path, real in files if path.parent.name == kernelspec)
        return {path.name: real.read_bytes() for path, real in own if path.match("logo-*.png")}

    def software(self, digest: str) -> Software:
        """Return the packages and programs that are worth naming to a model."""
        manifest = self.manifest(digest)
        if (key := (digest, *manifest.requested_packages)) not in self._software:
            self._software[key] = find_software(self.root(digest), manifest, manifest.requested_packages)
        return self._software[key]

    def _manifest_by_name(self, name: str) -> Manifest | None:
        return self.manifest(image.digest) if (image := self.find(name)) else None

    def ensure(self, name: str, progress: host_tools.Progress) -> Image:
        """Return an image, first building a built-in one that is missing or older than its recipe."""
        if self.needs_build(name):
            with host_tools.locked_scratch(self.folder, progress) as scratch:
                if self.needs_build(name):
                    self._build(builtin(name), scratch, progress)
        if (image := self.find(name)) is None:
            raise SetupError(f"There is no image {name!r}. Make it with `cellblock image build` or `import`.")
        return image

    def needs_build(self, name: str) -> bool:
        return name in builtin_names() and not self._is_current(builtin(name))

    def _is_current(self, recipe: Recipe) -> bool:
        """Return whether a recipe's image needs no rebuild.

        An import under a recipe's name stands until the operator replaces it.
        """
        manifest = self._manifest_by_name(recipe.name)
        return manifest is not None and manifest.recipe_fingerprint in (None, recipe.fingerprint)

    def build(self, recipe: Recipe, progress: host_tools.Progress) -> str:
        """Build an image from a recipe, and return its digest."""
        _require_name(recipe.name)
        with host_tools.locked_scratch(self.folder, progress) as scratch:
            return self._build(recipe, scratch, progress)

    def _build(self, recipe: Recipe, scratch: Path, progress: host_tools.Progress) -> str:
        build.build_root(recipe, scratch / "root", progress)
        prepare_rootfs(scratch / "root", progress)
        progress(f"Image {recipe.name}, step 4 of 4: computing the digest")
        manifest_fields = {
            "description": recipe.description,
            "recipe_fingerprint": recipe.fingerprint,
            "requested_packages": pins.requested_packages(recipe),
        }
        python = inspection.find_python(scratch / "root")
        runtime = Runtime(python=python.path, python_version=python.version)
        contents = Contents(runtime, python.packages, inspection.kernelspecs(scratch / "root", python.path))
        return self._add(recipe.name, scratch, contents, manifest_fields)

    def import_root(
        self, name: str, source: Source, python: str | None, progress: host_tools.Progress
    ) -> str:
        """Import a root filesystem as an image, and return its digest.

        `python` is the interpreter's path in the image. With None, it is looked for.
        """
        _require_name(name)
        with host_tools.locked_scratch(self.folder, progress) as scratch:
            present = self._manifest_by_name(name)
            if present and source.id and present.source_id == source.id and python in (None, present.python):
                return (self._names / name).readlink().name
            root = scratch / "root"
            progress(f"Image {name}: unpacking {source.title}")
            with source.open() as archive:
                unpack(archive, root)
            contents = adapt(root, env=source.env, workdir=None, python=python, progress=progress)
            progress(f"Image {name}: computing the digest")
            manifest_fields = {"description": f"Imported from {source.title}", "source_id": source.id}
            return self._add(name, scratch, contents, manifest_fields)

    def _add(self, name: str, scratch: Path, contents: Contents, manifest_fields: Mapping[str, Any]) -> str:
        """Move `scratch/root` into the library, with a manifest and a name, and return its digest."""
        (scratch / "image").mkdir()
        root = (scratch / "root").rename(scratch / "image/root")
        runtime = contents.runtime
        digest, size = build.tree_digest(root, runtime.model_dump_json())
        manifest = Manifest(
            **manifest_fields,
            **runtime.model_dump(),
            created_at=datetime.now(UTC),
            size_bytes=size,
            packages=contents.packages,
            kernelspecs=contents.kernelspecs,
        )
        (root.parent / "manifest.json").write_text(manifest.model_dump_json(indent=2))
        # The name must never reach the disk before the files that it stands for.
        host_tools.run("write the image to disk", ["sync", "--file-system", root])
        if (self.folder / digest).exists():
            (root.parent / "manifest.json").replace(self.folder / digest / "manifest.json")
        else:
            root.parent.rename(self.folder / digest)
        self.set_name(name, digest, scratch)
        return digest

    def set_name(self, name: str, digest: str, scratch: Path) -> None:
        """Have a name stand for an image that is in the library. The caller holds `scratch`, and its lock."""
        self._names.mkdir(exist_ok=True)
        (scratch / "name").symlink_to(f"../{digest}")
        (scratch / "name").replace(self._names / name)
