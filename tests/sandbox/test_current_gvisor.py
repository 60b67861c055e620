"""What a current gVisor needs besides Debian's, and the way from one to the other.

CI also runs the conformance, fault and saving tests on it: see `make test-second`.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from interpreter.errors import SetupError
from interpreter.sandbox.runsc import binary
from interpreter.sandbox.runsc.folder import SandboxFolder
from tests.support.client import ending, eventually
from tests.support.server import ASSETS, COMMAND, Footprint, environment

# The same user to the host, so it can read the assets, but without root's id or capabilities.
AS_PLAIN_USER = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]


def mounts_under(folder):
    return [line for line in Path("/proc/self/mountinfo").read_text().splitlines() if str(folder) in line]


def test_doctor_passes_and_leaves_nothing(server, second_runsc, tmp_path):
    argv = [*COMMAND, "doctor", "--data-dir", tmp_path]
    env = environment(runsc_path=second_runsc)
    done = subprocess.run(argv, env=env, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.count(" ok ")) == (0, 14), done.stdout + done.stderr
    assert f"Checking runsc {binary.probe(second_runsc).version}" in done.stderr
    assert list(tmp_path.iterdir()) == mounts_under(tmp_path) == []


@pytest.mark.parametrize("wrapper", [(), AS_PLAIN_USER], ids=["as it is run", "as a plain user"])
async def test_sandboxes_put_no_mount_on_the_host(own_server, second_runsc, tmp_path, wrapper):
    api = await own_server(runsc_path=second_runsc, wrapper=wrapper, use_templates=False, allow_uncapped=True)
    server, box = api.server, await api.create()
    await box.text("k = 7")
    await box.post("/hibernate")
    assert await box.text("k") == "7"
    footprint = Footprint().note(server.sandboxes())
    server.kill()
    assert mounts_under(tmp_path) == []
    server.start()
    assert await box.text("k") == "7"
    await box.request("DELETE")
    await eventually(lambda: footprint.remaining() == [])
    assert server.errors() == []


async def test_the_mount_that_release_0_1_let_runsc_make_goes_with_its_sandbox(tmp_path):
    folder = SandboxFolder(tmp_path / "sandbox")
    folder.runsc_state.mkdir(parents=True)
    (folder.runsc_state / "null-netns").touch()
    # A plain user's runsc made it in a namespace of its own, so that only the file is left.
    for _ in range(2 if os.geteuid() == 0 else 0):
        subprocess.run(["unshare", f"--net={folder.runsc_state}/null-netns", "true"], check=True)
    await folder.remove()
    assert list(tmp_path.iterdir()) == mounts_under(tmp_path) == []


def test_a_runsc_without_its_sidecars_is_refused_and_never_replaced_by_debians(
    second_runsc, tmp_path, monkeypatch
):
    alone = Path(shutil.copy(second_runsc, tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for configured in (alone, None):
        with pytest.raises(SetupError, match=r"lacks its sidecars: .*gvisor-bin/gvisor_sentry.*runsc update"):
            binary.obtain(configured, tmp_path / "assets", print)
    alone.unlink()
    alone.symlink_to(second_runsc)
    assert binary.obtain(None, tmp_path / "assets", print).path == alone


@pytest.mark.timeout(240)
async def test_saved_and_running_sessions_go_through_an_upgrade_and_back(own_server, second_runsc):
    debians = binary.obtain_debians(ASSETS / "runsc", print).path
    api = await own_server(runsc_path=debians, use_templates=False)
    server = api.server

    def version_of(box):
        digest = server.sandbox_of(box.id).read_metadata().origin.runsc
        return binary.probe(ASSETS / "runsc" / digest / "runsc").version

    for before, after in ((debians, second_runsc), (second_runsc, debians)):
        saved, running = await api.create(), await api.create()
        for box in (saved, running):
            await box.text("k = 7; open('file', 'w').write('kept')")
        await saved.post("/hibernate")
        cell = await running.begin("import os, time\nwhile not os.path.exists('go'): time.sleep(.05)\nk")
        server.kill()
        server.overrides["runsc_path"] = after
        server.start()

        await running.upload("go", b"")
        result = await running.wait(cell)
        assert (ending(result), result["text"].split()[:2]) == (("ok", None, False), ["begun", "7"])
        # The new server saves and copies it with the runsc that it has run on.
        fork = await running.fork()
        await running.post("/hibernate")
        for box in (saved, running, fork):
            assert await box.text("k, open('file').read()") == "(7, 'kept')"
            assert version_of(box) == binary.probe(before).version
            await box.request("DELETE")
    assert (
        version_of(await api.create()) == binary.probe(debians).version != binary.probe(second_runsc).version
    )
    assert server.errors() == mounts_under(server.data_dir) == []
