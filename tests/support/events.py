"""Holds events to their models."""

from interpreter.models.events import KnownEvent


def assert_fits_its_model(document):
    """Check an event's JSON text. A field that its model lacks is a fault, as typed clients cannot see it."""
    KnownEvent.model_validate_json(document, strict=True, extra="forbid")
