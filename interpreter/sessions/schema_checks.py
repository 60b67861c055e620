"""JSON Schema's checks of a function's schema and of a call's arguments. Blocking: call them in a thread.

Tenants write both, so no check may fetch a URL, backtrack in a pattern, or run on for long.
"""

import functools
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import re2
from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from interpreter.common import limits
from interpreter.errors import Invalid
from interpreter.models import FunctionDeclaration

_Keyword = Callable[[Any, Any, Any, Any], Iterable[ValidationError] | None]
_MAX_MESSAGE_CHARS = 300
_deadline: ContextVar[float] = ContextVar("deadline")


def _objects(value: Any, depth: int = 0) -> Iterator[dict[str, Any]]:
    """Yield each object in a JSON value. Raise `ValueError` if it is nested too deeply or not finite."""
    if depth > limits.MAX_FUNCTION_JSON_DEPTH:
        raise ValueError(f"it is nested more than {limits.MAX_FUNCTION_JSON_DEPTH} levels deep")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("it holds a number that is not finite")
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _objects(item, depth + 1)


def _require_time() -> None:
    if time.thread_time() > _deadline.get():
        raise TimeoutError


@functools.lru_cache(64)
def _compile(pattern: str) -> Any:
    """Compile a pattern, or return None if RE2 lacks a part of it, such as a lookahead."""
    options = re2.Options()
    options.log_errors, options.max_mem = False, limits.MIB
    try:
        return re2.compile(pattern, options)
    except re2.error:
        return None


def _matches(pattern: str, text: str) -> bool:
    _require_time()
    return (compiled := _compile(pattern)) is None or compiled.search(text) is not None


def _pattern(_: Any, pattern: str, value: Any, __: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Any, value: Any, _: Any) -> Iterator[ValidationError]:
    for name in value if isinstance(value, dict) else ():
        for pattern, schema in patterns.items():
            if _matches(pattern, name):
                yield from validator.descend(value[name], schema, path=name)


def _additional_properties(validator: Any, extra: Any, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, dict):
        patterns = schema.get("patternProperties", ())
        rest = {name: item for name, item in value.items() if not any(_matches(p, name) for p in patterns)}
        check = Draft202012Validator.VALIDATORS["additionalProperties"]
        yield from check(validator, extra, rest, {"properties": schema.get("properties", {})})


def _unique_items(_: Any, is_wanted: bool, value: Any, __: Any) -> Iterator[ValidationError]:
    """Check in linear time. The library compares each pair of objects."""
    if (
        is_wanted
        and isinstance(value, list)
        and len({json.dumps(item, sort_keys=True) for item in value}) < len(value)
    ):
        yield ValidationError("its items are not unique")


def _timed(check: _Keyword) -> _Keyword:
    def timed(validator: Any, keyword: Any, value: Any, schema: Any) -> Iterable[ValidationError] | None:
        _require_time()
        return check(validator, keyword, value, schema)

    return timed


@functools.cache
def _bounded(draft: Any) -> Any:
    """Return a draft's validator class, with our keywords and a check of the time before each."""
    keywords = draft.VALIDATORS | {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "uniqueItems": _unique_items,
    }
    timed = {name: _timed(check) for name, check in keywords.items()}
    return validators.extend(draft, timed)  # type: ignore[no-untyped-call]


@functools.lru_cache(limits.MAX_FUNCTIONS)
def _validator(schema_json: str) -> Any:
    """Return a schema's validator. Raise `ValueError` if the schema cannot be used."""
    if len(schema_json) > limits.MAX_FUNCTION_SCHEMA_BYTES:
        raise ValueError(f"it takes more than {limits.MAX_FUNCTION_SCHEMA_BYTES:,} bytes")
    schema = json.loads(schema_json)
    draft = validators.validator_for({"$schema": str(schema.get("$schema"))}, default=Draft202012Validator)
    objects = list(_objects(schema))
    if {"patternProperties", "unevaluatedProperties"} <= {name for each in objects for name in each}:
        raise ValueError("it has both patternProperties and unevaluatedProperties")
    for each in objects:
        for reference in (each.get(name) for name in ("$ref", "$dynamicRef", "$recursiveRef")):
            if isinstance(reference, str) and not reference.startswith("#"):
                raise ValueError(f"it refers to {reference[:100]!r}, outside itself")
        # With this, the library would go back to its own validator.
        if isinstance(each.get("$schema"), str):
            del each["$schema"]
    if error := next(draft(draft.META_SCHEMA).iter_errors(schema), None):
        raise ValueError(_describe(error))
    if schema.get("type", "object") != "object":
        raise ValueError("its type must be 'object', as arguments have names")
    return _bounded(draft)(schema, registry=Registry())


def _describe(error: ValidationError) -> str:
    message = error.message
    if len(message) > _MAX_MESSAGE_CHARS:
        message = f"{message[: _MAX_MESSAGE_CHARS // 2]} ... {message[-_MAX_MESSAGE_CHARS // 2 :]}"
    place = ".".join(map(str, error.absolute_path))[:_MAX_MESSAGE_CHARS]
    return f"at {place}, {message}" if place else message


def require_usable(functions: Sequence[FunctionDeclaration]) -> None:
    for function in functions:
        try:
            _validator(json.dumps(function.input_schema or {}))
        except ValueError as error:
            message = f"The input_schema of the function {function.name} cannot be used: {error}."
            raise Invalid("invalid_schema", message) from None


def problem_with(arguments: dict[str, Any], function: FunctionDeclaration) -> str | None:
    _deadline.set(time.thread_time() + limits.ARGUMENT_CHECK_S)
    try:
        for _ in _objects(arguments):
            pass
        error = best_match(_validator(json.dumps(function.input_schema or {})).iter_errors(arguments))
    except TimeoutError:
        return f"its arguments could not be checked in {limits.ARGUMENT_CHECK_S} s. Send less at a time."
    except Exception as fault:
        # A reference that leads nowhere or in a circle shows only now.
        return f"its arguments could not be checked: {str(fault)[:_MAX_MESSAGE_CHARS]}."
    return error and f"its arguments do not fit its schema: {_describe(error)}."
