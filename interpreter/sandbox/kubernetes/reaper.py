"""The command that deletes pods for the reaper."""

import asyncio
import sys
from contextlib import suppress

from interpreter.sandbox.contract import SandboxError
from interpreter.sandbox.kubernetes.api import Access, Api


def removal_command(access: Access) -> list[str]:
    return [sys.executable, "-P", "-m", __name__, *access]


async def _delete(api: Api, names: list[str]) -> None:
    for name in names:
        with suppress(SandboxError):
            await api.delete_pod(name)


if __name__ == "__main__":
    names_start = 1 + len(Access._fields)
    asyncio.run(_delete(Api(Access(*sys.argv[1:names_start])), sys.argv[names_start:]))
