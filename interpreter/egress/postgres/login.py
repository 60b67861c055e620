"""The proxy's login to a PostgreSQL server, with SCRAM-SHA-256, MD5 or a plain password."""

import asyncio
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from interpreter.common import limits
from interpreter.egress.postgres import encryption, messages
from interpreter.egress.postgres.messages import INT32, Reader, ServerError
from interpreter.egress.request_record import EgressError
from interpreter.egress.tcp.streams import ServerStream
from interpreter.policy.tcp_rules import TcpRoute

MAX_SCRAM_ITERATIONS = 1_000_000
_OK, _CLEARTEXT, _MD5, _SASL, _SASL_CONTINUE, _SASL_FINAL = 0, 3, 5, 10, 11, 12
_MECHANISMS = ("SCRAM-SHA-256", "SCRAM-SHA-256-PLUS")
_MAX_GREETING_BYTES = 256 * limits.KIB
_MAX_QUOTED_CHARS = 400
_INVALID_PASSWORD = b"28P01"


class Greeting(NamedTuple):
    """What a server sends after a login, up to its first ReadyForQuery."""

    data: bytes
    cancel_key: bytes | None


@dataclass
class Login:
    """One login. Its steps raise `EgressError`, whose message never holds the password."""

    server: ServerStream
    reader: Reader
    route: TcpRoute
    password: bytes | None
    is_protected: bool
    """Whether the password itself may be sent: over verified TLS, or to an address that a rule names."""
    hashing: asyncio.Lock
    """Held while SCRAM hashes the password, so that one sandbox cannot fill the server's threads."""
    _has_sent_password: bool = False

    async def run(self, settings: Mapping[bytes, bytes]) -> Greeting:
        identity = {b"user": self.route.user.encode(), b"database": self.route.database.encode()}
        await self.server.write(messages.startup({**settings, **identity}))
        method, challenge = await self._authentication_request()
        if method != _OK:
            await self._authenticate(method, challenge)
            await self._expect(_OK)
        return await self._read_greeting()

    async def _next_message(self) -> tuple[bytes, bytes]:
        kind, body = await self.reader.login_message()
        if kind != b"E":
            return kind, body
        fields = messages.error_fields(body)
        said, sqlstate = fields.get(b"M", b""), fields.get(b"C", b"")
        if self.password and self._has_sent_password:
            said = said.replace(self.password, b"[password]")
        reason = f"PostgreSQL said: {said.decode(errors='replace')[:_MAX_QUOTED_CHARS].rstrip('.')}"
        if sqlstate == _INVALID_PASSWORD:
            reason += (
                f". The password in the secret {self.route.rule.secret} is wrong, or the user is unknown"
            )
        raise ServerError(reason, sqlstate if re.fullmatch(rb"[0-9A-Z]{5}", sqlstate) else b"08006")

    async def _authentication_request(self) -> tuple[int, bytes]:
        kind, body = await self._next_message()
        if kind != b"R" or len(body) < INT32.size:
            raise messages.not_postgres()
        return int.from_bytes(body[: INT32.size]), body[INT32.size :]

    async def _expect(self, step: int) -> bytes:
        found, data = await self._authentication_request()
        if found != step:
            raise EgressError("its host left out a step of the login", 502)
        return data

    async def _respond(self, body: bytes) -> None:
        await self.server.write(messages.message(b"p", body))

    async def _authenticate(self, method: int, challenge: bytes) -> None:
        if method not in (_SASL, _MD5, _CLEARTEXT):
            raise EgressError("its host wants a kind of login other than a password, such as Kerberos", 502)
        if self.password is None:
            raise EgressError("its host wants a password, and its rule names no `secret`", 502)
        if method == _SASL:
            await self._scram(self.password, challenge.decode(errors="replace").split("\0"))
        elif method == _MD5:
            stored = hashlib.md5(self.password + self.route.user.encode()).hexdigest().encode()
            await self._respond(b"md5%b\0" % hashlib.md5(stored + challenge).hexdigest().encode())
        elif self.is_protected:
            self._has_sent_password = True
            await self._respond(self.password + b"\0")
        else:
            raise EgressError(
                "its host wants the password in the clear, which is sent only over TLS "
                "or to an address that a rule names"
            )

    async def _scram(self, password: bytes, offered: list[str]) -> None:
        """Prove that we know the password, and have the server prove that it does too."""
        try:
            from scramp import ScramClient, ScramException
        except ImportError:
            reason = "the server cannot log in with SCRAM. Its operator must install cellblock[postgres]"
            raise EgressError(reason, 501) from None
        if not (mechanisms := [name for name in _MECHANISMS if name in offered]):
            raise EgressError("its host wants a kind of login other than a password, such as OAuth", 502)
        certificate = self.server.certificate
        binding = encryption.channel_binding(certificate) if certificate else None
        try:
            # The server takes the user from the startup message, and ignores this one.
            scram = ScramClient(mechanisms, "user", password.decode(), channel_binding=binding)
            first = scram.get_client_first().encode()
            await self._respond(scram.mechanism_name.encode() + b"\0" + INT32.pack(len(first)) + first)
            challenge = (await self._expect(_SASL_CONTINUE)).decode()
            scram.set_server_first(challenge)
            if int(scram.iterations) > MAX_SCRAM_ITERATIONS:
                raise EgressError(f"its host wants over {MAX_SCRAM_ITERATIONS:,} iterations of SCRAM", 502)
            async with self.hashing:
                proof = await asyncio.to_thread(scram.get_client_final)
            await self._respond(proof.encode())
            scram.set_server_final((await self._expect(_SASL_FINAL)).decode())
        except (ScramException, ValueError, KeyError) as error:
            detail = str(error)[:_MAX_QUOTED_CHARS].rstrip(".")
            raise EgressError(f"its host's part of the SCRAM login is not valid ({detail})", 502) from None

    async def _read_greeting(self) -> Greeting:
        data, cancel_key, kind = messages.message(b"R", INT32.pack(_OK)), None, b""
        while kind != b"Z":
            kind, body = await self._next_message()
            # ParameterStatus, BackendKeyData, NoticeResponse and ReadyForQuery.
            if kind not in (b"S", b"K", b"N", b"Z") or len(data) > _MAX_GREETING_BYTES:
                raise messages.not_postgres()
            data += messages.message(kind, body)
            cancel_key = body if kind == b"K" else cancel_key
        return Greeting(data, cancel_key)
