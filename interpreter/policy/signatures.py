"""Credentials that are good for one thing only, and need no storage."""

import base64
import hmac
import json

_FORMAT = 1
_BYTES = 18


class Signer:
    def __init__(self, server_key: bytes, operator_token: str) -> None:
        """Replacing either voids every signature. The key keeps a weak token from being guessed from one."""
        self._key = hmac.digest(server_key, b"cellblock signatures " + operator_token.encode(), "sha256")

    def sign(self, purpose: str, *claims: str) -> str:
        digest = hmac.digest(self._key, json.dumps([_FORMAT, purpose, *claims]).encode(), "sha256")
        return base64.urlsafe_b64encode(digest[:_BYTES]).decode()

    def has_signed(self, signature: str, purpose: str, *claims: str) -> bool:
        return hmac.compare_digest(signature.encode(errors="replace"), self.sign(purpose, *claims).encode())
