"""A session's `env` is never plain in the database, and no change of keys loses it."""

import secrets
from contextlib import closing

import pytest

from interpreter.errors import Unavailable
from interpreter.store.database import Database
from interpreter.store.keys import Keyring
from tests.support.client import SMALL

ENV = {"DATABASE_PASSWORD": "correct horse battery"}


def assert_not_in_database(data_dir):
    stored = b"".join(path.read_bytes() for path in data_dir.glob("cellblock.db*"))
    assert b"correct horse" not in stored
    assert b"DATABASE_PASSWORD" not in stored


async def has_env(box):
    """Checks it without the name or the value becoming part of the session's history."""
    code = "import os; print(len(os.environ['DATABASE_' + 'PASSWORD']))"
    return await box.text(code) == str(len(ENV["DATABASE_PASSWORD"]))


async def test_env_is_encrypted_for_a_session_its_fork_and_its_snapshot(own_server):
    api = await own_server()
    box = await api.create(env=ENV, limits=SMALL)
    snapshot = await box.post("/snapshots")
    api.server.kill()
    assert_not_in_database(api.server.data_dir)
    api.server.start()
    for each in (box, await box.fork(), await api.create(snapshot_id=snapshot["id"])):
        assert await has_env(each)
    assert_not_in_database(api.server.data_dir)


def test_a_sealed_env_opens_only_for_its_owner_and_unaltered(tmp_path):
    with closing(Database(None, Keyring(tmp_path))) as database:
        sealed = database.sealer.seal("one", ENV)
        assert database.sealer.open("one", sealed) == ENV
        for owner, text in (("two", sealed), ("one", sealed[:-8]), ("one", "x" + sealed), ("one", "")):
            with pytest.raises(Unavailable, match="was altered"):
                database.sealer.open(owner, text)


def test_after_a_rotation_and_one_start_the_old_key_is_not_needed(tmp_path):
    def opened():
        return closing(Database(tmp_path / "db", Keyring(tmp_path / "keys")))

    with opened() as database:
        sealed = database.sealer.seal("one", ENV)
    (tmp_path / "keys/2.key").write_text(secrets.token_hex(32))
    with opened():
        (tmp_path / "keys/1.key").unlink()
    with opened() as database:
        assert database.sealer.open("one", sealed) == ENV


@pytest.mark.in_memory
async def test_with_its_key_missing_the_server_starts_and_nothing_is_lost(api, clock):
    server = api.server
    asleep, awake = await api.create(env=ENV), await api.create(env=ENV)
    snapshot = await asleep.post("/snapshots")
    await asleep.post("/hibernate")
    await server.crash()
    key = (server.data_dir / "keys/1.key").rename(server.data_dir / "away")
    await server.start()

    assert await has_env(awake)
    for refused in (
        await asleep.request("POST", "/executions", {"code": "1"}),
        await asleep.request("POST", "/fork", {}),
        await awake.request("POST", "/fork", {}),
        await awake.request("POST", "/snapshots", {}),
        await api.request("POST", "/v1/sessions", {"snapshot_id": snapshot["id"]}),
    ):
        assert refused.refusal == (503, "saved_state_unreadable")
    meanwhile = await api.create(env=ENV)
    await server.restart()

    key.rename(server.data_dir / "keys/0.key")
    for box in (asleep, awake, meanwhile, await awake.fork(), await api.create(snapshot_id=snapshot["id"])):
        assert await has_env(box)
        assert (await box.get())["last_loss"] is None
    (await api.request("DELETE", f"/v1/snapshots/{snapshot['id']}")).expect(204)
