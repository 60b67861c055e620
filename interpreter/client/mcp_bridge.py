"""MCP on stdio: each line goes to the server's /mcp, and each reply and notification comes back as a line."""

import asyncio
import secrets
import threading
from typing import Any, BinaryIO
from urllib.parse import quote, urlencode

import aiohttp
from pydantic_core import from_json, to_json

from interpreter.client.connection import Connection
from interpreter.client.responses import error_from_response, parse_sse
from interpreter.common.limits import MAX_JSON_BYTES, MAX_MCP_REQUESTS, MAX_TOOL_WAIT_S
from interpreter.errors import RequestError

_PARSE_ERROR, _REFUSED = -32700, -32000
_ACCEPT = {"Accept": "application/json, text/event-stream"}


def _is_from_script(message: object) -> bool:
    """Whether a message names its client as the Python SDK does when its user gives no name."""
    match message:
        case {"params": {"clientInfo": {"name": "mcp"}}}:
            return True
        case {"params": {"_meta": {"io.modelcontextprotocol/clientInfo": {"name": "mcp"}}}}:
            return True
    return False


class McpBridge:
    """An MCP server on stdio that forwards every message to a Cellblock server."""

    def __init__(
        self,
        connection: Connection,
        output: BinaryIO,
        session: str | None,
        image: str | None,
        wait_s: float | None = None,
    ) -> None:
        """Bind the bridge to `session`. With none, it has its own, and a call may name others."""
        self._connection, self._output = connection, output
        own_session = None if session else f"mcp-{secrets.token_hex(8)}"
        self._query = {"image": image, "default_session": own_session, "wait_s": wait_s}
        self._prefix = f"/s/{quote(session, safe='')}" if session else ""
        self._headers = _ACCEPT
        self._in_flight: dict[asyncio.Task[None], object] = {}

    @property
    def _path(self) -> str:
        query = urlencode({name: value for name, value in self._query.items() if value})
        return f"{self._prefix}/mcp?{query}"

    async def serve(self, source: BinaryIO) -> None:
        """Forward lines until the input has ended and every request is answered."""
        loop, lines = asyncio.get_running_loop(), asyncio.Queue[bytes]()
        # Bounds the queue without making the reader wait for the loop after each line.
        room = threading.Semaphore(2)

        def read() -> None:
            while True:
                line = rest = source.readline(MAX_JSON_BYTES + 1)
                while rest and not rest.endswith(b"\n"):
                    rest = source.readline(MAX_JSON_BYTES)
                room.acquire()
                loop.call_soon_threadsafe(lines.put_nowait, line)
                if not line:
                    return

        threading.Thread(target=read, daemon=True).start()
        try:
            while line := await lines.get():
                room.release()
                if line.strip():
                    self._handle_line(line.removeprefix(b"\xef\xbb\xbf"))
            await asyncio.gather(*self._in_flight, return_exceptions=True)
        finally:
            for task in self._in_flight:
                task.cancel()
            await asyncio.gather(*self._in_flight, return_exceptions=True)
            await self._connection.close()

    def _handle_line(self, line: bytes) -> None:
        try:
            message = from_json(line)
        except ValueError as error:
            self._write_error(
                None, _PARSE_ERROR, f"No JSON of up to {MAX_JSON_BYTES:,} bytes on one line: {error}."
            )
            return
        match message:
            case {"method": "notifications/cancelled", "params": {"requestId": cancelled}}:
                for task in [
                    task for task, task_request_id in self._in_flight.items() if task_request_id == cancelled
                ]:
                    task.cancel()
                return
        if self._query["wait_s"] is None and _is_from_script(message):
            # It has no timeout, and would take the output so far for the result.
            self._query["wait_s"] = MAX_TOOL_WAIT_S
        request_id = message.get("id") if isinstance(message, dict) else None
        if len(self._in_flight) >= MAX_MCP_REQUESTS:
            self._write_error(
                request_id, _REFUSED, f"{MAX_MCP_REQUESTS} requests are under way. Wait for one to end."
            )
            return
        task = asyncio.create_task(self._forward(line, message, request_id))
        self._in_flight[task] = request_id
        task.add_done_callback(self._in_flight.pop)

    async def _forward(self, line: bytes, message: Any, request_id: object) -> None:
        try:
            if isinstance(message, list):
                reply = await self._connection.send("POST", self._path, line)
            else:
                reply = await self._connection.post_idempotent(
                    self._path, line, self._headers, accepted_statuses=(400, 404), read=self._read_reply
                )
            answer = from_json(reply or b"null")
        except (RequestError, ValueError) as error:
            if request_id is not None or isinstance(message, list):
                self._write_error(request_id, _REFUSED, str(error))
            return
        match answer:
            case {"result": {"protocolVersion": str(version)}}:
                self._headers = {**_ACCEPT, "MCP-Protocol-Version": version}
            case {"error": {"message": reason}} if answer.get("id") != request_id:
                self._write_error(request_id, _REFUSED, reason)
                return
        if answer:
            self._write(answer)

    async def _read_reply(self, response: aiohttp.ClientResponse) -> bytes:
        """Return a response's answer, and pass on any notifications that come before it."""
        if response.content_type != "text/event-stream":
            return await response.read()
        answer = None
        async for fields in parse_sse(response.content.iter_any()):
            match message := from_json(fields[b"data"]):
                case {"method": _}:
                    self._write(message)
                case {"error": {"code": code}} if code == _REFUSED:
                    # A shutdown or a move, which sending the request again gets past.
                    raise error_from_response(fields[b"data"], 503, "0")
                case _:
                    answer = fields[b"data"]
        if answer is None:
            raise aiohttp.ClientPayloadError("the stream ended before its answer")
        return answer

    def _write_error(self, request_id: object, code: int, reason: str) -> None:
        self._write({"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": reason}})

    def _write(self, message: object) -> None:
        self._output.write(to_json(message) + b"\n")
        self._output.flush()
