"""Blob references follow their rows, count each blob once, and are durable before a blob goes."""

import asyncio
import errno
import os
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from interpreter.errors import StorageFull, Unavailable
from interpreter.store import audit_chain
from interpreter.store.database import Database
from interpreter.store.queries import Store
from interpreter.store.rows import EventRow, SessionLookups, SessionRow, SnapshotRow

OWNERS = {"a": "p", "b": "p", "c": "p", "d": "q"}


@pytest.fixture
def store(tmp_path):
    with closing(Database(tmp_path / "db")) as database:
        yield Store(database)


async def refer(store, owner, blobs, events=()):
    row = SessionRow(owner, OWNERS[owner], None, 0, None, None, 0, "{}")
    await store.write(row, [], events, [], SessionLookups(blobs))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.sampled_from([*OWNERS]), st.dictionaries(st.sampled_from("wxyz"), st.integers(0, 9)))
    )
)
def test_the_totals_are_those_of_each_projects_distinct_blobs(writes):
    async def play(store):
        held = {}
        for owner, blobs in writes:
            await refer(store, owner, blobs)
            held[owner] = blobs
            totals = {
                project: sum(
                    max(held.get(owner, {}).get(blob, 0) for owner in OWNERS if OWNERS[owner] == project)
                    for blob in "wxyz"
                )
                for project in "pq"
            }
            assert await store.saved_bytes() == {project: size for project, size in totals.items() if size}
            assert await store.references.unreferenced("wxyz") == set("wxyz").difference(*held.values())

    with closing(Database(None)) as database:
        asyncio.run(play(Store(database)))


async def test_a_snapshot_keeps_a_blob_that_its_session_has_replaced(store):
    record = audit_chain.entry("act", "p")
    await refer(store, "a", {"x": 5})
    await store.add_snapshot(SnapshotRow("s", "p", "{}"), {"x": 5}, record)
    await refer(store, "a", {"y": 2})
    assert await store.saved_bytes() == {"p": 7}
    await store.delete_snapshot("s", "p", record)
    assert (await store.saved_bytes(), await store.references.unreferenced("xy")) == ({"p": 2}, {"x"})


async def test_a_failed_write_changes_no_reference(store):
    await refer(store, "a", {"x": 5})
    with pytest.raises(Unavailable):
        await refer(store, "a", {"y": 2}, [EventRow("a", 1, None, 0, 2, "{}")] * 2)
    assert (await store.saved_bytes(), await store.references.unreferenced("xy")) == ({"p": 5}, {"y"})


async def test_a_blob_that_a_row_named_only_after_it_was_looked_up_is_no_garbage(store):
    garbage = await store.references.unreferenced("xy")
    await refer(store, "a", {"x": 5})
    await refer(store, "a", {})
    assert garbage == {"y"}


def failing_with(number):
    def fail(_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize(("number", "refusal"), [(errno.EIO, Unavailable), (errno.ENOSPC, StorageFull)])
async def test_a_failed_flush_raises_and_the_next_writes_everything_again(
    store, tmp_path, monkeypatch, number, refusal
):
    await refer(store, "a", {"x": 5})
    with monkeypatch.context() as patched, pytest.raises(refusal):
        patched.setattr(os, "fdatasync", failing_with(number))
        await store.flush()
    await store.flush()
    with closing(sqlite3.connect(f"file:{tmp_path}/db?immutable=1", uri=True)) as without_wal:
        assert without_wal.execute("SELECT blob FROM blob_references").fetchall() == [("x",)]


async def test_a_flush_syncs_although_another_process_is_reading(store, tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fdatasync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM sessions").fetchall()
        await refer(store, "a", {"x": 5})
        await store.flush()
    assert synced == [(tmp_path / "db-wal").stat().st_ino]


@pytest.mark.in_memory
async def test_while_the_database_cannot_be_synced_no_sandbox_and_no_blob_is_given_up(
    own_server, clock, monkeypatch
):
    api = await own_server()
    awake, asleep = await api.create(), await api.create()
    await awake.run("x = 1")
    (await api.request("POST", f"/v1/sessions/{asleep.id}/hibernate")).expect(200)
    blobs = [path for path in api.server.leftovers() if hasattr(path, "exists")]
    assert blobs
    with monkeypatch.context() as patched:
        patched.setattr(os, "fdatasync", failing_with(errno.EIO))
        refused = await api.request("POST", f"/v1/sessions/{awake.id}/hibernate")
        assert refused.refusal == (503, "storage_failed")
        assert (await awake.run("print(x)"))["text"].strip() == "1"
        (await api.request("DELETE", f"/v1/sessions/{asleep.id}")).expect(204)
        await clock.advance(70)
        assert all(path.exists() for path in blobs)
    api.server.expect_error("a background loop failed")
    await clock.advance(70)
    assert not any(path.exists() for path in blobs)
