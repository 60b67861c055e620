"""The connections to PostgreSQL. Every call ends in time, with its result or with a 503."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from enum import IntEnum
from pathlib import Path
from typing import Any, TypeVar

import asyncpg
from alembic.util import CommandError
from sqlalchemy import Connection, Double, cast, extract, func, select
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

from interpreter.errors import ClusterUnavailable, SetupError
from interpreter.observability import telemetry
from interpreter.store.database import migrate

logger = logging.getLogger(__name__)
Outcome = TypeVar("Outcome")
MIGRATIONS = Path(__file__).with_name("migrations")
NOW = cast(extract("epoch", func.clock_timestamp()), Double)
"""PostgreSQL's time, in seconds."""

_FAULTS = (
    SQLAlchemyError,
    OSError,
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)
_CONNECTIONS = 6
_TIMEOUT_S, _MIGRATION_TIMEOUT_S, _CLOSE_WAIT_S = 15, 3600, 2
# A node that is paused in the middle of a transaction must not keep its locks.
_SERVER_SETTINGS = {"application_name": "cellblock", "idle_in_transaction_session_timeout": "5s"}


class Lock(IntEnum):
    """PostgreSQL's advisory locks."""

    SET_UP = 0xCE11B10C00
    REGISTRY = 0xCE11B10C01
    AUDIT = 0xCE11B10C02
    IMAGES = 0xCE11B10C03
    USAGE = 0xCE11B10C04
    ALERTS = 0xCE11B10C05


def take_lock(connection: Connection, lock: int) -> None:
    """Wait for a lock, and hold it until the transaction ends."""
    connection.execute(select(func.pg_advisory_xact_lock(int(lock))))


def describe(error: BaseException) -> str:
    """Put the cause of a failed call in words for the operator. Clients are not told where the stores are."""
    cause = error.__cause__ or error
    return str(getattr(cause, "orig", None) or cause).partition("\n")[0] or "it did not answer"


def _unavailable() -> ClusterUnavailable:
    message = "The cluster's database cannot be reached. Nothing is lost; try again."
    return ClusterUnavailable("database_unavailable", message, retry_after_s=2)


class ClusterDatabase:
    """A pool of connections to the cluster's database."""

    def __init__(self, url: str, connections: int = _CONNECTIONS, timeout_s: float = _TIMEOUT_S) -> None:
        self._url, self._connections, self._timeout_s = url, connections, timeout_s
        self._engine, self._autocommit = self._new_engines()
        self._went_down: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._abandoned: set[asyncio.Task[Any]] = set()

    def _new_engines(self) -> tuple[AsyncEngine, AsyncEngine]:
        """Return two views of one new pool: with transactions, and without."""

        engine = create_async_engine(
            "postgresql+asyncpg://",
            async_creator=self._connect,
            pool_size=self._connections,
            max_overflow=0,
            hide_parameters=True,
        )
        return engine, engine.execution_options(isolation_level="AUTOCOMMIT")

    async def _connect(self) -> Any:
        connecting = asyncio.create_task(
            asyncpg.connect(self._url, timeout=self._timeout_s, server_settings=_SERVER_SETTINGS)
        )
        try:
            # Cancelled halfway, asyncpg leaves an error for asyncio to log.
            return await asyncio.shield(connecting)
        except asyncio.CancelledError:
            self._abandon(connecting)
            connecting.add_done_callback(
                lambda _: connecting.cancelled() or connecting.exception() or connecting.result().terminate()
            )
            raise

    @property
    def is_up(self) -> bool:
        return not self._went_down.done()

    def mark_down(self) -> None:
        """Fail all calls at once, those under way too, until `mark_up`."""
        if self.is_up:
            self._went_down.set_result(None)

    def mark_up(self) -> None:
        if not self.is_up:
            self._went_down = asyncio.get_running_loop().create_future()
            # The connections from before the outage are probably dead.
            self._abandon(asyncio.create_task(self._engine.dispose()))
            self._engine, self._autocommit = self._new_engines()

    async def transact(self, work: Callable[[Connection], Outcome], /) -> Outcome:
        """Run `work` in one transaction. If this raises a 503, it may or may not have been committed."""
        return await self._in_time(_run(self._engine, work), self._timeout_s)

    async def read(self, work: Callable[[Connection], Outcome], /) -> Outcome:
        """Run statements that need no transaction, which saves two round trips."""
        return await self._in_time(_run(self._autocommit, work), self._timeout_s)

    @asynccontextmanager
    async def locked(self, lock: int) -> AsyncIterator[None]:
        """Hold a lock for a short block. PostgreSQL frees it if this node stands still."""
        async with self._own_connection(self._engine) as connection:
            await self._in_time(connection.run_sync(take_lock, lock), self._timeout_s)
            yield

    @asynccontextmanager
    async def locked_for_long(self, lock: Lock, on_wait: Callable[[], None]) -> AsyncIterator[None]:
        """Hold a lock for as long as the block takes, or until this process dies."""
        attempt = select(func.pg_try_advisory_lock(lock.value))
        async with self._own_connection(self._autocommit, is_reusable=False) as connection:
            if not await self._in_time(connection.scalar(attempt), self._timeout_s):
                on_wait()
                while not await self._in_time(connection.scalar(attempt), self._timeout_s):
                    await asyncio.sleep(1)
            yield

    @asynccontextmanager
    async def _own_connection(
        self, engine: AsyncEngine, *, is_reusable: bool = True
    ) -> AsyncIterator[AsyncConnection]:
        connection = await self._in_time(engine.connect().start(), self._timeout_s)

        async def give_back() -> None:
            if not is_reusable:
                await connection.invalidate()
            await connection.close()

        try:
            yield connection
        finally:
            self._abandon(asyncio.create_task(give_back()))

    async def migrate(self) -> None:
        """Create the tables, or bring them up to date. Nodes that start together take turns."""

        def upgrade(connection: Connection) -> None:
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '60s'")
            take_lock(connection, Lock.SET_UP)
            migrate(connection, MIGRATIONS)

        try:
            await self._in_time(_run(self._engine, upgrade), _MIGRATION_TIMEOUT_S)
        except CommandError as error:
            message = (
                f"The cluster's database is from a newer release of Cellblock ({error}). Upgrade this node."
            )
            raise SetupError(message) from None
        except (ClusterUnavailable, ValueError) as error:
            raise SetupError(f"Cannot use cluster_database_url: {describe(error)}.") from None

    async def _in_time(self, call: Coroutine[Any, Any, Outcome], within_s: float) -> Outcome:
        """Await a call in a task of its own, as cleaning up after a silent server takes long too."""
        if not self.is_up:
            call.close()
            raise _unavailable()
        task = asyncio.create_task(call)
        ends: list[asyncio.Future[Any]] = [task, self._went_down]
        try:
            with telemetry.CLUSTER_CALL_TIME.labels("database").time():
                await asyncio.wait(ends, timeout=within_s, return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not (has_ended := task.done()):
                task.cancel()
                self._abandon(task)
        if not has_ended:
            raise _unavailable() from TimeoutError()
        try:
            return task.result()
        except _FAULTS as error:
            logger.info("a call to the cluster's database failed", extra={"why": describe(error)})
            raise _unavailable() from error

    def _abandon(self, task: asyncio.Task[Any]) -> None:
        self._abandoned.add(task)
        task.add_done_callback(self._abandoned.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())

    async def close(self) -> None:
        if self._abandoned:
            await asyncio.wait(self._abandoned, timeout=_CLOSE_WAIT_S)
        with suppress(ClusterUnavailable):
            await self._in_time(self._engine.dispose(), _CLOSE_WAIT_S)


async def _run(engine: AsyncEngine, work: Callable[[Connection], Outcome]) -> Outcome:
    async with engine.begin() as connection:
        return await connection.run_sync(work)
