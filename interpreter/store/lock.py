"""The lock that lets only one server use a data folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from interpreter.errors import SetupError


@contextmanager
def exclusive(data_dir: Path) -> Iterator[None]:
    """Hold a data folder's lock for the block, or raise `SetupError` if another server holds it.

    The kernel releases the lock when its holder dies, so there is never a stale one.
    """
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(data_dir / "server.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise SetupError(f"Cannot use the data folder {data_dir}: {error.strerror}.") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(descriptor, 32).decode(errors="replace").strip()
            raise SetupError(
                f"Another server (process {holder}) is using {data_dir}. Stop it, or change --data-dir."
            ) from None
        # The pid is only for the next caller's error message, and not worth failing for on a full disk.
        with suppress(OSError):
            os.write(descriptor, b"%-15d\n" % os.getpid())
        yield
    finally:
        os.close(descriptor)
