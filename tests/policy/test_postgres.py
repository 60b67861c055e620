"""The proxy's parsers of PostgreSQL's protocol, and its login against a scripted server."""

import asyncio
import hashlib
import re
import ssl
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.egress.postgres import messages, startup
from interpreter.egress.postgres.login import Login
from interpreter.egress.postgres.messages import INT32, Reader, message
from interpreter.egress.postgres.relay import Relay
from interpreter.egress.postgres.statements import MAX_RECORDED_BYTES, MAX_REPEATED_CHARS, StatementFinder
from interpreter.egress.request_record import EgressError
from interpreter.egress.tcp.connection import ConnectionRecord, TcpConnection
from interpreter.models.policy import Policy
from tests.policy.test_egress_rules import rules
from tests.policy.test_proxy import Script
from tests.policy.test_tcp_rules import route

ROUTE = route(protocol="postgres", user="reader", database="shop", secret="PASSWORD")
PASSWORD = b"the-password"
SYNC = message(b"S", b"")


def query(text):
    return message(b"Q", text + b"\0")


def parse(name, text):
    return message(b"P", b"%b\0%b\0\0\0" % (name, text))


def run(name):
    return message(b"B", b"\0%b\0%b" % (name, bytes(6))) + message(b"E", bytes(5))


def found(*pieces):
    finder = StatementFinder()
    return [(s.kind, s.text, s.times) for piece in pieces for s in finder.feed(piece)]


def test_statements_are_found_in_each_way_of_sending_them():
    assert found(query(b"A") + query(b"A") + query(b"\xff")) == [("query", "A", 2), ("query", "\\xff", 1)]
    assert found(parse(b"", b"A") + run(b"") * 3 + SYNC, run(b"") * 2) == [
        ("query", "A", 3),
        ("execute", "A", 2),
    ]
    assert found(parse(b"a", b"A") + parse(b"b", b"B") + run(b"a")) == [
        ("prepare", "A", 1),
        ("prepare", "B", 1),
        ("execute", "A", 1),
    ]
    assert found(parse(b"a", b"A") + SYNC + run(b"a")) == [("prepare", "A", 1), ("execute", "A", 1)]
    assert found(run(b"made_by_sql")) == [("execute", None, 1)]
    assert found(message(b"d", query(b"only data")) + message(b"c", b"")) == []
    assert StatementFinder().feed(message(b"F", INT32.pack(952) + bytes(6)))[0].name == "952"
    # The server reads only the first 63 bytes of a name.
    assert found(parse(b"n" * 63 + b"1", b"A"), run(b"n" * 63 + b"2"))[-1] == ("execute", "A", 1)
    for foreign in (message(b"p", b"password\0"), b"Q\0\0\0\3", message(b"P", b"n" * 5000)):
        with pytest.raises(EgressError, match="not in PostgreSQL's protocol"):
            found(foreign)


def test_a_long_statement_is_cut_and_its_digest_is_of_the_whole():
    text, finder = b"x" * 1_000_000, StatementFinder()
    [prepared], [again] = finder.feed(parse(b"a", text)), finder.feed(run(b"a"))
    assert (len(prepared.text), len(again.text)) == (MAX_RECORDED_BYTES, MAX_REPEATED_CHARS)
    assert prepared.sha256 == again.sha256 == hashlib.sha256(text).hexdigest()
    assert prepared.is_truncated and again.is_truncated


NAMES, TEXTS = st.sampled_from([b"", b"a", b"b"]), st.sampled_from([b"A", b"B", "é".encode() * 9])
STEPS = st.one_of(
    st.tuples(st.just("query"), NAMES, TEXTS),
    st.tuples(st.just("parse"), NAMES, TEXTS),
    st.tuples(st.just("run"), NAMES, st.none()),
    st.tuples(st.just("other"), NAMES, st.sampled_from([SYNC, message(b"d", query(b"C"))])),
)


@given(st.lists(STEPS, max_size=12), st.lists(st.integers(1, 60), min_size=1, max_size=6))
def test_however_bytes_are_split_each_text_and_each_run_is_found_by_its_last_byte(steps, sizes):
    data, prepared, texts, runs = b"", {}, [], []
    for kind, name, text in steps:
        if kind == "run":
            data += run(name)
            runs.append((len(data), prepared.get(name)))
        elif kind == "other":
            data += text
        else:
            data += query(text) if kind == "query" else parse(name, text)
            texts.append((len(data), text.decode()))
            if kind == "query":
                runs.append(texts[-1])
            else:
                prepared[name] = text.decode()
    finder, position, seen = StatementFinder(), 0, []
    while position < len(data):
        sizes.append(size := sizes.pop(0))
        seen += finder.feed(data[position : position + size])
        position += size
        ran = [s.text for s in seen if s.kind != "prepare" for _ in range(s.times)]
        assert ran == [text for end, text in runs if end <= position]
        assert {s.text for s in seen if s.kind != "execute"} == {t for end, t in texts if end <= position}


@given(
    st.lists(st.builds(message, st.sampled_from([b"Q", b"P", b"B", b"E", b"F"]), st.binary()) | st.binary())
)
def test_no_bytes_fault_the_finder(pieces):
    with suppress(EgressError):
        found(*pieces)


def asked(version=messages.VERSION_3_0, **parameters):
    packet = messages.startup({name.encode(): value.encode() for name, value in parameters.items()})
    return startup.parse(version, packet[8:], ROUTE)


def test_a_client_chooses_its_settings_and_not_its_login():
    options = r"-c search_path=a,\ b -cwork_mem=1MB --statement-timeout=5"
    assert asked(user="user", database="user", options=options, replication="off", DateStyle="ISO") == (
        {b"search_path": b"a, b", b"work_mem": b"1MB", b"statement_timeout": b"5", b"DateStyle": b"ISO"},
        b"",
        False,
    )
    later = asked(messages.VERSION_3_0 + 2, user="postgres", **{"_pq_.new": "1"})
    assert later == ({}, b"v\0\0\0\x15\0\3\0\0\0\0\0\1_pq_.new\0", True)
    for parameters in (
        {"database": "other"},
        {"replication": "true"},
        {"Role": "owner"},
        {"options": "-c user=owner"},
        {"options": "--session-authorization=owner"},
        {"options": r"-c r\ole=owner"},
        {"options": "-c options=-crole=owner"},
        {"options": "-c =x"},
        {"options": "-P"},
        {"options": "other"},
        {"version": 2 << 16},
    ):
        with pytest.raises(EgressError):
            asked(**{"user": "reader", **parameters})


WORDS = st.sampled_from(
    [b"user", b"database", b"options", b"replication", b"-c ", b"--", b"=", b"\\", b"x", b"\0"]
)


@given(st.lists(WORDS | st.binary(max_size=2), max_size=14).map(b"".join))
def test_no_startup_message_reaches_the_server_with_a_login_of_its_own(body):
    with suppress(EgressError):
        settings = startup.parse(messages.VERSION_3_0, b"options\0" + body + b"\0\0", ROUTE).settings
        sent = messages.startup(settings)[8:].split(b"\0")[:-2]
        assert len(sent) == 2 * len(settings)
        assert not {b"", b"user", b"database", b"options", b"replication"} & {*sent[::2]}


async def test_each_offer_of_encryption_is_declined_once():
    offers = [messages.request(messages.GSS_REQUEST), *[messages.request(messages.SSL_REQUEST)] * 2]
    client = Script(offers)
    assert await startup.read_first_message(client, Reader(client)) == (messages.SSL_REQUEST, b"")
    assert client.written == b"NN"


def ask(method, data=b""):
    return message(b"R", INT32.pack(method) + data)


class Server(Script):
    """NONCE in a piece stands for the one that the proxy has sent."""

    certificate = None

    async def read(self):
        piece = await super().read()
        if b"NONCE" in piece and (nonce := re.search(rb"r=(\w+)", self.written)):
            return message(piece[:1], piece[5:].replace(b"NONCE", nonce[1]))
        return piece


async def log_in(pieces, *, is_protected=False):
    server = Server(pieces)
    try:
        outcome = await Login(server, Reader(server), ROUTE, PASSWORD, is_protected, asyncio.Lock()).run({})
    except EgressError as error:
        outcome = str(error)
    assert PASSWORD.decode() not in str(outcome)
    assert is_protected or PASSWORD not in server.written
    return outcome


SCRAM, WELCOME = ask(10, b"SCRAM-SHA-256\0\0"), ask(0) + messages.READY_FOR_QUERY[0]


def challenge(iterations):
    return ask(11, b"r=NONCEmore,s=%b,i=%d" % (b"c2FsdHNhbHRzYWx0c2FsdA==", iterations))


async def test_a_server_must_prove_itself_and_gets_the_password_only_where_it_may(monkeypatch):
    for pieces, words in (
        ([SCRAM, WELCOME], "left out a step"),
        ([SCRAM, challenge(4096), WELCOME], "left out a step"),
        ([SCRAM, challenge(4096), ask(12, b"v=" + b"A" * 43 + b"="), WELCOME], "SCRAM login is not valid"),
        ([SCRAM, challenge(4096), ask(3)], "left out a step"),
        ([SCRAM, challenge(2_000_000)], "over 1,000,000 iterations"),
        ([ask(3)], "in the clear"),
        ([ask(7)], "such as Kerberos"),
        ([b"HTTP/1.1 400 Bad Request\r\n\r\n"], "did not answer as PostgreSQL"),
        ([], "hung up"),
    ):
        assert words in await log_in(pieces), words
    echo = message(b"E", b"C28P01\0Mnot %b\0\0" % PASSWORD)
    assert "not [password]" in await log_in([ask(3), echo], is_protected=True)
    monkeypatch.setitem(sys.modules, "scramp", None)
    assert "install cellblock[postgres]" in await log_in([SCRAM])


async def test_scram_is_bound_to_the_servers_certificate(tls):
    server = Server([ask(10, b"SCRAM-SHA-256-PLUS\0SCRAM-SHA-256\0\0")])
    server.certificate = ssl.PEM_cert_to_DER_cert(tls["tls_cert_path"].read_text())
    with pytest.raises(EgressError, match="hung up"):
        await Login(server, Reader(server), ROUTE, PASSWORD, True, asyncio.Lock()).run({})
    assert re.search(rb"SCRAM-SHA-256-PLUS\0....p=tls-server-end-point,", server.written, re.DOTALL)


def relay_of(pieces, record_statements):
    """Return a relay between a client that sends `pieces` and a silent server, and that server."""
    silent = {"pause": 10**9}
    project = SimpleNamespace(
        id="p", tcp={"DB": ROUTE}, egress=rules(), policy=Policy(), enforce_rate_limit=lambda _: None
    )
    secret = SimpleNamespace(name="PASSWORD", may_be_sent_to=lambda _: True)
    connection = TcpConnection(
        SimpleNamespace(secrets=SimpleNamespace(for_project=lambda _: [secret])),
        SimpleNamespace(project=project, blocked_reason=None),
        ROUTE,
        ConnectionRecord.of("DB", ROUTE),
        SimpleNamespace(record_statements=record_statements),
        own_port=0,
    )
    return Relay(connection, Script(pieces, **silent), server := Script([], **silent)), server


async def test_a_statement_that_cannot_be_audited_is_not_sent_whole():
    async def record_statements(statements):
        if statements[0].text == "DROP":
            raise EgressError("the server cannot write its audit log", 503)

    first, second = query(b"SELECT"), query(b"DROP")
    relay, server = relay_of([first, second[:-1], second[-1:]], record_statements)
    with pytest.raises(EgressError, match="audit log"):
        await relay.run(b"", b"")
    assert server.written == first + second[:-1]


async def test_a_connection_that_stands_still_is_closed(monkeypatch):
    monkeypatch.setattr("interpreter.egress.tcp.connection.IDLE_TIMEOUT_S", 0)
    monkeypatch.setattr("interpreter.egress.tcp.connection._CHECK_EVERY_S", 0)
    relay, _ = relay_of([], None)
    with pytest.raises(EgressError, match="stood still"):
        await relay.run(b"", b"")
    assert relay.is_between_messages and not relay.is_query_abandoned


REPLIES = st.one_of(
    st.sampled_from(
        [SCRAM, challenge(4096), WELCOME, ask(3), ask(5, b"salt"), ask(10, b"SCRAM-SHA-256-PLUS\0")]
    ),
    st.builds(ask, st.integers(0, 12), st.binary(max_size=12)),
    st.builds(message, st.sampled_from([b"E", b"K", b"S", b"R"]), st.binary(max_size=12)),
    st.binary(min_size=1, max_size=8),
)


@given(st.lists(REPLIES, max_size=5), st.booleans())
def test_no_server_faults_the_login_or_has_it_leak_the_password(pieces, is_protected):
    asyncio.run(log_in(pieces, is_protected=is_protected))
