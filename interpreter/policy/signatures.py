"""Signatures for tickets: credentials that are good for one purpose only, and need no storage."""

import base64
import hmac
import json

_FORMAT = 1
_BYTES = 18


class Signer:
    """An HMAC signer of a purpose and its claims."""

    def __init__(self, server_key: bytes, operator_token: str) -> None:
        """Derive the signing key. Replacing the server's key or the token voids every signature.

        The server's key keeps a weak token from being guessed from a signature.
        """
        self._key = hmac.digest(server_key, b"cellblock signatures " + operator_token.encode(), "sha256")

    def sign(self, purpose: str, *claims: str) -> str:
        digest = hmac.digest(self._key, json.dumps([_FORMAT, purpose, *claims]).encode(), "sha256")
        return base64.urlsafe_b64encode(digest[:_BYTES]).decode()

    def has_signed(self, signature: str, purpose: str, *claims: str) -> bool:
        """Return whether a signature is this signer's for the purpose and claims, in constant time."""
        return hmac.compare_digest(signature.encode(errors="replace"), self.sign(purpose, *claims).encode())
