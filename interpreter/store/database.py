"""The SQLite file: its connection, its one thread, and its migrations."""

import asyncio
import errno
import logging
import os
import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Delete, Insert, Select, StaticPool, Update, create_engine, event
from sqlalchemy.dialects import sqlite
from sqlalchemy.exc import DBAPIError

from interpreter.common.limits import PAGE_BYTES
from interpreter.common.tasks import in_thread
from interpreter.errors import RequestError, SetupError, StorageFull, Unavailable
from interpreter.store.keys import Keyring
from interpreter.store.sealing import EnvSealer

logger = logging.getLogger(__name__)
Outcome = TypeVar("Outcome")
MIGRATIONS = Path(__file__).with_name("migrations")
AUDIT_LABELS = "audit_labels"

# NORMAL loses nothing when the process dies. A power cut may lose the last commits, never consistency.
_PRAGMAS = ("journal_mode=WAL", "synchronous=NORMAL", "journal_size_limit=8388608", "temp_store=MEMORY")
_INCREMENTAL_VACUUM = 2
_PAGES_PER_VACUUM_STEP = 128
# So many free pages are soon used again, and not worth moving others for.
_FREE_PAGES_KEPT = 128


class Transact(Protocol):
    """A database's way of running a function in one transaction."""

    async def __call__(self, work: Callable[[Connection], Outcome], /) -> Outcome: ...


class PreparedStatement:
    """A statement that is compiled once and handed straight to the driver, as every cell runs it."""

    def __init__(self, statement: Insert | Update | Delete | Select[Any, Any]) -> None:
        self._sql = str(statement.compile(dialect=sqlite.dialect(paramstyle="named")))

    def run(self, connection: Connection, rows: Sequence[Mapping[str, object]]) -> int:
        """Execute the statement once for each row, and return how many rows it changed."""
        return _driver(connection).executemany(self._sql, rows).rowcount

    def first(self, connection: Connection) -> tuple[Any, ...] | None:
        """Execute the query, and return its first row or None."""
        return next(iter(_driver(connection).execute(self._sql).fetchall()), None)


def take_page(rows: Iterable[Outcome], size: Callable[[Outcome], int]) -> list[Outcome]:
    """Take rows until their total size reaches `PAGE_BYTES`."""
    page, total = [], 0
    for row in rows:
        page.append(row)
        if (total := total + size(row)) >= PAGE_BYTES:
            break
    return page


def _driver(connection: Connection) -> sqlite3.Connection:
    driver: sqlite3.Connection | None = connection.connection.driver_connection
    assert driver is not None
    return driver


class Database:
    """One SQLite connection, used from one thread of its own."""

    def __init__(self, path: Path | None, keyring: Keyring | None = None) -> None:
        """Open and migrate the database. With no path, it is in memory only.

        Without a keyring, it can hold no session that has an `env`.
        """
        if path:
            path.touch(mode=0o600)
        self._engine = create_engine(
            URL.create("sqlite", database=str(path or ":memory:")),
            poolclass=StaticPool,
            connect_args={"check_same_thread": False, "isolation_level": None},
            # Parameters are users' code and output, and must not reach the log in an error.
            hide_parameters=True,
        )
        event.listen(self._engine, "connect", _configure)
        event.listen(self._engine, "begin", _begin)
        try:
            self._connection = self._engine.connect()
            with self._connection.begin():
                migrate(self._connection, MIGRATIONS, keyring)
                self.sealer = EnvSealer(self._connection, keyring) if keyring else None
        except CommandError as error:
            raise SetupError(f"{path} is from a newer release of Cellblock ({error}). Upgrade.") from None
        except DBAPIError as error:
            raise SetupError(f"Cannot open the database {path}: {error.orig}.") from None
        _rebuild_if_old(_driver(self._connection))
        self._thread = ThreadPoolExecutor(1, "database")
        # SQLite keeps no lock on this file, so a second descriptor disturbs none.
        self._wal = os.open(f"{path.resolve()}-wal", os.O_RDONLY) if path else None
        self._flushing = asyncio.Lock()
        self._has_failed_to_flush = False

    def label_audit_records(self, **fields: str) -> None:
        """Add these fields to every audit record from now on."""
        self._connection.info[AUDIT_LABELS] = fields

    async def transact(self, work: Callable[[Connection], Outcome]) -> Outcome:
        """Run `work` in one transaction, on the database's thread."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._transact, work)

    def _transact(self, work: Callable[[Connection], Outcome]) -> Outcome:
        try:
            with self._connection.begin():
                return work(self._connection)
        except DBAPIError as error:
            raise _as_request_error(error.orig) from error
        except sqlite3.Error as error:
            raise _as_request_error(error) from error

    async def flush(self) -> None:
        """Make all commits so far safe from a power cut, or raise. Other queries go on meanwhile.

        The write-ahead log is synced directly. A checkpoint would skip that while a backup is reading.
        """
        if self._wal is None:
            return
        async with self._flushing:
            try:
                # After a failed sync, Linux calls the pages clean, and a second one would write nothing.
                if self._has_failed_to_flush and not await self._outside_transaction(_empty_wal):
                    raise OSError(errno.EBUSY, "it cannot be synced while another process reads it")
                self._has_failed_to_flush = False
                await in_thread(self._sync, self._wal)
            except OSError as error:
                raise _as_request_error(error) from error

    def _sync(self, descriptor: int) -> None:
        try:
            os.fdatasync(descriptor)
        except OSError:
            self._has_failed_to_flush = True
            raise

    async def give_back_space(self) -> None:
        """Shrink the file by its free pages, in steps that let other queries run in between."""
        has_shrunk = False
        while await self._outside_transaction(_vacuum_some):
            has_shrunk = True
        if has_shrunk:
            await self._outside_transaction(_empty_wal)

    async def _outside_transaction(self, work: Callable[[sqlite3.Connection], Outcome]) -> Outcome:
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._thread, work, _driver(self._connection))
        except sqlite3.Error as error:
            raise _as_request_error(error) from error

    def close(self) -> None:
        self._thread.shutdown()
        if self._wal is not None:
            os.close(self._wal)
        self._connection.close()
        self._engine.dispose()


def _configure(connection: sqlite3.Connection, _: object) -> None:
    # This must come first in a new file. In an old one, it takes effect with the next VACUUM.
    if _pragma(connection, "auto_vacuum") != _INCREMENTAL_VACUUM:
        connection.execute(f"PRAGMA auto_vacuum={_INCREMENTAL_VACUUM}")
    for pragma in _PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")


def _pragma(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchall()[0][0])


def _rebuild_if_old(connection: sqlite3.Connection) -> None:
    """Rewrite a file that release 0.1.0 made, so that it can shrink, and no free page holds a plain `env`."""
    try:
        if _pragma(connection, "auto_vacuum") != _INCREMENTAL_VACUUM:
            # The temporary copy is as large as the database.
            connection.execute("PRAGMA temp_store=FILE")
            connection.execute("VACUUM")
    except sqlite3.OperationalError as error:
        logger.warning("the database could not be rebuilt; the next start tries again", extra={"why": error})
    connection.execute("PRAGMA temp_store=MEMORY")
    # Until a checkpoint, the file still has its old pages. The last server may have died just before that.
    with suppress(sqlite3.OperationalError):
        _empty_wal(connection)


def _vacuum_some(connection: sqlite3.Connection) -> bool:
    """Cut a few free pages off the file. Return whether any went."""
    if (free := _pragma(connection, "freelist_count")) <= _FREE_PAGES_KEPT:
        return False
    connection.executescript(f"PRAGMA incremental_vacuum({_PAGES_PER_VACUUM_STEP})")
    return _pragma(connection, "freelist_count") < free


def _empty_wal(connection: sqlite3.Connection) -> bool:
    """Move the write-ahead log into the database, durably. Return False at once if a reader is in the way."""
    wait_ms = _pragma(connection, "busy_timeout")
    connection.execute("PRAGMA busy_timeout=0")
    try:
        return not _pragma(connection, "wal_checkpoint(TRUNCATE)")
    finally:
        connection.execute(f"PRAGMA busy_timeout={wait_ms}")


def _begin(connection: Connection) -> None:
    # Python's sqlite3 would leave schema changes and reads outside the transaction.
    _driver(connection).execute("BEGIN")


def migrate(connection: Connection, migrations: Path, keyring: Keyring | None = None) -> None:
    """Run a folder's Alembic migrations in the caller's transaction."""
    config = Config(attributes={"connection": connection, "keyring": keyring})
    config.set_main_option("script_location", str(migrations).replace("%", "%%"))
    command.upgrade(config, "head")


def _as_request_error(error: BaseException | None) -> RequestError:
    """Return the API error for a failure of SQLite, or of its files."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return disk_full()
    if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE):
        return disk_full()
    return Unavailable("storage_failed", f"The server's database failed: {error}.", retry_after_s=5)


def disk_full() -> StorageFull:
    return StorageFull(
        "host_disk_full",
        "The server's disk is full. Nothing is lost: work goes on when its operator frees some space.",
        retry_after_s=30,
    )
