"""Short descriptions of Python values, made without running user code such as an unknown `__repr__`."""

import reprlib
import sys
from itertools import islice
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

_SCALARS = (type(None), bool, float, complex, range)
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", frozenset: "{}", dict: "{}"}
_PLAIN_CLASSES = {"datetime": ("date", "datetime", "time", "timedelta"), "decimal": ("Decimal",)}
_SHAPED_CLASSES = {"numpy": ("ndarray",), "pandas": ("DataFrame", "Series")}
_SHOWN_ITEMS = 6
_SHOWN_CHARS = 80


def type_name(kind: type) -> str:
    """Return a class's name without running its metaclass's code."""
    # Through `type` itself, since a metaclass can override attribute access.
    return str(type.__dict__["__name__"].__get__(kind))


def _is_one_of(kind: type, classes: dict[str, tuple[str, ...]]) -> bool:
    return any(
        kind is getattr(sys.modules.get(module), name, None)
        for module, names in classes.items()
        for name in names
    )


def _is_numpy_number(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return any(type(value) is kind for kind in getattr(numpy, "sctypeDict", {}).values()) and (
        value.dtype.kind in "biufc"  # type: ignore[attr-defined]
    )


def preview(value: Any, depth: int = 2) -> str:
    """Return a short description of a value, showing containers `depth` levels deep."""
    kind = type(value)
    if kind is int:
        return reprlib.repr(value) if value.bit_length() < 4096 else f"<int of {value.bit_length()} bits>"
    if kind is str or kind is bytes:
        return repr(value[:_SHOWN_CHARS]) + ("..." if len(value) > _SHOWN_CHARS else "")
    if any(kind is scalar for scalar in _SCALARS) or _is_numpy_number(value):
        return str(value)
    if _is_one_of(kind, _PLAIN_CLASSES) and getattr(value, "tzinfo", None) is None:
        return str(value)
    if any(kind is container for container in _BRACKETS):
        return _preview_container(value, depth)
    if _is_one_of(kind, _SHAPED_CLASSES):
        return f"<{type_name(kind)} of shape {value.shape}>"
    if kind is FunctionType or kind is BuiltinFunctionType or kind is ModuleType:
        return f"<{type_name(kind)} {value.__name__}>"
    return f"<class {type_name(value)}>" if issubclass(kind, type) else f"<{type_name(kind)}>"


def _preview_container(value: Any, depth: int) -> str:
    opening, closing = _BRACKETS[type(value)][0], _BRACKETS[type(value)][1]
    is_dict = type(value) is dict
    # Copied in one step, as a running cell may be changing it.
    first = list(islice(value.items() if is_dict else value, _SHOWN_ITEMS if depth else 0))
    if is_dict:
        shown = [f"{preview(key, 0)}: {preview(item, depth - 1)}" for key, item in first]
    else:
        shown = [preview(item, depth - 1) for item in first]
    if len(value) > len(first):
        shown.append(f"... {len(value)} items")
    return opening + ", ".join(shown) + closing
