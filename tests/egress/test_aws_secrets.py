"""Setting, listing and storing a secret of kind aws."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

from interpreter.cli import app
from interpreter.policy import aws_secrets
from tests.support.aws import KEY, KEY_ID, ROLE
from tests.support.client import connect
from tests.support.server import TOKEN

pytestmark = pytest.mark.in_memory
PATH = "/v1/projects/default/secrets"
SECRET = {"kind": "aws", "access_key_id": KEY_ID, "value": KEY, "hosts": ["s3.example"]}
POLICY = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "s3:Get*", "Resource": "*"}]}


async def test_a_bad_secret_is_refused_by_its_field(api, monkeypatch):
    role = {"role_arn": ROLE}
    for fields, words in (
        ({"kind": "plain"}, 'access_key_id: it is for a secret with the kind "aws"'),
        ({"kind": "gcp"}, "kind"),
        ({"access_key_id": None}, "access_key_id: an AWS secret needs it"),
        ({"access_key_id": "a\r\nb: c"}, "access_key_id: it looks like"),
        ({"region": "eu.example/"}, "region: it looks like"),
        ({"role_arn": "analyst"}, "role_arn: it looks like"),
        ({"session_policy": POLICY}, "session_policy: it has an effect only with role_arn"),
        ({**role, "session_policy": "{"}, "session_policy: it is not JSON"),
        ({**role, "session_policy": {}}, '"Statement"'),
        ({**role, "session_policy": {"Statement": ["a" * 3000]}}, "STS takes 2,048"),
        ({**role, "sts_endpoint_url": "sts.example"}, "sts_endpoint_url: it looks like"),
        ({"endpoint_url": "https://other.example"}, "must be one of the secret's hosts"),
        ({"services": ["s3", "IAM"]}, "iam hands out credentials"),
    ):
        refused = await api.request("PUT", f"{PATH}/AWS", SECRET | fields)
        assert (refused.status, words in refused.message, KEY in refused.message) == (400, True, False), (
            fields
        )
    monkeypatch.setattr(aws_secrets, "find_spec", lambda _: None)
    assert "`aws` extra" in (await api.request("PUT", f"{PATH}/AWS", SECRET)).message
    assert (await api.request("GET", PATH)).json["items"] == []


async def test_it_is_stored_apart_from_plain_secrets_and_either_replaces_the_other(api, server):
    def stored():
        return dict(server.query("SELECT kind, document FROM registry WHERE kind LIKE '%secret'"))

    (await api.request("PUT", f"{PATH}/KEY", {"value": "plain-value", "hosts": ["a.example"]})).expect(200)
    assert json.loads(stored()["secret"]).keys() == {
        *("format", "name", "hosts", "updated_at", "org", "project_id", "sealed_value")
    }
    typed = {"kind": " AWS", "access_key_id": f" {KEY_ID}\r\n", "role_arn": f"{ROLE} "}
    request = SECRET | typed | {"session_policy": json.dumps(POLICY)}
    shown = (await api.request("PUT", f"{PATH}/KEY", request)).expect(200)
    assert {"kind": "aws", "access_key_id": KEY_ID, "role_arn": ROLE}.items() < shown.items()
    assert (shown["session_policy"], list(stored())) == (POLICY, ["aws_secret"])
    assert KEY not in str([shown, stored()])

    await server.restart()
    async with connect(server) as again:
        assert (await again.request("GET", PATH)).json["items"] == [shown]
        (await again.request("DELETE", f"{PATH}/KEY")).expect(204)
    assert stored() == {}


async def test_the_command_sets_lists_and_deletes_secrets(api, tmp_path):
    async def command(*words, stdin=None):
        argv = ["project", "secret", *words, "--url", api.server.url, "--token", TOKEN]
        return await asyncio.to_thread(CliRunner().invoke, app, argv, stdin)

    (tmp_path / "policy.json").write_text(json.dumps(POLICY))
    options = [
        "--access-key-id",
        KEY_ID,
        "--role-arn",
        ROLE,
        "--session-policy",
        str(tmp_path / "policy.json"),
    ]
    assert (await command("set", "default", "AWS", "--host=a.example", *options, stdin=KEY)).exit_code == 0
    assert (await command("set", "default", "KEY", "--host=b.example", stdin="value\n")).exit_code == 0
    assert "stdin" in str((await command("set", "default", "NONE", "--host=b.example", stdin="")).exception)
    rows = [line.split()[:4] for line in (await command("list", "default")).stdout.splitlines()[1:]]
    assert rows == [["AWS", "aws", "a.example", ROLE], ["KEY", "plain", "b.example", "-"]]
    await command("delete", "default", "KEY")
    assert [secret["session_policy"] for secret in (await api.request("GET", PATH)).json["items"]] == [POLICY]


async def test_a_model_is_told_of_it_and_its_project_takes_it_along_when_deleted(tenant, server):
    await tenant.allow("s3.example")
    (await tenant.operator.request("PUT", f"{tenant.path}/secrets/LAKE", SECRET)).expect(200)
    tools = str(await (await tenant.box()).get("/tools"))
    assert ("AWS credentials are set up" in tools, "request headers" in tools) == (True, False)
    await tenant.clear()
    (await tenant.operator.request("DELETE", tenant.path)).expect(204)
    assert server.query("SELECT id FROM registry WHERE kind = 'aws_secret'") == []
