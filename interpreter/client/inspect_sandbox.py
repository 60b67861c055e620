"""The `cellblock` sandbox provider for Inspect AI. Each sample has a session."""

import errno
import os
import posixpath
import secrets
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    is_dockerfile,
    sandboxenv,
)
from pydantic import BaseModel

from interpreter.client import files_as_user
from interpreter.client.client import AsyncClient
from interpreter.client.inspect_compose import read_compose, variables_for
from interpreter.client.inspect_config import InspectConfig
from interpreter.client.options import CommandOptions
from interpreter.client.session import AsyncSession
from interpreter.client.task_images import ensure_image
from interpreter.client.whole_output import shell_exit_code, whole_output
from interpreter.common.limits import MIB
from interpreter.errors import Gone, NotFound, RequestError, TooLarge, Unavailable

_RUN_KEY = "inspect_run"
_RUN_ID = secrets.token_hex(8)
_ADMISSION_WAIT_S = 600
_USERS, _ROOT = (None, "user", "1000"), (None, "root", "0")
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


async def _options(
    client: AsyncClient, config: BaseModel | str | None, metadata: dict[str, str]
) -> InspectConfig:
    """Return a sample's options from any form of configuration, pulling a Compose file's image."""
    if isinstance(config, InspectConfig):
        return config
    if is_dockerfile(config):
        raise ValueError(
            "Cellblock builds no Dockerfile. Push or upload its image, and name that in a Compose file."
        )
    if isinstance(config, ComposeConfig):
        compose = config.model_dump()
    elif isinstance(config, str) and config.lower().endswith((".yaml", ".yml")):
        # Inspect's own parser refuses the top-level `version` and `name` that its Docker provider takes.
        compose = yaml.safe_load(Path(config).read_bytes())
    elif isinstance(config, str | None):
        return InspectConfig(image=config)
    else:
        raise TypeError(
            "The cellblock sandbox takes an image's name, a Compose file or an interpreter.InspectConfig."
        )
    options = read_compose(compose, variables_for(metadata))
    return options.model_copy(update={"image": await ensure_image(client, options.image or "")})


@sandboxenv(name="cellblock")
class CellblockSandbox(SandboxEnvironment):
    """An Inspect sandbox that is one Cellblock session."""

    def __init__(self, client: AsyncClient, session: AsyncSession) -> None:
        super().__init__()
        self._client, self.session = client, session
        self._folder, self._has_root = "/workspace", False
        self._default_user: str | None = None

    def _other_account(self, user: str | None) -> str | None:
        """Return the account to act as, or None if that is the session's own."""
        user = user or self._default_user
        if self._has_root:
            return None if user in _ROOT else user
        if user not in _USERS:
            raise SandboxUserUnsupportedError(
                f"This sandbox has no {user!r}, only 'user'. Give it InspectConfig(root=True)."
            )
        return None

    async def _prepare(self, options: InspectConfig) -> None:
        """Make the working folder. With root, give the workspace to the account that is to work in it."""
        info = await self.session.info()
        self._folder = posixpath.join(info.workdir, options.cwd or "")
        self._has_root, self._default_user = info.root, options.user
        commands = [["mkdir", "-p", self._folder]] if options.cwd else []
        if account := self._other_account(None):
            commands.append(["chown", "-R", account, "/workspace"])
        for argv in commands:
            if (result := await self.session.command(argv)).exit_code != 0:
                raise RuntimeError(
                    f"The sandbox could not be prepared: {result.stderr or ' '.join(result.notes)}"
                )

    @classmethod
    def config_files(cls) -> list[str]:
        # Not docker-compose.yml, which beside a task is as likely to be its repository's own.
        return ["compose.yaml", "compose.yml"]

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
        async with AsyncExitStack() as undo:
            client = await undo.enter_async_context(AsyncClient(retry_s=_ADMISSION_WAIT_S))
            options = await _options(client, config, metadata)
            labels = {_RUN_KEY: _RUN_ID, "inspect_task": task_name[:1000]}
            session = await client.session(**options.model_dump(exclude={"user", "cwd"}), metadata=labels)
            undo.push_async_callback(session.delete)
            sandbox = cls(client, session)
            await sandbox._prepare(options)
            undo.pop_all()
        return {"default": sandbox}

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
        account, folder = self._other_account(user), posixpath.join(self._folder, cwd or "")
        argv, stdin = cmd, input if isinstance(input, str) and len(input) <= _INLINE_INPUT_CHARS else None
        with _translate_errors():
            if input and stdin is None:
                await self.session.files.write(path := f"/tmp/.input-{secrets.token_hex(8)}", input)
                if account:
                    await self.session.command(["chown", account, path])
                argv = ["/bin/sh", "-c", _STDIN_FROM_FILE, path, *cmd]
            options = CommandOptions(stdin=stdin, cwd=folder, env=env or {}, timeout_s=timeout or None)
            if account:
                options["user"] = account
            result = await self.session.command(argv, **options)
            output = await whole_output(self.session, result, SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE)
        if output is None:
            limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(limit, result.stdout + result.stderr)
        stdout, stderr = output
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
        code = shell_exit_code(result.exit_code)
        return ExecResult(success=code == 0, returncode=code, stdout=stdout, stderr=stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        account, path = self._other_account(user), posixpath.join(self._folder, file)
        with _translate_errors(file):
            if account:
                await files_as_user.write(self.session, account, path, contents)
            else:
                await self.session.files.write(path, contents)

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> Any:
        account, path = self._other_account(user), posixpath.join(self._folder, file)
        max_bytes = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            with _translate_errors(file):
                if account:
                    data = await files_as_user.read(self.session, account, path, max_bytes=max_bytes)
                else:
                    data = await self.session.files.read(path, max_bytes=max_bytes)
        except TooLarge:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from None
        return data.decode() if text else data
