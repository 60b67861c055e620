"""Where an empty sandbox comes from: the pool, else a template, else a cold start."""

import asyncio
import re
import time
from collections.abc import Sequence
from contextlib import suppress

from interpreter import models
from interpreter.common.limits import MAX_ON_DEMAND_TEMPLATES, MIB, ON_DEMAND_TEMPLATE_IDLE_S
from interpreter.common.tasks import Background
from interpreter.errors import SetupError, Unavailable
from interpreter.policy.roles import Principal
from interpreter.sandbox.contract import Backend, Image, Mount, SandboxError
from interpreter.sandbox.supervisor import EmptyReply, Rebinding, Refused
from interpreter.sessions.provisioning.admission import Admission
from interpreter.sessions.provisioning.checkpoint_store import CheckpointStore
from interpreter.sessions.provisioning.connected_sandbox import SANDBOX_FAULTS, ConnectedSandbox
from interpreter.sessions.provisioning.launcher import Launcher
from interpreter.sessions.provisioning.occupancy import SMALL_SESSION
from interpreter.sessions.provisioning.pool import Pool
from interpreter.sessions.provisioning.pool_size import PoolSize
from interpreter.sessions.provisioning.profiles import Profiles
from interpreter.sessions.provisioning.templates import (
    NO_SESSION,
    TEMPLATE_FAULTS,
    Profile,
    Template,
    blob_prefix,
)
from interpreter.sessions.state.record import SessionRecord
from interpreter.settings import Settings
from interpreter.volumes.catalog import VolumeCatalog

# Python, its C libraries or the preloaded ones read these once, at start. A warm kernel would ignore them.
_READ_AT_START = re.compile(
    r"(PYTHON|IPYTHON|JUPYTER_|LD_|LC_|MALLOC_|GLIBC_|XDG_|OMP_|OPENBLAS_|MKL_|NUMEXPR_|NPY_|NUMPY_|"
    r"PANDAS_|ARROW_|MPL|MATPLOTLIB).*|LANG|TZ|TMPDIR|HOME"
)
_CHECK_EVERY_S = 1
# The server's own part of a start would otherwise land on the first cell of the session that caused it.
_REFILL_DELAY_S = 0.1
_FREE_SHARE_TO_GROW = 0.25


class Provisioner:
    """Hands out empty sandboxes, and keeps the pools full and the templates built."""

    def __init__(
        self,
        settings: Settings,
        backend: Backend,
        checkpoints: CheckpointStore,
        launcher: Launcher,
        admission: Admission,
        background: Background,
        volumes: VolumeCatalog,
    ) -> None:
        self._settings, self._backend, self._checkpoints = settings, backend, checkpoints
        self._launcher, self._admission, self._background = launcher, admission, background
        self._profiles, self._volumes = Profiles(settings), volumes
        self._pools: dict[tuple[object, ...], Pool] = {}
        self._expects_volumes = False
        self._building = asyncio.Lock()
        self._changed = asyncio.Event()

    def _pool(self, image: Image, profile: Profile) -> Pool | None:
        """Return the pool for an image and a profile, made on first use. It may have only its template."""
        key = (image.qualified_name, image.digest, image.has_root, profile.key)
        has_members = profile.is_preloaded and not profile.has_volumes
        if (
            key not in self._pools
            and (has_members or self._settings.use_templates)
            and self._is_current(image)
        ):
            size = PoolSize.from_settings(self._settings) if has_members else PoolSize(0, 0)
            template = Template(
                image, profile, self._settings, self._backend, self._checkpoints, self._launcher
            )
            self._pools[key] = Pool(template, size, self._settings, self._background)
            self._changed.set()
        return self._pools.get(key)

    def _is_current(self, image: Image) -> bool:
        """Whether an image is still the one that its name refers to."""
        with suppress(SetupError):
            return self._backend.find_image(image.qualified_name) == image.with_root(False)
        return False

    def successor_if_gone(self, image: Image) -> Image | None:
        """Return the image to use for one that was removed: the newest of its name, else the default.

        A session that was saved on another backend also loses its root, if this one has none to give.
        """
        has_root = image.has_root and self._backend.capabilities.gives_root
        if self._backend.has_image(image):
            return None if has_root == image.has_root else image.with_root(has_root)
        names = (image.qualified_name, self._settings.default_image)
        found = next(filter(None, map(self._backend.find_image, names)), None)
        return found and found.with_root(has_root)

    async def obtain(self, record: SessionRecord, mounts: Sequence[Mount]) -> ConnectedSandbox:
        """Return an empty sandbox that is bound to a session, with its first kernel ready."""
        is_usual = record.kernels[record.id] == record.image.first_kernelspec and not any(
            map(_READ_AT_START.fullmatch, record.env)
        )
        pool = self._pool_for(record) if is_usual else None
        if pool:
            pool.note_use()
        is_exact = pool and pool.template.profile.limits.sandbox_shape == record.limits.sandbox_shape
        # A batch would keep the pool empty, and no one is waiting for any one of its runs.
        if pool and is_exact and not record.batch_id and (connected := await self._from_pool(pool, record)):
            return connected
        async with self._admission.start_slot(record.project_id):
            if pool and pool.template.is_ready:
                with suppress(*TEMPLATE_FAULTS):
                    return await pool.template.restore(record.id, record.env, record.limits, mounts)
            return await self._cold_start(record, mounts if record.volumes else None)

    def _pool_for(self, record: SessionRecord) -> Pool | None:
        packages = self._backend.packages(record.image)
        profile = self._profiles.choose(record.limits, packages, has_volumes=bool(record.volumes))
        return self._pool(record.image, profile) if profile else None

    async def _from_pool(self, pool: Pool, record: SessionRecord) -> ConnectedSandbox | None:
        rebinding = Rebinding(session=record.id, kernels={NO_SESSION: record.id}, env=record.env, renew=False)
        # Each one that fails is replaced, so waiting for the pool to run out could take for ever.
        attempts = len(pool.members)
        pool.note_request(record.project_id)
        while attempts and pool.has_member_for(record.project_id):
            attempts -= 1
            self._changed.set()
            if connected := await pool.pop_for(record.project_id).take():
                with suppress(*SANDBOX_FAULTS), connected.destroyed_on_error():
                    await connected.rebind(rebinding)
                    return connected
        return None

    async def _cold_start(self, record: SessionRecord, mounts: Sequence[Mount] | None) -> ConnectedSandbox:
        starting = self._launcher.start(record.image, record.limits, record.id, record.env, mounts=mounts)
        async with starting as connected:
            arguments = record.kernel_arguments(record.id)
            try:
                await connected.supervisor.call(
                    "start_kernel", arguments, EmptyReply, extra_s=self._settings.start_timeout_s
                )
            except Refused as refusal:
                if record.image.needs_own_python and not record.is_one_shot:
                    # Its Python may be unfit for a kernel. Commands still work, and a cell will say why.
                    return connected
                message = f"The kernel could not start. {refusal.message}"
                raise Unavailable("kernel_start_failed", message) from None
        return connected

    def _add_default_pools(self) -> None:
        with suppress(SetupError):
            if image := self._backend.find_image(self._settings.default_image):
                profiles = self._profiles.pooled()
                if self._expects_volumes:
                    profiles.append(Profile(profiles[0].limits, has_volumes=True))
                for profile in profiles:
                    self._pool(image, profile)

    def start(self) -> asyncio.Task[None]:
        """Start the loop that refills the pools. To stop, cancel it and call `close`."""
        self._add_default_pools()
        return self._background.repeat(
            "pool", self._refill, every_s=_CHECK_EVERY_S, or_when=self._changed, delay_s=_REFILL_DELAY_S
        )

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close()
        self._background.spawn(self._backend.drop_spare())

    async def _refill(self) -> None:
        """Drop the members that are too many, and add one. Pools use only memory that no session needs."""
        self._changed.clear()
        if self._volumes.has_any and not self._expects_volumes:
            self._expects_volumes = True
            self._add_default_pools()
        self._drop_unused()
        pools = list(self._pools.values())
        for pool in pools:
            pool.drop_broken()
            pool.shrink_to(pool.size.target)
            if self._settings.use_templates:
                pool.template.build_if_missing(self._background, self._building, self._changed)
        while self._free_bytes() < 0 and any(pool.members for pool in pools):
            max(pools, key=lambda pool: len(pool.members)).members.pop().discard()
        if any(pool.is_refilling for pool in pools):
            return
        if wanting := [pool for pool in pools if pool.wants_member and self._has_room_in(pool)]:
            emptiest = min(wanting, key=lambda pool: len(pool.members))
            emptiest.add().preparation.add_done_callback(lambda _: self._changed.set())
        elif self._settings.keep_spare_runsc:
            await self._keep_spare_runsc()

    def _free_bytes(self) -> int:
        """Return the memory that neither sessions, templates nor pools take."""
        in_pools = sum(member.memory_bytes() for pool in self._pools.values() for member in pool.members)
        return self._admission.spare_bytes() - self._checkpoints.staged_bytes() - in_pools

    def _has_room_in(self, pool: Pool) -> bool:
        """Return whether the host has memory for one more member. Past its minimum, a pool needs plenty."""
        is_extra = len(pool.members) >= pool.size.minimum
        reserve = self._admission.total_memory_mb * MIB * _FREE_SHARE_TO_GROW if is_extra else 0
        return self._free_bytes() >= 2 * SMALL_SESSION + reserve

    async def _keep_spare_runsc(self) -> None:
        """Have a runsc waiting for the next restore of the default image with the default limits."""
        default = self._settings.default_image, False, self._profiles.pooled()[0]
        for template in [pool.template for pool in self._pools.values() if pool.template.is_ready]:
            if (template.image.qualified_name, template.image.has_root, template.profile) == default:
                # A session's own start will meet the same fault, and report it.
                with suppress(SandboxError):
                    await self._backend.keep_spare(template.image, template.profile.limits)

    def _drop_unused(self) -> None:
        """Close the pools that are kept on demand, but for a few that were used lately."""
        on_demand = [(key, pool) for key, pool in self._pools.items() if pool.is_on_demand]
        on_demand.sort(key=lambda item: item[1].used_at, reverse=True)
        for rank, (key, pool) in enumerate(on_demand):
            if rank >= MAX_ON_DEMAND_TEMPLATES or time.monotonic() - pool.used_at > ON_DEMAND_TEMPLATE_IDLE_S:
                self._pools.pop(key).close()
                self._checkpoints.may_hold_garbage.set()

    def drop_outdated(self) -> None:
        """Close the pools of images that have been rebuilt."""
        for key, pool in list(self._pools.items()):
            if not self._is_current(pool.template.image):
                self._pools.pop(key).close()
        self._add_default_pools()

    def template_prefixes(self) -> list[str]:
        """List the blob prefixes of the templates of the server's own images, with a pool or not yet.

        Any other template lasts only as long as its pool pins it, or a saved session needs it.
        """
        names = (name for name in self._backend.image_names() if "/" not in name)
        images = filter(None, map(self._backend.find_image, names))
        return [
            blob_prefix(self._settings, self._backend, self._checkpoints, image, profile)
            for image in images
            for profile in self._profiles.all(with_volumes=self._volumes.has_any)
            if self._settings.use_templates
        ]

    def pool_status(self, principal: Principal) -> list[models.Stock]:
        """Describe the pools, but for those of other projects' images."""
        return [
            models.Stock(
                image=pool.template.image.name,
                limits=pool.template.profile.limits,
                for_volumes=pool.template.profile.has_volumes,
                has_template=pool.template.is_ready,
                ready=sum(member.ready is not None and not member.is_broken for member in pool.members),
                target=pool.size.target,
            )
            for pool in self._pools.values()
            if (owner := pool.template.image.project_id) is None or principal.can_access(owner)
        ]
