"""A project of its own for a test, with a client for each role."""

import uuid
from contextlib import AsyncExitStack, asynccontextmanager

from tests.support.client import SMALL, Box, connect, eventually


class Tenant:
    def __init__(self, operator, stack, project):
        self.operator, self._stack, self.id = operator, stack, project["id"]
        self.path = f"/v1/projects/{self.id}"

    async def client(self, role="runner", **fields):
        request = {"project_id": self.id, "role": role, **fields}
        made = (await self.operator.request("POST", "/v1/tokens", request)).expect(201)
        api = await self._stack.enter_async_context(connect(self.operator.server, made["token"]))
        api.token, api.token_id = made["token"], made["id"]
        return api

    async def box(self, **fields):
        return await (await self.client()).create(limits=SMALL, **fields)

    async def seen_by(self, role, box):
        return Box(await self.client(role), box.session)

    async def set_policy(self, **policy):
        (await self.operator.request("PUT", f"{self.path}/policy", policy)).expect(200)

    async def allow(self, *rules, **policy):
        await self.set_policy(egress=[{"match": r} if isinstance(r, str) else r for r in rules], **policy)

    async def set_secret(self, name, value, *hosts):
        request = {"value": value, "hosts": hosts}
        (await self.operator.request("PUT", f"{self.path}/secrets/{name}", request)).expect(200)

    async def audit(self, *types):
        page = (await self.operator.request("GET", f"/v1/audit?limit=1000&project_id={self.id}")).expect(200)
        return [record for record in page["items"] if not types or record["type"] in types]

    async def pending(self, count=1):
        async def found():
            listed = (await self.operator.request("GET", "/v1/approvals")).expect(200)["items"]
            return len(own := [a for a in listed if a["project_id"] == self.id]) == count and (own or [None])

        return await eventually(found)

    async def clear(self):
        for kind in ("sessions", "snapshots", "volumes"):
            listed = await self.operator.request("GET", f"/v1/{kind}?project_id={self.id}")
            for item in listed.json.get("items", []):
                await self.operator.request("DELETE", f"/v1/{kind}/{item['id']}")


@asynccontextmanager
async def new_tenant(operator, **policy):
    request = {"org": "acme", "name": uuid.uuid4().hex, "policy": policy}
    project = (await operator.request("POST", "/v1/projects", request)).expect(201)
    async with AsyncExitStack() as stack:
        tenant = Tenant(operator, stack, project)
        stack.push_async_callback(tenant.clear)
        yield tenant
