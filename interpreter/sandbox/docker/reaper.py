"""The command that removes containers for the reaper."""

import sys
from contextlib import suppress

import docker


def removal_command(host: str) -> list[str]:
    return [sys.executable, "-P", __file__, host]


if __name__ == "__main__":
    for container in sys.argv[2:]:
        with suppress(docker.errors.APIError):
            docker.APIClient(sys.argv[1]).remove_container(container, force=True)
