import base64
import json

import pytest

from tests.tenants.test_egress import value

SECRET = "s3cr3t/Value+0123456789&more"
SET_UP = "import os, requests; key = os.environ['API_KEY']; bearer = {'Authorization': 'Bearer ' + key}; key"


async def test_a_secret_reaches_its_host_and_never_the_sandbox(tenant, secure, plain):
    box = await tenant.box()
    await tenant.allow(secure.place, plain.place)
    await tenant.set_secret("API_KEY", f"{SECRET}\r\n", secure.place)
    placeholder = await value(box, SET_UP)
    assert await box.text("echo $API_KEY", language="bash") == placeholder
    assert (await box.command("printenv", "API_KEY"))["stdout"] == f"{placeholder}\n"

    for path in ("/echo", "/gzip", "/drip"):
        headers, text = await value(
            box, f"r = requests.get('{secure.url}{path}', headers=bearer); dict(r.headers), r.text"
        )
        assert secure.seen[-1].headers["Authorization"] == f"Bearer {SECRET}"
        assert json.loads(text)["headers"]["Authorization"] == f"Bearer {placeholder}"
        assert SECRET not in str(headers)

    echoed = await value(box, f"requests.post('{secure.url}/?' + key, key, auth=('me', key)).json()")
    assert (
        secure.seen[-1].headers["Authorization"]
        == f"Basic {base64.b64encode(f'me:{SECRET}'.encode()).decode()}"
    )
    assert base64.b64decode(echoed["headers"]["Authorization"][6:]).decode() == f"me:{placeholder}"
    assert (secure.seen[-1].path, secure.seen[-1].body) == (f"/?{placeholder}", placeholder.encode())

    secure.pages["/kept"] = f"stored {SECRET} here".encode()
    secure.pages["/part"] = lambda request: request.reply(SECRET[:5].encode(), 206)
    secure.pages["/br"] = lambda request: request.reply(SECRET.encode(), Content_Encoding="br")
    ranged = f"requests.get('{secure.url}/kept', headers={{'Range': 'bytes=7-9'}}).text"
    assert await value(box, ranged) == f"stored {placeholder} here"
    assert "Range" not in secure.seen[-1].headers
    assert await value(box, f"[requests.get('{secure.url}' + p).status_code for p in ('/part', '/br')]") == [
        502,
        502,
    ]

    elsewhere = await box.run(f"requests.get('{plain.url}', headers=bearer).status_code")
    assert plain.seen[-1].headers["Authorization"] == f"Bearer {placeholder}"
    assert "only to its own hosts" in elsewhere["text"]
    # A guess is neither hidden in a result nor told from a wrong one by another host's echo.
    assert await box.text(f"print({SECRET[::-1]!r}[::-1])") == SECRET
    assert SECRET in await value(
        box, f"requests.get('{plain.url}', headers={{'Guess': {SECRET[::-1]!r}[::-1]}}).text"
    )
    assert (await tenant.audit("egress_request"))[0]["secrets"] == ["API_KEY"]
    assert SECRET not in json.dumps(await tenant.audit())


async def test_a_placeholder_is_good_in_its_session_and_its_forks_alone(tenant, plain):
    await tenant.allow(plain.place)
    await tenant.set_secret("API_KEY", SECRET, "127.0.0.1")
    parent, stranger = await tenant.box(), await tenant.box()
    own = "import os; os.environ['API_KEY']"
    first = await value(parent, own)
    child = await parent.fork()
    second, third = await value(child, own), await value(stranger, own)
    assert len({first, second, third}) == 3

    async def honoured(box):
        await box.command("curl", "-s", plain.url, "-H", f"Keys: {first} {second} {third}")
        return [word == SECRET for word in plain.seen.pop().headers["Keys"].split()]

    assert [await honoured(box) for box in (parent, child, stranger)] == [
        [True, False, False],
        [True, True, False],
        [False, False, True],
    ]
    (await tenant.operator.request("DELETE", f"{tenant.path}/secrets/API_KEY")).expect(204)
    assert await honoured(parent) == [False] * 3


@pytest.mark.parametrize(
    ("name", "fields", "words"),
    [
        ("API-KEY", {}, "environment variable"),
        ("https_proxy", {}, "needs the variable"),
        ("KEY", {"value": "first line\nsecond line"}, "one line"),
        ("KEY", {"hosts": ["*"]}, "hosts[0]"),
        ("KEY", {"hosts": ["a.example", "https://a.example/path"]}, "hosts[1]"),
        ("KEY", {"hosts": []}, "hosts"),
    ],
)
async def test_a_bad_secret_is_refused_without_being_quoted(tenant, name, fields, words):
    request = {"value": SECRET, "hosts": ["a.example"], **fields}
    refused = await tenant.operator.request("PUT", f"{tenant.path}/secrets/{name}", request)
    assert (refused.status, words in refused.message, request["value"] in refused.message) == (
        400,
        True,
        False,
    )
    assert (await tenant.operator.request("GET", f"{tenant.path}/secrets")).json["items"] == []
