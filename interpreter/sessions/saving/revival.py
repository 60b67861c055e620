"""Makes a sandbox from what was copied or saved of another: with its memory, or else with its files."""

import logging
from contextlib import ExitStack, aclosing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from interpreter.sandbox.contract import CannotRestore, Checkpoint
from interpreter.sandbox.supervisor import LinkLost, Rebinding, Refused
from interpreter.sessions import notes
from interpreter.sessions.attachment import Attachment, Copy
from interpreter.sessions.facilities import Facilities
from interpreter.sessions.record import Imprint, Saved, SessionRecord
from interpreter.sessions.saving.vault import Vault
from interpreter.sessions.stock.templates import KERNELSPEC
from interpreter.store.sealing import Damaged

logger = logging.getLogger(__name__)
MAX_TIMEOUTS = 3


@dataclass(frozen=True)
class Heritage:
    source: Copy | Saved
    kernels: dict[str, str] = field(default_factory=dict)
    """New ids by old."""
    env: dict[str, str] = field(default_factory=dict)
    """Beyond the original's."""
    reseed: bool = False

    def hold(self, held: ExitStack, vault: Vault) -> None:
        source = self.source
        if isinstance(source, Copy):
            held.enter_context(source.share())
        held.enter_context(
            vault.pinned(*(source.blobs if isinstance(source, Saved) else [source.imprint.template]))
        )


class Arrival(NamedTuple):
    attachment: Attachment
    journal_position: int | None = None
    """None for its end."""
    loss: str | None = None


async def revive(
    facilities: Facilities, record: SessionRecord, heritage: Heritage, timeouts: int = 0
) -> Arrival:
    """An exception means that a later attempt may succeed. `timeouts` is how many earlier ones ran out."""
    source = heritage.source
    if isinstance(source, Copy):
        return await _restore(facilities, record, heritage, source.checkpoint, source.imprint)
    if not (source.memory and source.origin and source.imprint):
        return await _from_saved_files(facilities, record, source, notes.FILES_ONLY)
    try:
        if timeouts >= MAX_TIMEOUTS:
            raise CannotRestore(f"it did not answer in {MAX_TIMEOUTS} attempts")
        async with facilities.admission.saves:
            checkpoint = await facilities.vault.load_memory(
                source.memory, source.origin, source.imprint.template
            )
        with Copy(checkpoint, source.imprint, facilities.background):
            restore = partial(_restore, facilities, record, heritage, checkpoint, source.imprint)
            # Variables are too dear to give up on one death, which the host may have caused.
            with suppress(LinkLost):
                return await restore()
            return await restore()
    except (Damaged, CannotRestore, LinkLost) as error:
        logger.warning("memory could not be restored", extra={"session": record.id, "why": str(error)})
        why = (
            "gVisor refused it, as it does on a CPU with fewer features"
            if isinstance(error, LinkLost)
            else str(error)
        )
    return await _from_saved_files(facilities, record, source, notes.memory_not_restored(why))


async def _restore(
    facilities: Facilities,
    record: SessionRecord,
    heritage: Heritage,
    checkpoint: Checkpoint,
    imprint: Imprint,
) -> Arrival:
    async with (
        facilities.admission.turn_to_start(),
        facilities.launcher.restore(checkpoint, imprint, record.limits) as attachment,
    ):
        # A session that wakes goes on as itself, and may be in the middle of a cell.
        if isinstance(heritage.source, Copy) or imprint.session != record.id:
            changes = {"kernels": heritage.kernels, "env": heritage.env, "reseed": heritage.reseed}
            await attachment.rebind(Rebinding.model_validate({"session": record.id, **changes}))
    return Arrival(attachment, imprint.journal_position)


async def _from_saved_files(
    facilities: Facilities, record: SessionRecord, saved: Saved, cause: str
) -> Arrival:
    _find_an_image(facilities, record)
    with facilities.launcher.on_trial(await facilities.supply.obtain(record)) as attachment:
        try:
            async with aclosing(facilities.vault.read_files(saved.files)) as chunks:
                await attachment.supervisor.unpack_workspace(chunks)
        except (Damaged, Refused) as error:
            return Arrival(attachment, loss=notes.nothing_restored(cause, str(error)))
    return Arrival(attachment, loss=notes.only_files_restored(cause, saved.files_left_out))


def _find_an_image(facilities: Facilities, record: SessionRecord) -> None:
    backend = facilities.backend
    if not backend.has_image(record.image):
        successor = backend.find_image(record.image.name) or backend.find_image(
            facilities.settings.default_image
        )
        record.image = successor or record.image
        known = record.image.kernelspecs
        record.kernels = {key: spec if spec in known else KERNELSPEC for key, spec in record.kernels.items()}
