"""A server with sign-in, and the projects acme/data and acme/sales."""

import json
from contextlib import AsyncExitStack, asynccontextmanager

from tests.support.client import connect
from tests.support.provider import sign_in
from tests.support.tenants import Tenant


class Company:
    def __init__(self, operator, realm, stack):
        self.operator, self.server, self.realm, self._stack = operator, operator.server, realm, stack

    async def with_token(self, token, server=None):
        api = await self._stack.enter_async_context(connect(server or self.server, token))
        api.token = token
        return api

    async def user(self, name, groups, **claims):
        """A client with a JWT."""
        return await self.with_token(self.realm.jwt(name, groups, **claims))

    async def signed_in(self, name, groups):
        self.realm.set_groups(**{name: groups})
        return await self.with_token(await sign_in(self.operator, name))

    async def own_token(self, user, role="runner", **fields):
        made = (await user.request("POST", "/v1/tokens", {"role": role, **fields})).expect(201)
        return await self.with_token(made["token"])


async def identity(api, query=""):
    return await api.request("GET", f"/v1/identity{query}")


@asynccontextmanager
async def company_on(operator, realm):
    realm.register(operator.server.url)
    async with AsyncExitStack() as stack:
        company = Company(operator, realm, stack)
        for name in ("data", "sales"):
            made = (await operator.request("POST", "/v1/projects", {"org": "acme", "name": name})).expect(201)
            setattr(company, name, tenant := Tenant(operator, stack, made))
            stack.push_async_callback(tenant.clear)
        yield company


@asynccontextmanager
async def new_company(own_server, realm, server_settings=(), **changes):
    operator = await own_server(oidc=json.dumps(realm.setting(**changes)), **dict(server_settings))
    async with company_on(operator, realm) as company:
        yield company
