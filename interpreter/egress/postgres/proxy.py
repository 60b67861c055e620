"""Serves a sandbox's connections to PostgreSQL: the login, the relay, and requests to cancel a query."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass

from interpreter.egress.http1 import Stream
from interpreter.egress.postgres import encryption, messages, startup
from interpreter.egress.postgres.login import Greeting, Login
from interpreter.egress.postgres.messages import Reader, ServerError
from interpreter.egress.postgres.relay import Relay
from interpreter.egress.request_record import EgressError
from interpreter.egress.tcp import dialing
from interpreter.egress.tcp.connection import ConnectionRecord, TcpConnection
from interpreter.egress.tcp.proxy import TcpProxy
from interpreter.egress.tcp.streams import ServerStream
from interpreter.errors import RequestError
from interpreter.policy import masks
from interpreter.policy.addresses import Address
from interpreter.policy.tcp_rules import TcpRoute

LOGIN_TIMEOUT_S = 20
_CANCEL_TIMEOUT_S = 5


@dataclass
class _Client:
    """The sandbox's end of one connection."""

    stream: Stream
    reader: Reader
    relay: Relay | None = None


@asynccontextmanager
async def _login_deadline() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(LOGIN_TIMEOUT_S):
            yield
    except TimeoutError:
        raise EgressError(f"its host did not finish PostgreSQL's login in {LOGIN_TIMEOUT_S} s", 504) from None


class PostgresProxy:
    """The proxy for one sandbox's connections to PostgreSQL."""

    def __init__(self, tcp: TcpProxy) -> None:
        self._tcp, self._hashing = tcp, asyncio.Lock()
        self._cancellable: dict[tuple[str, bytes], Address] = {}
        """The address of each open connection, by its rule and the key that cancels its query."""

    async def serve(self, route: TcpRoute, stream: Stream) -> None:
        """Serve one connection. A failure reaches the client as PostgreSQL's own errors do."""
        client, record = _Client(stream, Reader(stream)), ConnectionRecord.of(route.prefix, route)
        try:
            async with asyncio.timeout(LOGIN_TIMEOUT_S):
                code, body = await startup.read_first_message(stream, client.reader)
        except (EOFError, TimeoutError):
            return
        is_cancel = code == messages.CANCEL_REQUEST
        try:
            with self._tcp.admit(route, record, is_brief=is_cancel) as connection:
                if is_cancel:
                    await self._cancel(connection, body)
                else:
                    await self._connect(connection, client, startup.parse(code, body, route))
        except EgressError as error:
            if client.relay is None or client.relay.is_between_messages:
                await stream.write(messages.fatal_error(record.describe_refusal(error), error))

    async def _negotiate(self, connection: TcpConnection, dialled: socket.socket) -> ServerStream:
        return await encryption.negotiate(dialled, connection.route, self._tcp.service.dialer.ca_paths)

    async def _connect(self, connection: TcpConnection, client: _Client, asked: startup.Startup) -> None:
        route, record, password = connection.route, connection.record, self._password(connection)
        record.private_facts["settings"] = {
            name.decode(): masks.mask(value.decode(errors="replace"), connection.project.policy.mask)
            for name, value in asked.settings.items()
        }
        if asked.names_another_user:
            identity = f"as {route.user}, to the database {route.database}"
            connection.auditor.add_note(f"{record} logs in {identity}, whichever user the code names.")
        with await connection.dial() as dialled:
            async with _login_deadline():
                server = await self._negotiate(connection, dialled)
                greeting, early_download = await self._log_in(connection, server, password, asked)
            relay = client.relay = Relay(connection, client.stream, server)
            with self._allowing_cancel(connection, greeting.cancel_key):
                await client.stream.write(asked.reply + greeting.data)
                try:
                    await relay.run(client.reader.rest, early_download)
                except (EgressError, ConnectionError):
                    await self._stop_abandoned_query(connection, relay, greeting)
                    raise
                await self._stop_abandoned_query(connection, relay, greeting)

    def _password(self, connection: TcpConnection) -> bytes | None:
        if (secret := connection.secret()) is None:
            return None
        connection.record.secrets = [secret.name]
        try:
            return self._tcp.service.secrets.value(secret)
        except RequestError as error:
            raise EgressError(f"its rule has a secret. {error.message}".rstrip("."), 502) from None

    async def _log_in(
        self, connection: TcpConnection, server: ServerStream, password: bytes | None, asked: startup.Startup
    ) -> tuple[Greeting, bytes]:
        """Log in, and return the server's greeting and whatever it has sent beyond that."""
        assert connection.address is not None
        route, reader, has_tls = connection.route, Reader(server), server.certificate is not None
        connection.record.facts["tls"] = has_tls
        connection.require_allowed()
        is_protected = has_tls or route.names_address(connection.project.egress, connection.address)
        login = Login(server, reader, route, password, is_protected, self._hashing)
        try:
            return await login.run(asked.settings), reader.rest
        except ServerError as error:
            # All but a refused login (class 28) may be about one of the client's settings, and quote it.
            connection.record.has_private_reason = not error.sqlstate.startswith(b"28")
            raise

    @contextmanager
    def _allowing_cancel(self, connection: TcpConnection, key: bytes | None) -> Iterator[None]:
        assert connection.address is not None
        entry = connection.route.prefix, key or b""
        self._cancellable[entry] = connection.address
        try:
            yield
        finally:
            self._cancellable.pop(entry, None)

    async def _cancel(self, connection: TcpConnection, key: bytes) -> None:
        """Pass on a request to cancel, if it is for one of this sandbox's own connections."""
        connection.record.facts["cancel"] = True
        if not key or (address := self._cancellable.get((connection.route.prefix, key))) is None:
            raise EgressError("it asks to cancel a query on a connection that the session does not have")
        dialled = await connection.dial(address)
        async with _login_deadline():
            await self._send_cancel(connection, dialled, key)

    async def _send_cancel(self, connection: TcpConnection, dialled: socket.socket, key: bytes) -> None:
        with dialled:
            server = await self._negotiate(connection, dialled)
            await server.write(messages.request(messages.CANCEL_REQUEST, key))
            # The server hangs up when it has acted, and the client waits for that before its next query.
            with suppress(EgressError):
                await server.read()

    async def _stop_abandoned_query(
        self, connection: TcpConnection, relay: Relay, greeting: Greeting
    ) -> None:
        """Cancel a query that no one waits for any more. The server would notice only at its end."""
        if relay.is_query_abandoned and greeting.cancel_key and connection.address:
            with suppress(EgressError, TimeoutError):
                async with asyncio.timeout(_CANCEL_TIMEOUT_S):
                    dialled, _ = await dialing.dial([connection.address], connection.route.to.port)
                    await self._send_cancel(connection, dialled, greeting.cancel_key)
