"""Batches on real sandboxes, through the SDK and the command."""

import asyncio
import json
import subprocess

import pytest

from interpreter import AsyncClient, NotFound
from interpreter.common import limits
from tests.backup.test_while_serving import cellblock
from tests.support.batches import Batch, has_running, submit
from tests.support.client import connect, eventually
from tests.support.server import COMMAND, TOKEN, Server, environment
from tests.test_examples import blocks

LEAVE_TRACES = "import os; print(os.path.exists('/tmp/trace'), 'x' in dir()); x = open('/tmp/trace', 'w')"


@pytest.mark.every_backend
@pytest.mark.thorough(on="docker")
def test_the_sdk_and_the_command(client, server):
    copy = "open('b', 'wb').write(open('a', 'rb').read() + input().encode())"
    with_files = {"code": copy, "files": {"a": b"\xff"}, "stdin": "é", "fetch_files": ["b"]}
    batch = client.batch([LEAVE_TRACES, LEAVE_TRACES, with_files], metadata={"n": 1})
    first, second, third = client.get_batch(batch.id).results()
    assert (first.stdout, second.stdout) == ("False False\n", "False False\n")
    assert (third.index, third.ok, third.fetched) == (2, True, {"b": b"\xff\xc3\xa9"})
    assert batch.info() == batch.cancel() == client.batches()[-1]
    assert (batch.info().counts, batch.info().metadata) == ({"ok": 3}, {"n": 1})

    def command(*arguments):
        env = environment(url=server.url, token=TOKEN)
        return subprocess.check_output([*COMMAND, "batch", *arguments], env=env, text=True)

    assert [json.loads(line)["index"] for line in command("results", batch.id).splitlines()] == [0, 1, 2]
    assert [line.split()[1] for line in command("list").splitlines() if batch.id in line] == ["finished"]
    assert command("cancel", batch.id) == "3 ok\n"
    command("delete", batch.id)
    with pytest.raises(NotFound):
        batch.info()


def test_the_guides_examples(server, monkeypatch):
    monkeypatch.setenv("CELLBLOCK_URL", server.url)
    monkeypatch.setenv("CELLBLOCK_TOKEN", TOKEN)
    examples = blocks("batches.md", "python")
    assert len(examples) == 3
    for example in examples:
        exec(example, {})


async def test_a_batch_goes_on_after_kill_9_and_runs_each_program_once(own_server):
    api = await own_server(batch_concurrency=1)
    wait_for_go = "import os, time\nwhile not os.path.exists('go'): time.sleep(.02)\nprint(1)"
    batch = await submit(api, ["print(0)", wait_for_go, "print(2)"])
    await batch.has_counts(ok=1, running=1, queued=1)
    await has_running(api, 1)
    [session] = (await api.request("GET", "/v1/sessions")).json["items"]
    api.server.kill()
    await asyncio.to_thread(api.server.start)
    await api.request("PUT", f"/v1/sessions/{session['id']}/files/go", data=b"")
    assert await batch.printed() == ["0\n", "1\n", "2\n"]
    assert (await batch.results())[1]["session_id"] == session["id"]
    assert api.server.query("SELECT count(*) FROM jobs") == [(3,)]


@pytest.mark.thorough
async def test_a_restored_backup_has_the_results_and_goes_on_with_the_rest(own_server, tmp_path):
    api = await own_server(batch_concurrency=1)
    with_env = {"code": "echo $WORD", "language": "bash", "env": {"WORD": "sealed"}}
    batch = await submit(api, ["print(0)", "import time; time.sleep(600)", with_env])
    await batch.has_counts(ok=1, running=1, queued=1)
    await has_running(api, 1)
    (folder := tmp_path / "restored").mkdir()
    await cellblock("backup", folder / "backup", "--data-dir", api.server.data_dir)
    await batch.cancel()
    keys = {"keys_dir": api.server.data_dir / "keys"}
    await cellblock("restore", folder / "backup", "--data-dir", folder / "data", **keys)
    with Server(folder, pool_size=0, **keys) as restored:
        async with connect(restored) as other:
            assert await Batch(other, batch.id).statuses() == ["ok", "killed", "ok"]
            assert await Batch(other, batch.id).printed() == ["0\n", "", "sealed\n"]


@pytest.mark.thorough
async def test_the_largest_batch_is_taken_read_and_cancelled(own_server):
    api = await own_server()
    code = "print(1)  # " + "x" * (limits.MAX_RUN_BYTES // limits.MAX_BATCH_RUNS - 100)
    async with AsyncClient(api.server.url, TOKEN) as client:
        batch = await client.batch({"code": code, "stdin": str(n)} for n in range(limits.MAX_BATCH_RUNS))

        async def has_results():
            return (await batch.info()).counts.get("ok", 0) >= 5

        await eventually(has_results)
        assert sum((await batch.cancel()).counts.values()) == limits.MAX_BATCH_RUNS
        assert [result.index async for result in batch.results()] == list(range(limits.MAX_BATCH_RUNS))
        await batch.delete()
    assert api.server.query("SELECT count(*) FROM batch_runs") == [(0,)]
