"""Checks what a request asks for against what the operator allows, and against an earlier request."""

import hashlib
from typing import Any

from pydantic import BaseModel

from interpreter.common.limits import MAX_IDEMPOTENCY_KEY_CHARS
from interpreter.errors import Invalid
from interpreter.models import Limits, LimitsRequest, SandboxRequest
from interpreter.sandbox.contract import Image
from interpreter.settings import Settings


def first_difference(request: SandboxRequest, image: Image, limits: Limits, is_ephemeral: bool) -> str | None:
    """Between what a request names and what there is, in words."""
    asked = {"image": request.image, "ephemeral": request.ephemeral or None, **dict(request.limits)}
    actual = {"image": image.name, "ephemeral": is_ephemeral, **dict(limits)}
    differing = (field for field, value in asked.items() if value is not None and value != actual[field])
    return next((f"{field} {actual[field]!r}, not {asked[field]!r}" for field in differing), None)


def _check_maximum(field: str, value: float, setting: str, settings: Settings) -> None:
    if (maximum := getattr(settings, setting)) is not None and value > maximum:
        raise Invalid(
            "limit_exceeded",
            f"{field} is {value}, above this server's {setting} of {maximum:g}. Ask for less.",
        )


def check_idempotency_key(key: str) -> None:
    if not 0 < len(key) <= MAX_IDEMPOTENCY_KEY_CHARS:
        raise Invalid(
            "invalid_request", f"An Idempotency-Key has 1 to {MAX_IDEMPOTENCY_KEY_CHARS} characters."
        )


def resolve_limits(asked: LimitsRequest, settings: Settings) -> Limits:
    chosen = asked.model_dump(exclude_none=True)
    for name, value in chosen.items():
        _check_maximum(f"limits.{name}", value, f"max_{name}", settings)
    return Limits(**{name: getattr(settings, f"default_{name}") for name in Limits.model_fields} | chosen)


def timeout_for(asked: float | None, limits: Limits, settings: Settings) -> float:
    if asked is None:
        return limits.execution_timeout_s
    _check_maximum("timeout_s", asked, "max_execution_timeout_s", settings)
    return asked


def fingerprint(request: BaseModel) -> str:
    """Whether a retry waits is no part of what it asks to run."""
    asked = request.model_dump(mode="json", exclude={"wait"}, exclude_defaults=True)
    return hashlib.sha256(repr((type(request).__name__, _in_order(asked))).encode()).hexdigest()


def _in_order(value: Any) -> Any:
    return sorted((key, _in_order(item)) for key, item in value.items()) if isinstance(value, dict) else value
