"""The SDK's calls for projects, users, tokens, secrets, images, approvals, usage, the audit log and nodes."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Unpack
from urllib.parse import quote, urlencode

from interpreter.client.options import AuditOptions, SecretOptions, TokenOptions, UsageOptions
from interpreter.client.responses import error_from_response, parse
from interpreter.errors import RequestError
from interpreter.models import Approval, Image, ImportProgress, Node, Page, Readiness
from interpreter.models.admin import AlertKey, AuditRecord, NewToken, PolicyCheck, Project, Secret, Token
from interpreter.models.usage import UsageReport
from interpreter.models.users import User

if TYPE_CHECKING:
    import aiohttp

    from interpreter.client.connection import Connection

_PROGRESS_EVERY_S = 0.5
_CHUNK_BYTES = 2**20


def _path(*parts: str) -> str:
    return "/".join(["/v1", *(quote(part or " ", safe="") for part in parts)])


def _given(**values: str | None) -> dict[str, str]:
    return {name: value for name, value in values.items() if value is not None}


def _with_query(path: str, **values: str | None) -> str:
    return f"{path}?{urlencode(_given(**values))}".removesuffix("?")


def _as_query(options: Mapping[str, object]) -> dict[str, str]:
    """Return the options that were given, as text. A time with no zone is this machine's, as in Python."""

    def as_text(value: object) -> str:
        if isinstance(value, datetime):
            return value.astimezone().isoformat()
        return ",".join(value) if isinstance(value, list | tuple) else str(value)

    return {name: as_text(value) for name, value in options.items() if value is not None}


async def _chunks(file: BinaryIO) -> AsyncIterator[bytes]:
    """Read a caller's file, which aiohttp would close if it were given it."""
    while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
        yield chunk


async def _read_readiness(response: "aiohttp.ClientResponse") -> Readiness:
    body = await response.read()
    try:
        return parse(Readiness, body)
    except RequestError:
        # A 503 with another body is an ordinary error, such as a reverse proxy's.
        raise error_from_response(body, response.status, response.headers.get("Retry-After", "")) from None


class AsyncAdmin:
    """The administrative calls, at `client.admin`. Each needs the role that its route does."""

    def __init__(self, connection: "Connection") -> None:
        self._connection = connection

    async def ready(self) -> Readiness:
        """Return whether the server is ready. A failing server is a result, and is not asked again."""
        return await self._connection.request(
            "GET", "/readyz", _read_readiness, is_repeatable=False, accepted_statuses=(503,)
        )

    async def create_project(self, org: str, name: str, policy: Mapping[str, object] = {}) -> Project:
        """Create a project, and its organisation if that is new."""
        body = {"org": org, "name": name, "policy": policy}
        return parse(Project, await self._connection.send("POST", _path("projects"), body))

    async def projects(self) -> list[Project]:
        """List the projects that the token can see."""
        return await self._connection.get_all_pages(Page[Project], _path("projects"))

    async def project(self, id_or_name: str) -> Project:
        """Return a project with its policy, or raise `NotFound`."""
        return await self._connection.get(Project, _path("projects", id_or_name))

    async def set_policy(self, project: str, policy: Mapping[str, object]) -> Project:
        """Replace a project's whole policy."""
        path = _path("projects", project, "policy")
        return parse(Project, await self._connection.send("PUT", path, policy, is_repeatable=True))

    async def check_policy(self, text: str) -> PolicyCheck:
        """Return what is wrong with a policy in JSON or TOML, and change nothing."""
        checked = await self._connection.send(
            "POST", _path("policy-checks"), {"text": text}, is_repeatable=True
        )
        return parse(PolicyCheck, checked)

    async def alert_key(self, project: str, *, replace: bool = False) -> str:
        """Return the key that signs a project's alerts, after making a new one if asked to `replace` it."""
        path = _path("projects", project, "alert-key")
        return parse(
            AlertKey, await self._connection.send("POST" if replace else "GET", path, is_repeatable=True)
        ).key

    async def delete_project(self, project: str) -> None:
        """Delete a project with its tokens and secrets. Its audit records stay."""
        await self._connection.send("DELETE", _path("projects", project))

    async def users(self, project: str | None = None) -> list[User]:
        """List the users who have signed in: one project's, or all that the caller can see."""
        return await self._connection.get_all_pages(Page[User], _path("users"), **_given(project_id=project))

    async def user(self, id_or_name: str) -> User:
        """Return a user, or raise `NotFound`."""
        return await self._connection.get(User, _path("users", id_or_name))

    async def remove_user(self, id_or_name: str) -> None:
        """Shut a user out, whatever their issuer says, and revoke their own tokens."""
        await self._connection.send("DELETE", _path("users", id_or_name), is_repeatable=True)

    async def restore_user(self, id_or_name: str) -> User:
        """Let a removed user sign in again."""
        path = _path("users", id_or_name, "restore")
        return parse(User, await self._connection.send("POST", path, is_repeatable=True))

    async def create_token(self, role: str, **options: Unpack[TokenOptions]) -> NewToken:
        """Create a token with a role. Only this result holds the token's value."""
        return parse(
            NewToken, await self._connection.send("POST", _path("tokens"), {"role": role, **options})
        )

    async def tokens(self, project: str | None = None) -> list[Token]:
        """List the valid tokens of one project, or of all that the caller can see."""
        return await self._connection.get_all_pages(
            Page[Token], _path("tokens"), **{"project_id": project} if project else {}
        )

    async def revoke_token(self, token_id: str) -> None:
        """Revoke a token, and close the connections that use it."""
        await self._connection.send("DELETE", _path("tokens", token_id))

    async def set_secret(
        self, project: str, name: str, value: str, hosts: Sequence[str], **options: Unpack[SecretOptions]
    ) -> Secret:
        """Create or replace a secret, which the egress proxy uses for `hosts` only."""
        path, body = _path("projects", project, "secrets", name), {"value": value, "hosts": hosts, **options}
        return parse(Secret, await self._connection.send("PUT", path, body, is_repeatable=True))

    async def secrets(self, project: str) -> list[Secret]:
        """List a project's secrets, without their values."""
        return (await self._connection.get(Page[Secret], _path("projects", project, "secrets"))).items

    async def delete_secret(self, project: str, name: str) -> None:
        """Delete one of a project's secrets."""
        await self._connection.send("DELETE", _path("projects", project, "secrets", name))

    async def pull_image(
        self,
        name: str,
        source: str,
        *,
        username: str | None = None,
        password: str | None = None,
        python: str | None = None,
        project: str | None = None,
        wait: bool = True,
        on_progress: Callable[[ImportProgress], None] | None = None,
    ) -> Image:
        """Pull an image from a registry for a project, and return it when sessions can use it.

        With `wait=False` it returns at once, and `get_image` shows how the pull goes on.
        """
        body: dict[str, object] = {"name": name, "source": source, "wait": wait, **_given(python=python)}
        if credentials := _given(username=username, password=password):
            body["credentials"] = credentials
        path = _with_query(_path("images"), project_id=project)
        sending = self._connection.send("POST", path, body, is_repeatable=True)
        return await self._await_import(sending, name, project, on_progress)

    async def upload_image(
        self,
        name: str,
        archive: str | os.PathLike[str] | BinaryIO,
        *,
        python: str | None = None,
        project: str | None = None,
        on_progress: Callable[[ImportProgress], None] | None = None,
    ) -> Image:
        """Stream a `docker save`, OCI or root-filesystem archive to a project, and return the ready image."""

        def open_body() -> object:
            return Path(archive).open("rb") if isinstance(archive, str | os.PathLike) else _chunks(archive)

        sending = self._connection.request(
            "PUT",
            _with_query(_path("images", name), project_id=project, python=python),
            lambda response: response.read(),
            is_repeatable=isinstance(archive, str | os.PathLike),
            data=open_body,
            # So that a refusal comes before any of the archive is read.
            expect100=True,
        )
        return await self._await_import(sending, name, project, on_progress)

    async def _await_import(
        self,
        sending: Awaitable[bytes],
        name: str,
        project: str | None,
        on_progress: Callable[[ImportProgress], None] | None,
    ) -> Image:
        request = asyncio.ensure_future(sending)
        try:
            while on_progress and not (await asyncio.wait([request], timeout=_PROGRESS_EVERY_S))[0]:
                with suppress(RequestError):
                    if progress := (await self.get_image(name, project=project)).progress:
                        on_progress(progress)
            return parse(Image, await request)
        finally:
            request.cancel()

    async def get_image(self, name: str, *, project: str | None = None) -> Image:
        """Return an image, with the state of its import, or raise `NotFound`."""
        return await self._connection.get(Image, _path("images", name), **_given(project_id=project))

    async def images(self, project: str | None = None) -> list[Image]:
        """List the server's images and the project's own, by name."""
        return await self._connection.get_all_pages(
            Page[Image], _path("images"), **_given(project_id=project)
        )

    async def delete_image(self, name: str, *, project: str | None = None) -> None:
        """Delete a project's image, or stop its import. Sessions and snapshots that have it keep it."""
        await self._connection.send("DELETE", _with_query(_path("images", name), project_id=project))

    async def approvals(self) -> list[Approval]:
        """List the pending approvals. A `preview` is None until its dry run has ended."""
        return await self._connection.get_all_pages(Page[Approval], _path("approvals"))

    async def approval(self, approval_id: str) -> Approval:
        """Return an approval, after waiting for the dry run that makes its preview."""
        return await self._connection.get(Approval, _path("approvals", approval_id))

    async def _post_to_approval(self, approval_id: str, verb: str, **body: str | None) -> Approval:
        path = _path("approvals", approval_id, verb)
        return parse(Approval, await self._connection.send("POST", path, _given(**body)))

    async def renew_preview(self, approval_id: str) -> Approval:
        """Make an approval's dry run again, on the session as it is now."""
        return await self._post_to_approval(approval_id, "preview")

    async def approve(
        self, approval_id: str, comment: str | None = None, *, preview_id: str | None = None
    ) -> Approval:
        """Let held code or a held request go ahead. With `preview_id`, only if that preview is not stale."""
        return await self._post_to_approval(approval_id, "approve", comment=comment, preview_id=preview_id)

    async def reject(self, approval_id: str, comment: str | None = None) -> Approval:
        """Refuse the code or the outbound request that waits for an approval."""
        return await self._post_to_approval(approval_id, "reject", comment=comment)

    async def nodes(self) -> list[Node]:
        """List a cluster's nodes, oldest first. A single server lists itself."""
        return (await self._connection.get(Page[Node], _path("nodes"))).items

    async def drain(self, node: str, *, undo: bool = False) -> Node:
        """Move a node's sessions to the others, and have it take no more until `undo`."""
        method, path = "DELETE" if undo else "POST", _path("nodes", node, "drain")
        return parse(Node, await self._connection.send(method, path, is_repeatable=True))

    async def audit(self, **wanted: Unpack[AuditOptions]) -> list[AuditRecord]:
        """List the audit records that match the given filters, oldest first."""
        return await self._connection.get_all_pages(Page[AuditRecord], _path("audit"), **_as_query(wanted))

    async def usage(self, **wanted: Unpack[UsageOptions]) -> UsageReport:
        """Return what each project, or each user, has used in a period."""
        return await self._connection.get(UsageReport, _path("usage"), **_as_query(wanted))

    async def usage_csv(self, **wanted: Unpack[UsageOptions]) -> bytes:
        """Return the same as a CSV file, for a spreadsheet."""
        path = _with_query(_path("usage", "export"), **_as_query(wanted))
        return await self._connection.send("GET", path, is_repeatable=True)
