import asyncio
import codecs
import io

import pytest

from tests.support.server import TOKEN

pytestmark = pytest.mark.quick

SESSIONS, CELLS, COMMANDS = "/v1/sessions", "/v1/sessions/shared/executions", "/v1/sessions/shared/commands"

REFUSED = [
    (SESSIONS, {"nmae": "x"}, 400, "invalid_request", "nmae: unknown field"),
    (SESSIONS, {"name": 7}, 400, "invalid_request", "name: Input should be a valid string"),
    (SESSIONS, {"name": "123E4567-e89b-12d3-a456-426614174000"}, 400, "invalid_request", "UUID"),
    (SESSIONS, {"name": "a/b"}, 400, "invalid_request", "'/'"),
    (SESSIONS, {"limits": {"memory_mb": 10**6}}, 400, "limit_exceeded", "max_memory_mb of 8192"),
    (SESSIONS, {"limits": {"pids": 10**400}}, 400, "limit_exceeded", "max_pids"),
    (SESSIONS, {"limits": {"memory_mb": 1}}, 400, "invalid_request", "limits.memory_mb"),
    (SESSIONS, {"limits": {"cpus": "2"}}, 400, "invalid_request", "limits.cpus"),
    (SESSIONS, {"env": {"A=B": "x"}}, 400, "invalid_request", "env.A=B"),
    (SESSIONS, {"env": {"A": "\0"}}, 400, "invalid_request", "NUL"),
    (SESSIONS, {"image": "../../etc"}, 400, "unknown_image", "This server has: "),
    (SESSIONS, {"snapshot_id": "none"}, 404, "snapshot_not_found", "GET /v1/snapshots"),
    (SESSIONS, {"name": "shared", "ephemeral": True}, 409, "session_conflict", "ephemeral False"),
    (f"{SESSIONS}/shared/fork", {"limits": {}}, 400, "invalid_request", "limits"),
    (SESSIONS, [], 400, "invalid_request", "body: Input should be an object"),
    (CELLS, {}, 400, "invalid_request", "code: Field required"),
    (CELLS, {"code": "1", "wait": "yes"}, 400, "invalid_request", "wait"),
    (CELLS, {"code": "1", "timeout_s": 0}, 400, "invalid_request", "timeout_s"),
    (CELLS, {"code": "1", "timeout_s": 10**6}, 400, "limit_exceeded", "max_execution_timeout_s"),
    (CELLS, {"code": "1", "language": "cobol"}, 400, "unknown_language", "bash, python"),
    (CELLS, {"code": "1", "kernel_id": "none"}, 404, "kernel_not_found", "'none'"),
    (CELLS, {"code": "1", "dry_run": "yes"}, 400, "invalid_request", "dry_run"),
    (CELLS, {"code": "#" * 1_000_001}, 413, "request_too_large", "1000000 characters"),
    (CELLS, {"code": "\ud800"}, 400, "malformed_json", "JSON"),
    (f"{CELLS}/none/cancel", {}, 404, "execution_not_found", "'none'"),
    (COMMANDS, {"argv": []}, 400, "invalid_request", "argv"),
    (COMMANDS, {"argv": "ls -l"}, 400, "invalid_request", "argv: Input should be a valid array"),
    ("/v1/sessions/none/executions", {"code": "1"}, 404, "session_not_found", "POST /v1/sessions"),
    ("/v1/run", {"code": "1", "language": "cobol"}, 400, "unknown_language", "cobol"),
    ("/v1/nothing", {}, 404, "route_not_found", "openapi"),
    ("/v1/sessions/shared", {}, 405, "method_not_allowed", "method"),
    ("/v1/sessions?colour=red", {}, 400, "invalid_request", "colour: unknown query parameter"),
]


@pytest.mark.parametrize(
    ("path", "body", "status", "code", "cause"), REFUSED, ids=[case[4] for case in REFUSED]
)
async def test_a_bad_request_is_refused_with_its_cause(api, shared, path, body, status, code, cause):
    response = await api.request("POST", path, body)
    assert response.refusal == (status, code)
    assert cause in response.message


@pytest.mark.parametrize(
    "data", [b"{", b"code=1", b'{"code": "\xff"}', b"[" * 10**5, '{"code": "1"}'.encode("utf-16")], ids=len
)
async def test_malformed_json(api, shared, data):
    assert (await api.request("POST", CELLS, data=data)).refusal == (400, "malformed_json")


async def test_json_and_code_as_windows_saves_them(api, shared):
    data = codecs.BOM_UTF8 + b'{\r\n"code": "if True:\\r\\n    x = 1\\r\\nx", "language": "Python"}\r\n'
    assert (await api.request("POST", CELLS, data=data)).json["text"] == "1"
    assert await shared.text("\ufeff1 + 1") == "2"
    assert await shared.text("\ufeffx=1\r\necho $x\r\n", language="bash") == "1"


async def test_an_oversized_body_is_refused_declared_or_not(api, shared):
    async def chunks():
        for _ in range(9):
            yield b" " * (1 << 20)

    for data in (io.BytesIO(b" " * (9 << 20)), chunks()):
        assert (await api.request("POST", CELLS, data=data)).refusal == (413, "request_too_large")


@pytest.mark.parametrize("expect", ["", "Expect: 100-continue\r\n"])
@pytest.mark.parametrize(("size", "code"), [(10**10, b"upload_too_large"), (10**9, b"disk_full")])
async def test_an_oversized_upload_is_refused_before_it_is_sent(server, shared, size, code, expect):
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    line = f"PUT {shared.path}/files/x?token={TOKEN} HTTP/1.1"
    writer.write(f"{line}\r\nHost: x\r\n{expect}Content-Length: {size}\r\n\r\n".encode())
    response = await reader.read()
    writer.close()
    assert response.startswith(b"HTTP/1.1 413")
    assert code in response


@pytest.mark.parametrize(
    ("query", "code"),
    [
        ("/events?after=-1", "invalid_request"),
        ("/events?after=99999999", "cursor_ahead"),
        ("/executions?limit=0", "invalid_request"),
    ],
)
async def test_bad_cursors(shared, query, code):
    assert (await shared.request("GET", query)).refusal == (400, code)


async def test_a_bad_message_does_not_close_the_socket(shared):
    async with shared.socket(after=(await shared.events())[-1]["seq"]) as socket:
        for message, code in (
            ("{", "malformed_json"),
            ('{"type": "dance"}', "invalid_request"),
            ('{"type": "input", "value": ""}', "not_waiting_for_input"),
        ):
            await socket.send_str(message)
            assert (await socket.receive_json())["error"]["code"] == code
        await socket.send_json({"type": "interrupt", "request_id": "r"})
        assert await socket.receive_json() == {"type": "accepted", "request_id": "r", "execution_id": None}
