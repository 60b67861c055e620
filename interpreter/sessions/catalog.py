"""The images that a session can have, and what code finds in one."""

from collections.abc import Mapping
from dataclasses import dataclass

from interpreter.errors import Invalid
from interpreter.models import Limits, LimitsRequest
from interpreter.policy.roles import Principal
from interpreter.sandbox.contract import Image
from interpreter.sessions.facilities import Facilities
from interpreter.sessions.record import SessionRecord
from interpreter.sessions.requests import resolve_limits


@dataclass(frozen=True)
class Outfit:
    """For telling a model."""

    image: Image
    packages: Mapping[str, str]
    limits: Limits
    saves_memory: bool
    reachable: list[str]
    """The matches of the egress rules that allow anything."""
    can_install: bool
    secrets: list[str]


class Catalog:
    def __init__(self, facilities: Facilities) -> None:
        self._facilities, self._settings, self._backend = facilities, facilities.settings, facilities.backend

    def images(self) -> list[Image]:
        return [image for name in self._backend.image_names() if (image := self._backend.find_image(name))]

    def kernelspec_name(self, image: Image, kernelspec: str) -> str:
        """Jupyter has one list of names for all images."""
        return kernelspec if image.name == self._settings.default_image else f"{kernelspec}-{image.name}"

    def kernel_logos(self, image: Image, kernelspec: str) -> Mapping[str, bytes]:
        return self._backend.kernel_logos(image, kernelspec)

    def outfit_of(self, record: SessionRecord) -> Outfit:
        return self._outfit(record.project_id, record.image, record.limits, record.has_egress)

    def outfit_of_new(self, principal: Principal, image: str | None) -> Outfit:
        limits = resolve_limits(LimitsRequest(), self._settings)
        return self._outfit(principal.project_id, self.image(image), limits, True)

    def image(self, name: str | None) -> Image:
        """None stands for the default."""
        name = name or self._settings.default_image
        if image := self._backend.find_image(name):
            return image
        raise Invalid(
            "unknown_image",
            f"There is no image {name!r}. This server has: {', '.join(self._backend.image_names())}. "
            "Its operator can add one with `cellblock image build` or `import`.",
        )

    def _outfit(self, project_id: str, image: Image, limits: Limits, has_egress: bool) -> Outfit:
        authority = self._facilities.authority
        rules = authority.projects.get(project_id).policy.egress if has_egress else []
        return Outfit(
            image,
            self._backend.packages(image),
            limits,
            self._facilities.saves_memory,
            reachable=[rule.match for rule in rules if rule.action != "deny"],
            can_install=has_egress and self._settings.allow_package_index,
            secrets=[secret.name for secret in authority.secrets.of(project_id)],
        )
