"""Passes a kernel's WebSocket between the browser and the server.

Jupyter's gateway client would do, but it cannot carry binary frames, which widgets need.
"""

from urllib.parse import urlencode

import aiohttp

from interpreter.client.lab.relayed_socket import RelayedSocket
from interpreter.common.limits import MAX_JUPYTER_MESSAGE_BYTES

_V1 = "v1.kernel.websocket.jupyter.org"


class ChannelsSocket(RelayedSocket):
    """One browser's connection to one kernel."""

    auth_resource = "kernels"

    @property
    def max_message_size(self) -> int:
        return MAX_JUPYTER_MESSAGE_BYTES

    async def open_upstream(self, subject: str) -> "aiohttp.ClientWebSocketResponse[bool]":
        # By its id, the server gives a client that returns what it has missed.
        query = urlencode({"session_id": self.get_argument("session_id", "")})
        protocols = [_V1] if _V1 in self.request.headers.get("Sec-WebSocket-Protocol", "") else []
        return await self.remote.open_socket(f"/api/kernels/{subject}/channels?{query}", protocols)
