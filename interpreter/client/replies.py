"""Turns what a server sent into results, typed errors and events."""

from collections.abc import AsyncIterator
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from interpreter.errors import Invalid, NoConnection, RequestError
from interpreter.models import FROM_ANY_RELEASE

Model = TypeVar("Model", bound=BaseModel)
_PROXY_FAILURES = (502, 503, 504)
_BY_STATUS = {
    kind.status: kind for kind in RequestError.__subclasses__() if kind.__module__ == Invalid.__module__
}


def parse(model: type[Model], data: bytes) -> Model:
    try:
        return model.model_validate_json(data, context=FROM_ANY_RELEASE)
    except ValidationError:
        raise _unexpected(200) from None


def _unexpected(status: int) -> RequestError:
    message = f"HTTP {status}, and not from Cellblock. Check CELLBLOCK_URL."
    if status in _PROXY_FAILURES:
        return NoConnection(
            "no_connection", f"A proxy answered HTTP {status} for the server.", retry_after_s=0
        )
    error = RequestError("unexpected_reply", message)
    error.status = status
    return error


def refusal(body: bytes, status: int, retry_after: str) -> RequestError:
    try:
        told = from_json(body)["error"]
        # MCP has a number for a code, and ours in `data`.
        code, message = str(told.get("data", told)["code"]), str(told["message"])
    except (ValueError, KeyError, TypeError, AttributeError):
        return _unexpected(status)
    kind = _BY_STATUS.get(status, RequestError)
    error = kind(code, message, retry_after_s=int(retry_after) if retry_after.isdecimal() else None)
    error.status = status
    return error


async def server_sent(chunks: AsyncIterator[bytes]) -> AsyncIterator[dict[bytes, bytes]]:
    """The fields of each event that has data, as this server writes them."""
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
