"""The proxy against any bytes from either side. Its upstream is a script, so nothing is dialled."""

import asyncio
from contextlib import nullcontext
from ipaddress import ip_address
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.egress.package_index import PackageIndex
from interpreter.egress.placeholders import placeholder
from interpreter.egress.proxy import ProxyConnection
from interpreter.egress.service import EgressService
from interpreter.models.policy import Policy
from tests.policy.test_egress_rules import PUBLIC, rules
from tests.support.origin import AUTHORITY

SECRET = b"the-secret-value"


class Script:
    is_open = True

    def __init__(self, pieces, pause=0):
        self.pieces, self.pause, self.written = list(pieces), pause, b""

    async def read(self):
        for _ in range(1 if self.pieces else self.pause):
            await asyncio.sleep(0)
        return self.pieces.pop(0) if self.pieces else b""

    async def write(self, data):
        self.written += data

    def close(self):
        pass


RULE = {"match": "https://a.example", "methods": ["GET", "HEAD", "POST"]}


def serve(sent, answered, rule=RULE, steps=None):
    client, servers = Script(sent, pause=200), []

    def step(name, outcome=None):
        async def take(*_):
            if steps is not None:
                steps.append(name)
            return outcome

        return take

    resolve = step("lookup", [ip_address(PUBLIC)])

    async def dial(to, *_, **__):
        servers.append((to.host, Script(answered)))
        return servers[-1][1]

    secret = SimpleNamespace(name="KEY", may_be_known_to=lambda _: True, may_be_sent_to=lambda _: True)
    secrets = SimpleNamespace(for_project=lambda _: [secret], value=lambda _: SECRET)
    egress_service = EgressService(
        AUTHORITY, SimpleNamespace(resolve=resolve), SimpleNamespace(dial=dial), PackageIndex(), secrets
    )
    egress = rules(rule)
    project = SimpleNamespace(id="p", egress=egress, policy=Policy(), enforce_rate_limit=lambda _: None)
    auditor = nullcontext(
        SimpleNamespace(
            record_start=step("record"),
            wait_for_approval=step("approval"),
            add_note=lambda _: None,
            note_misuse=lambda _: None,
        )
    )
    context = SimpleNamespace(
        project=project, placeholder_seeds=["s"], blocked_reason=None, audit=lambda _: auditor
    )
    asyncio.run(ProxyConnection(egress_service, context).serve(client))
    return client.written, servers


def messages(first_lines, headers, bodies):
    def join(first, chosen, body):
        return [b"\r\n".join([first, *chosen, b"", b""]), *body]

    parts = st.sampled_from(first_lines), st.lists(st.sampled_from(headers), max_size=3, unique=True)
    return st.builds(join, *parts, st.lists(st.sampled_from(bodies), max_size=2))


FRAMING = [b"Content-Length: 4", b"Content-Length: 16", b"Transfer-Encoding: chunked", b"Connection: close"]
requests = messages(
    [
        *(
            b"%b https://a.example/ HTTP/1.1\r\nHost: a.example" % verb
            for verb in (b"GET", b"HEAD", b"POST", b"PUT")
        ),
        *(b"GET https://a.example/ HTTP/1.0", b"GET https://b.example/ HTTP/1.0", b"GET / HTTP/1.0"),
        b"CONNECT a.example:443 HTTP/1.0",
    ],
    [
        *FRAMING,
        *(
            b"Expect: 100-continue",
            b"Upgrade: websocket",
            b"Connection: content-length, host",
            b"X: \xff\x01",
        ),
        *(b"Key: " + placeholder("s", "KEY").encode(), b"Authorization: Basic A", b"X-HTTP-Method: \xff"),
    ],
    [
        b"body",
        b"4\r\nbody\r\n0\r\n\r\n",
        b"\x16\x03\x01\x00\x01\x00",
        b"PUT https://a.example/ HTTP/1.0\r\n\r\n",
    ],
)
replies = messages(
    [
        b"HTTP/1.1 %b" % status
        for status in (b"200 " + SECRET, b"204", b"304", b"206", b"101", b"100", b"999", SECRET)
    ],
    [*FRAMING, b"Content-Encoding: gzip", b"Content-Encoding: " + SECRET, SECRET + b": " + SECRET, SECRET],
    [SECRET, SECRET[:8], SECRET[8:], b"10\r\n%b\r\n0\r\nTrailer: %b\r\n\r\n" % (SECRET, SECRET)],
)


def test_a_request_is_carried_with_its_secret_and_answered_without():
    request = b"GET https://a.example/ HTTP/1.0\r\nKey: %b\r\n\r\n" % placeholder("s", "KEY").encode()
    answer, [(_, server)] = serve([request], [b"HTTP/1.1 200 OK\r\n\r\n", SECRET])
    assert (SECRET in server.written, answer.endswith(placeholder("s", "KEY").encode())) == (True, True)


@pytest.mark.parametrize(
    ("action", "line", "expected"),
    [
        ("deny", b"GET http://a.example/", []),
        ("approve", b"GET http://a.example/", ["approval", "lookup", "record"]),
        ("approve", b"CONNECT a.example:443", []),
    ],
)
def test_a_name_is_not_looked_up_before_its_request_is_allowed(action, line, expected):
    serve([line + b" HTTP/1.0\r\n\r\n"], [], {"match": "*", "action": action}, steps := [])
    assert steps == expected


@given(st.lists(requests, min_size=1, max_size=2), st.lists(replies, min_size=1, max_size=2))
def test_no_exchange_faults_the_proxy_leaks_a_secret_or_passes_a_forbidden_request(sent, answered):
    answer, servers = serve([piece for m in sent for piece in m], [piece for m in answered for piece in m])
    assert SECRET not in answer
    for host, server in servers:
        head = server.written.partition(b"\r\n\r\n")[0].lower()
        assert (host, head.startswith(b"put")) == ("a.example", False)
        assert not (b"content-length" in head and b"transfer-encoding" in head)
