"""Where an empty sandbox comes from: the pool, else a template, else a cold start."""

import asyncio
import re
from contextlib import suppress

from interpreter import models
from interpreter.common.tasks import Background, first_of
from interpreter.errors import SetupError, Unavailable
from interpreter.models import Limits, LimitsRequest
from interpreter.sandbox.contract import Backend, Image
from interpreter.sandbox.supervisor import Done, Rebinding, Refused
from interpreter.sessions.attachment import FAULTS, Attachment, Launcher
from interpreter.sessions.record import SessionRecord
from interpreter.sessions.requests import resolve_limits
from interpreter.sessions.saving.vault import Vault
from interpreter.sessions.stock.admission import SMALL_SESSION, Admission
from interpreter.sessions.stock.pool import Pool
from interpreter.sessions.stock.templates import KERNELSPEC, NOBODY, TEMPLATE_FAULTS, Template, blob_prefix
from interpreter.settings import Settings

# Python, its C libraries or the preloaded ones read these once, at start. A warm kernel would ignore them.
_READ_AT_START = re.compile(
    r"(PYTHON|IPYTHON|JUPYTER_|LD_|LC_|MALLOC_|GLIBC_|XDG_|OMP_|OPENBLAS_|MKL_|NUMEXPR_|NPY_|NUMPY_|"
    r"PANDAS_|ARROW_|MPL|MATPLOTLIB).*|LANG|TZ|TMPDIR|HOME"
)
_LOOK_EVERY_S = 1
# The server's own part of a start would otherwise land on the first cell of the session that caused it.
_REFILL_DELAY_S = 0.1


class Supply:
    def __init__(
        self,
        settings: Settings,
        backend: Backend,
        vault: Vault,
        launcher: Launcher,
        admission: Admission,
        background: Background,
    ) -> None:
        self._settings, self._backend, self._vault = settings, backend, vault
        self._launcher, self._admission, self._background = launcher, admission, background
        profiles = (resolve_limits(asked, settings) for asked in (LimitsRequest(), *settings.limits_profiles))
        self._profiles = {limits.sandbox_shape: limits for limits in profiles}
        self._pools: dict[tuple[str, object], Pool] = {}
        self._building = asyncio.Lock()
        self._changed = asyncio.Event()

    def _pool(self, image: Image, limits: Limits) -> Pool | None:
        """The default image's are made at start, and another's when it is first used."""
        key = (image.digest, limits.sandbox_shape)
        if key not in self._pools and limits.sandbox_shape in self._profiles and self._is_current(image):
            parts = (self._settings, self._backend, self._vault, self._launcher, self._background)
            self._pools[key] = Pool(
                Template(image, limits, *parts), self._settings, self._launcher, self._background
            )
            self._changed.set()
        return self._pools.get(key)

    def _is_current(self, image: Image) -> bool:
        with suppress(SetupError):
            return self._backend.find_image(image.name) == image
        return False

    async def obtain(self, record: SessionRecord) -> Attachment:
        """With the session's identity and its first kernel ready, and with its journal not yet opened."""
        is_usual = record.kernels[record.id] == KERNELSPEC and not any(
            map(_READ_AT_START.fullmatch, record.env)
        )
        pool = self._pool(record.image, record.limits) if is_usual else None
        if pool and (attachment := await self._from_pool(pool, record)):
            return attachment
        async with self._admission.turn_to_start():
            if pool and pool.template.is_ready:
                with suppress(*TEMPLATE_FAULTS):
                    return await pool.template.restored(record.id, record.env)
            return await self._cold(record)

    async def _from_pool(self, pool: Pool, record: SessionRecord) -> Attachment | None:
        rebinding = Rebinding(session=record.id, kernels={NOBODY: record.id}, env=record.env, renew=False)
        # Each one that fails is replaced, so waiting for the pool to run out could take for ever.
        attempts = len(pool.members)
        while pool.members and attempts:
            attempts -= 1
            self._changed.set()
            if attachment := await pool.members.popleft().take():
                with suppress(*FAULTS), self._launcher.on_trial(attachment):
                    await attachment.rebind(rebinding)
                    return attachment
        return None

    async def _cold(self, record: SessionRecord) -> Attachment:
        async with self._launcher.start(record.image, record.limits, record.id, record.env) as attachment:
            arguments = record.kernel_arguments(record.id)
            try:
                await attachment.supervisor.call(
                    "start_kernel", arguments, Done, extra_s=self._settings.start_timeout_s
                )
            except Refused as refusal:
                message = f"The kernel could not start. {refusal.message}"
                raise Unavailable("kernel_start_failed", message) from None
        return attachment

    def stock_default_image(self) -> None:
        with suppress(SetupError):
            if image := self._backend.find_image(self._settings.default_image):
                for limits in self._profiles.values():
                    self._pool(image, limits)

    async def keep_stocked(self) -> None:
        try:
            while True:
                self._changed.clear()
                self._restock()
                await first_of(self._changed, within_s=_LOOK_EVERY_S)
                await asyncio.sleep(_REFILL_DELAY_S)
        finally:
            while self._pools:
                self._pools.popitem()[1].close()

    def _restock(self) -> None:
        """One sandbox at a time, and only in memory that sessions do not need."""
        pools = list(self._pools.values())
        for pool in pools:
            pool.weed()
            if self._settings.use_templates:
                pool.template.build_if_missing(self._building, self._changed)
        held = self._vault.staged_bytes() + sum(m.memory_bytes() for pool in pools for m in pool.members)
        spare = self._admission.spare_bytes() - held
        pools.sort(key=lambda pool: len(pool.members))
        wanting = [pool for pool in pools if pool.wants_member]
        if spare < 0 and pools and pools[-1].members:
            pools[-1].members.pop().dismiss()
        elif wanting and spare >= 2 * SMALL_SESSION and not any(pool.is_refilling for pool in pools):
            wanting[0].add().preparation.add_done_callback(lambda _: self._changed.set())

    def drop_outdated(self) -> None:
        """Those of images that have been rebuilt."""
        for key, pool in list(self._pools.items()):
            if not self._is_current(pool.template.image):
                self._pools.pop(key).close()
        self.stock_default_image()

    def wanted_prefixes(self) -> list[str]:
        """Of the templates that a new session could use, whether or not one has since the server started."""
        images = filter(None, map(self._backend.find_image, self._backend.image_names()))
        return [
            blob_prefix(self._settings, self._backend, self._vault, image, limits)
            for image in images
            for limits in self._profiles.values()
            if self._settings.use_templates
        ]

    def stock(self) -> list[models.Stock]:
        return [
            models.Stock(
                image=pool.template.image.name,
                limits=pool.template.limits,
                has_template=pool.template.is_ready,
                ready=sum(member.ready is not None and not member.is_spoilt for member in pool.members),
            )
            for pool in self._pools.values()
        ]
