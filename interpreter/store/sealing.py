"""A stream encrypted with AES-256-GCM in chunks, so that it takes little memory at any size.

A chunk's nonce holds its number and whether it is the last, so none can be moved, repeated or cut off.
Each stream has a key of its own, derived from the server's key, the header and the stream's name.
"""

import hashlib
import hmac
import os
import struct
from collections.abc import Callable
from typing import BinaryIO

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from interpreter.common.limits import KIB
from interpreter.store.keys import KEY_ID_BYTES, Key

FORMAT = 1
CHUNK = 256 * KIB
_MAGIC = b"CELLBLOB"
_HEADER = struct.Struct(f">8sH{KEY_ID_BYTES}s32s")  # magic, format, the key's id, salt
_CHECK_BYTES = 8
_TAG_BYTES = 16


class Damaged(Exception):
    """What was stored is missing, altered or cut short."""


class NewerFormat(Exception):
    pass


def _check(header: bytes) -> bytes:
    """Tells a damaged header from one that names a missing key, which must not be given up on."""
    return hashlib.sha256(header).digest()[:_CHECK_BYTES]


def _cipher(key: Key, header: bytes, name: str) -> AESGCM:
    return AESGCM(hmac.digest(key.secret, header + name.encode(), "sha256"))


def _nonce(number: int, is_last: bool) -> bytes:
    return number.to_bytes(11) + bytes([is_last])


class Sealer:
    def __init__(self, put: Callable[[bytes], object], key: Key, name: str) -> None:
        header = _HEADER.pack(_MAGIC, FORMAT, key.id, os.urandom(32))
        put(header + _check(header))
        self._put, self._cipher = put, _cipher(key, header, name)
        self._pending = bytearray()
        self._number = 0

    def write(self, data: bytes) -> None:
        self._pending += data
        while len(self._pending) >= CHUNK:
            self._seal(is_last=False)

    def finish(self) -> None:
        """The last chunk is the only short one, and may be empty."""
        self._seal(is_last=True)

    def _seal(self, *, is_last: bool) -> None:
        self._put(self._cipher.encrypt(_nonce(self._number, is_last), self._pending[:CHUNK], None))
        del self._pending[:CHUNK]
        self._number += 1


class Unsealer:
    """Gives out no byte before its chunk is verified."""

    def __init__(self, file: BinaryIO, find_key: Callable[[bytes], Key], name: str) -> None:
        header = file.read(_HEADER.size)
        if file.read(_CHECK_BYTES) != _check(header):
            raise Damaged("its header is damaged")
        _, version, key_id, _ = _HEADER.unpack(header)
        if version != FORMAT:
            raise NewerFormat(f"it has format {version}, and this release reads only {FORMAT}")
        self._file, self._cipher = file, _cipher(find_key(key_id), header, name)
        self._number = 0
        self._is_over = False

    def read(self, _size: int = CHUNK) -> bytes:
        """The next chunk, or `b""` at the end."""
        if self._is_over:
            return b""
        sealed = self._file.read(CHUNK + _TAG_BYTES)
        self._is_over = len(sealed) < CHUNK + _TAG_BYTES
        try:
            chunk = self._cipher.decrypt(_nonce(self._number, self._is_over), sealed, None)
        except InvalidTag:
            raise Damaged("it is damaged") from None
        self._number += 1
        return chunk
