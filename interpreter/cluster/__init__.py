"""Makes many servers one service. PostgreSQL says who owns a session, and an object store holds its saves.

A session has at most one owner. Only a node that holds its lease runs code, and a write to the directory
counts only at the epoch of the owner's claim.
"""

from importlib.util import find_spec

from interpreter.errors import SetupError


def require_cluster_extra() -> None:
    """Raise `SetupError` unless the libraries are installed that this package's modules import."""
    if not all(map(find_spec, ("asyncpg", "greenlet", "obstore"))):
        raise SetupError(
            "A cluster needs Cellblock's `cluster` extra. In its folder, run: pip install '.[cluster]'"
        )
