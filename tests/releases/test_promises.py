"""What each release offered is still offered, and what it stored still opens."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import interpreter
from tests.releases.keep import LISTING, SECRET, SETTINGS, offered
from tests.support.client import connect
from tests.support.server import COMMAND, environment

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/offered.txt"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
CENTURY_S = 100 * 365 * 24 * 3600


def as_far_as(now, then):
    """`now`, without the fields that it has gained since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: as_far_as(value, then[key]) for key, value in now.items() if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_far_as, now, then))
    return now


def test_this_release_is_kept():
    assert interpreter.__version__ in [release.name for release in RELEASES]


@each_release
def test_its_names_are_still_offered(release):
    assert {*(release / "offered.txt").read_text().splitlines()} - offered() == set()


@pytest.mark.quick
@each_release
async def test_its_data_folder_opens_whole(release, own_server, plain):
    expected = json.loads((release / "expected.json").read_text())

    def put_back(server):
        shutil.copytree(release / "data", server.data_dir)

    api = await own_server(put_back, **SETTINGS, idle_timeout_s=CENTURY_S, log_retention_s=CENTURY_S)
    for path, then in expected["answers"].items():
        assert as_far_as((await api.request("GET", path)).expect(200), then) == then, path

    async with connect(api.server, expected["token"]) as runner:
        woken, copy = await runner.create(name="kept"), await runner.create(snapshot_id="kept")
        for box in (woken, copy):
            assert (await box.command(*LISTING))["stdout"] == expected["listing"]
        call = f"r.urlopen(r.Request('{plain.url}', headers={{'Key': os.environ['API_KEY']}}))"
        result = await woken.run(f"import os, urllib.request as r; {call}; print(os.environ['KEPT'])")
        assert (result["status"], result["state_lost"], result["text"][:4]) == ("ok", True, "yes\n")
        assert plain.seen[-1].headers["Key"] == SECRET
        assert (await woken.run("forbidden"))["status"] == "rejected"

    last = expected["answers"]["/v1/audit"]["items"][-1]
    verify = [*COMMAND, "audit", "verify", f"--head={last['seq']}:{last['hash']}"]
    subprocess.run(verify, env=environment(data_dir=api.server.data_dir), check=True)
    assert api.server.errors() == []
