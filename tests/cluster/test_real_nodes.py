"""Servers in processes of their own, with real sandboxes, behind a proxy that takes them in turn."""

import asyncio
import json
import shutil
import signal

import aiohttp
import psutil
import pytest

from interpreter import AsyncClient
from interpreter.errors import Conflict
from tests.agents import test_e2b, test_mcp
from tests.api import test_links
from tests.console.page import Console
from tests.releases.keep import LISTING, SECRET
from tests.releases.test_promises import CENTURY_S, as_far_as, each_release
from tests.support.browser import browser_page
from tests.support.client import Box, connect, eventually
from tests.support.cluster import Cluster
from tests.support.jupyter import channels
from tests.support.main_job import analyse_the_penguins
from tests.support.server import ASSETS, TOKEN, Footprint, Server
from tests.support.tenants import new_tenant
from tests.tenants import test_ports

pytestmark = pytest.mark.timeout(300)
WAIT_FOR_GO = "import os, time\nwhile not os.path.exists('/tmp/go'): time.sleep(.02)"


@pytest.fixture
def real(stores, tmp_path, runsc_server):
    """A cluster with no node yet. It has the key of the shared server, whose templates it can thus use."""
    with Cluster(stores, tmp_path, pool_size=0, stop_grace_s=12, busy_wait_s=60) as cluster:
        shutil.copy(runsc_server.data_dir / "keys/1.key", cluster.keys_dir)
        cluster.templates = runsc_server.blobs("template")
        yield cluster
    assert cluster.errors() == []
    assert [node.sandboxes() for node in cluster.nodes] == [[]] * len(cluster.nodes)


async def test_every_door_answers_on_every_node(real, monkeypatch):
    import e2b_code_interpreter as e2b
    from playwright.async_api import expect

    real.skip_image_upload()
    a, b = real.add("a"), real.add("b")
    async with connect(real.front) as api:
        await analyse_the_penguins(api)
        shared = await api.create(name="shared")
        await test_mcp.test_a_pinned_url_reaches_one_session_only(real.front, shared)
        await test_links.test_a_link_gives_one_file_for_a_time_and_nothing_else(
            real.front, shared, await api.create()
        )
        async with new_tenant(api) as tenant:
            await test_ports.test_a_ticket_opens_one_port_on_its_own_origin_and_the_service_never_sees_it(
                tenant
            )

    def use_e2b():
        for name, value in test_e2b.variables(real.front).items():
            monkeypatch.setenv(name, value)
        with e2b.Sandbox.create(envs={"CITY": "Oslo"}) as sandbox:
            holder = a.call("GET", f"/v1/sessions/{sandbox.sandbox_id}")["node"]
            for name, value in test_e2b.variables(b if holder == "a" else a).items():
                monkeypatch.setenv(name, value)
            far = e2b.Sandbox.connect(sandbox.sandbox_id)
            test_e2b.test_files(e2b, far)
            assert (far.run_code("6 * 7").text, far.commands.run("echo $CITY").stdout) == ("42", "Oslo\n")

    await asyncio.to_thread(use_e2b)

    # The console, on the node that does not hold the session, while that moves to it.
    holder, other = (a, b) if shared.session["node"] == "a" else (b, a)
    async with connect(other) as api, browser_page() as page:
        with Console(page) as console:
            await console.open(Box(api, shared.session))
            await console.run("seen = 6 * 7; seen")
            await expect(console.cells.last).to_contain_text("42")
            (await api.request("POST", f"/v1/nodes/{holder.name}/drain")).expect(200)
            await console.run("seen * 1001")
            await expect(console.cells.last).to_contain_text("42042")
            await console.show("Timeline")
            for code in ("seen = 6 * 7", "seen * 1001"):
                await expect(page.locator("ol.timeline")).to_contain_text(code)


async def test_nodes_are_replaced_under_running_cells_and_then_one_is_killed(real):
    real.skip_image_upload()
    a, b = real.add("a", autosave_after_s=0.5), real.add("b", autosave_after_s=0.5)
    async with connect(a) as first, connect(real.front) as api, AsyncClient(real.front.url, TOKEN) as client:
        box, asleep = [Box(api, (await first.create()).session) for _ in range(2)]
        await asleep.text("import os; k = 7; open('f', 'wb').write(os.urandom(3 << 20))")
        kernel = await box.post("/kernels")
        session = await client.get_session(box.id)
        await session.run("runs = []")
        waiting = asyncio.create_task(
            session.run(f"runs.append(1); print('early')\n{WAIT_FOR_GO}\nprint('late'); runs")
        )
        async with channels(first, kernel["id"], client="lab") as notebook:
            cell = await notebook.begin(f"{WAIT_FOR_GO}\nprint('late')")

            async def is_running():
                return "early" in str([(await box.get("/executions"))["items"][1:]]).replace(
                    "print('early')", ""
                )

            await eventually(is_running)
            before = await box.events()
            stopping = asyncio.create_task(asyncio.to_thread(a.stop))
            while (frame := await notebook.socket.receive()).type is aiohttp.WSMsgType.TEXT:
                notebook.received.append(frame.json())
        assert await stopping == 0
        async with channels(api, kernel["id"], client="lab") as again:
            again.received = notebook.received
            await session.files.write("/tmp/go", b"")
            assert (await again.finish(cell)).printed() == "begun\nlate\n"
        assert (await waiting).text == "early\nlate\n[1]"
        assert (await box.events())[: len(before)] == before
        assert ((await box.get())["node"], (await box.get())["last_loss"]) == ("b", None)

        assert await asleep.text("k") == "7"
        await asleep.post("/hibernate")
        await box.upload("saved", b"kept")
        uploaded_at = (await box.get())["last_activity"]

        async def is_saved():
            return (await box.get())["saved_at"] > uploaded_at

        await eventually(is_saved)
        shutil.rmtree(a.data_dir)
        a.start()
        b.kill()
        real.expire_lease("b")
        assert await asleep.text("k, len(open('f', 'rb').read())") == "(7, 3145728)"
        result = await session.run("open('saved').read()")
        assert (result.text[:6], result.state_lost, "its node, b, died" in result.text) == (
            "'kept'",
            True,
            True,
        )
        left = Footprint().note(b.sandboxes())
        b.start()
        assert left.remaining() == []
        # The command reads only what is sealed. A list has every node seal now, and not in five seconds.
        records = (await api.request("GET", "/v1/audit")).expect(200)["items"]
    assert len({record["chain"] for record in records}) == 3
    checked = real.command("audit", "verify")
    assert (checked.returncode, "of 3 nodes are intact" in checked.stderr) == (0, True), checked.stderr


async def test_a_paused_node_has_its_sandboxes_stopped_before_another_takes_over(real, plain):
    real.skip_image_upload()
    a, b = real.add("a", lease_s=6), real.add("b")
    async with AsyncClient(a.url, TOKEN) as near, AsyncClient(b.url, TOKEN) as far:
        await far.admin.set_policy("default", {"egress": [{"match": plain.place}]})
        session = await far.get_session((await near.session()).id)
        running = asyncio.create_task(
            session.run(f"import urllib.request as r; r.urlopen('{plain.url}')\nwhile True: pass")
        )
        await eventually(lambda: plain.seen)
        sentry = psutil.Process(int(a.sandbox_of(session.id).sentry_pid.read_text()))
        a.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(Conflict, match="may have run"):
                await running
            assert sentry.status() == psutil.STATUS_STOPPED
            assert (await session.run("1")).state_lost
        finally:
            a.process.send_signal(signal.SIGCONT)
        await eventually(lambda: not a.sandboxes())
        assert ((await near.get_session(session.id)).id, len(plain.seen)) == (session.id, 1)


@pytest.mark.thorough
async def test_nodes_that_serve_tls_forward_and_move_sessions_over_it(real, tls):
    a, b = (real.add(name, **tls) for name in "ab")
    async with connect(a) as near, connect(b) as far:
        nodes = (await near.request("GET", "/v1/nodes")).json["items"]
        assert [node["url"] for node in nodes] == [a.url, b.url] and a.url.startswith("https://")
        box = Box(far, (await near.create()).session)
        async with channels(far, box.id) as notebook:
            assert (await notebook.run("k = 7; k")).value == "7"
        (await far.request("POST", "/v1/nodes/a/drain")).expect(200)
        assert (await box.text("k"), (await box.get())["node"]) == ("7", "b")


async def test_a_node_that_restarts_within_its_lease_adopts_its_sandboxes(real):
    a = real.skip_image_upload().add("a")
    async with connect(a) as api:
        box = await api.create()
        cell = await box.begin(f"k = 7\n{WAIT_FOR_GO}\nk")
        a.kill()
        a.start()
        await box.upload("/tmp/go", b"")
        assert ((await box.wait(cell))["text"], (await box.get())["last_loss"]) == ("begun\n7", None)


@each_release
async def test_a_releases_data_folder_is_imported_whole(release, real, plain):
    expected, folder = json.loads((release / "expected.json").read_text()), real.folder / "old"
    shutil.copytree(release / "data", folder)
    long_ago = {"idle_timeout_s": CENTURY_S, "log_retention_s": CENTURY_S}
    real.skip_image_upload()
    assert "The cluster lacks the key" in real.command("cluster", "import", folder).stderr
    shutil.copy(folder / "keys/1.key", real.keys_dir / "0.key")
    imported = real.command("cluster", "import", folder, **long_ago)
    assert (imported.returncode, "Imported 1 open sessions and 1 snapshots" in imported.stderr) == (
        0,
        True,
    ), imported.stderr
    assert (folder / "cellblock.db").read_bytes() == (release / "data/cellblock.db").read_bytes()

    node = real.add("a", **long_ago)
    async with connect(node) as api, connect(node, expected["token"]) as runner:
        for path, then in expected["answers"].items():
            then = then | {"node": "a"} if "node" in then else then
            assert as_far_as((await api.request("GET", path)).expect(200), then) == then, path
        woken, copy = await runner.create(name="kept"), await runner.create(snapshot_id="kept")
        for box in (woken, copy):
            assert (await box.command(*LISTING))["stdout"] == expected["listing"]
        call = f"r.urlopen(r.Request('{plain.url}', headers={{'Key': os.environ['API_KEY']}}))"
        result = await woken.run(f"import os, urllib.request as r; {call}; print(os.environ['KEPT'])")
        assert (result["text"][:4], plain.seen[-1].headers["Key"]) == ("yes\n", SECRET)
        (export := real.folder / "audit.jsonl").write_bytes(
            (await api.request("GET", "/v1/audit/export")).body
        )
    assert "already" in real.command("cluster", "import", folder).stderr
    assert "of 2 nodes are intact" in real.command("audit", "verify", export).stderr


@pytest.mark.thorough
@pytest.mark.timeout(900)
async def test_a_node_with_an_empty_disk_gets_the_image_and_the_memory_of_an_imported_server(real, tmp_path):
    (folder := tmp_path / "single").mkdir()
    with Server(folder, command=None, pool_size=0, keys_dir=real.keys_dir) as single:
        async with connect(single) as api:
            box = await api.create(name="kept")
            await box.text("import pandas; k = pandas.Series([7])")
        single.stop()
    # Only the default image, of all that this host may have.
    for kind in ("runsc", "supervisors"):
        (single.data_dir / kind).symlink_to(ASSETS / kind)
    image = (ASSETS / "images/names/default").resolve()
    (single.data_dir / "images/names").mkdir(parents=True)
    (single.data_dir / "images" / image.name).symlink_to(image)
    (single.data_dir / "images/names/default").symlink_to(f"../{image.name}")
    imported = real.command("cluster", "import", single.data_dir, f"--keys-dir={real.keys_dir}")
    assert imported.returncode == 0, imported.stderr

    runsc = next((ASSETS / "runsc").glob("debian-*"))
    a, b = real.add("a", assets_dir=tmp_path / "assets", runsc_path=runsc), real.add("b")
    assert "fetching it from the cluster" in a.log
    async with connect(a) as api:
        box = await api.create(name="kept")
        assert (await box.text("int(k.sum())"), (await box.get())["node"]) == ("7", "a")
        (await api.request("POST", "/v1/nodes/a/drain")).expect(200)
        assert (await box.text("int(k.sum())"), (await box.get())["node"]) == ("7", b.name)
