"""Failures that a real server cannot be made to show on demand."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from interpreter import AsyncAdmin, Command, NoConnection, RequestError, SetupError, TooMany, Unavailable
from interpreter.client.connection import Connection
from interpreter.client.locate import locate
from interpreter.client.responses import parse, parse_sse
from tests.support.strategies import cuts, split


@asynccontextmanager
async def scripted(*replies):
    """Gives a connection, and the Idempotency-Key of each request that arrived."""
    keys, left = [], list(replies)

    async def answer(request):
        keys.append(request.headers.get("Idempotency-Key"))
        status, code = left.pop(0) if len(left) > 1 else left[0]
        if status is None:
            request.transport.close()
        if isinstance(code, dict):
            return web.json_response(code, status=status, headers={"Retry-After": "0"})
        body = json.dumps({"error": {"code": code, "message": "why"}}) if code else "<html>"
        return web.Response(status=status or 500, text=body, headers={"Retry-After": "0"} if code else {})

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    connection = Connection(f"http://127.0.0.1:{runner.addresses[0][1]}", "token", 1, None)
    yield connection, keys
    await connection.close()
    await runner.cleanup()


async def test_a_retry_keeps_its_key_through_a_drop_a_proxy_and_a_crowd():
    async with scripted((None, ""), (502, ""), (429, "queue_full"), (200, "")) as (connection, keys):
        await connection.post_idempotent("/", {})
        await connection.post_idempotent("/", {})
    assert [keys.count(key) for key in dict.fromkeys(keys)] == [4, 1]


@pytest.mark.parametrize(
    ("reply", "error"), [((None, ""), NoConnection), ((503, "sandbox_unresponsive"), Unavailable)]
)
async def test_what_may_have_happened_and_has_no_key_is_not_sent_again(reply, error):
    async with scripted(reply, (200, "")) as (connection, keys):
        with pytest.raises(error):
            await connection.send("POST", "/", b"bytes for stdin")
    assert len(keys) == 1


@pytest.mark.parametrize(
    ("reply", "error", "code"),
    [
        ((429, "queue_full"), TooMany, "queue_full"),
        ((503, "sandbox_lost"), Unavailable, "sandbox_lost"),
        ((302, ""), RequestError, "unexpected_reply"),
        ((200, ""), RequestError, "unexpected_reply"),
    ],
)
async def test_the_last_refusal_is_raised(reply, error, code):
    async with scripted(reply) as (connection, keys):
        with pytest.raises(error) as raised:
            await connection.get(Command, "/")
    assert (raised.value.code, len(keys) > 1) == (code, code == "queue_full")


@pytest.mark.parametrize(
    ("status", "body"),
    [(200, {"status": "ready", "failing": []}), (503, {"status": "failing", "failing": ["log writer"]})],
)
async def test_readiness_is_a_result_either_way_and_is_asked_once(status, body):
    async with scripted((status, body)) as (connection, keys):
        assert (await AsyncAdmin(connection).ready()).model_dump() == body
    assert len(keys) == 1


async def test_a_proxys_503_is_not_taken_for_readiness():
    async with scripted((503, "")) as (connection, keys):
        with pytest.raises(NoConnection, match="A proxy answered HTTP 503"):
            await AsyncAdmin(connection).ready()
    assert len(keys) == 1


def test_a_later_servers_status_is_no_error():
    fields = {"id": "a", "session_id": "b", "argv": [], "timeout_s": 1, "created_at": 0, "status": "napping"}
    assert parse(Command, json.dumps(fields)).status == "napping"


@given(st.lists(st.none() | st.text()), cuts)
def test_events_come_whole_wherever_the_stream_is_cut(texts, sizes):
    events = [{b"id": b"1", b"data": json.dumps(text, ensure_ascii=False).encode()} for text in texts if text]
    written = iter(events)
    stream = b"".join(b"id: 1\ndata: %s\n\n" % next(written)[b"data"] if text else b":\n\n" for text in texts)

    async def read():
        async def chunks():
            for chunk in split(stream, sizes):
                yield chunk

        return [event async for event in parse_sse(chunks())]

    assert asyncio.run(read()) == events


def test_a_url_and_a_token_may_be_typed_loosely_but_not_wrongly(monkeypatch):
    monkeypatch.setenv("CELLBLOCK_URL", " example.test:9/base/ ")
    monkeypatch.setenv("CELLBLOCK_TOKEN", "secret\r\n")
    assert locate(None, None) == ("http://example.test:9/base", "secret")
    for url in ("ftp://example.test", "http://", "http://a:port", "http://a/?token=1"):
        with pytest.raises(SetupError, match="URL must look like"):
            locate(url, None)


@pytest.fixture
def local_data_dir(tmp_path, monkeypatch):
    """The default data folder, with a token in it, and no setting in the environment."""
    for name in [name for name in os.environ if name.startswith("CELLBLOCK_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    (tmp_path / "cellblock").mkdir()
    (tmp_path / "cellblock/operator-token").write_text("the-stored-token\n")
    return tmp_path / "cellblock"


def test_the_local_server_is_found_by_its_defaults_then_its_file_then_the_environment(
    local_data_dir, tmp_path, monkeypatch
):
    assert locate(None, None) == ("http://127.0.0.1:8888", "the-stored-token")

    local_data_dir.rename(tmp_path / "data")
    config = tmp_path / "c.toml"
    config.write_text("PORT = 9\ndata-dir = 'data'\ntls_cert_path = 'c.pem'\nmax_sessions = 3")
    monkeypatch.setenv("CELLBLOCK_CONFIG", str(config))
    assert locate(None, None) == ("https://localhost:9", "the-stored-token")

    monkeypatch.setenv("CELLBLOCK_PORT", "10")
    monkeypatch.setenv("CELLBLOCK_OPERATOR_TOKEN", "the-configured-token")
    assert locate(None, None) == ("https://localhost:10", "the-configured-token")

    monkeypatch.setenv("CELLBLOCK_PORT", "ten")
    with pytest.raises(SetupError, match="CELLBLOCK_PORT: Input should be a valid integer"):
        locate(None, None)


def test_the_sdk_loads_nothing_of_the_server_even_to_find_a_local_one(local_data_dir):
    script = """
import sys, interpreter
for name in interpreter.__all__:
    getattr(interpreter, name)
interpreter.Client(), interpreter.AsyncClient()
print(*sys.modules)
"""
    loaded = [
        name.split(".") for name in subprocess.check_output([sys.executable, "-c", script], text=True).split()
    ]
    assert not {parts[0] for parts in loaded} & {"tornado", "sqlalchemy"}
    ours = {parts[1] for parts in loaded if parts[0] == "interpreter" and parts[1:]}
    assert ours == {"client", "common", "errors", "models"}
