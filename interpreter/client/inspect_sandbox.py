"""The `cellblock` sandbox provider for Inspect AI. Each sample has a session."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

from interpreter.client.client import AsyncClient
from interpreter.client.inspect_config import InspectConfig
from interpreter.client.results import Command
from interpreter.client.session import AsyncSession
from interpreter.common.limits import MIB
from interpreter.errors import Gone, NotFound, RequestError, TooLarge, Unavailable

_RUN_KEY = "inspect_run"
_RUN_ID = secrets.token_hex(8)
_ADMISSION_WAIT_S = 600
_USERS = (None, "user", "1000")
# Input may grow sixfold as JSON, and must still fit in a request.
_INLINE_INPUT_CHARS = MIB // 2
_STDIN_FROM_FILE = 'exec <"$0" && /bin/rm -f -- "$0" && exec "$@"'
_ERRNOS = {
    "file_not_found": errno.ENOENT,
    "permission_denied": errno.EACCES,
    "is_a_directory": errno.EISDIR,
    "not_a_directory": errno.ENOTDIR,
    "file_exists": errno.EEXIST,
    "disk_full": errno.ENOSPC,
}
_NOT_RUNNABLE = 126


@contextmanager
def _translate_errors(path: str = "") -> Iterator[None]:
    """Turn the SDK's errors into those that Inspect expects of a sandbox."""
    try:
        yield
    except RequestError as error:
        if number := _ERRNOS.get(error.code):
            raise OSError(number, os.strerror(number), path) from None
        if isinstance(error, Unavailable | Gone | NotFound):
            raise SandboxUnavailableError(error.message) from error
        raise


def _require_supported_user(user: str | None) -> None:
    if user not in _USERS:
        raise SandboxUserUnsupportedError(f"Cellblock runs everything as 'user', and has no {user!r}.")


@sandboxenv(name="cellblock")
class CellblockSandbox(SandboxEnvironment):
    """An Inspect sandbox that is one Cellblock session."""

    def __init__(self, client: AsyncClient, session: AsyncSession) -> None:
        super().__init__()
        self._client, self.session = client, session

    @classmethod
    def default_concurrency(cls) -> int:
        return 8

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> InspectConfig:
        return InspectConfig(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: BaseModel | str | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if not isinstance(config, InspectConfig | str | None):
            raise TypeError("The cellblock sandbox takes an image's name or an interpreter.InspectConfig.")
        options = config if isinstance(config, InspectConfig) else InspectConfig(image=config)
        client = AsyncClient(retry_s=_ADMISSION_WAIT_S)
        try:
            labels = {_RUN_KEY: _RUN_ID, "inspect_task": task_name[:1000]}
            session = await client.session(**options.model_dump(), metadata=labels)
        except BaseException:
            await client.close()
            raise
        return {"default": cls(client, session)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: BaseModel | str | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            sandbox = environment.as_type(cls)
            async with sandbox._client:
                await sandbox.session.delete()

    @classmethod
    async def task_cleanup(cls, task_name: str, config: BaseModel | str | None, cleanup: bool) -> None:
        """Delete this run's remaining sessions, or print their ids if `cleanup` is false.

        Inspect calls it when all tasks are over, for samples that were interrupted or are to be kept.
        """
        async with AsyncClient() as client:
            for leftover in [
                found for found in await client.sessions() if found.metadata.get(_RUN_KEY) == _RUN_ID
            ]:
                if cleanup:
                    await (await client.get_session(leftover.id)).delete()
                else:
                    print(f"Kept the session {leftover.id}. `inspect sandbox cleanup cellblock` deletes it.")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        async with AsyncClient() as client:
            for leftover in await client.sessions():
                if _RUN_KEY in leftover.metadata and id in (None, leftover.id):
                    await (await client.get_session(leftover.id)).delete()
                    print(f"Deleted the session {leftover.id}.")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """Run a command in the session. One that timed out is never run again, despite `timeout_retry`."""
        _require_supported_user(user)
        argv, stdin = cmd, input if isinstance(input, str) and len(input) <= _INLINE_INPUT_CHARS else None
        with _translate_errors():
            if input and stdin is None:
                await self.session.files.write(path := f"/tmp/.input-{secrets.token_hex(8)}", input)
                argv = ["/bin/sh", "-c", _STDIN_FROM_FILE, path, *cmd]
            result = await self.session.command(
                argv, stdin=stdin, cwd=cwd, env=env or {}, timeout_s=timeout or None
            )
            stdout, stderr = (
                await self._full_output(result) if result.truncated else (result.stdout, result.stderr)
            )
        if result.status == "timeout":
            raise SandboxTimeoutError(
                " ".join(result.notes), reason="command", truncated_output=stdout + stderr
            )
        if result.cause == "output_limit":
            raise OutputLimitExceededError("the server's max_output_mb", result.stdout + result.stderr)
        if result.status == "rejected":
            raise PermissionError(errno.EACCES, " ".join(result.notes), cmd[0])
        if result.exit_code is None:
            raise SandboxUnavailableError(" ".join(result.notes))
        if (result.exit_code, stderr) == (_NOT_RUNNABLE, f"{cmd[0]}: Permission denied\n"):
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        if result.cause or result.state_lost:
            stderr += "".join(f"[{note}]\n" for note in result.notes)
        code = result.exit_code if result.exit_code >= 0 else 128 - result.exit_code
        return ExecResult(success=code == 0, returncode=code, stdout=stdout, stderr=stderr)

    async def _full_output(self, result: Command) -> tuple[str, str]:
        """Read a command's whole stdout and stderr from the log, as a result has only their two ends."""
        streams = {"stdout": bytearray(), "stderr": bytearray()}
        async for event in await self.session.process(result.id):
            if event.type == "command_output":
                streams[dict(event)["stream"]] += event.text.encode()
            if (
                event.type == "gap"
                or max(map(len, streams.values())) > SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
            ):
                raise OutputLimitExceededError(
                    SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, result.stdout + result.stderr
                )
        return streams["stdout"].decode(), streams["stderr"].decode()

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        _require_supported_user(user)
        with _translate_errors(file):
            await self.session.files.write(file, contents)

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> Any:
        _require_supported_user(user)
        try:
            with _translate_errors(file):
                data = await self.session.files.read(
                    file, max_bytes=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
                )
        except TooLarge:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from None
        return data.decode() if text else data
