"""What the directory is told of a session."""

import math
from typing import Any

from interpreter.cluster import assets
from interpreter.cluster.bundles import Bundle
from interpreter.sandbox.contract import Image
from interpreter.sessions.garbage_collection import KEEP_DELETED_S
from interpreter.sessions.state.notices import PendingNotices
from interpreter.sessions.state.record import SessionRecord, blob_sizes
from interpreter.sessions.state.saved import SavedState
from interpreter.settings import Settings
from interpreter.store.cluster.directory import hashed
from interpreter.store.rows import Alias


def aliases(record: SessionRecord) -> frozenset[Alias]:
    """Return all that finds a session from another node, besides its id."""
    if record.state == "closed":
        return frozenset()
    return record.aliases | {Alias("approval", approval_id) for approval_id in record.pending_approvals}


def outline(record: SessionRecord) -> object:
    """Return the parts of a record that other nodes must know of as soon as they change."""
    ends_at = record.e2b_timeout and record.e2b_timeout.ends_at
    return aliases(record), record.close_reason, ends_at, record.limits, record.metadata, record.readers


def fields(record: SessionRecord, last_seq: int, settings: Settings) -> dict[str, Any]:
    """Return the columns that follow from a record. Nothing of an ephemeral session's user is among them."""
    name, summary = record.lookup_name, record.summary()._asdict()
    stored = record
    if record.is_ephemeral:
        blank: dict[str, Any] = {
            "metadata": {},
            "jupyter_sessions": {},
            "kernel_folders": {},
            "background_output": {},
        }
        stored = record.model_copy(
            update=blank
            | {
                "name": None,
                "sealed_env": None,
                "held_output": [],
                "pending_notices": PendingNotices(),
                "last_loss": None,
            }
        )
    if record.closed_at:
        kept_s = min(
            settings.log_retention_s, settings.ephemeral_idle_timeout_s if record.is_ephemeral else math.inf
        )
        summary["ends_at"] = record.closed_at.timestamp() + (
            KEEP_DELETED_S if record.close_reason == "deleted" else kept_s
        )
    has_approvals = bool(record.pending_approvals) and record.state != "closed"
    return {
        **stored.to_row(last_seq)._asdict(),
        **summary,
        "name": name and hashed(name),
        "has_approvals": has_approvals,
    }


def blobs_of_save(image: Image, saved: SavedState | None) -> dict[str, int]:
    """Return all that a restore needs, with the bytes that each counts for in a project's quota."""
    return {asset.blob: 0 for asset in assets.needed_by(image, saved)} | blob_sizes(saved)


def blobs_of_bundle(record: SessionRecord, bundle: Bundle) -> dict[str, int]:
    history = {segment.blob: 0 for segment in bundle.history}
    return history if record.state == "closed" else history | blobs_of_save(record.image, bundle.saved)
