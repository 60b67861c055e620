"""What is on the disk, and what happens when it is not as it was left."""

import json
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.support.client import ending, eventually, printed
from tests.support.server import ASSETS, Footprint

CANARY = "canary-" + "5e1f" * 8
AWKWARD_FILES = r"""
import os
os.makedirs('folder/empty'); open('folder/春 é.csv', 'w').write('a,b'); open(b'\xff', 'w').write('bytes')
open('run.sh', 'w').write('echo hi'); os.chmod('run.sh', 0o750); os.utime('run.sh', (1e9, 1e9))
os.symlink('/etc/passwd', 'link'); os.link('run.sh', 'twin'); os.mkfifo('fifo'); os.chmod('folder', 0o555)
open('big', 'wb').write(os.urandom(700_001)); open('sparse', 'w').truncate(10**12)"""
LISTING = """
!find . -mindepth 1 ! -name sparse ! -name fifo -printf '%p %y %m %Ts %l\\n' | grep -av '^./link' | sort
!readlink link; cat big folder/*.csv twin | md5sum"""


def holding(server, text):
    """grep passes over FIFOs, and over files that go while it looks."""
    argv = ["grep", "--recursive", "--files-with-matches", "--no-messages", "--fixed-strings", text]
    return subprocess.run(
        [*argv, server.data_dir], capture_output=True, text=True, check=False
    ).stdout.split()


def blob(server, box, kind):
    saved = server.record(box.id)["saved"]
    return server.data_dir / "saved" / (saved["layers"][0] if kind == "files" else saved[kind])["blob"]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.quick
async def test_a_saved_session_is_small_encrypted_and_goes_when_no_longer_needed(server, box):
    await box.upload("secret", CANARY.encode())
    await box.text("import pandas; table = pandas.DataFrame({'a': [open('secret').read()] * 9});")
    await box.post("/hibernate")
    blobs = [blob(server, box, kind) for kind in ("memory", "files")]
    assert sum(path.stat().st_size for path in blobs) < 10 * 2**20
    assert holding(server, box.id)
    assert holding(server, CANARY) == []
    await eventually(lambda: all(path.name.startswith("loaded") for path in server.staged()))
    await box.text("1")
    await eventually(lambda: [path.exists() for path in blobs] == [False, True])
    await box.request("DELETE")
    await eventually(lambda: not blobs[1].exists())


async def test_if_memory_is_damaged_the_files_come_back_and_the_user_is_told(server, box):
    await box.text(f"k = 7{AWKWARD_FILES}")
    before = await box.text(LISTING)
    await box.post("/hibernate")
    flip_a_bit(blob(server, box, "memory"))

    result = await box.run("'k' in dir()")
    assert (ending(result), result["text"].splitlines()[0]) == (("ok", None, True), "False")
    assert "could not be restored: it is damaged" in result["text"]
    assert "files are back, but for 1 that could not be saved" in result["text"]
    assert await box.text(LISTING) == before

    await box.post("/hibernate")
    blob(server, box, "memory").unlink()
    flip_a_bit(blob(server, box, "files"))
    result = await box.run("1")
    assert ending(result) == ("ok", None, True)
    assert "it is missing. The saved files could not all be restored (it is damaged)" in result["text"]


def edit_origin(server, box, change):
    record = server.record(box.id)
    origin = json.loads(record["saved"]["memory"]["origin"])
    change(origin, record)
    record["saved"]["memory"]["origin"] = json.dumps(origin)
    with closing(sqlite3.connect(server.data_dir / "cellblock.db")) as database, database:
        database.execute("UPDATE sessions SET document = ? WHERE id = ?", (json.dumps(record), box.id))


async def test_across_changes_of_key_runsc_and_image(own_server, tmp_path):
    api = await own_server()
    server, keys = api.server, api.server.data_dir / "keys"
    boxes = upgraded, retired, refused, imageless = [await api.create() for _ in range(4)]
    for box in boxes:
        await box.text("k = 7; open('f', 'w').write('kept')")
    [old_runsc] = {sandbox.read_metadata().origin.runsc for sandbox in server.sandboxes()}
    server.stop()

    # As on another CPU, runsc itself turns this one down.
    edit_origin(server, refused, lambda origin, _: origin["flags"].append("--directfs=false"))
    edit_origin(
        server, imageless, lambda o, r: o.update(image="0" * 64) or r["image"].update(digest="0" * 64)
    )
    (keys / "2.key").write_bytes(os.urandom(32).hex().upper().encode("utf-8-sig") + b"\r\n")
    (keys / "1.key").rename(tmp_path / "1.key")
    newer = shutil.copytree(ASSETS / "runsc" / old_runsc, tmp_path / "newer") / "runsc"
    newer.write_bytes(newer.read_bytes() + b"a later build")
    server.overrides |= {"runsc_path": newer, "use_templates": False}
    server.start()
    without_key = await upgraded.request("POST", "/executions", {"code": "k"})
    assert without_key.refusal == (503, "saved_state_unreadable")
    assert blob(server, upgraded, "memory").read_bytes()[10:18].hex() in without_key.message
    shutil.copy(tmp_path / "1.key", keys)
    assert await upgraded.text("k") == "7"
    await upgraded.request("DELETE")
    await has_only_files(refused, "gVisor refused it")
    await has_only_files(imageless, "image that it was saved with is gone")
    server.stop()

    server.overrides["retire_old_runsc"] = True
    server.start()
    await has_only_files(retired, "has been retired")


async def has_only_files(box, why):
    result = await box.run("open('f').read(), 'k' in dir()")
    assert (ending(result), result["text"].splitlines()[0]) == (("ok", None, True), "('kept', False)")
    assert why in result["text"]
    await box.request("DELETE")


async def test_a_failed_save_leaves_the_session_running(own_server, tmp_path):
    staging = tmp_path / "staging"
    staging.mkdir()
    mount = f'mount -t tmpfs -o size=430m none {staging} && exec "$@"'
    api = await own_server(
        wrapper=["unshare", "-m", "sh", "-c", mount, "sh"], staging_dir=staging, max_saved_mb=90
    )
    server, box = api.server, await api.create()
    await box.text("import os; k, block = 7, os.urandom(60 << 20)")
    assert (await box.request("POST", "/hibernate")).refusal == (507, "saved_storage_full")
    await box.text("block = b'x' * (200 << 20)")
    for path in ("/hibernate", "/fork"):
        refused = await box.request("POST", path)
        assert refused.refusal == (503, "save_failed")
        assert "no room to stage its memory (staging_dir). It goes on running" in refused.message
    unguarded = await box.run("k = 8", rollback_on_error=True)
    assert (unguarded["status"], unguarded["started_at"]) == ("cancelled", None)
    await eventually(lambda: server.leftovers() == [])

    assert server.stop() == 0
    assert "a sandbox is left running" in server.log
    server.start()
    result = await box.run("k")
    assert (ending(result), result["text"]) == (("ok", None, False), "7")


async def test_an_ephemeral_session_puts_nothing_on_the_disk_and_ends_with_the_server(own_server):
    api = await own_server(hibernate_after_s=0.2, log_level="debug")
    server = api.server
    box = await api.create(name=CANARY, ephemeral=True, env={"A": CANARY}, metadata={"a": CANARY})
    await box.upload(CANARY, CANARY.encode())
    assert await box.text(f"k = '{CANARY}'; print(k)", rollback_on_error=True) == CANARY
    fork = await box.fork()
    assert (fork.session["ephemeral"], await fork.text("print(k)")) == (True, CANARY)
    once = await api.request("POST", "/v1/run", {"code": f"print('{CANARY}')", "ephemeral": True})
    assert once.expect(200)["text"] == f"{CANARY}\n"
    for path in ("/hibernate", "/snapshots"):
        assert (await box.request("POST", path)).refusal == (409, "ephemeral_session")
    await box.becomes(frozen=True, state="running")
    assert printed(await box.events()) == f"{CANARY}\n"
    assert holding(server, CANARY) == server.blobs("memory") == []
    assert [server.query(f"SELECT * FROM {table}") for table in ("sessions", "jobs", "events")] == [[]] * 3
    assert CANARY not in server.log

    footprint = Footprint().note(server.sandboxes())
    assert footprint.processes()
    server.kill()
    await eventually(lambda: not footprint.processes())
    server.start()
    assert (await box.request("GET")).refusal == (404, "session_not_found")
    assert footprint.remaining() == []
