"""What the native API's WebSockets share: a token that a browser can send."""

import re
from urllib.parse import unquote

from interpreter.api.base_handlers import SocketHandler

_PROTOCOL = "cellblock"
_TOKEN_PROTOCOL = re.compile(r"cellblock\.token\.([^,\s]+)")


class NativeSocket(SocketHandler):
    """A WebSocket that takes its token from the subprotocol header, or else from the usual places.

    A browser can set no other header, and a URL ends up in proxies' logs.
    """

    def token(self) -> str:
        token_match = _TOKEN_PROTOCOL.search(self.request.headers.get("Sec-WebSocket-Protocol", ""))
        return unquote(token_match[1]) if token_match else super().token()

    def select_subprotocol(self, subprotocols: list[str]) -> str | None:
        return _PROTOCOL if _PROTOCOL in subprotocols else None
