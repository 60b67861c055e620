"""gVisor's trace of real sandboxes."""

import json
import os
import select
import signal

import psutil
import pytest

from interpreter.common import limits
from tests.support.client import SMALL, eventually
from tests.support.tenants import new_tenant

EVENTS = "process_started,file_opened,connection_attempted"
WORKSPACE = "/workspace"


@pytest.fixture
async def traced(api):
    async with new_tenant(api, trace=True) as made:
        yield made


async def records(box, job=None, types=EVENTS):
    query = f"execution_id={job['id']}" if job else f"session_id={box.id}"
    found, after = [], 0
    while after is not None:
        page = (await box.api.request("GET", f"/v1/audit?limit=1000&after={after}&{query}")).expect(200)
        found, after = found + page["items"], page["next"]
    return [record for record in found if record["type"] in types.split(",")]


async def opened(box, job=None):
    return [(r.get("access"), r.get("path")) for r in await records(box, job, "file_opened")]


async def writes_on_record(box, name, **fields):
    cell = await box.run(f"open('{name}', 'w').close()", **fields)
    return ("write", f"{WORKSPACE}/{name}") in await opened(box, cell)


def collector_of(box):
    return psutil.Process(int(box.api.server.sandbox_of(box.id).collector_pid.read_text()))


@pytest.mark.quick
async def test_processes_files_and_connections_are_tied_to_their_cell_or_command(traced):
    box = await traced.box()
    listen = "import json, os, socket, subprocess; own = socket.create_server(('127.0.0.1', 4567))"
    quiet = await box.run(f"{listen}; open('/etc/passwd').read()")
    cell = await box.run(
        "open('notes.txt', 'w').close(); [open('notes.txt').read() for _ in range(9)]\n"
        "subprocess.run(['cat', 'notes.txt']); socket.create_connection(('127.0.0.1', 4567)).close()"
    )
    command = await box.command("sh", "-c", "ls /tmp > /tmp/listed")

    assert await records(box, quiet) == []
    [started] = await records(box, cell, "process_started")
    assert (started["path"], started["argv"]) == ("/usr/bin/cat", ["cat", "notes.txt"])
    assert started["parent_pid"] == int(await box.text("os.getpid()"))
    assert cell["started_at"] <= started["occurred_at"] <= cell["finished_at"]
    assert await opened(box, cell) == [
        ("write", f"{WORKSPACE}/notes.txt"),
        ("read", f"{WORKSPACE}/notes.txt"),
    ]
    [attempt] = await records(box, cell, "connection_attempted")
    assert (attempt["address"], attempt["port"]) == ("127.0.0.1", 4567)
    assert [r["argv"][0] for r in await records(box, command, "process_started")] == ["sh", "ls"]
    assert {("write", "/tmp/listed"), ("list", "/tmp")} <= {*await opened(box, command)}


async def test_what_a_process_does_later_stays_with_the_cell_that_started_it(traced):
    box = await traced.box()
    await box.text("import os, subprocess; os.mkfifo('go')")
    starter = await box.run("late = subprocess.Popen('read word < go; : > late.txt', shell=True)")
    later = await box.run("with open('go', 'w') as go: print(file=go)\nlate.wait()")
    [record] = [r for r in await records(box, starter) if r.get("path") == f"{WORKSPACE}/late.txt"]
    assert record["also_running"] == [later["id"]]
    assert await opened(box, later) == [("write", f"{WORKSPACE}/go")]


async def test_code_can_neither_forge_nor_silence_it(traced):
    box = await traced.box()
    forged = {"type": "process_started", "path": "/bin/forged", "pid": 7}
    await box.run(f"print({json.dumps(forged)!r}); display({{'application/json': {forged}}}, raw=True)")
    # None of these passes through Python's own hooks, and gVisor cannot put the names in its messages.
    hidden = await box.run(
        "import ctypes, os, subprocess\n"
        "ctypes.CDLL(None).creat(b'by-libc', 0o600); open(b'\\xff', 'w').close()\n"
        "os.symlink('/tmp', 'link'); open('/usr/../tmp/by-dots', 'w').close()\n"
        "subprocess.run('/bin/true', env={b'A': b'\\xff'})\n"
        "subprocess.run(['/bin/true', *['x' * 100_000] * 5])"
    )
    assert hidden["status"] == "ok"
    files = await records(box, hidden, "file_opened")
    assert {f"{WORKSPACE}/by-libc", "/tmp/by-dots"} <= {record.get("path") for record in files}
    assert [r for r in files if r.get("caveat") == "unreadable" or "\\xff" in r.get("path", "")]
    assert len(await records(box, hidden, "process_started")) == 2
    assert "forged" not in json.dumps(await records(box))

    died = await box.run("open('last', 'w').close(); os.kill(os.getpid(), 9)")
    assert died["state_lost"] and ("write", f"{WORKSPACE}/last") in await opened(box, died)
    assert await writes_on_record(box, "after")


async def test_it_goes_on_in_a_dry_run_a_fork_a_wake_and_a_snapshots_session(traced):
    box = await traced.box()
    assert await writes_on_record(box, "dry", dry_run=True)
    assert [record["dry_run"] for record in await records(box)] == [True]
    snapshot = await box.post("/snapshots")
    assert await writes_on_record(await box.fork(), "forked")
    assert await writes_on_record(box, "parent")
    collector = collector_of(box)
    await box.post("/hibernate")
    await eventually(lambda: not collector.is_running())
    assert await writes_on_record(box, "woken")
    assert await writes_on_record(await box.api.create(snapshot_id=snapshot["id"]), "restored")
    assert await traced.audit("trace_interrupted", "trace_dropped") == []


async def test_a_flood_is_bounded_and_counted_and_hides_no_other_kind(traced):
    box, files = await traced.box(), 5000
    flood = f"for n in range({files}): open(f'/tmp/{{n}}', 'w').close()"
    cell = await box.run(f"{flood}\nimport subprocess; subprocess.run('true')")
    kept = await records(box, cell, "file_opened")
    dropped = [record["counts"] for record in await records(box, cell, "trace_dropped")]
    assert limits.TRACE_RECORDS_PER_MINUTE <= len(kept) < files / 2
    assert len(kept) + sum(counts["file_opened"] for counts in dropped) == files
    assert len(await records(box, cell, "process_started")) == 1


async def test_it_follows_the_policy_and_a_lost_collector_is_on_record_and_replaced(tenant):
    box = await tenant.box()
    assert not await writes_on_record(box, "before")
    await tenant.set_policy(trace=True, mask=["email"])
    assert await writes_on_record(box, "on")
    command = await box.command("echo", "ana@example.com")
    assert "ana@" not in json.dumps(await records(box, command))

    pidfd = os.pidfd_open(collector_of(box).pid)
    signal.pidfd_send_signal(pidfd, signal.SIGKILL)
    select.select([pidfd], [], [])
    os.close(pidfd)
    assert await writes_on_record(box, "again")
    assert len(await tenant.audit("trace_interrupted")) == 1

    collector = collector_of(box)
    await tenant.set_policy()
    # A frozen session's trace ends when it is next used.
    await box.text("1")
    await eventually(lambda: not collector.is_running())
    assert not await writes_on_record(box, "off")


async def test_an_ephemeral_sessions_trace_has_no_names(traced):
    box = await traced.box(ephemeral=True)
    await box.command("touch", "salaries")
    found = await records(box)
    assert {record["type"] for record in found} == {"process_started", "file_opened"}
    assert "salaries" not in json.dumps(found)


async def test_what_ran_while_the_server_was_dead_is_recorded_once(own_server):
    api = await own_server()
    async with new_tenant(api, trace=True) as tenant:
        box = await tenant.box()
        assert await writes_on_record(box, "before")
        cell = await box.begin(
            "import subprocess, time; time.sleep(0.5); subprocess.run(['touch', 'meanwhile'])"
        )
        api.server.kill()
        api.server.start()
        assert (await box.wait(cell))["status"] == "ok"
        assert [r["argv"] for r in await records(box, cell, "process_started")] == [["touch", "meanwhile"]]
        assert await opened(box) == [("write", f"{WORKSPACE}/{name}") for name in ("before", "meanwhile")]
    assert api.server.errors() == []


@pytest.mark.root
async def test_root_is_traced_in_the_image_too(traced):
    await traced.set_policy(trace=True, allow_root=True)
    box = await (await traced.client()).create(root=True, limits=SMALL)
    command = await box.command("sh", "-c", "echo >> /etc/passwd; echo > /etc/new; cat /etc/new /etc/group")
    assert command["exit_code"] == 0
    assert await opened(box, command) == [
        ("write", "/etc/passwd"),
        ("write", "/etc/new"),
        ("read", "/etc/new"),
    ]


@pytest.mark.in_memory
async def test_a_backend_without_a_trace_refuses_a_policy_that_needs_one(tenant):
    for policy in ({"trace": True}, {"alerts": [{"on": ["process_burst"], "url": "https://hooks.example"}]}):
        refused = await tenant.operator.request("PUT", f"{tenant.path}/policy", policy)
        assert refused.refusal == (409, "unsupported_by_backend")
