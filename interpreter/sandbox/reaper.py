"""A small process that removes chosen containers or pods when the server ends, however it ends."""

import os
import subprocess
import sys
from contextlib import suppress


class Reaper:
    """The server's handle on the reaper process, which acts when its stdin closes."""

    def __init__(self, removal_command: list[str]) -> None:
        """Start the process. It will run the command with the marked names added."""
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, *removal_command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",
            start_new_session=True,
        )

    def mark(self, container: str, should_remove: bool) -> None:
        """Set whether a container is removed when the server ends."""
        assert self._process.stdin is not None
        # If the reaper has died, containers are still removed, by the next server.
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{'+' if should_remove else '-'}{container}\n".encode())


def _reap(removal_command: list[str]) -> None:
    marked: set[str] = set()
    for line in sys.stdin:
        (marked.add if line[0] == "+" else marked.discard)(line[1:].strip())
    if marked:
        os.execv(removal_command[0], [*removal_command, *marked])


if __name__ == "__main__":
    _reap(sys.argv[1:])
