"""Volumes through templates, hibernation, forks, dry runs, rollbacks and a server's death."""

import json
import os

import pytest

from tests.sandbox.test_current_gvisor import AS_PLAIN_USER
from tests.support.client import Box, ending
from tests.support.tenants import new_tenant
from tests.support.volumes import Volume, new_volume

pytestmark = pytest.mark.root
OPEN_FILES = """
import mmap, os, sqlite3
x, V = 41, os.environ['V']
os.makedirs(V + '/work/deep'); os.chdir(V + '/work/deep')
log = open('log', 'ab', buffering=0); log.write(b'1')
data = open(V + '/data', 'rb'); mapped = mmap.mmap(data.fileno(), 0, prot=mmap.PROT_READ)
"""


@pytest.fixture
async def busy(volume):
    """A session with a file open for writing, a mapped file, and a working folder in the volume."""
    await volume.upload("data", b"abc")
    box = await volume.box()
    await box.text(OPEN_FILES)
    return box


async def test_a_session_with_volumes_starts_from_a_template_hibernates_and_forks(volume, busy):
    assert volume.api.server.record(busy.id)["template"]
    await busy.post("/hibernate")
    await volume.upload("new", b"meanwhile")
    assert (
        await busy.text("log.write(b'2'); x, mapped[:], open(V + '/new').read()")
        == "(41, b'abc', 'meanwhile')"
    )
    fork = await busy.fork()
    assert fork.session["volumes"] == busy.session["volumes"]
    await fork.text("log.write(b'3')")

    snapshot = await busy.post("/snapshots")
    copy = await volume.api.create(snapshot_id=snapshot["id"])
    await copy.text("log.write(b'4')")
    assert await volume.download("work/deep/log") == b"1234"
    other = {"snapshot_id": snapshot["id"], "volumes": [volume.mount(read_only=True)]}
    assert (await volume.api.request("POST", "/v1/sessions", other)).refusal == (409, "snapshot_conflict")
    for box in (busy, fork, copy):
        await box.request("DELETE")
    (await volume.api.request("DELETE", volume.path)).expect(204)
    gone = await volume.api.request("POST", "/v1/sessions", {"snapshot_id": snapshot["id"]})
    assert gone.refusal == (404, "volume_not_found")


async def test_files_that_went_during_hibernation_cost_no_variables_and_are_named(volume, busy):
    await busy.post("/hibernate")
    await volume.delete("data")
    await volume.delete("work")
    result = await busy.run("x + 1, data.read()")
    assert ending(result) == ("ok", None, False)
    assert "(42, b'')" in result["text"]
    assert (
        f"'{volume.mounted_at}/data', '{volume.mounted_at}/work/deep/log', which has been" in result["text"]
    )
    assert await volume.names() == []

    dry = await busy.run("x", dry_run=True)
    assert dry["status"] == "cancelled"
    assert f"{volume.mounted_at}/data" in dry["text"]
    # gVisor cannot save a file that it knows to be gone.
    assert await busy.text("os.path.exists(V + '/data')") == "False"
    refused = await busy.request("POST", "/hibernate")
    assert refused.refusal == (503, "save_failed")
    assert f"{volume.mounted_at}/data" in refused.message
    await busy.text("mapped.close(); data.close(); log.close(); os.chdir('/workspace')")
    await busy.post("/hibernate")
    assert await busy.text("x") == "41"


async def test_more_memory_does_not_cost_a_removed_file_that_is_still_open(volume, busy):
    await volume.delete("data")
    (await busy.request("PATCH", body={"limits": {"memory_mb": 2500}})).expect(200)
    assert await busy.text("x, mapped[:]") == "(41, b'abc')"


async def test_a_file_that_went_from_a_shared_folder_is_named_as_the_cause_of_the_loss(
    operator, shared_folder
):
    (shared_folder / "daily.csv").write_text("1")
    box = await Volume(operator, {"name": "reference"}).box()
    await box.text("f = open('/mnt/volumes/reference/daily.csv'); open('kept', 'w').close()")
    await box.post("/hibernate")
    (shared_folder / "daily.csv").unlink()
    result = await box.run("import os; os.listdir(), 'rates.csv' in os.listdir(os.environ['V'])")
    assert ending(result) == ("ok", None, True)
    assert "(['kept'], True)" in result["text"]
    assert "it was using '/mnt/volumes/reference/daily.csv', which has been removed" in result["text"]
    assert not (shared_folder / "daily.csv").exists()


async def test_a_dry_run_never_writes_to_a_volume_and_a_rollback_says_that_it_does_not_undo_one(volume, busy):
    changes = "log.write(b'2'); open(V + '/new', 'w').close(); os.remove(V + '/spare'); x = 0\n"
    await volume.upload("spare", b"")
    dry = await busy.run(changes + "sorted(os.listdir(V)), open('log').read()", dry_run=True)
    assert "(['data', 'new', 'work'], '12')" in dry["text"]
    assert "no volume has changed" in dry["text"]
    assert await volume.names() == ["data", "spare", "work"]
    assert await volume.download("work/deep/log") == b"1"

    failed = await busy.run(changes + "os.remove(V + '/data'); 1 / 0", rollback_on_error=True)
    assert failed["rolled_back"]
    assert (
        f"A rollback does not undo changes to a volume: what the cell did in {volume.mounted_at}"
        in failed["text"]
    )
    assert await busy.text("x") == "41"
    assert await volume.names() == ["new", "work"]


async def test_an_approvers_preview_never_writes_to_a_volume(operator):
    async with new_tenant(operator, approve=["rm "]) as tenant:
        volume = await new_volume(await tenant.client())
        await volume.upload("data", b"abc")
        box = await volume.box()
        held = await box.command("bash", "-c", "rm $V/data && echo removed", wait=False)
        [approval] = await tenant.pending()
        preview = (await operator.request("GET", f"/v1/approvals/{approval['id']}")).json["preview"]
        assert "removed" in preview["text"]
        assert any("volumes" in line for line in preview["unchecked"])
        assert await volume.names() == ["data"]
        (await operator.request("POST", f"/v1/approvals/{approval['id']}/approve", {})).expect(200)
        await box.wait(held)
        assert await volume.names() == []


async def test_a_volume_and_its_sessions_outlast_a_servers_death_and_its_shutdown(
    own_server, tmp_path_factory
):
    (shared := tmp_path_factory.mktemp("shared")).chmod(0o755)
    api = await own_server(use_templates=False, shared_folders=f'{{"name": "old", "path": "{shared}"}}')
    volume = await new_volume(api)
    box = await api.create(volumes=[volume.mount(), {"name": "old"}])
    await box.text(f"log = open('{volume.mounted_at}/log', 'ab', buffering=0); log.write(b'1')")
    api.server.kill()
    # As in a container that is started again: only the sandbox still has the volume mounted.
    assert os.system(f"umount {api.server.mounts()[0]}") == 0
    api.server.start()
    await box.text("log.write(b'2')")
    assert await volume.download("log") == b"12"

    api.server.stop()
    assert api.server.mounts() == []
    del api.server.overrides["shared_folders"]
    api.server.start()
    text = await Box(api, box.session).text("import os; log.write(b'3'); os.listdir('/mnt/volumes')")
    assert f"['{volume.name}']" in text
    assert "the session goes on without /mnt/volumes/old. There is no volume 'old'." in text
    assert await volume.download("log") == b"123"


@pytest.mark.thorough
async def test_a_plain_users_server_has_shared_folders(own_server, shared_folder):
    folders = json.dumps([{"name": "reference", "path": str(shared_folder)}])
    options = {"use_templates": False, "allow_uncapped": True, "shared_folders": folders}
    api = await own_server(wrapper=AS_PLAIN_USER, **options)
    box = await Volume(api, {"name": "reference"}).box()
    written = await box.text("import os; f = open(os.environ['V'] + '/rates.csv')\n!touch $V/new")
    assert "Read-only file system" in written
    await box.post("/hibernate")
    assert await box.text("f.read(3)") == "'eur'"
