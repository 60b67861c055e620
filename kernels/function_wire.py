"""How a cell's code hands a function call to the supervisor, and gets the reply.

Each call is one connection to the cell's socket. The code sends a line of JSON, `{name, arguments}`, and
reads the reply to its end: `{value}`, or `{error, kind}`. Closing the connection abandons the call.
"""

MAX_CALL_BYTES = 1 << 20
MAX_OPEN_CALLS = 64
"""How many of a cell's calls the host has at once. Others wait for their turn."""


def address(request_id: str) -> str:
    """Return the address of a cell's socket. It is abstract, and so needs no room on a disk."""
    return f"\0cellblock.functions.{request_id}"
