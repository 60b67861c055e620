"""A run's stdin, which the server has left in a file."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def path_for(request: dict[str, Any]) -> str | None:
    """Return the file that holds a request's stdin, if it has any."""
    path: str | None = request["metadata"].get("cellblock_stdin")
    return path


@contextmanager
def opened(path: str) -> Iterator[int]:
    """Yield a descriptor of the file, which is removed so that code does not come across it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        Path(path).unlink()
        yield descriptor
    finally:
        os.close(descriptor)


def install(path: str) -> None:
    """Make the file this process's stdin, as `python script.py <file` would."""
    with opened(path) as descriptor:
        os.dup2(descriptor, 0)
    # The old object still takes descriptor 0 for the socket that it was at start.
    raw = io.FileIO(0, closefd=False)
    raw.name = "<stdin>"
    stream = io.TextIOWrapper(io.BufferedReader(raw), encoding="utf-8", newline="\n")
    for name in ("stdin", "__stdin__"):
        setattr(sys, name, stream)


def uninstall() -> None:
    """Give this process an empty stdin again, so that a later cell finds nothing of this one's."""
    with Path(os.devnull).open("rb") as devnull:
        os.dup2(devnull.fileno(), 0)


def failure(error: OSError) -> dict[str, Any]:
    """Return the error of a cell whose stdin is gone, as after the loss of a sandbox while it was held."""
    message = f"Nothing was run, as the run's stdin could not be opened: {error.strerror}."
    return {"ename": "StdinError", "evalue": message, "traceback": [f"StdinError: {message}"]}
