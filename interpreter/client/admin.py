"""Projects, tokens, secrets, approvals and the audit log. Each call needs the role that its route does."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Unpack
from urllib.parse import quote

from interpreter.client.options import AuditOptions, TokenOptions
from interpreter.client.replies import parse, refusal
from interpreter.errors import RequestError
from interpreter.models import Approval, Page, Readiness
from interpreter.models.admin import AuditRecord, NewToken, Project, Secret, Token

if TYPE_CHECKING:
    import aiohttp

    from interpreter.client.connection import Connection


def _path(*parts: str) -> str:
    return "/".join(["/v1", *(quote(part or " ", safe="") for part in parts)])


async def _read_readiness(response: "aiohttp.ClientResponse") -> Readiness:
    body = await response.read()
    try:
        return parse(Readiness, body)
    except RequestError:
        # A 503 with another body is an ordinary error, such as a reverse proxy's.
        raise refusal(body, response.status, response.headers.get("Retry-After", "")) from None


class AsyncAdmin:
    def __init__(self, connection: "Connection") -> None:
        self._connection = connection

    async def ready(self) -> Readiness:
        """Return whether the server is ready. A failing server is a result, and is not asked again."""
        return await self._connection.request(
            "GET", "/readyz", _read_readiness, is_repeatable=False, also_fine=(503,)
        )

    async def create_project(self, org: str, name: str, policy: Mapping[str, object] = {}) -> Project:
        body = {"org": org, "name": name, "policy": policy}
        return parse(Project, await self._connection.send("POST", _path("projects"), body))

    async def projects(self) -> list[Project]:
        return await self._connection.pages(Page[Project], _path("projects"))

    async def project(self, id_or_name: str) -> Project:
        return await self._connection.get(Project, _path("projects", id_or_name))

    async def set_policy(self, project: str, policy: Mapping[str, object]) -> Project:
        path = _path("projects", project, "policy")
        return parse(Project, await self._connection.send("PUT", path, policy, is_repeatable=True))

    async def delete_project(self, project: str) -> None:
        await self._connection.send("DELETE", _path("projects", project))

    async def create_token(self, role: str, **options: Unpack[TokenOptions]) -> NewToken:
        return parse(
            NewToken, await self._connection.send("POST", _path("tokens"), {"role": role, **options})
        )

    async def tokens(self, project: str | None = None) -> list[Token]:
        return await self._connection.pages(
            Page[Token], _path("tokens"), **{"project_id": project} if project else {}
        )

    async def revoke_token(self, token_id: str) -> None:
        await self._connection.send("DELETE", _path("tokens", token_id))

    async def set_secret(self, project: str, name: str, value: str, hosts: Sequence[str]) -> Secret:
        path, body = _path("projects", project, "secrets", name), {"value": value, "hosts": hosts}
        return parse(Secret, await self._connection.send("PUT", path, body, is_repeatable=True))

    async def secrets(self, project: str) -> list[Secret]:
        return (await self._connection.get(Page[Secret], _path("projects", project, "secrets"))).items

    async def delete_secret(self, project: str, name: str) -> None:
        await self._connection.send("DELETE", _path("projects", project, "secrets", name))

    async def approvals(self) -> list[Approval]:
        """The pending ones. A `preview` is None until its dry run has ended."""
        return await self._connection.pages(Page[Approval], _path("approvals"))

    async def approval(self, approval_id: str) -> Approval:
        """It waits for the dry run."""
        return await self._connection.get(Approval, _path("approvals", approval_id))

    async def _decide(self, approval_id: str, verb: str, comment: str | None) -> Approval:
        path = _path("approvals", approval_id, verb)
        return parse(Approval, await self._connection.send("POST", path, {"comment": comment}))

    async def approve(self, approval_id: str, comment: str | None = None) -> Approval:
        return await self._decide(approval_id, "approve", comment)

    async def reject(self, approval_id: str, comment: str | None = None) -> Approval:
        return await self._decide(approval_id, "reject", comment)

    async def audit(self, **wanted: Unpack[AuditOptions]) -> list[AuditRecord]:
        query = {name: str(value) for name, value in wanted.items()}
        return await self._connection.pages(Page[AuditRecord], _path("audit"), **query)
