"""The async client, which opens sessions and runs code that needs none."""

import base64
import json
import ssl
from collections.abc import Iterable, Mapping
from typing import Any, Self, Unpack
from urllib.parse import quote

from interpreter import models
from interpreter.client.admin import AsyncAdmin
from interpreter.client.awaitable_context import awaitable_context
from interpreter.client.batches import AsyncBatch, batch_path
from interpreter.client.jobs import AsyncCell, run_cell, start_cell
from interpreter.client.locate import locate
from interpreter.client.options import BatchRun, Metadata, RunOptions, SessionOptions
from interpreter.client.responses import parse
from interpreter.client.results import Execution
from interpreter.client.session import AsyncSession
from interpreter.client.volumes import AsyncVolume, volume_path
from interpreter.errors import Conflict
from interpreter.models import Page
from interpreter.models.admin import Identity

RETRY_S = 60.0


class AsyncClient:
    """An async client of one Cellblock server."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        retry_s: float = RETRY_S,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """Set the server's URL and token, without connecting yet.

        The defaults are CELLBLOCK_URL and CELLBLOCK_TOKEN, or else those of `cellblock login` or of the local
        server. A request to a server that is down or full is retried for up to `retry_s`.
        """
        # aiohttp takes as long to import as all the rest.
        from interpreter.client.connection import Connection

        self._connection = Connection(*locate(url, token), retry_s, tls)
        self.admin = AsyncAdmin(self._connection)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the client's connections. Its sessions stay open."""
        await self._connection.close()

    @awaitable_context
    async def session(self, name: str | None = None, **options: Unpack[SessionOptions]) -> AsyncSession:
        """Create a session, or return the one that has this name."""
        created = await self._connection.post_idempotent("/v1/sessions", {"name": name, **options})
        return AsyncSession(self._connection, parse(models.Session, created), is_ours=True)

    @awaitable_context
    async def get_session(self, id_or_name: str) -> AsyncSession:
        """Return an existing session, or raise `NotFound`."""
        found = await self._connection.get(
            models.Session, f"/v1/sessions/{quote(id_or_name or ' ', safe='')}"
        )
        return AsyncSession(self._connection, found, is_ours=False)

    async def sessions(
        self, *, closed: bool = False, metadata: Metadata | None = None
    ) -> list[models.Session]:
        """List the open sessions, or with `closed=True` those that have ended, that have this `metadata`."""
        wanted = (metadata or {}).items()
        query = {
            f"metadata[{key}]": value if isinstance(value, str) else json.dumps(value)
            for key, value in wanted
        }
        state = "closed" if closed else "open"
        return await self._connection.get_all_pages(
            Page[models.Session], "/v1/sessions", state=state, **query
        )

    async def identity(self, *, project: str | None = None) -> Identity:
        """Return whose the token is, and what it may do: in `project`, for a user who has several."""
        return await self._connection.get(Identity, "/v1/identity", **_in_project(project))

    async def sign_out(self) -> None:
        """Revoke the token, which must be from a sign-in."""
        await self._connection.send("DELETE", "/v1/sign-in")

    async def run(self, code: str, **options: Unpack[RunOptions]) -> Execution:
        """Run code in a fresh sandbox, which is then destroyed."""
        return await run_cell(self._connection, "/v1/run", _run_body({"code": code, **options}))

    async def start(self, code: str, **options: Unpack[RunOptions]) -> AsyncCell:
        """Start code in a fresh sandbox, as `run` does, but return once the sandbox has it."""
        return await start_cell(self._connection, "/v1/run", _run_body({"code": code, **options}))

    async def batch(
        self,
        runs: Iterable[str | BatchRun],
        *,
        metadata: Metadata | None = None,
        reuse_sandboxes: bool = False,
    ) -> AsyncBatch:
        """Submit many programs to run in fresh sandboxes. Each is code, or `code` with `run`'s options."""
        bodies = [{"code": run} if isinstance(run, str) else _run_body(run) for run in runs]
        body = {"runs": bodies, "metadata": metadata or {}, "reuse_sandboxes": reuse_sandboxes}
        created = await self._connection.post_idempotent("/v1/batches", body)
        return AsyncBatch(self._connection, parse(models.Batch, created))

    async def get_batch(self, batch_id: str) -> AsyncBatch:
        """Return an existing batch, or raise `NotFound`."""
        found = await self._connection.get(models.Batch, batch_path(batch_id), limit=0)
        return AsyncBatch(self._connection, found)

    async def batches(self, *, project: str | None = None) -> list[models.Batch]:
        """List the project's batches, oldest first."""
        return await self._connection.get_all_pages(Page[models.Batch], "/v1/batches", **_in_project(project))

    async def snapshots(self) -> list[models.Snapshot]:
        """List the project's snapshots."""
        return await self._connection.get_all_pages(Page[models.Snapshot], "/v1/snapshots")

    async def delete_snapshot(self, id_or_name: str) -> None:
        """Delete a snapshot by its id or name."""
        await self._connection.send("DELETE", f"/v1/snapshots/{quote(id_or_name or ' ', safe='')}")

    async def volume(
        self, name: str, *, size_mb: int | None = None, project: str | None = None
    ) -> AsyncVolume:
        """Create a volume, or return the one that has this name. `project` is for the operator."""
        path = "/v1/volumes" + (f"?project_id={quote(project, safe='')}" if project else "")
        try:
            reply = await self._connection.send(
                "POST", path, {"name": name, "size_mb": size_mb}, is_repeatable=True
            )
        except Conflict:
            found = await self._connection.get(models.Volume, volume_path(name), **_in_project(project))
            if size_mb not in (None, found.size_mb):
                message = f"The volume {name!r} exists with size_mb {found.size_mb}, not {size_mb}."
                raise Conflict("volume_exists", message) from None
            return AsyncVolume(self._connection, found)
        return AsyncVolume(self._connection, parse(models.Volume, reply))

    async def get_volume(self, id_or_name: str, *, project: str | None = None) -> AsyncVolume:
        """Return an existing volume or shared folder, or raise `NotFound`."""
        found = await self._connection.get(models.Volume, volume_path(id_or_name), **_in_project(project))
        return AsyncVolume(self._connection, found)

    async def volumes(self, *, project: str | None = None) -> list[models.Volume]:
        """List the project's volumes and shared folders."""
        return await self._connection.get_all_pages(
            Page[models.Volume], "/v1/volumes", **_in_project(project)
        )


def _run_body(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's fields with its files as base64."""
    files = {
        path: base64.b64encode(content.encode() if isinstance(content, str) else content).decode()
        for path, content in fields.get("files", {}).items()
    }
    return {**fields, "files": files} if files else dict(fields)


def _in_project(project: str | None) -> dict[str, str]:
    return {"project_id": project} if project else {}
