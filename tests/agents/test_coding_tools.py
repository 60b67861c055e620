"""Editing, searching, reading by lines, background commands and previews, through the native API."""

import asyncio
import json
import re
import subprocess

import pytest
from yarl import URL

from tests.support.client import SMALL, eventually
from tests.support.server import COMMAND, environment

SLEEPERS = "pgrep -c -f '^sleep 98765' || true"


async def call(box, tool, /, headers=None, **arguments):
    return (await box.request("POST", f"/tools/{tool}", arguments, headers=headers)).expect(200)


async def said(box, tool, /, **arguments):
    result = await call(box, tool, **arguments)
    assert not result["is_error"], result["text"]
    return result["text"]


async def refusal(box, tool, /, **arguments):
    result = await call(box, tool, **arguments)
    assert result["is_error"], result["text"]
    return result["text"]


def way_on(result):
    job_id, after = re.search(r'wait_for_output with id "(.+)" and after (\d+)', result["text"]).groups()
    assert (result["is_running"], result["is_error"], result["execution_id"]) == (True, False, job_id)
    return {"id": job_id, "after": int(after)}


@pytest.mark.quick
async def test_an_edit_keeps_the_mode_and_a_link_and_concurrent_edits_lose_nothing(shared):
    await shared.upload("edits/run.sh", b"".join(b"step %d;\r\n" % n for n in range(12)))
    await shared.command("sh", "-c", "cd edits; chmod 777 run.sh; ln -sf run.sh link")
    paths = ["edits/run.sh", "/workspace/edits/../edits/run.sh", "edits/link"]
    texts = await asyncio.gather(
        *(
            said(shared, "edit_file", path=paths[n % 3], old=f"step {n};\n", new=f"done {n};\n")
            for n in range(12)
        )
    )
    assert texts[4].startswith("Replaced the text at line 5.")
    assert "12 times, at lines 1, 2" in await refusal(shared, "edit_file", path=paths[0], old="done", new="")
    assert await shared.download("edits/run.sh") == b"".join(b"done %d;\r\n" % n for n in range(12))
    listed = await shared.command("stat", "-c", "%a %F", "edits/run.sh", "edits/link")
    assert listed["stdout"] == "777 regular file\n777 symbolic link\n"

    await shared.command("sh", "-c", "chmod 444 edits/run.sh; truncate -s 17M /tmp/huge")
    assert "Permission denied" in await refusal(shared, "edit_file", path=paths[0], old="done 0", new="")
    assert "an edit takes up to" in await refusal(shared, "edit_file", path="/tmp/huge", old="a", new="")
    await shared.command("rm", "-rf", "edits", "/tmp/huge")


@pytest.mark.in_memory
async def test_an_edit_keeps_what_code_wrote_meanwhile_and_is_audited(server, tenant):
    box = await tenant.box()
    await box.upload("log", b"one\n")
    hold = server.backend.hold("write_file")
    editing = asyncio.create_task(said(box, "edit_file", path="log", old="one", new="1"))
    await hold.reached()
    await box.command("sh", "-c", "echo two >> log")
    hold.release()
    await editing
    uploads = await tenant.audit("file_uploaded")
    assert [(record["path"], record["size"]) for record in uploads] == [("log", 4), ("log", 6)]
    assert await box.download("log") == b"1\ntwo\n"
    viewer = await tenant.seen_by("viewer", box)
    (await viewer.request("POST", "/tools/edit_file", {"path": "log", "old": "1", "new": "2"})).expect(403)


@pytest.mark.in_memory
async def test_an_edit_that_is_sent_again_is_made_once(box):
    await box.upload("a.py", b"import a\n")
    edit = {"path": "a.py", "old": "import a\n", "new": "import a\nimport b\n"}
    first, again = [await said(box, "edit_file", headers={"Idempotency-Key": "k"}, **edit) for _ in range(2)]
    assert first[:20] == again[:20] == "Replaced the text at"
    # As a new server gets it, which has not seen the key.
    unknown = {"Idempotency-Key": "other", "Idempotency-Age": "2.5"}
    assert "already" in await said(box, "edit_file", headers=unknown, **edit)
    assert "another request" in await refusal(
        box, "edit_file", headers={"Idempotency-Key": "k"}, **edit | {"new": ""}
    )
    assert await box.download("a.py") == b"import a\nimport b\n"


async def test_a_large_file_is_read_by_lines(shared):
    await shared.command("sh", "-c", "seq 2000000 > /tmp/rows; printf 'a\\0' > /tmp/binary")

    def read(path="/tmp/rows", **arguments):
        return said(shared, "read_file", path=path, **arguments)

    assert await read(line_count=2) == "1\n2\n[Lines 1 to 2. To go on, use start_line 3]"
    assert await read(start_line=2_000_000, offset=0) == "2000000\n[Line 2000000. The file ends here]"
    assert await read(start_line=2_000_001) == "[Nothing to read: the file has 2,000,000 lines]"
    assert (await read(start_line=1_000_000)).endswith("1001999. To go on, use start_line 1002000]")
    assert "binary" in await read("/tmp/binary", start_line=5)
    await shared.command("rm", "/tmp/rows")


TREE = r"""
mkdir -p src .git node_modules/x locked; mkfifo fifo; ln -s . loop
printf 'one\r\nDROP TABLE t; --help $(touch ran)\r\n' > src/a.sql
for junk in .git/config node_modules/x/i.js locked/a; do echo DROP > $junk; done; chmod 0 locked
printf 'DROP\0' > blob; printf 'caf\xe9 DROP\n' > $'odd\xff\n.txt'; seq 1000 > many
echo 'open("ran", "w")' > json.py
"""


@pytest.mark.quick
async def test_a_search_is_no_code_to_the_guards_and_is_audited(tenant):
    box = await tenant.box()
    await box.command("bash", "-c", TREE)
    await tenant.set_policy(deny=["(?s).*"])

    def search(pattern, **arguments):
        return said(box, "search_files", pattern=pattern, **arguments)

    line = "src/a.sql:2:DROP TABLE t; --help $(touch ran)"
    odd, found, skipped = (await search("DROP")).split("\n")
    assert (odd, found) == (r"'odd\\udcff\n.txt':1:caf" + "\ufffd DROP", line)
    assert all(kind in skipped for kind in (".git", "node_modules", "not be read or matched (1)"))
    assert await search("--help", path="src") == await search(r"\$\(touch ran\)$", path="src/a.sql") == line
    assert await search("(?i)drop", path="/workspace/.git") == "/workspace/.git/config:1:DROP"
    assert await search("'; touch ran #\0", path="src", glob="*.sql") == "[No matches. Files searched: 1]"
    assert "more matches than these 200" in await search(r"^\d", path="many")
    assert "binary files (1)" in await search("DROP", path="blob")
    for arguments, told in (
        ({"pattern": "f(x"}, "'f(x' is not a valid regular expression: missing )"),
        ({"path": "missing"}, "No such file"),
        ({"path": "fifo"}, "Not a regular file"),
        ({"path": "/proc/self/environ"}, "not searched"),
    ):
        assert told in await refusal(box, "search_files", **{"pattern": "a"} | arguments)
    (await box.file("GET", "ran")).expect(404)
    record = (await tenant.audit("files_searched"))[0]
    assert (record["path"], record["pattern"], record["matches"]) == (".", "DROP", 2)
    assert "policy" in await refusal(box, "run_command", command="sleep 9", background=True)


@pytest.mark.in_memory
async def test_a_supervisor_that_cannot_search_says_what_to_do(box):
    assert "earlier release" in await refusal(box, "search_files", pattern="a")


@pytest.mark.thorough
@pytest.mark.timeout(1200)
async def test_the_slim_image_can_be_searched(api):
    await asyncio.to_thread(
        subprocess.run, [*COMMAND, "image", "build", "slim"], env=environment(), check=True
    )
    box = await api.create(image="slim", limits=SMALL)
    await box.upload("a", b"x\nneedle\n")
    assert await said(box, "search_files", pattern="need") == "a:2:needle"


async def test_a_server_runs_in_the_background_is_previewed_and_is_stopped_with_its_children(api):
    box = await api.create(limits={**SMALL, "execution_timeout_s": 30})
    await box.upload("index.html", b"Hello")
    detached = "import subprocess; subprocess.run(['sleep', '98765'], start_new_session=True)"
    command = f'sleep 98765 & python -c "{detached}" & python -m http.server 8000 &'
    started = await call(box, "run_command", command=command, background=True)
    job = {"id": way_on(started)["id"]}
    assert "stopped after 3600 s" in started["text"]
    assert (await box.get(f"/commands/{job['id']}"))["timeout_s"] == 3600

    async def previewed():
        return (result := await call(box, "preview_port", port=8000))["port_link"] and result

    preview = await eventually(previewed)
    url = URL(re.search(r"http\S+", preview["text"])[0])
    assert str(url) == preview["port_link"]["url"]
    page = await api.request("GET", url.raw_path_qs, headers={"Host": url.raw_authority})
    assert page.body == b"Hello"

    async def has_sleepers(count):
        return await said(box, "run_command", command=SLEEPERS) == f"{count}\n"

    async def logged():
        return "GET / " in (result := await call(box, "read_output", **job))["text"] and result["text"]

    assert "Still running" in await eventually(logged)
    await eventually(lambda: has_sleepers(2))
    assert (await said(box, "stop_command", **job)).startswith("It was stopped.")
    await eventually(lambda: has_sleepers(0))
    assert (await said(box, "stop_command", **job)).startswith("It had ended already.")
    assert "Cancelled" in await said(box, "read_output", **job)
    failed = await refusal(box, "run_command", command="echo no; exit 3", background=True)
    assert failed.startswith("no\n[Exit code 3]")


@pytest.mark.in_memory
async def test_a_port_where_nothing_listens_gets_no_link(tenant, clock):
    box = await tenant.box()
    asking = asyncio.create_task(refusal(box, "preview_port", port=8000))
    await clock.advance(4)
    assert "Nothing listens on port 8000" in await asking
    assert await tenant.audit("port_opened") == []


async def in_background(box, clock, command, **arguments):
    starting = asyncio.create_task(call(box, "run_command", command=command, background=True, **arguments))
    await clock.advance(2)
    return await starting


@pytest.mark.in_memory
async def test_each_look_at_a_background_command_gives_its_new_output_and_the_last_its_result(box, clock):
    tick = "GET /health 200 and some more words"
    ticks = f"echo {tick};" * 9
    result = await in_background(box, clock, f"{ticks} sleep 900; {ticks} sleep 900; echo end > out; exit 2")
    assert result["text"].count(tick) == 9
    quiet = await call(box, "wait_for_output", **way_on(result), wait_s=0)
    assert quiet["text"].startswith("[Still running]")
    # It outlasts the default time limit, and keeps its session awake.
    await clock.advance(1000)
    assert (
        result["execution_id"]
        in (await asyncio.gather(box.request("POST", "/hibernate"), clock.advance(11)))[0].message
    )
    result = await call(box, "wait_for_output", **way_on(quiet), wait_s=0)
    assert result["text"].count(tick) == 9
    waiting = asyncio.create_task(call(box, "wait_for_output", **way_on(result), wait_s=1000))
    await clock.advance(900)
    ended = await waiting
    assert (ended["is_error"], ended["is_running"], ended["links"][0]["path"]) == (True, False, "out")
    assert "came 18 times in a row]\n[Exit code 2]" in ended["text"]


@pytest.mark.in_memory
async def test_a_background_command_that_reaches_its_time_limit_says_so(box, clock):
    result = await in_background(box, clock, "sleep 900", timeout_s=20)
    assert "stopped after 20 s" in result["text"]
    await clock.advance(30)
    assert "time limit of 20 s" in await refusal(box, "wait_for_output", **way_on(result))
    assert "time limit of 20 s" in await said(box, "read_output", id=result["execution_id"])


@pytest.mark.in_memory
async def test_a_background_command_that_awaits_approval_says_so_and_can_be_withdrawn(tenant, clock):
    await tenant.set_policy(approve=["sleep"])
    box = await tenant.box()
    result = await in_background(box, clock, "sleep 900")
    assert "Waiting for an approval" in result["text"]
    await said(box, "stop_command", id=way_on(result)["id"])
    await tenant.pending(0)


@pytest.mark.parametrize("how", ["kill", pytest.param("stop", marks=pytest.mark.thorough)])
async def test_a_background_command_outlives_the_server(own_server, how):
    api = await own_server(limits_profiles=json.dumps([SMALL]))
    box = await api.create(limits=SMALL)
    command = "echo before; until [ -e go ]; do sleep 0.1; done; echo after"
    started = await call(box, "run_command", command=command, background=True)
    await asyncio.to_thread(getattr(api.server, how))
    await asyncio.to_thread(api.server.start)
    await box.upload("go", b"")
    assert (await said(box, "wait_for_output", **way_on(started))).startswith("before\nafter\n")
