"""Checkpoints hold users' memory unencrypted, so they go with their server."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from interpreter.sandbox.runsc import reaper
from interpreter.sandbox.runsc.staging import Staging
from tests.support.client import eventually

STAND_IN = """
import sys; from pathlib import Path
from interpreter.sandbox.runsc.reaper import Reaper
from interpreter.sandbox.runsc.staging import Staging
staging = Staging(Path(sys.argv[1]), Path(sys.argv[2]), print)
reaper = Reaper(staging.folder, Path(sys.argv[2]))
staging.create("origin", "plain")
staging.create("origin", "kept").keep_for_next_server()
print(staging.folder, flush=True)
input()"""


@pytest.fixture
def tmpfs():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture
def stand_in(tmpfs):
    """Starts a process that stages two checkpoints as a server does. Gives it, and its staging folder."""
    with ExitStack() as stack:

        def start(owner):
            owner.mkdir(exist_ok=True)
            argv = [sys.executable, "-c", STAND_IN, tmpfs, owner]
            process = stack.enter_context(
                subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(process.kill)
            return process, Path(process.stdout.readline().strip())

        yield start


def writers(folder):
    return sorted(path.name.partition("-")[0] for path in folder.glob("*"))


def kill_with_its_reaper(process):
    [child] = (
        found for found in psutil.Process(process.pid).children() if reaper.__file__ in found.cmdline()
    )
    child.kill()
    process.kill()
    process.wait()


def test_any_server_removes_what_a_dead_one_left_and_nothing_of_a_live_ones(stand_in, tmpfs, tmp_path):
    (_, alive), (process, dead) = stand_in(tmp_path / "alive"), stand_in(tmp_path / "dead")
    of_release_0_1 = Staging(tmpfs, tmp_path / "older", print).create("origin")
    kill_with_its_reaper(process)
    reaper.reap_all(tmpfs)
    assert (writers(alive), writers(dead)) == (["kept", "plain"], ["kept"])

    shutil.rmtree(tmp_path / "dead")
    reaper.reap_all(tmpfs)
    assert {*tmpfs.iterdir()} == {alive, alive.with_suffix(".lock"), of_release_0_1.path.parent}


def test_no_link_is_followed(tmpfs, tmp_path):
    (tmp_path / "folder").mkdir()
    tmp_path.chmod(0o700)
    first, second = (tmpfs / f"cellblock-{digit * 16}" for digit in "01")
    first.symlink_to(tmp_path)
    first.with_suffix(".lock").touch()
    second.with_suffix(".lock").symlink_to(tmp_path / "made")
    reaper.reap_all(tmpfs)
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


async def test_checkpoints_go_when_the_server_is_killed_but_for_a_rollbacks(own_server):
    api = await own_server()
    server, guarded, ephemeral = api.server, await api.create(), await api.create(ephemeral=True)
    await guarded.text("k = 7")
    cell, _ = [
        await box.begin("k = 8; import time; time.sleep(600)", rollback_on_error=True)
        for box in (guarded, ephemeral)
    ]
    # The third is the template.
    assert len(server.staged()) == 3
    server.kill()
    await eventually(lambda: len(server.staged()) == 1)
    assert server.staged()[0].name.startswith(server.sandbox_of(guarded.id).id)

    server.start()
    await guarded.post("/interrupt")
    assert (await guarded.wait(cell))["rolled_back"]
    assert await guarded.text("k") == "7"
    folder = Staging(Path("/dev/shm"), server.data_dir / "sandboxes", print).folder
    await eventually(lambda: server.leftovers() == [])
    server.kill()
    await eventually(lambda: not list(folder.parent.glob(f"{folder.name}*")))


async def test_if_the_reaper_is_killed_too_another_data_folders_server_removes_them(
    own_server, stand_in, tmpfs, tmp_path
):
    process, folder = stand_in(tmp_path / "other")
    kill_with_its_reaper(process)
    assert writers(folder) == ["kept", "plain"]
    await own_server(staging_dir=tmpfs, use_templates=False)
    assert writers(folder) == ["kept"]
