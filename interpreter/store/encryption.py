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
_CHECKSUM_BYTES = 8
_TAG_BYTES = 16


class Damaged(Exception):
    """A failure to read stored data, which is missing, altered or cut short."""


class NewerFormat(Exception):
    """A failure to read a blob that a newer release wrote."""


def _checksum(header: bytes) -> bytes:
    """Return a header's checksum.

    It tells a damaged header from one that names a missing key, which must not be given up on.
    """
    return hashlib.sha256(header).digest()[:_CHECKSUM_BYTES]


def _cipher(key: Key, header: bytes, name: str) -> AESGCM:
    return AESGCM(hmac.digest(key.secret, header + name.encode(), "sha256"))


def _nonce(number: int, is_last: bool) -> bytes:
    return number.to_bytes(11) + bytes([is_last])


class Encryptor:
    """A writer that encrypts a stream, and passes the header and each chunk to `put`."""

    def __init__(self, put: Callable[[bytes], object], key: Key, name: str) -> None:
        header = _HEADER.pack(_MAGIC, FORMAT, key.id, os.urandom(32))
        put(header + _checksum(header))
        self._put, self._cipher = put, _cipher(key, header, name)
        self._pending = bytearray()
        self._number = 0

    def write(self, data: bytes) -> None:
        self._pending += data
        while len(self._pending) >= CHUNK:
            self._encrypt_chunk(is_last=False)

    def finish(self) -> None:
        """Encrypt the last chunk, which is the only short one and may be empty."""
        self._encrypt_chunk(is_last=True)

    def _encrypt_chunk(self, *, is_last: bool) -> None:
        self._put(self._cipher.encrypt(_nonce(self._number, is_last), self._pending[:CHUNK], None))
        del self._pending[:CHUNK]
        self._number += 1


class Decryptor:
    """A reader that decrypts a stream. It gives out no byte before its chunk is verified."""

    def __init__(self, file: BinaryIO, find_key: Callable[[bytes], Key], name: str) -> None:
        header = file.read(_HEADER.size)
        if file.read(_CHECKSUM_BYTES) != _checksum(header):
            raise Damaged("its header is damaged")
        _, version, key_id, _ = _HEADER.unpack(header)
        if version != FORMAT:
            raise NewerFormat(f"it has format {version}, and this release reads only {FORMAT}")
        self._file, self._cipher = file, _cipher(find_key(key_id), header, name)
        self._number = 0
        self._is_at_end = False

    def read(self, _size: int = CHUNK) -> bytes:
        """Return the next chunk, or `b""` at the end."""
        if self._is_at_end:
            return b""
        encrypted = self._file.read(CHUNK + _TAG_BYTES)
        self._is_at_end = len(encrypted) < CHUNK + _TAG_BYTES
        try:
            chunk = self._cipher.decrypt(_nonce(self._number, self._is_at_end), encrypted, None)
        except InvalidTag:
            raise Damaged("it is damaged") from None
        self._number += 1
        return chunk
