"""The key that signs each project's alerts. It is made when first needed, and stored encrypted."""

import base64
import secrets
from typing import Literal

from pydantic import BaseModel

from interpreter.policy.audited_store import AuditedStore
from interpreter.policy.projects import Projects
from interpreter.policy.roles import Principal
from interpreter.store import audit_chain
from interpreter.store.registry import DocumentKey
from interpreter.store.sealing import EnvSealer

KEY_PREFIX = "whsec_"
_KIND = "alert_key"


class _StoredKey(BaseModel):
    format: Literal[1] = 1
    project_id: str
    sealed: str | None


class AlertKeys:
    """All projects' keys, in the form that Standard Webhooks' libraries take."""

    def __init__(self, store: AuditedStore, projects: Projects, sealer: EnvSealer) -> None:
        self._store, self._projects, self._sealer = store, projects, sealer
        self._by_project: dict[str, _StoredKey] = {}

    async def load(self) -> None:
        await self._store.watch(_KIND, _StoredKey, self._apply)

    def _apply(self, changed: list[_StoredKey], removed_ids: list[str]) -> None:
        for project_id in removed_ids:
            self._by_project.pop(project_id, None)
        self._by_project |= {key.project_id: key for key in changed}

    def keys_of(self, project_id: str) -> list[DocumentKey]:
        """Return what a project's key is stored under, if it has one."""
        return [(_KIND, project_id)] if project_id in self._by_project else []

    async def get(self, project_id: str) -> str:
        if project_id not in self._by_project:
            async with self._store.changing():
                if project_id not in self._by_project:
                    await self._make(project_id)
        return self._sealer.open(f"{_KIND}/{project_id}", self._by_project[project_id].sealed)["key"]

    async def replace(self, principal: Principal, project_id: str) -> str:
        async with self._store.changing():
            await self._make(
                project_id, audit_chain.entry("alert_key_replaced", project_id, actor=principal.actor)
            )
        return await self.get(project_id)

    async def _make(self, project_id: str, *entries: audit_chain.Record) -> None:
        self._projects.get(project_id)
        key = KEY_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()
        stored = _StoredKey(
            project_id=project_id, sealed=self._sealer.seal(f"{_KIND}/{project_id}", {"key": key})
        )
        await self._store.commit({(_KIND, project_id): stored}, *entries)
