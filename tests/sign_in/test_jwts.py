"""An issuer's JWTs as tokens: what is taken, and what is refused and why."""

import base64
import hmac
import json
import time

import aiohttp
import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from tests.support.client import SMALL, eventually
from tests.support.company import company_on, identity
from tests.support.provider import CLIENT_ID, Realm, private_key

pytestmark = pytest.mark.in_memory


def signed_with_the_public_key(realm):
    """The classic confusion of algorithms, which PyJWT refuses to make."""

    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    header = encode(json.dumps({"alg": "HS256", "kid": realm.key_name}).encode())
    signed = header + b"." + realm.jwt("ana", "leads").split(".")[1].encode()
    public = (
        private_key(realm.key_name).public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    )
    return (signed + b"." + encode(hmac.digest(public, signed, "sha256"))).decode()


async def test_a_jwt_with_a_wrong_issuer_audience_algorithm_key_or_time_is_refused(
    company, realm, provider_url
):
    good, now, stranger = realm.jwt("ana", "analysts"), int(time.time()), Realm(provider_url)
    header, _, signature = good.split(".")
    wrong = {
        "is not one that this server trusts": [stranger.jwt("ana", "leads")],
        "its issuer is not": [realm.jwt("ana", "leads", iss=realm.issuer + "/")],
        "its audience is not 'cellblock-api'": [
            realm.jwt("ana", "leads", aud=aud) for aud in (CLIENT_ID, ["x"], [])
        ],
        "its algorithm": [realm.jwt("ana", "leads", algorithm="none"), signed_with_the_public_key(realm)],
        "its signature": [
            realm.jwt("ana", "leads", key=private_key("second")),
            f"{header}.{realm.jwt('ana', 'leads').split('.')[1]}.{signature}",
        ],
        "it has expired": [realm.jwt("ana", "leads", exp=now - ago) for ago in (1, 3600)],
        "not valid yet": [realm.jwt("ana", "leads", nbf=now + 600), realm.jwt("ana", "leads", iat=now + 600)],
        "is missing or malformed": [
            *(realm.jwt("ana", "leads", **{claim: None}) for claim in ("exp", "sub", "aud", "iat")),
            realm.jwt("ana", "leads", exp="never"),
        ],
        "such as a logout": [realm.jwt("ana", "leads", events={})],
        "it is malformed": ["a.b.c", "..", f"{header}.e30!.{signature}"],
        "it has over": [realm.jwt("ana", "leads", padding="x" * 30_000)],
    }
    for reason, tokens in wrong.items():
        for token in tokens:
            refused = await identity(await company.with_token(token))
            assert (refused.refusal, reason in refused.message) == ((401, "token_invalid"), True), (
                refused.message
            )
    assert (await company.operator.request("GET", "/v1/users")).json["items"] == []
    assert stranger.change() == []
    for token in (good, realm.jwt("ana", "analysts", algorithm="PS256", aud=["other", "cellblock-api"])):
        assert (await identity(await company.with_token(token))).expect(200)["role"] == "runner"


async def test_groups_give_projects_and_roles(company):
    both = await company.user("ana", "sellers reviewers analysts unknown")
    own = (await identity(both)).expect(200)
    assert (own["project_name"], own["role"], own["permissions"]) == (
        "data",
        "runner",
        ["read", "run", "approve"],
    )
    assert own["user"]["name"] == own["name"] == "ana@example.com"
    assert [(p["project_name"], p["roles"]) for p in own["projects"]] == [
        ("data", ["runner", "approver"]),
        ("sales", ["runner"]),
    ]

    for chosen in (
        await company.with_token(f"{both.token}~sales"),
        await company.with_token(f"{both.token}~{company.sales.id}"),
    ):
        assert (await chosen.create(limits=SMALL)).session["project_id"] == company.sales.id
        assert (await chosen.request("GET", "/v1/approvals")).refusal == (403, "permission_denied")
    assert len((await both.request("GET", "/v1/sessions?project_id=sales")).json["items"]) == 2
    assert (await identity(both, "?project_id=default")).refusal == (404, "project_not_found")

    assert (await identity(await company.user("op", "operators"))).json["permissions"][-1] == "operate"
    assert (await identity(await company.user("outsider", "unknown"))).refusal == (403, "no_grant")
    no_claim = await identity(await company.user("ana", None))
    assert no_claim.status == 403 and "no claim 'groups'" in no_claim.message
    assert (await identity(both)).status == 200
    users = (await company.operator.request("GET", "/v1/users")).json["items"]
    assert [(u["name"], u["groups"]) for u in users] == [
        ("ana@example.com", ["analysts", "reviewers", "sellers"]),
        ("op@example.com", ["operators"]),
    ]
    lead = await company.user("lead", "leads")
    [seen, _] = (await lead.request("GET", "/v1/users")).json["items"]
    assert ([p["project_name"] for p in seen["projects"]], seen["groups"]) == (["data"], [])
    assert (await lead.request("GET", "/v1/users/op@example.com")).status == 404


async def test_a_rotated_key_is_fetched_once_and_a_withdrawn_one_stops_working(company, realm, clock):
    old = await company.user("ana", "analysts")
    for _ in range(3):
        (await identity(old)).expect(200)
    realm.use_keys("second", "first")
    new = await company.user("ana", "analysts")
    assert (await identity(new)).status == (await identity(old)).status == 200
    assert sum(path.endswith("/jwks") for path in realm.change()) == 2

    realm.use_keys("second")
    clock.leap(301)

    async def is_refused():
        return (await identity(old)).status == 401

    await eventually(is_refused)
    assert (await identity(new)).status == 200


async def test_known_keys_and_tokens_work_while_the_provider_is_down_and_the_rest_is_told_why(
    company, realm, clock
):
    signed_in, known = await company.signed_in("ana", "analysts"), await company.user("bo", "analysts")
    realm.change(isDown=True)
    for api in (signed_in, known, await company.user("cy", "analysts"), company.operator):
        (await identity(api)).expect(200)
    unknown_key = await company.with_token(realm.jwt("bo", "analysts", kid="third"))
    for refused in (await identity(unknown_key), await company.operator.request("POST", "/v1/sign-in", {})):
        assert refused.refusal == (503, "issuer_unavailable") and realm.issuer in refused.message

    await company.server.restart()
    assert (
        (await company.operator.request("GET", "/readyz")).status == (await identity(signed_in)).status == 200
    )
    assert (await identity(known)).refusal == (503, "issuer_unavailable")
    realm.change(isDown=False)
    (await identity(known)).expect(200)


async def test_a_socket_closes_when_its_jwt_expires_and_a_link_lasts_while_its_user_does(company, clock):
    ana = await company.user("ana", "analysts", exp=int(time.time()) + 30)
    box = await ana.create(limits=SMALL)
    await box.upload("report.txt", b"text")
    link = (await box.post("/links", path="report.txt"))["url"]
    async with box.socket(after=(await box.get())["last_seq"]) as socket:
        await clock.advance(31)
        closing = await socket.receive()
        assert (closing.type, closing.data) == (aiohttp.WSMsgType.CLOSE, 1008)
    assert "expired" in (await identity(ana)).message
    async with aiohttp.request("GET", link) as download:
        assert await download.read() == b"text"
    (await company.operator.request("DELETE", "/v1/users/ANA@example.com")).expect(204)
    async with aiohttp.request("GET", link) as download:
        assert download.status == 410


async def test_an_organisations_issuer_grants_only_that_organisations_projects(
    own_server, realm, provider_url
):
    theirs = Realm(provider_url)
    grants = [
        {"group": "all", "project": project, "role": "admin"} for project in ("acme/data", "default", "data")
    ]
    of_org = theirs.setting(org="globex", grants=grants, groups_claim="access.roles", audience=None)
    operator = await own_server(oidc=json.dumps([realm.setting(), of_org]))
    async with company_on(operator, realm) as company:
        claims = {"access": {"roles": ["all"]}, "aud": CLIENT_ID}
        user = await company.with_token(theirs.jwt("ana", None, **claims))
        assert (await identity(user)).refusal == (403, "no_grant")
        project = (await operator.request("POST", "/v1/projects", {"org": "globex", "name": "data"})).expect(
            201
        )
        own = (await identity(user)).expect(200)
        assert [each["project_id"] for each in own["projects"]] == [project["id"]]
        # The same subject at another issuer is another person, and the name `data` now stands for neither.
        namesake = (await identity(await company.user("ana", "analysts leads"))).expect(200)
        assert (namesake["user"]["id"] != own["user"]["id"], namesake["role"]) == (True, "runner")
