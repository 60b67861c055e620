"""Sandboxes and saved memory of the first release, whose supervisor a later server must still speak to."""

import subprocess
import sys
from pathlib import Path

import pytest

from interpreter.sandbox.runsc import binary
from tests.saving.test_losses import autosaved, lose, names
from tests.support.server import ASSETS, COMMAND, environment

FIRST_RELEASE = "f1251bb"
CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def first_release(tmp_path):
    """The settings of a server of the first release. Its image is built apart from those that tests share.

    It needs the repository's history, as memory is too large to keep beside a release's data.
    """
    source = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=CHECKOUT, capture_output=True, check=True)
    (old := tmp_path / "old").mkdir()
    subprocess.run(["tar", "-x"], cwd=old, input=source.stdout, check=True)
    start = f"import sys; sys.path.insert(0, {str(old)!r}); from interpreter.cli import main; main()"
    command, assets = [sys.executable, "-c", start], tmp_path / "assets"
    subprocess.run([*command, "image", "build", "default"], env=environment(assets_dir=assets), check=True)
    runsc = binary.obtain(None, ASSETS / "runsc", print)
    return {"command": command, "assets_dir": assets, "runsc_path": runsc.path}


def upgrade_default_image(assets):
    """Put today's default image beside the old one, as a newer server's first start does by building it."""
    image, name = (ASSETS / "images/names/default").resolve(), assets / "images/names/default"
    subprocess.run(["cp", "--archive", image, assets / "images"], check=True)
    name.unlink()
    name.symlink_to(f"../{image.name}")


async def older_supervisor_is_told_apart(box):
    """What it cannot do is refused with the reason, and a new sandbox takes its files."""
    assert (await box.request("GET", "/archive")).refusal == (409, "session_too_old")
    assert (await box.request("POST", "/terminals", {})).refusal == (409, "session_too_old")
    cell = {"code": "f()", "functions": [{"name": "f"}]}
    assert (await box.request("POST", "/executions", cell)).refusal == (409, "session_too_old")
    assert "earlier release" in (await box.post("/tools/search_files", pattern="a"))["text"]
    (await box.request("PATCH", body={"limits": {"execution_timeout_s": 9}})).expect(200)
    more = {"limits": {"memory_mb": 1500}}
    assert "from an earlier release" in (await box.request("PATCH", body=more)).message
    assert await box.text("k") == "7"
    (await box.request("PATCH", body=more | {"allow_loss": True})).expect(200)
    assert await names(box) == ["f"]
    assert (await box.request("GET", "/archive")).status == 200


@pytest.mark.thorough
async def test_the_first_releases_sessions_wake_are_saved_again_and_outlive_a_loss(own_server, first_release):
    api = await own_server(**first_release, use_templates=False)
    server, asleep, awake = api.server, await api.create(env={"A": "a"}), await api.create()
    for box in (asleep, awake):
        await box.text("import os; k = 7; open('f', 'wb').write(os.urandom(3 << 20))")
    snapshot = await asleep.post("/snapshots")
    assert "saved_at" not in await asleep.post("/hibernate")
    server.kill()
    upgrade_default_image(first_release["assets_dir"])
    server.command, server.overrides["autosave_after_s"] = COMMAND, 0.2
    server.start()

    assert await names(asleep) == ["f"]
    assert (await lose(asleep))["restored"] == "memory"
    assert (await asleep.run("k"))["text"].startswith("7\n")
    await asleep.post("/hibernate")
    for copy in (await asleep.fork(), await api.create(snapshot_id=snapshot["id"]), asleep):
        assert await copy.text("k, os.environ['A'], len(open('f', 'rb').read())") == "(7, 'a', 3145728)"

    await older_supervisor_is_told_apart(await asleep.fork())

    await awake.upload("g", b"")
    await autosaved(awake)
    assert (await lose(awake))["restored"] == "files"
    assert await names(awake) == ["f", "g"]
    assert server.errors() == []
