"""The images of one installation: `<digest>/` holds an image, and `names/<name>` links to one."""

import re
from datetime import UTC, datetime
from importlib.metadata import distributions
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from interpreter.errors import SetupError
from interpreter.sandbox import guest_code, host
from interpreter.sandbox.contract import Image, KernelSpec
from interpreter.sandbox.images import build
from interpreter.sandbox.images.recipe import Recipe, builtin, builtin_names

_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,62}")


class Manifest(BaseModel):
    format: Literal[1] = 1
    description: str
    recipe_fingerprint: str
    created_at: datetime
    size_bytes: int
    packages: dict[str, str]
    kernelspecs: dict[str, KernelSpec]


def _kernelspec_files(root: Path, pattern: str) -> list[Path]:
    folders = (root / prefix / "share/jupyter/kernels" for prefix in ("usr", "usr/local"))
    return [path for folder in folders for path in sorted(folder.glob(f"*/{pattern}"))]


def _read_kernelspec(root: Path, path: Path) -> KernelSpec:
    folder = f"/{path.parent.relative_to(root)}"
    try:
        spec = KernelSpec.model_validate_json(path.read_bytes())
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(
            f"{folder}/kernel.json is no kernelspec: {problem['loc']} {problem['msg']}."
        ) from None
    spec.argv = [argument.replace("{resource_dir}", folder) for argument in spec.argv]
    return spec


class ImageLibrary:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names = folder / "names"

    def names(self) -> list[str]:
        return sorted(link.name for link in self._names.glob("*") if link.exists())

    def find(self, name: str) -> Image | None:
        link = self._names / name
        if not _NAME.fullmatch(name) or not link.exists():
            return None
        digest = link.readlink().name
        kernelspecs = self.manifest(digest).kernelspecs | guest_code.kernelspecs()
        return Image(name=name, digest=digest, kernelspecs=kernelspecs)

    def root(self, digest: str) -> Path:
        return self._folder / digest / "root"

    def manifest(self, digest: str) -> Manifest:
        path = self._folder / digest / "manifest.json"
        try:
            return Manifest.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise SetupError(f"{path} is damaged or from a newer release. Rebuild the image.") from error

    def kernel_logos(self, digest: str, kernelspec: str) -> dict[str, bytes]:
        root = self.root(digest).resolve()
        paths = _kernelspec_files(root, "logo-*.png")
        # A link in an image could lead to a file of the host's.
        own = (path for path in paths if path.parent.name == kernelspec and path.resolve() == path)
        return {path.name: path.read_bytes() for path in own}

    def ensure(self, name: str, progress: host.Progress) -> Image:
        """Build a built-in image that is missing or older than its recipe. Others must exist."""
        if name in builtin_names() and not self._is_current(recipe := builtin(name)):
            with host.staging(self._folder, progress) as scratch:
                if not self._is_current(recipe):
                    self._build(recipe, scratch, progress)
        if (image := self.find(name)) is None:
            raise SetupError(f"There is no image {name!r}. Build it with `cellblock image build`.")
        return image

    def build(self, recipe: Recipe, progress: host.Progress) -> str:
        if not _NAME.fullmatch(recipe.name):
            raise SetupError(
                f"{recipe.name!r} cannot name an image: use up to 63 of a-z, 0-9, '.', '_' and '-'."
            )
        with host.staging(self._folder, progress) as scratch:
            return self._build(recipe, scratch, progress)

    def _is_current(self, recipe: Recipe) -> bool:
        image = self.find(recipe.name)
        return image is not None and self.manifest(image.digest).recipe_fingerprint == recipe.fingerprint

    def _build(self, recipe: Recipe, scratch: Path, progress: host.Progress) -> str:
        root = scratch / "image/root"
        root.parent.mkdir()
        build.build_root(recipe, scratch / "root", progress)
        (scratch / "root").rename(root)
        progress(f"Image {recipe.name}, step 4 of 4: computing the digest")
        digest, size = build.tree_digest(root)
        installed = distributions(path=[str(root / build.SITE_PACKAGES)])
        manifest = Manifest(
            description=recipe.description,
            recipe_fingerprint=recipe.fingerprint,
            created_at=datetime.now(UTC),
            size_bytes=size,
            packages=dict(sorted((package.name, package.version) for package in installed)),
            kernelspecs={
                path.parent.name: _read_kernelspec(root, path)
                for path in _kernelspec_files(root, "kernel.json")
            },
        )
        (root.parent / "manifest.json").write_text(manifest.model_dump_json(indent=2))
        # The name must never reach the disk before the files that it stands for.
        host.run("write the image to disk", ["sync", "--file-system", root])
        if not (self._folder / digest).exists():
            root.parent.rename(self._folder / digest)
        self._names.mkdir(exist_ok=True)
        (scratch / "name").symlink_to(f"../{digest}")
        (scratch / "name").replace(self._names / recipe.name)
        return digest
