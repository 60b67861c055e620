"""The base classes and field types that all of the API's models are built from."""

import re
from collections.abc import Callable
from typing import Annotated, ClassVar, Generic, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WrapValidator,
)

from interpreter.common import limits

_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)


def looks_like_id(text: str) -> bool:
    return _UUID.fullmatch(text) is not None


def _check_name(name: str) -> str:
    if looks_like_id(name):
        raise ValueError("a name cannot look like a UUID; add a prefix such as 'chat-'")
    return name


def _check_label(name: str) -> str:
    if not name.isprintable() or "/" in name or name in (".", ".."):
        raise ValueError("a name cannot be '.' or '..', or hold '/' or control characters")
    return name


def _check_no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("cannot hold a NUL character")
    return text


def _allow_new_value(value: object, check: Callable[[object], object], info: ValidationInfo) -> object:
    return value if info.context is FROM_ANY_RELEASE and isinstance(value, str) else check(value)


FROM_ANY_RELEASE = object()
"""The SDK's validation context. It accepts unknown enum values, which a later server may send."""
OPEN_ENUM = WrapValidator(_allow_new_value)
"""The mark of an enum field that later releases may add values to."""
NO_NUL = AfterValidator(_check_no_nul)
ANY_CASE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Label = Annotated[str, Field(min_length=1, max_length=128), AfterValidator(_check_label)]
SessionName = Annotated[Label, AfterValidator(_check_name)]
Identifier = Annotated[str, Field(min_length=1, max_length=128)]
SandboxPath = Annotated[str, Field(max_length=limits.MAX_PATH_CHARS), NO_NUL]
Seconds = Annotated[float, Field(gt=0, le=10**9)]
Environment = Annotated[
    dict[
        Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=256)],
        Annotated[str, Field(max_length=limits.MAX_ENV_VALUE_CHARS), NO_NUL],
    ],
    Field(max_length=limits.MAX_ENV_ENTRIES),
]
Metadata = Annotated[
    dict[Identifier, Annotated[str, Field(max_length=limits.MAX_METADATA_CHARS)] | int | float | bool | None],
    Field(max_length=limits.MAX_METADATA_ENTRIES),
]


class Request(BaseModel):
    """The base of request bodies. An unknown or mistyped field is an error, never a guess."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True)
    max_json_bytes: ClassVar[int] = limits.MAX_JSON_BYTES


class Result(BaseModel):
    """The base of response bodies."""

    model_config = ConfigDict(use_attribute_docstrings=True, json_schema_serialization_defaults_required=True)


Item = TypeVar("Item")


class Page(Result, Generic[Item]):
    """One page of a listing."""

    items: list[Item]
    next: str | None = None
    """The cursor to pass as `after` for the next page. None on the last page."""
