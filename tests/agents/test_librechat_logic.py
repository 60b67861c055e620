"""LibreChat's sessions, files and refusals, with bare requests."""

import asyncio
import os
import re
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.api.librechat import file_store, ids, languages, tools, users
from interpreter.api.librechat.programmatic import Run
from interpreter.common import limits
from interpreter.errors import RequestError
from interpreter.models import FileEntry
from interpreter.policy.roles import OPERATOR
from tests.support.client import eventually
from tests.support.librechat import User, jwt
from tests.support.librechat import ids as path_of
from tests.support.server import TOKEN

pytestmark = pytest.mark.in_memory
DAY_S = 24 * 3600


@pytest.fixture
def ann(api):
    return User(api.server, "ann")


async def sessions(api, purpose, query=""):
    listed = (await api.request("GET", f"/v1/sessions{query}")).expect(200)["items"]
    return [session for session in listed if session["metadata"]["librechat"] == purpose]


async def test_users_tenants_and_projects_are_apart_though_they_send_the_same_ids(api, ann, tenant):
    [own], [agents] = await ann.upload({"own.txt": b"own"}), await ann.upload({"a.txt": b"all"}, "agent")
    await ann.run("x = 1", lang="py", files=[own])
    in_other_project = User(api.server, "ann", (await tenant.client()).token)
    for other in (User(api.server, "bob"), User(api.server, "ann", tenant="other"), in_other_project):
        assert "NameError" in (await other.run("x", lang="py"))["stderr"]
        listing = await other.run("ls", files=[own | {"kind": "agent"}, agents])
        assert listing["stdout"] == ("" if other is in_other_project else "a.txt\n")
        assert "own.txt' could not be provided. Ask the user to attach it again." in listing["stderr"]
        for method, path in [
            ("GET", f"/download/{path_of(own)}?kind=user&id=ann"),
            ("GET", f"/files/{own['storage_session_id']}"),
            ("DELETE", f"/files/{path_of(own)}"),
        ]:
            assert (await other.request(method, path)).status == 404
    as_shared = own["storage_session_id"][:12] + "s" + own["storage_session_id"][13:]
    assert (await User(api.server, "bob").fetch(own | {"storage_session_id": as_shared})).status == 404
    assert (await ann.run("x", lang="py"))["stdout"] == "1"

    assert (await ann.request("DELETE", f"/files/{path_of(own)}")).status == 200
    assert [(await ann.fetch(own)).status, (await ann.describe(own)).status] == [404, 404]


async def test_the_audit_log_and_the_metadata_name_the_user(api, tenant):
    client = await tenant.client()
    ann = User(api.server, "ann", client.token)
    made = await ann.run("cat a.txt > b.txt", files=await ann.upload({"a.txt": b"a"}))
    await ann.download(made["files"][0])
    kinds = "session_created", "execution_requested", "file_uploaded", "file_downloaded"
    records = await tenant.audit(*kinds)
    assert {record["type"] for record in records} == {*kinds}
    actor = {"token_id": client.token_id, "role": "runner", "name": None, "user": "ann", "tenant": "legacy"}
    assert [record["actor"] for record in records] == [actor] * len(records)
    [workspace] = await sessions(client, "workspace")
    assert workspace["metadata"] == {"librechat": "workspace", "user": "ann", "tenant": "legacy"}

    # Without a JWT, LibreChat names its user only to upload and download.
    bob = User(api.server, "bob", client.token, has_jwt=False)
    await bob.download(*await bob.upload({"a.txt": b"a"}))
    last = (await tenant.audit("file_uploaded", "file_downloaded"))[-2:]
    assert [record["actor"]["user"] for record in last] == ["bob", "bob"]


async def test_a_call_replaces_a_file_only_with_another_upload(ann):
    first, second = await ann.upload({"a.txt": b"1\n"}), await ann.upload({"a.txt": b"2\n"})
    changed = await ann.run("echo more >> a.txt", files=first)
    for files in (changed["files"], first):
        assert (await ann.run("cat a.txt", files=files))["stdout"] == "1\nmore\n"
    assert (await ann.run("cat a.txt", files=second))["stdout"] == "2\n"
    await ann.run("echo damaged > /tmp/.librechat-files.json; echo 3 > a.txt")
    assert (await ann.run("cat a.txt", files=second))["stdout"] == "2\n"


async def test_first_calls_at_once_share_one_session(api, ann):
    files = [file for [file] in await asyncio.gather(*(ann.upload({f"{n}.txt": b"x"}) for n in range(4)))]
    done = await asyncio.gather(*(ann.run("cat 0.txt 3.txt", files=files) for _ in range(4)))
    assert {(each["stdout"], each["runtime_session_id"]) for each in done} == {
        ("xx", session["id"]) for session in await sessions(api, "workspace")
    }
    assert len(await sessions(api, "files")) == 1


async def test_sessions_outlast_a_crash_and_then_expire(api, ann, clock):
    async def wait(days):
        clock.leap(days * DAY_S)
        await clock.advance(120)

    files = await ann.upload({"a.txt": b"a"})
    assert (await ann.run("x = 1", lang="py", files=files))["runtime_status"] == "new"
    await api.server.crash()
    await api.server.start()
    await wait(1.5)
    assert {session["state"] for session in await sessions(api, "workspace")} == {"hibernated"}
    kept = await ann.run("x", lang="py", files=files)
    assert (kept["stdout"], kept["stderr"], kept["runtime_status"]) == ("1", "", "reused")

    later = await ann.upload({"b.txt": b"b"})
    await wait(1.2)
    assert await ann.download(*later) == b"b"
    await wait(1)
    assert (await sessions(api, "files"), (await ann.describe(*later)).status) == ([], 404)
    assert (await ann.run("cat a.txt", files=files))["stdout"] == "a"

    await wait(8)
    fresh = await ann.run("x", lang="py")
    assert ("NameError" in fresh["stderr"], fresh["runtime_status"]) == (True, "new")


async def test_lost_sandboxes_cost_no_call_and_the_model_is_told(api, ann, clock):
    files = await ann.upload({"a.txt": b"a"})
    await ann.run("x = 1", lang="py", files=files)
    await clock.advance(100)
    for sandbox in api.server.sandboxes():
        sandbox.kill()
    await clock.advance(1)
    after = await ann.run("print(open('a.txt').read())", lang="py", files=files)
    assert (after["stdout"][:2], after["stderr"], after["runtime_status"]) == ("a\n", "", "new")
    assert "ariables" in after["stdout"]


async def test_the_image_is_the_operators_choice_and_open_sessions_keep_theirs(api, ann):
    await ann.run("x = 1", lang="py")
    await api.server.restart(librechat_image="absent")
    assert (await ann.run("x", lang="py"))["stdout"] == "1"
    assert "'absent'" in (await ann.run("true", "another chat"))["stderr"]


async def test_a_full_store_drops_its_oldest_batches(own_server, monkeypatch):
    ann = User((await own_server(default_disk_mb=1)).server, "ann")
    # A fake file has no age, so this makes each one's number its age in hours.
    start = datetime.now(UTC)
    monkeypatch.setattr(
        file_store, "_written_at", lambda files: start - timedelta(hours=int(files[0].name[:-1]))
    )
    [expired] = await ann.upload({"25a": b""})
    batches = [await ann.upload({f"{n}a": bytes(200_000), f"{n}b": bytes(200_000)}) for n in (3, 2)]
    assert (await ann.describe(expired)).status == 404
    batches.append(await ann.upload({"1a": bytes(200_000), "1b": bytes(200_000)}))
    found = [(await ann.describe(file)).status for batch in batches for file in batch]
    assert found == [404, 404, 200, 200, 200, 200]
    refused = await ann.send({"large": bytes(limits.MIB)})
    assert (refused.status, refused.json["error"]) == (413, "disk_full")
    assert (await ann.describe(batches[1][0])).status == 200


async def test_many_users_share_a_few_awake_sessions(api, tenant, clock):
    await tenant.set_policy(max_awake_sessions=2)
    client = await tenant.client()
    people = [User(api.server, f"user {n}", client.token) for n in range(4)]
    for code in ("me = {n}; me", "me"):
        for n, user in enumerate(people):
            assert (await user.run(code.format(n=n), lang="py"))["stdout"] == str(n)
            await clock.advance(3)
    states = sorted(session["state"] for session in await sessions(client, "workspace"))
    assert states == ["hibernated"] * 2 + ["running"] * 2


async def test_refusals_reach_the_model(api, tenant):
    await tenant.set_policy(deny=["secret"], max_sessions=1, executions_per_minute=5)
    ann = User(api.server, "ann", (await tenant.client()).token)
    for lang in ("py", "bash", "c"):
        rejected = await ann.run("secret", lang=lang)
        assert (rejected["stdout"], "policy" in rejected["stderr"]) == ("", True)
    assert "There is no language 'cobol'. Use one of py, bash," in (await ann.run("", lang="cobol"))["stderr"]
    assert "past its max_sessions of 1" in (await ann.run("true", "another chat"))["stderr"]
    undelivered = await ann.run("echo done; touch a.txt")
    assert (undelivered["stdout"], undelivered["artifact_delivery"]["status"]) == ("done\n", "failed")
    assert "A file could not be delivered. That would take the project past" in undelivered["stderr"]
    outside = [{"id": ids.new_id(), "storage_session_id": ids.new_id(), "name": "../tmp/a"}]
    assert "must be a plain path below /mnt/data" in (await ann.run("true", files=outside))["stderr"]
    limited = await ann.request("POST", "/exec", json={"code": "1", "runtime_session_hint": "chat"})
    assert (limited.status, limited.json["error"]) == (429, "rate_limited")
    assert limited.json["retry_after_seconds"] > 0


async def test_hanging_up_stops_the_code_and_ends_one_calls_session(api, ann):
    for hint, purpose in (("chat", "workspace"), (None, "call")):

        async def is_busy(purpose=purpose):
            return any(session["busy"] for session in await sessions(api, purpose))

        async def is_over():
            return not await is_busy() and not await sessions(api, "call")

        running = asyncio.create_task(ann.run("sleep 200", hint))
        await eventually(is_busy)
        running.cancel()
        await eventually(is_over)


async def test_credentials_and_bad_requests(api, ann, tenant, monkeypatch):
    async def status(url=ann.url, **headers):
        async with api.http.post(f"{url}/exec", json={"code": "1"}, headers=headers) as response:
            return response.status

    bare, signed = f"{api.server.url}/librechat", f"Bearer {jwt(sub='ann')}"
    assert await status(bare) == await status(bare, **{"X-API-Key": TOKEN, "Authorization": signed}) == 200
    assert await status(bare, Authorization=signed) == await status(Authorization="Bearer a.b.c") == 401
    assert await status(Authorization=f"Bearer {jwt(sub='')}") == 401
    viewer = User(api.server, "ann", (await tenant.client("viewer")).token)
    assert await status(viewer.url, **viewer.headers) == 403

    monkeypatch.setattr(limits, "MAX_LIBRECHAT_BATCH_BYTES", 5000)
    monkeypatch.setattr(limits, "MAX_LIBRECHAT_FILES", 2)
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    for response, expected, words in [
        (await ann.request("POST", "/exec", json={"lang": "py"}), 400, "code"),
        (await ann.request("POST", "/exec", json={"code": "", "files": [{"id": "a"}]}), 400, "files.0"),
        (await ann.request("POST", "/exec", json={"code": "", "args": ["\0"]}), 400, "NUL"),
        (await ann.request("POST", "/exec", json={"code": "a" * 1_000_001}), 413, "code"),
        (await ann.request("POST", "/exec/programmatic", json={"code": ""}), 400, "tools"),
        (await ann.request("POST", "/exec/programmatic", json={"continuation_token": "é"}), 400, "token"),
        (await ann.request("POST", "/upload", json={}), 400, "multipart"),
        (await ann.request("POST", "/upload", form, data=b"--b--\r\n"), 400, "no part"),
        (await ann.request("POST", "/upload", form, data=b"--b\r\nA: b\r\n\r\nc"), 400, "malformed"),
        (await ann.send({"a": bytes(6000)}), 413, "An upload may have"),
        (await ann.send(dict.fromkeys("abc", b"")), 413, "2 files"),
        (await ann.request("GET", "/download/short/ids"), 404, "no such file"),
        (await ann.request("PUT", f"/files/{ids.new_id()}/{ids.new_id()}?name=a"), 404, "no such route"),
    ]:
        assert (response.status, words in response.json["message"]) == (expected, True), response.body
    large = await ann.run("open('large.txt', 'w').write('a' * 6000)", lang="py")
    assert (large["files"], large["artifact_truncation"]["reasons"]) == ([], {"size": 1})
    twins = {"code": "1", "tools": [{"name": "a-b"}, {"name": "a b"}]}
    refused = (await ann.request("POST", "/exec/programmatic", json=twins)).expect(200)
    assert (refused["status"], "2 functions are named 'a_b'" in refused["stderr"]) == ("error", True)


def test_a_program_runs_with_its_arguments_and_leaves_no_file(tmp_path):
    """With this machine's Node.js, which the default image lacks."""
    request = languages.request_for(
        None, "js", "console.log(process.argv[2]); process.exit(3)", ["a 'b"], None
    )
    options = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(tmp_path)}, "text": True}
    done = subprocess.run(request.argv, input=request.stdin, capture_output=True, **options)
    assert (done.stdout, done.returncode, list(tmp_path.iterdir())) == ("a 'b\n", 3, [])


def test_derived_ids_never_change():
    assert ids.digest("legacy", "ann", "chat") == "IUs7i5Fo5YR28sYIiQ8yx"
    assert users.from_jwt(OPERATOR, jwt(sub="ann", tenant_id="legacy")).store_key() == "lyaga6yHXSnr"


@given(st.text(max_size=300), st.booleans())
def test_any_name_is_stored_as_one_plain_file(name, is_shared):
    batch, file_id = ids.Batch.new("k" * ids.STORE_KEY_CHARS, is_shared=is_shared), ids.new_id()
    path = file_store.path_for(batch, file_id, name)
    assert len(path.encode()) <= 255 and not re.search(r"[/\\\0]", path)
    stored = file_store.StoredFile.of(FileEntry(name=path, path=path, type="file", size=0, modified_at=0))
    assert (stored.batch_name, stored.id, batch.is_shared) == (batch.name, file_id, is_shared)
    assert stored.name == name or (stored.name == "" and len(name) > 50)


@given(st.text() | st.lists(st.text("ey_-J9=", max_size=12), min_size=3, max_size=3).map(".".join))
def test_any_text_is_refused_as_a_jwt_and_as_a_continuation_token(text):
    for parse in (lambda: users.from_jwt(OPERATOR, text), lambda: Run.from_token(text)):
        with pytest.raises(RequestError):
            parse()


@given(st.text(max_size=30) | st.sampled_from(["import", "time", "1-a.b"]))
def test_a_tools_name_becomes_a_plain_word(name):
    for word in (tools.python_name(name), tools.bash_name(name)):
        assert re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)?", word)
    assert tools.python_name(tools.python_name(name)) == tools.python_name(name)
