"""What the proxy signs, and what it lets back, against servers that echo and misbehave."""

import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from threading import Event
from urllib.parse import parse_qsl

import pytest
import requests
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from interpreter.egress.aws import held_bodies
from interpreter.egress.aws.sts import endpoint
from interpreter.egress.request_record import EgressError
from interpreter.errors import Invalid, Unavailable
from tests.support.aws import KEY, KEY_ID, ROLE, aws_secret
from tests.support.origin import origin
from tests.support.stores import free_port

TOKEN = "a/session+token=" * 20


@pytest.fixture
def sts():
    """Its nth credentials have the id ASIA, and then n in 16 digits."""

    def assume_role(request):
        server.may_answer.wait(60)
        ends = (datetime.now(UTC) + timedelta(seconds=server.lifetime_s)).isoformat()
        fields = {"AccessKeyId": f"ASIA{len(server.seen):016}", "SecretAccessKey": "short-lived-key"}
        fields |= {"SessionToken": TOKEN, "Expiration": ends}
        inside = "".join(f"<{name}>{text}</{name}>" for name, text in fields.items())
        request.reply(f'<Reply xmlns="urn:sts"><Credentials>{inside}</Credentials></Reply>'.encode())

    with origin("https") as server:
        server.pages["/"], server.lifetime_s, server.may_answer = assume_role, 900, Event()
        server.may_answer.set()
        yield server


@pytest.fixture
def with_role(gateway, secure, sts):
    gateway.set_secret(secret := aws_secret(secure, role_arn=ROLE, sts_endpoint_url=sts.url))
    return secret


def signer_of(gateway, server):
    """Make a request, and return the number of the credentials that signed it."""
    reply = gateway.signed("GET", server.url)
    assert reply.status_code == 200, reply.text
    return int(server.seen[-1].headers["Authorization"].partition("ASIA")[2][:16])


def test_another_services_request_gets_the_signature_that_botocore_would_give_it(gateway, secure):
    gateway.set_secret(aws_secret(secure))
    url = f"{secure.url}/model/a%3Ab%2Fc/invoke?b=x%20y&a="
    assert gateway.signed("POST", url, "bedrock", b"x" * 300_000, Content_Type="text/plain").ok
    seen = secure.seen[-1]
    names = seen.headers["Authorization"].partition("SignedHeaders=")[2].partition(",")[0].split(";")
    headers = {name: text for name, text in seen.headers.items() if name.lower() in names}
    again = AWSRequest("POST", secure.url + seen.path, headers, seen.body)
    again.context["timestamp"] = seen.headers["X-Amz-Date"]
    auth = SigV4Auth(Credentials(KEY_ID, KEY), "bedrock", "us-east-1")
    expected = auth.signature(auth.string_to_sign(again, auth.canonical_request(again)), again)
    assert (secure.url + seen.path, seen.headers["Authorization"][-64:]) == (url, expected)


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (200, {}),
        (403, {}),
        (200, {"Content_Encoding": "gzip"}),
        (403, {"Content_Encoding": "gzip", "ETag": "a"}),
        (206, {"Content_Range": "bytes 0-4999/9000"}),
    ],
)
def test_no_echo_shows_a_key_a_token_or_a_signature(gateway, secure, with_role, status, headers):
    def echo(request):
        text = f"{request.headers} {KEY} {KEY_ID} short-lived-key".encode()
        body = (text + text.hex(" ").encode() * (status == 403)).ljust(5000)
        body = gzip.compress(body) if "Content_Encoding" in headers else body
        request.reply(body, status, X_Token=TOKEN, **headers)

    secure.pages["/echo"] = echo
    reply = gateway.signed("GET", f"{secure.url}/echo", Range="bytes=0-4900")
    sent = secure.seen[-1].headers
    assert (reply.status_code, sent["X-Amz-Security-Token"], "aws4_request" in reply.text) == (
        status,
        TOKEN,
        True,
    )
    for hidden in (KEY, KEY_ID, "short-lived-key", "ASIA000", TOKEN[:16], sent["Authorization"][-64:]):
        assert hidden not in reply.text + str(reply.headers)
        assert hidden.encode().hex(" ") not in reply.text


def test_a_reply_that_cannot_be_searched_or_has_a_new_key_does_not_pass(gateway, secure):
    gateway.set_secret(aws_secret(secure))
    secure.pages["/br"] = lambda request: request.reply(KEY.encode(), 403, Content_Encoding="br")
    secure.pages["/part"] = lambda request: request.reply(KEY[:5].encode(), 206)
    secure.pages["/new"] = b'{"SecretAccessKey": "minted"}'
    for path in ("/br", "/part"):
        assert gateway.signed("GET", secure.url + path, Range="bytes=0-4").status_code == 502
    with pytest.raises(requests.RequestException):
        gateway.signed("GET", f"{secure.url}/new", "glue")
    with pytest.raises(requests.RequestException):
        gateway.request("POST", f"{secure.url}/new")
    assert "its reply holds a credential" in gateway.notes[-1]


def test_a_key_id_that_is_a_common_word_is_left_in_data(gateway, secure):
    gateway.set_secret(aws_secret(secure, access_key_id="admin"))
    secure.pages |= {"/data": b"the admin", "/error": lambda request: request.reply(b"the admin", 403)}
    replies = [gateway.signed("GET", secure.url + path).text for path in ("/data", "/error")]
    assert replies == ["the admin", f"the {gateway.env['AWS']}"]


def test_an_aws_secret_is_never_put_in_as_a_plain_one(gateway, secure):
    gateway.set_secret(aws_secret(secure))
    gateway.request("GET", secure.url, headers={"Key": gateway.env["AWS"]})
    assert secure.seen[-1].headers["Key"] == gateway.env["AWS"]
    with pytest.raises(Invalid, match="never sent"):
        gateway.service.secrets.value(*gateway.service.aws_secrets(gateway))


def test_a_plain_secret_of_the_same_host_is_signed_over_and_masked(gateway, secure):
    gateway.set_secret(aws_secret(secure))
    gateway.set_secret({"value": "a-plain-value", "hosts": [secure.place]}, "PLAIN")
    reply = gateway.signed("GET", secure.url, "execute-api", X_Api_Key=gateway.env["PLAIN"])
    assert secure.seen[-1].headers["X-Api-Key"] == "a-plain-value"
    assert (reply.json()["headers"]["X-Api-Key"], gateway.records[0].secrets) == ("*" * 13, ["AWS", "PLAIN"])


@pytest.mark.parametrize(
    ("authorization", "payload", "words"),
    [
        ("AWS4-ECDSA-P256-SHA256 Credential={}/20200101/s3/aws4_request, Signature=0", "", "SigV4a"),
        ("AWS {}:c2lnbmF0dXJl", "", "only with Signature Version 4"),
        ("AWS4-HMAC-SHA256 Credential={}/20200101/a/b/s3/aws4_request", "", "scope"),
        ("AWS4-HMAC-SHA256 Credential={}/20200101/r/ec2/aws4_request", "", "not among the secret's services"),
        ("AWS4-HMAC-SHA256 Credential={}/20200101/r/sqs/aws4_request", "STREAMING-EVENTS", "signed stream"),
    ],
)
def test_what_cannot_be_signed_is_refused_with_the_reason(gateway, secure, authorization, payload, words):
    gateway.set_secret(aws_secret(secure))
    headers = {"Authorization": authorization.format(gateway.env["AWS"]), "X-Amz-Content-SHA256": payload}
    assert (words in gateway.request("PUT", secure.url, headers=headers).text, secure.seen) == (True, [])


def test_held_bodies_are_bounded_and_an_objects_data_is_not_held(gateway, secure, monkeypatch):
    gateway.set_secret(aws_secret(secure))
    monkeypatch.setattr(held_bodies, "MAX_BODY_BYTES", 2000)
    monkeypatch.setattr(held_bodies, "MAX_PROJECT_BYTES", 1000)
    sizes = [("sqs", 2001), ("sqs", 1001), ("sqs", 1000), ("s3", 5000)]
    statuses = [
        gateway.signed("PUT", secure.url, service, bytes(size)).status_code for service, size in sizes
    ]
    assert statuses == [413, 503, 200, 200]


def test_a_client_that_waits_is_asked_for_its_body_and_a_secret_deleted_meanwhile_signs_nothing(
    gateway, plain
):
    gateway.set_secret(aws_secret(plain))
    signature = f"AWS4-HMAC-SHA256 Credential={gateway.env['AWS']}/20200101/r/sqs/aws4_request"
    head = f"POST {plain.url}/ HTTP/1.1\r\nHost: {plain.place}\r\nAuthorization: {signature}\r\n"
    with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
        connection.sendall(f"{head}Expect: 100-continue\r\nContent-Length: 2\r\n\r\n".encode())
        assert connection.recv(999).startswith(b"HTTP/1.1 100")
        gateway.delete_secret()
        connection.sendall(b"{}")
        assert (b"was changed meanwhile" in connection.makefile("rb").read(), plain.seen) == (True, [])


def test_sts_is_called_once_for_a_session_with_the_role_and_its_policy(gateway, secure, sts, with_role):
    policy = {"Statement": [{"Effect": "Allow", "Action": "s3:*", "Resource": "a&b=c"}]}
    gateway.set_secret({**with_role, "session_policy": json.dumps(policy, indent=2), "external_id": "ours"})
    sts.may_answer.clear()
    with ThreadPoolExecutor(6) as pool:
        replies = [pool.submit(gateway.signed, "GET", secure.url) for _ in range(6)]
        with suppress(TimeoutError):
            replies[0].result(0.3)
        sts.may_answer.set()
    assert ([reply.result().status_code for reply in replies], len(sts.seen)) == ([200] * 6, 1)
    form = dict(parse_qsl(sts.seen[0].body.decode()))
    assert (form["RoleArn"], json.loads(form["Policy"]), form["ExternalId"]) == (ROLE, policy, "ours")
    assert gateway.records[0].destination.url.endswith(f"RoleSessionName={form['RoleSessionName']}")

    gateway.placeholder_seeds = ["a fork", "seed"]
    assert [signer_of(gateway, secure), signer_of(gateway, secure)] == [2, 2]
    gateway.set_secret(with_role)
    assert signer_of(gateway, secure) == 3


def test_credentials_are_renewed_and_outlast_an_outage_but_not_a_refusal(gateway, secure, sts, with_role):
    sts.lifetime_s = 200
    assert [signer_of(gateway, secure), signer_of(gateway, secure)] == [1, 2]
    sts.pages["/"] = lambda request: request.reply(b"busy", 503)
    assert signer_of(gateway, secure) == 2
    error = f"<E><Error><Code>AccessDenied</Code><Message>{KEY_ID}\nmay not</Message></Error></E>".encode()
    sts.pages["/"] = lambda request: request.reply(error, 403)
    refused = gateway.signed("GET", secure.url)
    assert refused.status_code == 403
    assert f"{sts.place}: it answered 403 (AccessDenied: cellblock_hidden may not)." in refused.text


def test_an_sts_that_fails_or_is_not_allowed_is_named(gateway, secure, sts, with_role):
    def failure():
        return gateway.signed("GET", secure.url).text.partition("got no credentials from STS")[2]

    for reply, words in ((b"<a>", "holds no credentials"), (bytes(70_000), "its reply has over")):
        sts.pages["/"] = reply
        assert words in failure()
    gateway.set_secret({**with_role, "sts_endpoint_url": f"https://127.0.0.1:{free_port()}"})
    assert "could not be reached" in failure()
    gateway.allow(secure.place, "sts.test")
    assert "no egress rule of the project allows it" in failure()
    gateway.names["sts.test"] = "127.0.0.1"
    gateway.set_secret({**with_role, "sts_endpoint_url": f"https://sts.test:{sts.port}"})
    assert "no rule names" in failure()
    assert secure.seen == []


def test_the_operators_sts_needs_no_rule(gateway, secure, sts):
    gateway.allow(secure.place)
    gateway.set_secret(aws_secret(secure, role_arn=ROLE))
    assert "Give it an sts_endpoint_url" in gateway.signed("GET", secure.url).text
    gateway.service = replace(gateway.service, sts_endpoint_url=sts.url)
    assert signer_of(gateway, secure) == 1
    gateway.placeholder_seeds = ["another session"]
    gateway.allow(secure.place, {"match": sts.place, "action": "deny"})
    assert "forbids it" in gateway.signed("GET", secure.url).text


def test_awss_own_sts_is_chosen_only_for_awss_hosts(gateway, secure):
    def chosen(host, **fields):
        gateway.set_secret(aws_secret(secure, hosts=[host], role_arn=ROLE, **fields))
        return endpoint(*gateway.service.aws_secrets(gateway), None, gateway.project.egress)[0].origin

    assert chosen("*.amazonaws.com", region="eu-west-1") == "https://sts.eu-west-1.amazonaws.com"
    with pytest.raises(EgressError):
        chosen("amazonaws.com.example")


def test_a_stored_secret_whose_role_was_edited_away_does_not_open(gateway, with_role):
    [secret] = gateway.service.aws_secrets(gateway)
    edited = secret.stored.model_copy(update={"access": secret.access.model_copy(update={"role_arn": None})})
    assert gateway.service.secrets.aws_key(secret) == KEY
    with pytest.raises(Unavailable):
        gateway.service.secrets.aws_key(replace(secret, stored=edited))
