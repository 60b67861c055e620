"""Cellblock as an environment of Harbor's. Each trial has a session with root, in its task's image."""

import asyncio
import secrets
import shlex
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from harbor.environments import tar_transfer
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import COMPOSE_FILE_NAME
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode
from pydantic import Field

from interpreter.client.client import AsyncClient
from interpreter.client.options import LimitOptions
from interpreter.client.session import AsyncSession
from interpreter.client.task_images import ensure_image
from interpreter.client.whole_output import shell_exit_code, whole_output
from interpreter.common.limits import MIB
from interpreter.errors import Gone, NotFound

_ADMISSION_WAIT_S = 600
_MAX_OUTPUT_BYTES = 64 * MIB
# What a server allows by default. Tasks often ask for more storage than they use, as Docker ignores it.
_MAX_DISK_MB, _MAX_COMMAND_S = 4096, 3600


class CellblockOptions(EnvironmentOptions):
    """The options that `--ek NAME=VALUE` sets."""

    image: str | None = Field(None, description="An image's name or reference, in place of the task's own.")
    disk_mb: int | None = Field(None, description="The room for changes to the image, and for /tmp.")
    command_timeout_s: float = Field(_MAX_COMMAND_S, description="For a command that has no time limit.")


class CellblockEnvironment(BaseEnvironment):
    """A Harbor environment that is one Cellblock session."""

    options_model = CellblockOptions
    options: CellblockOptions
    _started: tuple[AsyncClient, AsyncSession] | None = None

    @staticmethod
    def type() -> str:
        return "cellblock"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(disable_internet=True)

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @property
    def session(self) -> AsyncSession:
        if self._started is None:
            raise RuntimeError("The environment has not been started.")
        return self._started[1]

    def _validate_definition(self) -> None:
        if (self.environment_dir / COMPOSE_FILE_NAME).exists():
            raise ValueError(f"Cellblock runs one container for a task, and reads no {COMPOSE_FILE_NAME}.")
        if self._host_mounts:
            raise ValueError("A Cellblock sandbox cannot mount folders of Harbor's host.")
        if not (self.options.image or self.task_env_config.docker_image):
            raise ValueError(
                "Cellblock builds no Dockerfile. Build the task's image, push or upload it, and name it in "
                "docker_image, under [environment] in task.toml, or with --ek image=NAME."
            )

    def _limits(self) -> LimitOptions:
        disk_mb = self.options.disk_mb or min(self._effective_storage_mb or _MAX_DISK_MB, _MAX_DISK_MB)
        limits = LimitOptions(disk_mb=disk_mb, execution_timeout_s=self.options.command_timeout_s)
        if self._effective_cpus:
            limits["cpus"] = self._effective_cpus
        if self._effective_memory_mb:
            limits["memory_mb"] = self._effective_memory_mb
        return limits

    async def start(self, force_build: bool) -> None:
        """Start the session, having pulled its image if that is new. There is nothing to build."""
        client = AsyncClient(retry_s=_ADMISSION_WAIT_S)
        try:
            session = await client.session(
                image=await ensure_image(client, self.options.image or self.task_env_config.docker_image),
                root=True,
                limits=self._limits(),
                env=self._startup_env(),
                egress=self.network_policy.network_mode != NetworkMode.NO_NETWORK,
                metadata={
                    "harbor_task": self.environment_name[:1000],
                    "harbor_trial": self.session_id[:1000],
                },
            )
        except BaseException:
            await client.close()
            raise
        self._started = client, session
        if workdir := self.task_env_config.workdir:
            await self._run_as_root(f"mkdir -p {shlex.quote(workdir)}")
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        if self._started is None:
            return
        (client, session), self._started = self._started, None
        async with client:
            if delete:
                await session.delete()
            else:
                self.logger.info(f"Kept the Cellblock session {session.id}.")

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Run a command in bash. Raise `RuntimeError` if it runs out of time or its sandbox is lost."""
        account = self._resolve_user(user)
        result = await self.session.command(
            command,
            cwd=cwd or self.task_env_config.workdir,
            env=self._merge_env(env) or {},
            timeout_s=timeout_sec or None,
            user=None if account is None else str(account),
        )
        if result.status == "timeout" or result.exit_code is None:
            raise RuntimeError(" ".join(result.notes))
        output = await whole_output(self.session, result, _MAX_OUTPUT_BYTES)
        stdout, stderr = output or (result.stdout, result.stderr)
        if result.cause or result.state_lost:
            stderr += "".join(f"[{note}]\n" for note in result.notes)
        return ExecResult(stdout=stdout, stderr=stderr, return_code=shell_exit_code(result.exit_code))

    async def _run_as_root(self, command: str) -> None:
        result = await self.exec(command, cwd="/", user="root")
        # A file may be written while it is packed.
        if not tar_transfer.tar_pack_succeeded(result.return_code, stderr=result.stderr):
            raise RuntimeError(f"`{command}` failed: {result.stderr}")

    @asynccontextmanager
    async def _archive_paths(self) -> AsyncIterator[tuple[Path, str]]:
        """Yield a local path and one in the sandbox, for an archive that is removed afterwards."""
        remote = f"/tmp/.transfer-{secrets.token_hex(8)}.tar.gz"
        with tempfile.TemporaryDirectory() as folder:
            try:
                yield Path(folder, "transfer.tar.gz"), remote
            finally:
                with suppress(NotFound, Gone):
                    await self.session.files.delete(remote)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self.session.files.upload(source_path, target_path)
        if (mode := Path(source_path).stat().st_mode & 0o777) & 0o111:
            await self._run_as_root(f"chmod {mode:o} {shlex.quote(target_path)}")

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        async with self._archive_paths() as (local, remote):
            await asyncio.to_thread(tar_transfer.pack_dir_to_file, source_dir, local, include_root=False)
            await self.session.files.upload(local, remote)
            await self._run_as_root(
                tar_transfer.remote_unpack_command(remote, target_dir, no_same_owner=True)
            )

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        await self.session.files.download(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        async with self._archive_paths() as (local, remote):
            await self._run_as_root(tar_transfer.remote_pack_command(source_dir, remote))
            await self.session.files.download(remote, local)
            await asyncio.to_thread(tar_transfer.extract_dir_from_file, local, target_dir)
