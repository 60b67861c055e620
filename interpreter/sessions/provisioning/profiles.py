"""Which template a session starts from."""

import math
from collections.abc import Collection, Iterator

from interpreter.models import Limits, LimitsRequest
from interpreter.sessions.provisioning.templates import Profile
from interpreter.sessions.request_checks import resolve_limits
from interpreter.settings import Settings

# Below this, the preloaded libraries would take most of a session's memory.
_ROOM_TO_PRELOAD_MB = 256


class Profiles:
    """The default limits, and the operator's `limits_profiles`. Only these have templates."""

    def __init__(self, settings: Settings) -> None:
        resolved = (resolve_limits(asked, settings) for asked in (LimitsRequest(), *settings.limits_profiles))
        self._limits = list({limits.sandbox_shape: limits for limits in resolved}.values())

    def pooled(self) -> list[Profile]:
        """List those that have a pool. The first is the default."""
        return [Profile(limits) for limits in self._limits]

    def all(self, *, with_volumes: bool) -> Iterator[Profile]:
        for limits in self._limits:
            for has_volumes in {False, with_volumes}:
                yield from (Profile(limits, has_volumes, is_preloaded) for is_preloaded in (True, False))

    def choose(self, limits: Limits, packages: Collection[str], *, has_volumes: bool) -> Profile | None:
        """Return the profile that is nearest to these limits, if a copy of its template can take them."""
        # A numpy that is loaded already changes its count of threads only through threadpoolctl.
        needs_same_cpus = "numpy" in packages and "threadpoolctl" not in packages

        def has_same_cpus(other: Limits) -> bool:
            return math.ceil(other.cpus) == math.ceil(limits.cpus)

        fitting = (other for other in self._limits if other.fixed_shape == limits.fixed_shape)
        nearest = max(
            (other for other in fitting if has_same_cpus(other) or not needs_same_cpus),
            key=lambda other: (other.sandbox_shape == limits.sandbox_shape, has_same_cpus(other)),
            default=None,
        )
        if nearest is None:
            return None
        is_preloaded = limits.memory_mb >= min(_ROOM_TO_PRELOAD_MB, nearest.memory_mb)
        return Profile(nearest, has_volumes, is_preloaded)
