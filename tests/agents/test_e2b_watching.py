"""Watching folders and reading metrics, with E2B's own SDK."""

import asyncio
from datetime import UTC, datetime, timedelta

import e2b
import pytest

from interpreter.common import limits
from tests.agents.test_e2b import options
from tests.support.client import eventually


@pytest.fixture
def sandbox(api):
    with e2b.Sandbox.create(**options(api.server)) as made:
        yield made


def changes(watcher):
    return [f"{event.type.value} {event.name}" for event in watcher.get_new_events()]


def test_a_watcher_reports_each_change_and_goes_on_in_a_fork_and_after_a_pause(sandbox):
    files, run = sandbox.files, sandbox.commands.run
    files.make_dir("top/old")
    flat, deep = files.watch_dir("top"), files.watch_dir("top", recursive=True)
    run("cd top; echo 1 > é; chmod 600 é; mv é b; rm b; echo 1 > old/inner; echo 1 > ../outside")
    own = ["create é", "write é", "chmod é", "rename é", "create b", "remove b"]
    assert (changes(flat), changes(deep)) == (own, [*own, "create old/inner", "write old/inner"])

    detailed = files.watch_dir("top", include_entry=True)
    files.write("top/sent", "1")
    assert changes(flat) == ["create sent", "write sent"]
    files.write("top/sent", "123")
    assert changes(flat) == ["write sent"]
    assert {(e.entry.path, e.entry.size) for e in detailed.get_new_events()} == {("/home/user/top/sent", 3)}

    changes(deep)
    run("mkdir -p top/a/b && echo 1 > top/a/b/c")
    assert list(dict.fromkeys(seen := changes(deep))) == [
        "create a",
        "create a/b",
        "create a/b/c",
        "write a/b/c",
    ]
    assert seen.count("create a/b/c") == 1
    run("cd top; ln -s /tmp link; touch /tmp/unseen; mv a z; echo 1 >> z/b/c; mv old ..; rm ../old/inner")
    assert changes(deep) == ["create link", "rename a", "create z", "write z/b/c", "rename old"]

    changes(flat)
    run("mkdir top/before")
    [twin] = sandbox.fork()
    with twin:
        twin.commands.run("mkdir top/twin")
        assert changes(watcher_in(twin, flat)) == ["create before", "create twin"]
    sandbox.pause()
    sandbox.connect()
    run("mkdir top/after")
    assert changes(flat) == ["create before", "create after"]
    files.remove("top")
    assert changes(flat)[-1] == "remove ."
    flat.stop()
    with pytest.raises(e2b.NotFoundException, match="no such watcher"):
        flat.stop()


def watcher_in(sandbox, watcher):
    """The SDK has no way to take up a watcher by its id."""
    handle = sandbox.files.watch_dir("/tmp")
    handle._watcher_id = watcher._watcher_id
    return handle


async def test_a_stream_of_changes_outlasts_hibernation_and_its_watcher_ends_with_it(api, sandbox):
    streaming = await e2b.AsyncSandbox.connect(sandbox.sandbox_id, **options(api.server))
    events, ends = asyncio.Queue(), asyncio.Queue()
    for path, error, why in (
        ("missing", e2b.FileNotFoundException, "No such file"),
        ("/etc/passwd", e2b.InvalidArgumentException, "Only a folder"),
        ("/usr", e2b.InvalidArgumentException, "Only folders in the workspace"),
    ):
        with pytest.raises(error, match=why):
            await streaming.files.watch_dir(path, events.put_nowait)
    await streaming.files.watch_dir(".", events.put_nowait, ends.put_nowait, timeout=0, recursive=True)
    await streaming.files.make_dir("a")
    assert (await events.get()).name == "a"
    (await api.request("POST", f"/v1/sessions/{sandbox.sandbox_id}/hibernate")).expect(200)
    await streaming.files.make_dir("a/b")
    assert (await events.get()).name == "a/b"

    last = await streaming.files.watch_dir("/tmp", events.put_nowait)
    for _ in range(limits.MAX_WATCHERS - 2):
        sandbox.files.watch_dir("/tmp")

    def has_room():
        try:
            return sandbox.files.watch_dir("/tmp")
        except e2b.RateLimitException as error:
            assert "Stop one first" in str(error)

    assert not has_room()
    await last.stop()
    await eventually(has_room)
    await streaming.kill()
    assert "was not found" in str(await ends.get())


@pytest.mark.thorough
async def test_a_watcher_outlives_its_server_and_a_dead_servers_streams_take_no_room(own_server):
    api = await own_server()
    sandbox = e2b.Sandbox.create(**options(api.server))
    watcher = sandbox.files.watch_dir(".")
    streaming, ends = (
        await e2b.AsyncSandbox.connect(sandbox.sandbox_id, **options(api.server)),
        asyncio.Queue(),
    )
    for _ in range(limits.MAX_WATCHERS - 1):
        await streaming.files.watch_dir(".", lambda _: None, ends.put_nowait)
    sandbox.files.make_dir("before")
    api.server.kill()
    assert isinstance(await ends.get(), Exception)
    api.server.start()
    sandbox.files.make_dir("after")
    assert changes(watcher) == ["create before", "create after"]
    sandbox.files.make_dir("/tmp/gone")
    orphan = sandbox.files.watch_dir("/tmp/gone")
    sandbox.files.remove("/tmp/gone")
    sandbox.pause()
    sandbox.connect()
    assert changes(orphan) == ["remove ."]
    await streaming.files.watch_dir(".", lambda _: None, (ends := asyncio.Queue()).put_nowait)
    api.server.stop()
    assert isinstance(await ends.get(), Exception)


@pytest.mark.thorough
def test_a_watcher_past_a_limit_gives_what_it_has_and_then_says_so(sandbox):
    watcher = sandbox.files.watch_dir(".")
    code = "import os\nfor _ in range(26_000): os.mkdir('d'); os.rmdir('d')"
    sandbox.commands.run(f'python -c "{code}"', timeout=0)
    assert len(changes(watcher)) == limits.MAX_UNREAD_CHANGES
    with pytest.raises(e2b.SandboxException, match="50,000 changes were waiting"):
        watcher.get_new_events()
    sandbox.commands.run(
        f"mkdir /tmp/many; cd /tmp/many; seq {limits.MAX_WATCHED_FOLDERS} | xargs mkdir", timeout=0
    )
    with pytest.raises(e2b.InvalidArgumentException, match="more than 20,000 folders"):
        sandbox.files.watch_dir("/tmp/many", recursive=True)


async def test_metrics_show_what_is_used_and_wake_nothing(api, sandbox):
    sandbox.files.write("large", bytes(5 * limits.MIB))
    busy = sandbox.commands.run("while :; do :; done", background=True)
    [*_, last] = await eventually(
        lambda: [m for m in sandbox.get_metrics() if m.cpu_used_pct > 1 and m.disk_used >= 5 * limits.MIB]
    )
    busy.kill()
    info = sandbox.get_info()
    assert (last.cpu_count, last.mem_total) == (info.cpu_count, info.memory_mb * limits.MIB)
    assert 10 * limits.MIB < last.mem_used < last.mem_total
    assert last.disk_used < 6 * limits.MIB < last.disk_total
    assert info.started_at <= last.timestamp <= datetime.now(UTC)
    assert last in sandbox.get_metrics(start=last.timestamp, end=last.timestamp)
    assert sandbox.get_metrics(end=info.started_at - timedelta(seconds=1)) == []
    sandbox.pause()
    sandbox.get_metrics()
    assert (await api.request("GET", f"/v1/sessions/{sandbox.sandbox_id}")).json["state"] == "hibernated"


@pytest.mark.in_memory
async def test_metrics_are_sampled_unasked_and_an_old_supervisor_cannot_watch(api, clock):
    """The in-memory supervisor lacks the new calls, as that of release 0.1.0 does."""
    made = (await api.request("POST", "/e2b/api/sandboxes", {"templateID": "base"})).expect(201)
    path = f"/e2b/api/sandboxes/{made['sandboxID']}/metrics"
    for _ in range(5):
        await clock.advance(6)
    samples = (await api.request("GET", path)).expect(200)
    assert len(samples) >= 4 and {sample["diskUsed"] for sample in samples} == {0}
    assert (await api.request("GET", f"{path}?start=soon")).status == 400

    access = {"E2b-Sandbox-Id": made["sandboxID"], "X-Access-Token": made["envdAccessToken"]}
    for call, body, code, why in (
        ("CreateWatcher", {"path": "."}, "invalid_argument", "an earlier release"),
        ("CreateWatcher", {"path": ".", "recursive": "very"}, "invalid_argument", "recursive"),
        ("GetWatcherEvents", {"watcherId": "x"}, "not_found", "no such watcher"),
        ("Unknown", {}, "unimplemented", "does not support"),
    ):
        reply = await api.request("POST", f"/e2b/sandbox/filesystem.Filesystem/{call}", body, headers=access)
        assert (reply.json["code"], why in reply.json["message"]) == (code, True)
