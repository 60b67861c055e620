"""A command's whole output, of which its result has only the two ends if it is long."""

from interpreter.client.results import Command
from interpreter.client.session import AsyncSession


async def whole_output(session: AsyncSession, result: Command, max_bytes: int) -> tuple[str, str] | None:
    """Return a command's stdout and stderr, or None if one is past `max_bytes` or was not kept whole."""
    if not result.truncated:
        return result.stdout, result.stderr
    streams = {"stdout": bytearray(), "stderr": bytearray()}
    async for event in await session.process(result.id):
        if event.type == "command_output":
            streams[dict(event)["stream"]] += event.text.encode()
        if event.type == "gap" or max(map(len, streams.values())) > max_bytes:
            return None
    return streams["stdout"].decode(), streams["stderr"].decode()


def shell_exit_code(exit_code: int) -> int:
    """Return an exit code as a shell gives it, which adds 128 to the number of a signal."""
    return exit_code if exit_code >= 0 else 128 - exit_code
