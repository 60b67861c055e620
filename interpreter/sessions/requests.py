"""Checks what a request asks for against what the operator allows."""

from interpreter.errors import Invalid
from interpreter.models import Limits, LimitsRequest
from interpreter.settings import Settings


def refuse_reserved(**fields: object) -> None:
    for name, value in fields.items():
        if value:
            raise Invalid(
                "not_supported", f"This release does not support {name}. Nothing was run; leave it out."
            )


def _check_maximum(field: str, value: float, setting: str, settings: Settings) -> None:
    if (maximum := getattr(settings, setting)) is not None and value > maximum:
        raise Invalid(
            "limit_exceeded",
            f"{field} is {value}, above this server's {setting} of {maximum:g}. Ask for less.",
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
