"""An AWS secret holds across the cluster."""

from tests.support.tenants import new_tenant


async def test_every_node_has_an_aws_secret_and_loses_it_when_a_plain_one_takes_its_name(a, b):
    async def listed():
        return (await b.api.request("GET", f"{tenant.path}/secrets")).expect(200)["items"]

    async with new_tenant(a.api) as tenant:
        secret = {"kind": "aws", "access_key_id": "key-id", "value": "the-key", "hosts": ["s3.example"]}
        shown = (await a.api.request("PUT", f"{tenant.path}/secrets/LAKE", secret)).expect(200)
        assert await listed() == [shown]
        await tenant.set_secret("LAKE", "a-plain-value", "api.example")
        assert [secret["kind"] for secret in await listed()] == ["plain"]
