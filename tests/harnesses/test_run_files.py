"""`files`, `stdin` and `fetch_files` of /v1/run."""

import base64
import hashlib

import pytest

from interpreter.common import limits
from tests.harnesses.test_run_code import as_verl
from tests.images.helpers import upload
from tests.support import foreign_images
from tests.support.batches import submit
from tests.support.client import SSE, Box, printed, server_sent
from tests.support.container_images import ContainerImage, oci_layout


def encoded(data):
    return base64.b64encode(data if isinstance(data, bytes) else data.encode()).decode()


async def run(api, code, **fields):
    return (await api.request("POST", "/v1/run", {"code": code, **fields})).expect(200, 202)


def session_of(api, result):
    return Box(api, {"id": result["session_id"]})


@pytest.mark.quick
async def test_python_reads_its_files_and_stdin_as_a_script_would(api):
    code = """
import os, sys, lib.helper
print(lib.helper.N + int(input("? ")), repr(sys.stdin.readline()), len(sys.stdin.read()))
print(sys.stdin.isatty(), [name for name in os.listdir("/tmp") if "stdin" in name])
open("out", "wb").write(open("/tmp/in", "rb").read()[::-1])
input()
"""
    files = {"lib/helper.py": base64.encodebytes(b"N = 40" + b" " * 100).decode(), "/tmp/in": "AP8="}
    stdin = "2\né\r\n" + "x" * 9_000_000
    result = await run(api, code, files=files, stdin=stdin, fetch_files=["out", "/tmp/in", "gone", "lib"])
    assert printed(result["outputs"]) == "? 42 'é\\r\\n' 9000000\nFalse []\n"
    assert (result["status"], result["error"]["ename"]) == ("error", "EOFError")
    assert "python_kernel" not in result["text"]
    assert result["fetched_files"] == {"out": "/wA=", "/tmp/in": "AP8="}
    assert "'gone' (No such file or directory), 'lib' (" in result["notes"][0]
    assert "lib/helper.py" not in [change["path"] for change in result["files"]]


async def test_bash_reads_stdin_and_files_are_fetched_after_a_timeout(api):
    code = 'read -r first; echo "<$first>"; cat >rest; read -r more || echo end'
    result = await run(api, code, language="bash", stdin="a b\nc\nd", fetch_files=["rest"])
    assert (result["text"].splitlines()[:2], result["fetched_files"]) == (
        ["<a b>", "end"],
        {"rest": encoded("c\nd")},
    )
    result = await run(
        api, "import time; time.sleep(600)", timeout_s=0.2, files={"a": "YQ=="}, fetch_files=["a"]
    )
    assert (result["status"], result["fetched_files"]) == ("timeout", {"a": "YQ=="})


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("code", "stdin", "wanted"),
    [
        ("print(open(0).read().split())", "1 2\n3", "['1', '2', '3']\n"),
        ("import sys; print(sys.stdin.buffer.read())", "é", "b'\\xc3\\xa9'\n"),
        ("import os; print(os.read(0, os.fstat(0).st_size))", "abc", "b'abc'\n"),
        ("import fileinput; print([*fileinput.input()])", "a\nb", "['a\\n', 'b']\n"),
        ("import subprocess; subprocess.run(['cat']);", "child\n", "child\n"),
        ("import sys; print(repr(sys.stdin.read()))", "", "''\n"),
        ("import io, sys; sys.stdin = io.StringIO('own'); print(input())", "given", "own\n"),
        (
            "import threading as t; (x := t.Thread(target=lambda: print(input()))).start(); x.join()",
            "7",
            "7\n",
        ),
    ],
)
async def test_each_way_of_reading_stdin_works(api, code, stdin, wanted):
    assert (await run(api, code, stdin=stdin))["text"] == wanted


@pytest.mark.thorough
async def test_the_most_that_may_be_fetched_fits_an_ephemeral_log(api):
    code = f"open('a', 'wb').write(bytes({limits.MAX_FETCHED_BYTES})); open('b', 'w').write('b')"
    fields = {"fetch_files": ["a", "b"], "ephemeral": True, "wait": False}
    result = await session_of(api, started := await run(api, code, **fields)).wait(started)
    assert result["fetched_files"] == {"a": encoded(bytes(limits.MAX_FETCHED_BYTES))}
    assert "'b' (a run may fetch 8,388,608 bytes in all)" in result["notes"][0]


@pytest.mark.thorough
async def test_paths_follow_an_images_workdir_and_run_code_keeps_to_the_workspace(own_server):
    api = await own_server(run_code_image="task")
    image = ContainerImage([foreign_images.busybox(), {"app/kept": b"1"}], workdir="/app")
    (await upload(api, oci_layout(image))).expect(201)
    fields = {"image": "task", "root": True, "language": "bash", "files": {"a": encoded("2")}, "stdin": "3"}
    batch = await submit(api, [{"code": "cat kept /app/a - >b", "fetch_files": ["b"], **fields}])
    assert (await batch.results())[0]["fetched_files"] == {"b": encoded("123")}

    script = as_verl("pwd; cat a", language="bash", files={"a": encoded("4")})
    assert (await api.request("POST", "/run_code", script)).json["run_result"]["stdout"] == "/workspace\n4"
    refused = (await api.request("POST", "/run_code", as_verl("1"))).json
    assert (refused["status"], "it has no Python 3" in refused["message"]) == ("SandboxError", True)


@pytest.mark.in_memory
async def test_fetched_files_are_in_a_later_read_a_retry_and_the_event_stream(api):
    body = {"code": "open('b', 'a').write(open('a').read())", "files": {"a": "YQ=="}, "fetch_files": ["b"]}
    keyed = {"headers": {"Idempotency-Key": "one"}}
    started = (await api.request("POST", "/v1/run", body | {"wait": False}, **keyed)).expect(202)
    later = await session_of(api, started).wait(started)
    retried = (await api.request("POST", "/v1/run", body, **keyed)).expect(200)
    async with api.http.post(api.url("/v1/run"), json=body, headers=SSE) as response:
        last = [event async for event in server_sent(response)][-1]
    assert [found["fetched_files"] for found in (later, retried, last)] == [{"b": "YQ=="}] * 3
    other = await api.request("POST", "/v1/run", body | {"stdin": "x"}, **keyed)
    assert other.refusal == (409, "idempotency_conflict")


@pytest.mark.in_memory
@pytest.mark.parametrize("is_mid_fetch", [False, True])
async def test_files_are_fetched_by_the_next_server(server, api, clock, is_mid_fetch):
    reading = server.backend.hold("read_file")
    code = "import time; open('a', 'w').write('a'); time.sleep(100); print('done')"
    started = await run(api, code, fetch_files=["a"], wait=False)
    await clock.settle()
    if is_mid_fetch:
        await reading.reached_by(clock.advance(101))
    await server.crash()
    reading.release()
    await server.start()
    await clock.advance(101)
    result = await session_of(api, started).wait(started)
    assert (result["status"], printed(result["outputs"])) == ("ok", "done\n")
    assert result["fetched_files"] == {"a": "YQ=="}


@pytest.mark.in_memory
async def test_guards_see_stdin_and_the_audit_log_has_only_its_digest(tenant):
    await tenant.set_policy(deny=["forbidden"], approve=["risky"])
    runner, fields = await tenant.client(), {"files": {"a": encoded("private")}, "fetch_files": ["a"]}
    rejected = await run(runner, "1", stdin="a forbidden word", **fields)
    assert (rejected["status"], rejected["fetched_files"]) == ("rejected", {})
    assert await tenant.audit("file_uploaded") == []

    held = await run(runner, "1", stdin="risky", **fields)
    [approval] = await tenant.pending()
    assert approval["code"] == "1\nrisky"
    (await tenant.operator.request("POST", f"/v1/approvals/{approval['id']}/approve", {})).expect(200)
    assert (await session_of(runner, held).wait(held))["fetched_files"] == {"a": encoded("private")}
    records = await tenant.audit()
    moved = [(record["type"], record["size"]) for record in records if record.get("path") == "a"]
    assert moved == [("file_uploaded", 7), ("file_downloaded", 7)]
    assert hashlib.sha256(b"risky").hexdigest() in str(records)
    assert encoded("private") not in str(records) and "forbidden word" not in str(records)


@pytest.mark.in_memory
async def test_nothing_of_an_ephemeral_runs_files_reaches_the_disk(server, api):
    content = encoded("the content")
    fields = {"files": {"the-name": content}, "stdin": "the input", "fetch_files": ["the-name"]}
    assert (await run(api, "1", ephemeral=True, **fields))["fetched_files"] == {"the-name": content}
    await server.stop()
    stored = b"".join(path.read_bytes() for path in server.data_dir.rglob("*") if path.is_file())
    assert b"file_downloaded" in stored
    assert not [text for text in ("the-name", "the content", content, "the input") if text.encode() in stored]


@pytest.mark.in_memory
@pytest.mark.parametrize(
    ("fields", "status", "told"),
    [
        ({"files": {"a": "not base64!"}}, 400, "files.a: a file's content must be base64"),
        ({"files": {"": "YQ=="}}, 400, "files."),
        ({"files": {"a/b": "YQ==", "a": "YQ=="}}, 400, "'a'"),
        ({"fetch_files": ["a\0"]}, 400, "fetch_files.0: cannot hold a NUL"),
        ({"fetch_files": ["a"] * (limits.MAX_RUN_FILES + 1)}, 400, "at most 1000"),
        ({"stdin": "x" * (limits.MAX_RUN_STDIN_CHARS + 1)}, 413, "stdin:"),
    ],
    ids=range(6),
)
async def test_bad_files_are_refused_and_leave_no_session(api, fields, status, told):
    refused = await api.request("POST", "/v1/run", {"code": "1", **fields})
    assert (refused.status, told in refused.message) == (status, True), refused.message
    assert (await api.request("GET", "/v1/sessions")).json["items"] == []
