"""Works out what a session has lost, and what it goes on from."""

from typing import Literal, NamedTuple

from interpreter import models
from interpreter.common.clock import now
from interpreter.sessions import notes
from interpreter.sessions.state.notices import LossNotice
from interpreter.sessions.state.record import SessionRecord
from interpreter.sessions.state.saved import SavedState


class Loss(NamedTuple):
    """A loss as the session shows it, and as its next results tell it."""

    view: models.Loss
    notice: LossNotice


def _loss(
    cause: str,
    saved: SavedState | None,
    restored: Literal["memory", "files", "nothing"],
    note: str,
    *,
    files_lost: bool,
) -> Loss:
    restored_from = saved.saved_at if saved else None
    return Loss(
        models.Loss(time=now(), cause=cause, restored_from=restored_from, restored=restored, note=note),
        LossNotice(note=note, state_lost=restored != "memory" or files_lost, files_lost=files_lost),
    )


def _with_files(saved: SavedState, *, has_changed: bool) -> str:
    left_out = saved.files_left_out
    return notes.goes_on_with_files(saved.saved_at or now(), now(), left_out, has_changed=has_changed)


def sandbox_lost(record: SessionRecord, why: str) -> Loss:
    """Describe the loss of a session's sandbox, after which it goes on from its last save."""
    saved, has_changed = record.saved, record.unsaved_since is not None
    if saved is None:
        return _loss(why, None, "nothing", notes.sandbox_lost(why), files_lost=True)
    if saved.memory:
        consequence = notes.goes_on_with_memory(saved.saved_at or now(), now(), has_changed=has_changed)
        return _loss(why, saved, "memory", notes.sandbox_lost(why, consequence), files_lost=has_changed)
    note = notes.sandbox_lost(why, _with_files(saved, has_changed=has_changed))
    return _loss(why, saved, "files", note, files_lost=has_changed or saved.files_left_out > 0)


def memory_lost(saved: SavedState, cause: str) -> Loss:
    """Describe a restore that brought back only the files. `cause` is a sentence that says why."""
    note = f"{cause} {_with_files(saved, has_changed=False)}"
    return _loss(cause, saved, "files", note, files_lost=saved.files_left_out > 0)


def save_lost(cause: str, why_not_files: str) -> Loss:
    """Describe a restore that could not even bring back all the files."""
    return _loss(cause, None, "nothing", notes.nothing_restored(cause, why_not_files), files_lost=True)


def rebuilt(left_out: int) -> Loss:
    """Describe the change to a new sandbox, which a client has asked for, with the workspace as it was."""
    note = notes.rebuilt(left_out)
    view = models.Loss(
        time=now(), cause="its limits were changed", restored_from=now(), restored="files", note=note
    )
    return Loss(view, LossNotice(note=note, state_lost=True, files_lost=left_out > 0))
