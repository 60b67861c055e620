"""Encrypts sessions' environment variables for the database.

They are encrypted with a key that the database holds, itself encrypted with the server's. So moving them all
to a new server key takes one write, however many sessions there are.
"""

import base64
import json
import logging
import os
import secrets
from collections.abc import Mapping
from typing import Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import BaseModel
from sqlalchemy import Connection, delete, insert, select

from interpreter.errors import Unavailable
from interpreter.store.keys import KeyMissing, Keyring
from interpreter.store.schema import registry

logger = logging.getLogger(__name__)
ENV_KEY_KIND = "env_key"
_NONCE_BYTES = 12


class _StoredKey(BaseModel):
    """A key for environments as the database holds it, encrypted with the server's key."""

    format: Literal[1] = 1
    id: str
    server_key_id: str
    sealed_key: str


def _encrypt(key: bytes, plain: bytes, owner_id: str) -> str:
    nonce = os.urandom(_NONCE_BYTES)
    return base64.b64encode(nonce + AESGCM(key).encrypt(nonce, plain, f"env/{owner_id}".encode())).decode()


def _decrypt(key: bytes, sealed: str, owner_id: str) -> bytes:
    data = base64.b64decode(sealed)
    return AESGCM(key).decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], f"env/{owner_id}".encode())


class EnvSealer:
    """Seals an environment for one session or snapshot, and opens it again."""

    def __init__(self, connection: Connection, keyring: Keyring) -> None:
        """Load the keys in the caller's transaction, and move them to the server's newest key.

        If none can be read, a new one is made. The others are kept, for when their server key is put back.
        """
        self._keyring = keyring
        documents = connection.scalars(select(registry.c.document).filter_by(kind=ENV_KEY_KIND))
        self._keys = {key.id: key for key in map(_StoredKey.model_validate_json, documents)}
        readable = []
        for key in list(self._keys.values()):
            try:
                secret = self._secret(key.id)
            except (KeyMissing, InvalidTag):
                facts = {"key": key.server_key_id}
                logger.warning("some sessions' env cannot be read, as a key is missing", extra=facts)
                continue
            if key.server_key_id != keyring.current.id.hex():
                self._store(connection, key.id, secret)
            readable.append(key.id)
        self._current_id = min(readable, default=secrets.token_hex(8))
        if not readable:
            self._store(connection, self._current_id, AESGCM.generate_key(256))

    def _store(self, connection: Connection, key_id: str, secret: bytes) -> None:
        server_key = self._keyring.current
        sealed = _encrypt(server_key.secret, secret, key_id)
        self._keys[key_id] = key = _StoredKey(id=key_id, server_key_id=server_key.id.hex(), sealed_key=sealed)
        connection.execute(delete(registry).filter_by(kind=ENV_KEY_KIND, id=key_id))
        connection.execute(
            insert(registry).values(kind=ENV_KEY_KIND, id=key_id, document=key.model_dump_json())
        )

    def add_keys(self, documents: Mapping[str, str | None]) -> None:
        """Take keys that were stored after this was made, as by an import into a cluster."""
        self._keys |= {key: _StoredKey.model_validate_json(text) for key, text in documents.items() if text}

    def _secret(self, key_id: str) -> bytes:
        key = self._keys[key_id]
        return _decrypt(self._keyring.find(bytes.fromhex(key.server_key_id)).secret, key.sealed_key, key_id)

    def seal(self, owner_id: str, env: dict[str, str]) -> str | None:
        """Encrypt names and values, so that only this owner's row can use them. An empty `env` gives None."""
        if not env:
            return None
        sealed = _encrypt(self._secret(self._current_id), json.dumps(env).encode(), owner_id)
        return f"{self._current_id}:{sealed}"

    def open(self, owner_id: str, sealed: str | None) -> dict[str, str]:
        """Decrypt what `seal` gave, or raise `Unavailable` if its key is missing or it was altered."""
        if sealed is None:
            return {}
        key_id, _, data = sealed.partition(":")
        try:
            env: dict[str, str] = json.loads(_decrypt(self._secret(key_id), data, owner_id))
        except (KeyMissing, InvalidTag, KeyError, ValueError) as error:
            why = error if isinstance(error, KeyMissing) else "its row in the database was altered"
            message = f"The saved env cannot be read: {why}. Nothing is lost; tell the server's operator."
            raise Unavailable("saved_state_unreadable", message, retry_after_s=60) from None
        return env
