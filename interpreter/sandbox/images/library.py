"""The images of one installation: `<digest>/` holds an image, and `names/<name>` links to one.

A project's names are not in the folder. The server that has the project tells its library of them.
"""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, Literal, Protocol, runtime_checkable

from pydantic import Field, ValidationError

from interpreter.common.durable_files import sync_folder
from interpreter.errors import SetupError
from interpreter.models.images import IMAGE_NAME
from interpreter.sandbox import guest_code, host_tools
from interpreter.sandbox.contract import Image, KernelSpec, Runtime, Software
from interpreter.sandbox.images import build, inspection, layer_store, pins
from interpreter.sandbox.images.adaptation import Contents, adapt
from interpreter.sandbox.images.archives import read_archive
from interpreter.sandbox.images.layer_store import Incoming
from interpreter.sandbox.images.layers import Layer, compose
from interpreter.sandbox.images.oci import SourceImage
from interpreter.sandbox.images.pulling import Pull
from interpreter.sandbox.images.recipe import Recipe, builtin, builtin_names
from interpreter.sandbox.images.rootfs import prepare_rootfs
from interpreter.sandbox.images.software import find_software
from interpreter.sandbox.images.tracking import Tracker, size_of_files
from interpreter.sandbox.images.unpack import resolve_in_root

_NAME = re.compile(IMAGE_NAME)


class Manifest(Runtime):
    """An image's manifest.json."""

    format: Literal[1, 2] = 1
    """An import has 2, as an earlier release would ignore its working folder and its lack of Python."""
    description: str
    recipe_fingerprint: str | None = None
    """The fingerprint of the recipe that built the image, or None if it was imported."""
    source_id: str | None = None
    source: str | None = None
    source_digest: str | None = None
    layers: list[str] = Field(default_factory=list)
    """The digests of the stored layers that its files are linked to."""
    created_at: datetime
    size_bytes: int
    packages: dict[str, str]
    requested_packages: list[str] = Field(default_factory=list)
    """The Python packages that `image build --pip` listed."""
    kernelspecs: dict[str, KernelSpec]


@dataclass(frozen=True)
class Source:
    """An archive to import. The last three fields are for a root filesystem that Docker exports."""

    title: str
    open: Callable[[], AbstractContextManager[BinaryIO]]
    env: Mapping[str, str] = field(default_factory=dict)
    id: str | None = None
    """An id of the contents, if the source has one: the same id is not imported again."""
    workdir: str | None = None


def _require_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise SetupError(f"{name!r} cannot name an image: use up to 63 of a-z, 0-9, '.', '_' and '-'.")


class ImageLibrary:
    """The folder of images: finding, building and importing them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._names = self.folder / "names"
        self._software: dict[tuple[str, ...], Software] = {}
        self._project_names: Mapping[str, str] = {}
        self._project_images: dict[str, Image] = {}

    def names(self) -> list[str]:
        return sorted(link.name for link in self._names.glob("*") if link.exists())

    def set_project_names(self, digests: Mapping[str, str]) -> None:
        """Take the digest of each project's image, by its qualified name."""
        self._project_names = digests
        self._project_images = {
            name: image for name, image in self._project_images.items() if digests.get(name) == image.digest
        }

    def has_project_name(self, qualified_name: str) -> bool:
        return qualified_name in self._project_names

    def qualified_names(self) -> list[str]:
        """Return all names, even those of projects' images that have yet to arrive."""
        return [*self.names(), *sorted(self._project_names)]

    def named_digests(self) -> set[str]:
        """Return the digests of the images that have a name."""
        own = ((self._names / name).readlink().name for name in self.names())
        return {*own, *self._project_names.values()}

    def find(self, name: str) -> Image | None:
        """Find an image by its qualified name."""
        if digest := self._project_names.get(name):
            if not self.root(digest).exists():
                return None
            if name not in self._project_images:
                project_id, _, own_name = name.partition("/")
                self._project_images[name] = self.image(own_name, digest, project_id)
            return self._project_images[name]
        link = self._names / name
        if not _NAME.fullmatch(name) or not link.exists():
            return None
        return self.image(name, link.readlink().name)

    def image(self, name: str, digest: str, project_id: str | None = None) -> Image:
        manifest = self.manifest(digest)
        return Image(
            name=name,
            digest=digest,
            project_id=project_id,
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
        digest, size = build.tree_digest(scratch / "root", runtime.model_dump_json())
        _write_image(scratch, contents, size_bytes=size, **manifest_fields)
        self._install(scratch / "image", digest)
        self.set_name(recipe.name, digest, scratch)
        return digest

    def import_root(
        self, name: str, source: Source, python: str | None, progress: host_tools.Progress
    ) -> str:
        """Import an archive as one of the server's images, and return its digest.

        `python` is the interpreter's path in the image. With None, it is looked for.
        """

        def resolve(incoming: Incoming) -> SourceImage:
            incoming.tracker.begin("receiving", f"unpacking {source.title}")
            with source.open() as archive:
                found = read_archive(archive, incoming)
            if source.id or source.env or source.workdir:
                return replace(found, id=source.id or found.id, env=source.env, workdir=source.workdir)
            return found

        _require_name(name)
        present = self._unchanged(name, source.id, python)
        return present or self._import(name, resolve, python, progress, f"Imported from {source.title}")

    def pull(self, name: str, pull: Pull, python: str | None, progress: host_tools.Progress) -> str:
        """Pull one of the server's images from a registry, and return its digest."""
        _require_name(name)
        return self._import(name, pull.resolve, python, progress, f"Pulled from {pull.source}", pull.source)

    def _unchanged(self, name: str, source_id: str | None, python: str | None) -> str | None:
        """Return the digest of a name's image, if it was made from the same source."""
        present = self._manifest_by_name(name)
        if present and source_id and present.source_id == source_id and python in (None, present.python):
            # One from an earlier release lacks the source's working folder.
            return (self._names / name).readlink().name if present.format > 1 else None
        return None

    def _import(
        self,
        name: str,
        resolve: Callable[[Incoming], SourceImage],
        python: str | None,
        progress: host_tools.Progress,
        description: str,
        reference: str | None = None,
    ) -> str:
        with Incoming(self.folder, Tracker(lambda step: progress(f"Image {name}: {step}"))) as incoming:
            found = resolve(incoming)
            if reference and (present := self._unchanged(name, found.id, python)):
                return present
            layers, contents, size = _make_root(incoming, found, python, is_trusted=True)
            incoming.tracker.report("computing the digest")
            digest, _ = build.tree_digest(incoming.folder / "root", contents.runtime.model_dump_json())
            origin = {"description": description, "source": reference, "source_digest": found.registry_digest}
            _write_import(incoming, found, layers, contents, size_bytes=size, **origin)
            with host_tools.locked_scratch(self.folder, progress) as scratch:
                self._install_import(incoming, layers, digest)
                self.set_name(name, digest, scratch)
        return digest

    def add_private(self, incoming: Incoming, found: SourceImage, python: str | None) -> str:
        """Add an image for a project to name, and return its digest.

        That is new each time. So projects share no template, and no two builds in a cluster have one digest.
        """
        layers, contents, size = _make_root(incoming, found, python, is_trusted=False)
        _write_import(incoming, found, layers, contents, size_bytes=size, description="A project's image")
        digest = secrets.token_hex(32)
        with host_tools.locked_scratch(self.folder, incoming.tracker.report):
            incoming.tracker.check()
            self._install_import(incoming, layers, digest)
        return digest

    def _install_import(self, incoming: Incoming, layers: Sequence[Layer], digest: str) -> None:
        if incoming.share_files(layers, incoming.folder / "image/root"):
            _write_to_disk(incoming.folder)
        incoming.store(layers)
        self._install(incoming.folder / "image", digest)

    def _install(self, image: Path, digest: str) -> None:
        """Move an image's folder into the library. The caller holds its lock."""
        if (self.folder / digest).exists():
            (image / "manifest.json").replace(self.folder / digest / "manifest.json")
        else:
            image.rename(self.folder / digest)
        sync_folder(self.folder)

    def share_files_with_similar(self, digest: str) -> None:
        """Have an image that came whole from another node share files with those that have its layers."""
        with host_tools.locked_scratch(self.folder, lambda _: None) as scratch:
            if similar := layer_store.most_similar_image(self.folder, digest):
                layer_store.link_same_files(self.root(similar), self.root(digest), scratch)

    def discard(self, digest: str) -> None:
        """Remove an image that `add_private` made, and that was never named, with its layers. Blocking."""
        with host_tools.locked_scratch(self.folder, lambda _: None) as scratch:
            (self.folder / digest).rename(scratch / digest)
            layer_store.collect(self.folder, scratch)

    def set_name(self, name: str, digest: str, scratch: Path) -> None:
        """Have a name stand for an image that is in the library. The caller holds `scratch`, and its lock."""
        self._names.mkdir(exist_ok=True)
        (scratch / "name").symlink_to(f"../{digest}")
        (scratch / "name").replace(self._names / name)

    def remove_name(self, name: str) -> bool:
        """Remove a name of the server's, and return whether there was one. Collection frees its image."""
        if not _NAME.fullmatch(name) or not (self._names / name).is_symlink():
            return False
        (self._names / name).unlink(missing_ok=True)
        return True


@runtime_checkable
class HasLibrary(Protocol):
    """A backend whose images are in a library, so that more can be imported."""

    @property
    def library(self) -> ImageLibrary: ...


def _make_root(
    incoming: Incoming, found: SourceImage, python: str | None, *, is_trusted: bool
) -> tuple[Sequence[Layer], Contents, int]:
    """Make a root that is fit for sandboxes in an import's folder. Return its layers, contents and size."""
    root, tracker = incoming.folder / "root", incoming.tracker
    layers = found.read_layers()
    tracker.begin("preparing", "making the root filesystem")
    compose(layers, root, tracker, has_whiteouts=found.has_whiteouts)
    contents = adapt(
        root,
        env=found.env,
        workdir=found.workdir,
        python=python,
        progress=tracker.report,
        assets=incoming.folder.parents[1],
        is_trusted=is_trusted,
    )
    # Cellblock's own Python is not counted, as all images share one copy.
    tracker.count(size_of_files(resolve_in_root(root, guest_code.KERNEL_PACKAGES)))
    return layers, contents, tracker.size


def _write_import(
    incoming: Incoming, found: SourceImage, layers: Sequence[Layer], contents: Contents, **fields: Any
) -> None:
    diff_ids = [layer.diff_id for layer in layers]
    _write_image(incoming.folder, contents, format=2, source_id=found.id, layers=diff_ids, **fields)


def _write_image(scratch: Path, contents: Contents, **manifest_fields: Any) -> None:
    """Make `scratch/image` of `scratch/root` and a manifest."""
    (scratch / "image").mkdir()
    (scratch / "root").rename(scratch / "image/root")
    manifest = Manifest(
        **manifest_fields,
        **contents.runtime.model_dump(),
        created_at=datetime.now(UTC),
        packages=contents.packages,
        kernelspecs=contents.kernelspecs,
    )
    (scratch / "image/manifest.json").write_text(manifest.model_dump_json(indent=2))
    _write_to_disk(scratch)


def _write_to_disk(folder: Path) -> None:
    # A name must never reach the disk before the files that it stands for.
    host_tools.run("write the image to disk", ["sync", "--file-system", folder])
