"""Backups of a real server that is at work, checked by serving what was restored."""

import asyncio
import shutil
import threading

import pytest

from interpreter.server.backup import archive
from interpreter.server.backup.create import Contents, back_up
from interpreter.settings import Settings
from tests.support.client import SMALL, Box, connect, eventually
from tests.support.server import ASSETS, COMMAND, Server, environment


async def cellblock(*arguments, **settings):
    process = await asyncio.create_subprocess_exec(
        *COMMAND, *map(str, arguments), env=environment(**settings), stderr=asyncio.subprocess.PIPE
    )
    _, said = await process.communicate()
    assert process.returncode == 0, said.decode()
    return said.decode()


async def count_and_hibernate(box):
    count = int((await box.text("n += 1; open('n', 'w').write(str(n)); n")).split()[0])
    await box.post("/hibernate")
    return count


async def test_a_backup_made_under_load_restores_every_session_and_leaves_the_original_alone(
    own_server, tmp_path, monkeypatch
):
    api = await own_server(autosave_after_s=0.2)
    busy, asleep, awake = [await api.create(limits=SMALL, env={"WORD": "sealed"}) for _ in range(3)]
    for box in (busy, asleep, awake):
        await box.text("n = 0")
    await count_and_hibernate(asleep)
    snapshot = await asleep.post("/snapshots")
    await awake.upload("kept", b"saved in the background")

    async def is_saved():
        return api.server.record(awake.id)["saved"] and not api.server.record(awake.id)["unsaved_since"]

    await eventually(is_saved)
    counts, is_done = [await count_and_hibernate(busy)], asyncio.Event()

    async def keep_replacing_blobs():
        while not is_done.is_set():
            counts.append(await count_and_hibernate(busy))

    # The backup waits between its copy of the database and the blobs, until those have been replaced.
    has_database, may_go_on, add_file = threading.Event(), threading.Event(), archive.ArchiveWriter.add_file

    def add_file_slowly(*arguments):
        has_database.set()
        may_go_on.wait()
        add_file(*arguments)

    monkeypatch.setattr(archive.ArchiveWriter, "add_file", add_file_slowly)
    settings, notes = Settings(data_dir=api.server.data_dir, assets_dir=ASSETS), []
    load, at_least = asyncio.create_task(keep_replacing_blobs()), counts[-1]
    making = asyncio.create_task(
        asyncio.to_thread(back_up, settings, tmp_path / "backup", Contents(True, False), notes.append)
    )
    try:
        await eventually(lambda: has_database.is_set() or making.done())
        at_most = counts[-1] + 1
        await eventually(lambda: counts[-1] >= at_most + 3 or load.done())
        is_done.set()
        await load
        # The collector comes a second after a blob is replaced.
        await asyncio.sleep(2)
    finally:
        may_go_on.set()
    await making
    assert not [note for note in notes if "itself lacks" in note]

    (tmp_path / "second").mkdir()
    second = Server(tmp_path / "second", command=None, pool_size=0, use_templates=False)
    assert "audit log is intact" in await cellblock("restore", tmp_path / "backup", data_dir=second.data_dir)
    with second:
        async with connect(second) as restored:
            state = "import os; print(n, open('n').read(), os.environ['WORD'])"
            for box in (Box(restored, asleep.session), await restored.create(snapshot_id=snapshot["id"])):
                assert await box.text(state) == "1 1 sealed"
            copy = Box(restored, busy.session)
            await copy.run("1")
            assert at_least <= int(await copy.download("n")) <= at_most
            copy = Box(restored, awake.session)
            assert (await copy.get())["last_loss"]["restored_from"]
            assert (await copy.run("1"))["state_lost"]
            assert await copy.download("kept") == b"saved in the background"
        await cellblock("audit", "verify", data_dir=second.data_dir)
    assert await awake.text("n") == "0"
    assert (await awake.get())["last_loss"] is None
    assert api.server.errors() == second.errors() == []


# It copies the whole default image, twice.
@pytest.mark.thorough
@pytest.mark.timeout(900)
async def test_memory_is_restored_on_a_host_that_has_nothing_but_the_backup(own_server, tmp_path):
    api = await own_server()
    box = await api.create(limits=SMALL)
    await box.text("import pandas; n = 41")
    await box.post("/hibernate")
    await cellblock("backup", "--assets", tmp_path / "backup", data_dir=api.server.data_dir)
    (tmp_path / "second").mkdir()
    second = Server(tmp_path / "second", command=None, pool_size=0, use_templates=False, assets_dir="")
    try:
        said = await cellblock("restore", tmp_path / "backup", data_dir=second.data_dir, assets_dir="")
        assert "NOTE" not in said
        with second:
            async with connect(second) as restored:
                result = await Box(restored, box.session).run("n + 1")
        assert (result["text"].strip(), result["state_lost"]) == ("42", False)
        assert "step 1 of" not in second.log
    finally:
        # pytest keeps its last folders, and these are large.
        (tmp_path / "backup").unlink()
        await asyncio.to_thread(shutil.rmtree, second.data_dir / "images", True)
