"""What code finds in a session, for telling a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from interpreter.models import Limits
from interpreter.sandbox.contract import Image
from interpreter.sessions.facilities import Facilities


@dataclass(frozen=True)
class Outfit:
    image: Image
    packages: Mapping[str, str]
    limits: Limits
    saves_memory: bool
    reachable: list[str]
    """The matches of the egress rules that allow anything."""
    can_install: bool
    secrets: list[str]

    @classmethod
    def of(
        cls, facilities: Facilities, project_id: str, image: Image, limits: Limits, has_egress: bool
    ) -> Self:
        authority = facilities.authority
        rules = authority.projects.get(project_id).policy.egress if has_egress else []
        return cls(
            image,
            facilities.backend.packages(image),
            limits,
            facilities.saves_memory,
            reachable=[rule.match for rule in rules if rule.action != "deny"],
            can_install=has_egress and facilities.settings.allow_package_index,
            secrets=[secret.name for secret in authority.secrets.of(project_id)],
        )
