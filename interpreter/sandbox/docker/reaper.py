"""A small process that removes chosen containers when the server ends, however it ends."""

import subprocess
import sys
from contextlib import suppress


class Reaper:
    """The server's handle on the reaper process, which acts when its stdin closes."""

    def __init__(self, host: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, host],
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


def _reap(host: str) -> None:
    marked: set[str] = set()
    for line in sys.stdin:
        (marked.add if line[0] == "+" else marked.discard)(line[1:].strip())
    for container in marked:
        import docker

        with suppress(docker.errors.APIError):
            docker.APIClient(host).remove_container(container, force=True)


if __name__ == "__main__":
    _reap(sys.argv[1])
