"""The part that all backends share: images and supervisors, from the assets folder."""

from collections.abc import Collection, Iterable
from pathlib import Path

from interpreter.models import Limits
from interpreter.sandbox import assets, guest_code
from interpreter.sandbox.contract import Image, Software
from interpreter.sandbox.host_tools import Progress
from interpreter.sandbox.images.library import ImageLibrary
from interpreter.sandbox.origin import Origin
from interpreter.settings import Settings


class BaseBackend:
    """The base of the runsc and Docker backends, which looks up images and looks after assets."""

    def __init__(self, settings: Settings, images: ImageLibrary, folder: Path) -> None:
        """Create `folder`, which holds this data folder's sandboxes and identifies it in asset claims."""
        self._settings, self._images, self._folder = settings, images, folder
        self._supervisors = settings.assets / "supervisors"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    @property
    def library(self) -> ImageLibrary:
        return self._images

    def find_image(self, name: str) -> Image | None:
        return self._images.find(name)

    def has_image(self, image: Image) -> bool:
        return self._images.root(image.digest).exists()

    def image_names(self) -> list[str]:
        return self._images.qualified_names()

    def has_project_image(self, qualified_name: str) -> bool:
        return self._images.has_project_name(qualified_name)

    def kernel_logos(self, image: Image, kernelspec: str) -> dict[str, bytes]:
        return self._images.kernel_logos(image, kernelspec)

    def packages(self, image: Image) -> dict[str, str]:
        return self._images.manifest(image.digest).packages

    def software(self, image: Image) -> Software:
        return self._images.software(image.digest)

    async def keep_spare(self, image: Image, limits: Limits) -> None:
        """Do nothing: only the runsc backend restores sandboxes."""

    async def drop_spare(self) -> None:
        pass

    def pause_all_at(self, deadline: float) -> None:
        """Do nothing: only the runsc backend can pause its sandboxes."""

    async def resume_all(self) -> None:
        pass

    def _install_supervisor(self, image: Image, run_once: guest_code.RunOnce, progress: Progress) -> Path:
        return guest_code.install(self._supervisors, image, run_once, progress)

    def _claim_and_collect(
        self, origins: Iterable[Origin], images: Collection[Image], extra_digests: Collection[str] = ()
    ) -> None:
        """Claim the assets that these origins and images need, then remove unclaimed ones. Blocking."""
        startable = {*self._images.named_digests(), *(image.digest for image in images)}
        digests = {*extra_digests, *(image.digest for image in images), *map(guest_code.digest, startable)}
        digests.update(digest for o in origins for digest in (o.runsc, o.image, o.supervisor))
        assets.claim(self._settings.assets, self._folder, digests)
        assets.collect(self._settings.assets, self._settings.collect_after_s)
