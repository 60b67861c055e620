"""The setting, and the reading of JWTs, with no provider."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter import settings
from interpreter.errors import SetupError, Unauthorized
from interpreter.sign_in import claims
from tests.support.company import identity

OWN = {"issuer": "https://login.example.com", "client_id": "cellblock"}
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.sampled_from(["RS256", "none"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["alg", "kid", "crit", "b64", "iss", "sub", "aud", "exp", "iat", "a", "email"]),
            inner,
        )
    ),
    max_leaves=8,
)


def test_the_setting_is_read_alike_from_toml_and_from_the_environment(tmp_path, monkeypatch):
    grants = [{"group": "staff", "project": "data", "role": "runner"}]
    table = 'issuer = "https://login.example.com/.well-known/openid-configuration"\r\n'
    table += 'client_id = " cellblock "\r\n'
    table += 'grants = [{group = "staff", project = "data", role = "Runner"}]\r\n'
    read = []
    for heading in ("[oidc]", "[[oidc]]"):
        (tmp_path / "c.toml").write_text(f"\ufeff{heading}\r\n{table}")
        read.append(settings.load(tmp_path / "c.toml").oidc)
    monkeypatch.setenv("CELLBLOCK_OIDC", json.dumps(OWN | {"grants": grants}))
    assert read == [settings.load().oidc] * 2 and read[0][0].grants[0].role == "runner"


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (OWN | {"issuer": "http://login.example.com"}, "Plain HTTP is for loopback only"),
        ({"issuer": OWN["issuer"]}, "client_id: Field required"),
        (OWN | {"clientid": "x"}, "clientid: Extra inputs"),
        (OWN | {"grants": [{"group": "g", "role": "admin"}]}, "needs a project"),
        (
            OWN | {"org": "acme", "grants": [{"group": "g", "role": "operator"}]},
            "cannot grant the role operator",
        ),
        ([OWN, OWN | {"org": "acme", "issuer": OWN["issuer"] + "/"}], "listed twice"),
        ([OWN, OWN | {"issuer": "https://other.example.com"}], "one issuer with no org"),
    ],
)
def test_a_bad_setting_names_its_cause_and_not_the_secret(value, cause, monkeypatch):
    with_secret = value | {"client_secret": "hunter22"} if isinstance(value, dict) else value
    monkeypatch.setenv("CELLBLOCK_OIDC", json.dumps(with_secret))
    with pytest.raises(SetupError, match=cause) as raised:
        settings.load()
    assert "CELLBLOCK_OIDC" in str(raised.value) and "hunter22" not in str(raised.value)


@given(JSON, JSON, st.text(max_size=5))
def test_any_jwt_is_read_or_refused(header, payload, signature):
    parts = [
        base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in (header, payload)
    ]
    try:
        read = claims.read_unverified(".".join([*parts, signature]))
    except Unauthorized as refusal:
        assert refusal.code == "token_invalid"
    else:
        assert header["alg"] == "RS256" and read.issuer == payload["iss"]


@given(st.dictionaries(st.sampled_from(["a", "a.a", "email", "name"]), JSON))
def test_any_claims_give_groups_and_a_name_that_are_text(given_claims):
    assert all(isinstance(group, str) for group in claims.groups_in(given_claims, "a.a") or ())
    name = claims.name_in(given_claims)
    assert name is None or (name.isprintable() and name == name.strip())


def test_groups_may_be_one_text_or_nested_and_an_unverified_address_is_no_name():
    assert claims.groups_in({"https://a.example/g": "staff"}, "https://a.example/g") == {"staff"}
    assert claims.groups_in({"realm": {"roles": ["a", 1]}}, "realm.roles") == {"a"}
    assert claims.groups_in({"realm": []}, "realm.roles") is None
    assert claims.name_in({"email": "boss@example.com", "email_verified": False, "name": "Ana"}) == "Ana"


@pytest.mark.in_memory
async def test_without_the_setting_a_jwt_is_a_wrong_token_and_no_issuer_is_offered(api):
    wrong = await api.request("GET", "/v1/identity", headers={"Authorization": "Bearer a.b.c"})
    assert (wrong.refusal, wrong.headers["WWW-Authenticate"]) == ((401, "token_invalid"), "Bearer")
    assert (await api.request("GET", "/.well-known/oauth-protected-resource")).status == 404
    assert (await identity(api)).json["user"] is None
