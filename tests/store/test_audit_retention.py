"""The audit log's time filters, and the archive that retention moves its old records to."""

import gzip
import json
import shutil
import subprocess
from pathlib import Path
from urllib.parse import quote

import pytest

from interpreter.store import audit_chain
from tests.releases.keep import SETTINGS
from tests.support.client import eventually
from tests.support.server import COMMAND, environment

pytestmark = pytest.mark.in_memory
DAY = 24 * 3600


def cellblock(*arguments, data_dir, **settings):
    env = environment(data_dir=data_dir, assets_dir="", **settings)
    return subprocess.run([*COMMAND, *map(str, arguments)], env=env, capture_output=True, text=True)


async def listed(api, query=""):
    found, after = [], 0
    while after is not None:
        page = (await api.request("GET", f"/v1/audit?limit=2&after={after}&{query}")).expect(200)
        found, after = found + page["items"], page["next"]
    return found


async def exported(api):
    return (await api.request("GET", "/v1/audit/export")).body.decode().splitlines()


async def run_on_two_days(api, clock):
    """Returns once all that the first day recorded is archived."""
    for code in ("'first'", "'second'"):
        (await api.request("POST", "/v1/run", {"code": code})).expect(200)
        if code == "'first'":
            [(last,)] = api.server.query("SELECT max(seq) FROM audit")
            await clock.settle()
            clock.leap(2 * DAY)
    await eventually(lambda: api.server.query("SELECT min(seq) FROM audit")[0][0] >= last)


async def test_records_are_filtered_by_time_and_type(api, clock):
    box = await api.create()
    for number in range(3):
        await box.text(str(number))
        clock.leap(10)
    times = [record["time"] for record in await listed(api, "type=execution_requested")]

    async def codes(query):
        return [record["code"] for record in await listed(api, f"type=execution_requested&{query}")]

    assert await codes(f"since={quote(times[1])}") == ["1", "2"]
    assert await codes(f"since={quote(times[0])}&until={quote(times[2])}") == ["0", "1"]
    assert await codes("since=2001-01-01&until=2001-01-02T00:00:00+02:00") == []
    refused = await api.request("GET", "/v1/audit?until=noon")
    assert (refused.status, "until" in refused.message) == (400, True)


async def test_the_chain_verifies_from_its_start_through_the_archive_and_a_backup(
    own_server, clock, tmp_path
):
    api = await own_server(audit_retention_s=DAY)
    await run_on_two_days(api, clock)
    data_dir, lines = api.server.data_dir, await exported(api)
    assert "first" not in str(api.server.query("SELECT document FROM audit"))
    assert [r["code"] for r in await listed(api, "type=execution_requested")] == ["'second'"]
    assert await listed(api, "since=2001-01-01") == list(map(json.loads, lines))
    [head] = audit_chain.verify_export(lines).values()
    assert head.seq == len(lines)

    assert cellblock("backup", tmp_path / "backup", data_dir=data_dir).returncode == 0
    assert cellblock("restore", tmp_path / "backup", data_dir=tmp_path / "new").returncode == 0
    assert cellblock("audit", "export", data_dir=tmp_path / "new").stdout.splitlines() == lines

    [segment] = (data_dir / "audit").iterdir()
    whole = gzip.decompress(segment.read_bytes())
    assert lines[0] == whole.decode().splitlines()[0]
    segment.write_bytes(gzip.compress(whole.replace(b"'first'", b"'other'")))
    edited = cellblock("audit", "verify", data_dir=data_dir)
    assert (edited.returncode, "edited" in edited.stderr) == (1, True), edited.stderr
    segment.unlink()
    assert "missing from the archive" in (await api.request("GET", "/v1/audit?since=2001-01-01")).message
    assert cellblock("audit", "verify", data_dir=data_dir).returncode == 1


async def test_a_first_releases_log_keeps_its_head_once_it_is_archived(own_server, clock, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "releases/0.1.0/data", tmp_path / "data")
    before = cellblock("audit", "export", data_dir=tmp_path / "data").stdout.splitlines()
    archive = {"audit_archive_url": f"file://{tmp_path}/elsewhere"}
    api = await own_server(**SETTINGS, audit_retention_s=DAY, **archive)
    await run_on_two_days(api, clock)
    assert (await exported(api))[: len(before)] == before
    last = json.loads(before[-1])
    head = f"--head={last['seq']}:{last['hash']}"
    assert cellblock("audit", "verify", head, data_dir=tmp_path / "data", **archive).returncode == 0


async def test_records_stay_in_the_database_until_the_archive_takes_them(own_server, clock, tmp_path):
    (blocked := tmp_path / "archive").touch()
    api = await own_server(audit_retention_s=DAY, audit_archive_url=f"file://{blocked}")
    (await api.request("POST", "/v1/run", {"code": "1"})).expect(200)
    before = await exported(api)
    await clock.settle()
    clock.leap(2 * DAY)
    await eventually(api.server.errors)
    assert api.server.query("SELECT min(seq) FROM audit") == [(1,)]
    blocked.unlink()
    await api.server.restart()
    await eventually(lambda: api.server.query("SELECT * FROM archived_segments"))
    api.server.expect_error("archive cannot be used")
    assert (await exported(api))[: len(before)] == before
