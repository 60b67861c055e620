"""Request bodies: read as a stream with back-pressure, and parsed with errors that name the field."""

import asyncio
import codecs
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from interpreter.common import limits
from interpreter.errors import Invalid, RequestError, TooLarge

Parsed = TypeVar("Parsed")
_MAX_REPORTED_ERRORS = 5
# Many clients cannot read an error reply while still sending. Past this many bytes, it is sent anyway.
_MAX_DRAINED_BYTES = 32 * limits.MIB


class ClientStalled(RequestError):
    """The 408 for a client that has stopped sending or reading."""

    status = 408

    def __init__(self) -> None:
        super().__init__(
            "client_stalled", f"The request stood still for {limits.CLIENT_IDLE_TIMEOUT_S} s. Send it again."
        )


class RequestBody:
    """A request's body, as a bounded queue of chunks from Tornado to the endpoint."""

    def __init__(self, declared_size: int | None) -> None:
        self.declared_size = declared_size
        self.is_wanted = asyncio.Event()
        self._chunks: asyncio.Queue[bytes] = asyncio.Queue(maxsize=2)
        self._received = 0
        self._has_ended = self._is_abandoned = False
        self.whole: bytes | None = None
        """All of the body, once `read` has had it."""

    @property
    def can_be_read_again(self) -> bool:
        return self.whole is not None or not self._received

    async def put(self, chunk: bytes) -> None:
        """Queue a chunk, waiting while the queue is full. An empty chunk ends the body."""
        if not self._is_abandoned:
            await self._chunks.put(chunk)

    def abandon(self) -> None:
        """Discard queued and future chunks, so that Tornado never waits for a reader that has gone."""
        self._is_abandoned = True
        self.is_wanted.set()
        while not self._chunks.empty():
            self._chunks.get_nowait()

    async def chunks(self) -> AsyncIterator[bytes]:
        """Yield the chunks as they arrive. Raise `ClientStalled` after too long a silence."""
        self.is_wanted.set()
        while not self._has_ended:
            try:
                async with asyncio.timeout(limits.CLIENT_IDLE_TIMEOUT_S):
                    chunk = await self._chunks.get()
            except TimeoutError:
                self._has_ended = True
                raise ClientStalled from None
            self._received += len(chunk)
            self._has_ended = not chunk
            if chunk:
                yield chunk

    async def read(self, limit: int) -> bytes:
        """Read the whole body. Raise `TooLarge` if it has more than `limit` bytes."""
        too_large = TooLarge(
            "request_too_large", f"This body may have {limit:,} bytes. Upload large data as a file."
        )
        if self.whole is not None:
            return self.whole
        if (self.declared_size or 0) > limit:
            raise too_large
        data = bytearray()
        async for chunk in self.chunks():
            data += chunk
            if len(data) > limit:
                raise too_large
        self.whole = bytes(data)
        return self.whole

    async def drain(self) -> None:
        """Read and discard the rest of the body, up to a limit, so that the client can read the reply."""
        stop_at = self._received + _MAX_DRAINED_BYTES
        if (self.declared_size or 0) <= stop_at:
            with suppress(ClientStalled):
                async for _ in self.chunks():
                    if self._received > stop_at:
                        return


def parse_json(validate: Callable[[bytes], Parsed], data: bytes) -> Parsed:
    """Validate a JSON body, raising an error that names the bad fields. An empty body counts as `{}`."""
    try:
        return validate(data.removeprefix(codecs.BOM_UTF8).strip() or b"{}")
    except ValidationError as error:
        raise _as_client_error(error, "field") from None


def parse_query(model: type[BaseModel], arguments: dict[str, str]) -> Any:
    try:
        return model.model_validate(arguments)
    except ValidationError as error:
        raise _as_client_error(error, "query parameter") from None


def format_validation_errors(error: ValidationError, noun: str) -> str:
    """Describe the first few validation errors. No value is quoted, as it could be a password."""
    sentences = []
    for problem in error.errors(include_url=False, include_input=False)[:_MAX_REPORTED_ERRORS]:
        location = ".".join(str(step)[:80] for step in problem["loc"]) or "body"
        reason = f"unknown {noun}" if problem["type"] == "extra_forbidden" else problem["msg"]
        sentences.append(f"{location}: {reason.removeprefix('Value error, ')}.")
    return " ".join(sentences)


def _as_client_error(error: ValidationError, noun: str) -> RequestError:
    problems = error.errors(include_url=False, include_input=False)
    if problems[0]["type"] == "json_invalid":
        return Invalid("malformed_json", f"{problems[0]['msg']}. Send one JSON object, in UTF-8.")
    message = format_validation_errors(error, noun)
    if problems[0]["type"] == "string_too_long" and problems[0]["loc"][-1] in ("code", "stdin"):
        return TooLarge("request_too_large", f"{message} Upload large data as a file.")
    return Invalid("invalid_request", message)
