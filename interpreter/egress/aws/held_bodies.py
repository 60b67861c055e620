"""Request bodies that must be read whole before they are signed, and the memory that they may take."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from interpreter.common import limits
from interpreter.egress.request_record import EgressError

MAX_BODY_BYTES = 32 * limits.MIB
MAX_PROJECT_BYTES = 128 * limits.MIB
MAX_SERVER_BYTES = 512 * limits.MIB


def check_size(size: int) -> None:
    """Raise `EgressError` if a body is too large to be held."""
    if size > MAX_BODY_BYTES:
        raise EgressError(
            f"its body must be read whole to be signed, and has over {MAX_BODY_BYTES // limits.MIB} MiB. "
            "Only S3's objects may be larger, with a header X-Amz-Content-SHA256",
            413,
        )


class HeldBodies:
    """The bodies that all of a server's connections hold, counted by project."""

    def __init__(self) -> None:
        self._bytes: Counter[str] = Counter()

    @asynccontextmanager
    async def hold(self, project_id: str, body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Read a body and yield it, or raise `EgressError`. It counts until the block ends."""
        pieces, size = bytearray(), 0
        try:
            while piece := await asyncio.wait_for(anext(body, b""), limits.CLIENT_IDLE_TIMEOUT_S):
                size += len(piece)
                self._bytes[project_id] += len(piece)
                check_size(size)
                if self._bytes[project_id] > MAX_PROJECT_BYTES or self._bytes.total() > MAX_SERVER_BYTES:
                    raise EgressError("too many large requests are being signed at once. Try again", 503)
                pieces += piece
            whole = bytes(pieces)
            pieces.clear()
            yield whole
        finally:
            self._bytes -= Counter({project_id: size})
