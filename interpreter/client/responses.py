"""Parsing of a server's responses into results, typed errors and events."""

from collections.abc import AsyncIterator
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from interpreter.errors import Invalid, NoConnection, RequestError
from interpreter.models import FROM_ANY_RELEASE

Model = TypeVar("Model", bound=BaseModel)
_PROXY_FAILURES = (502, 503, 504)
_ERRORS_BY_STATUS = {
    error_class.status: error_class
    for error_class in RequestError.__subclasses__()
    if error_class.__module__ == Invalid.__module__
}


def parse(model: type[Model], data: bytes) -> Model:
    """Parse JSON as `model`, accepting a later release's enum values, or raise `RequestError`."""
    try:
        return model.model_validate_json(data, context=FROM_ANY_RELEASE)
    except ValidationError:
        raise _unexpected_response(200) from None


def _unexpected_response(status: int) -> RequestError:
    message = f"HTTP {status}, and not from Cellblock. Check CELLBLOCK_URL."
    if status in _PROXY_FAILURES:
        return NoConnection(
            "no_connection", f"A proxy answered HTTP {status} for the server.", retry_after_s=0
        )
    error = RequestError("unexpected_reply", message)
    error.status = status
    return error


def error_from_response(body: bytes, status: int, retry_after: str) -> RequestError:
    """Return the typed error that an error response stands for."""
    try:
        document = from_json(body)
        # Jupyter's routes have a format of their own.
        detail = document.get("error") or {"code": document["reason"], "message": document["message"]}
        # MCP has a number for a code, and ours in `data`.
        code, message = str(detail.get("data", detail)["code"]), str(detail["message"])
    except (ValueError, KeyError, TypeError, AttributeError):
        return _unexpected_response(status)
    error_class = _ERRORS_BY_STATUS.get(status, RequestError)
    error = error_class(code, message, retry_after_s=int(retry_after) if retry_after.isdecimal() else None)
    error.status = status
    return error


async def parse_sse(chunks: AsyncIterator[bytes]) -> AsyncIterator[dict[bytes, bytes]]:
    """Yield the fields of each server-sent event that has data, in the format that this server writes."""
    pending = bytearray()
    async for chunk in chunks:
        searched = max(0, len(pending) - 1)
        pending += chunk
        if (end := pending.rfind(b"\n\n", searched)) >= 0:
            for event in bytes(pending[:end]).split(b"\n\n"):
                fields = dict(line.partition(b": ")[::2] for line in event.split(b"\n"))
                if b"data" in fields:
                    yield fields
            del pending[: end + 2]
