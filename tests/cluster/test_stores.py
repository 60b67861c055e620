"""The cluster's tables and objects, and what a node refuses at its start."""

import asyncio
import os
import secrets
from unittest import mock

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from interpreter.cluster.shared_blobs import SharedBlobs
from interpreter.cluster.stores import open_stores
from interpreter.errors import SetupError
from interpreter.settings import Settings
from interpreter.store.cluster import directory, schema
from tests.fakes.server import MemoryServer
from tests.support.client import connect
from tests.support.stores import free_port


async def test_the_migrations_make_the_schema(opened):
    def differences(connection):
        return compare_metadata(MigrationContext.configure(connection), schema.metadata)

    assert await opened.database.transact(differences) == []


async def test_nodes_that_start_together_on_an_empty_database_make_one_cluster(cluster):
    async def cluster_id():
        async with open_stores(Settings(**cluster.settings())) as stores:
            return stores.cluster_id

    with mock.patch.dict(os.environ, cluster.store_environment()):
        assert len({*await asyncio.gather(*(cluster_id() for _ in range(3)))}) == 1


async def test_collection_takes_neither_a_blob_that_is_being_written_nor_one_that_is_referred_to(
    cluster, opened, a, tmp_path
):
    [[run_id]] = cluster.sql("SELECT run_id FROM nodes")
    writer, collector = (SharedBlobs(opened, opened.scratch, tmp_path, name) for name in (run_id, "other"))
    for name in ("files-1", "files-2"):
        opened.scratch.create(name).finish()

    async def commit_after_a_collection(refer):
        await collector.collect(-1)
        await opened.database.transact(refer)

    await writer.store("first", "p", {"files-1": 1}, commit_after_a_collection)
    await writer.store("second", "p", {"files-1": 1, "files-2": 1}, commit_after_a_collection)
    await writer.store("second", "p", {}, opened.database.transact)
    await collector.collect(-1)
    [kept] = cluster.objects("files")
    assert kept.startswith("blobs/files-1.")

    # It loses its last reference, and is collected, just as another owner comes to need it.
    await writer.store("first", "p", {}, opened.database.transact)
    await writer.store("third", "p", {"files-1": 1}, commit_after_a_collection)
    [again] = cluster.objects("files")
    assert again != kept

    async def die(_):
        raise asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError):
        await SharedBlobs(opened, opened.scratch, tmp_path, "dead").store("fourth", "p", {"files-2": 1}, die)
    assert len(cluster.objects("files")) == 2
    await collector.collect(3600)
    assert cluster.objects("files") == [again]


async def test_a_write_counts_only_at_the_epoch_of_the_latest_claim(cluster, opened, a):
    box = await a.api.create()
    [[node_id]] = cluster.sql("SELECT id FROM nodes")

    def claim(connection):
        return directory.claim(connection, box.id, "other", may_take_over=True)

    assert (await opened.database.transact(claim)).name == "a"
    cluster.sql("UPDATE sessions SET epoch = epoch + 1, node_id = NULL")
    with pytest.raises(directory.NotOwner):
        await opened.database.transact(
            lambda c: directory.change(c, directory.Claim(box.id, node_id, 1), {"is_awake": False})
        )
    assert (await box.request("POST", "/hibernate")).status == 503
    assert cluster.sql("SELECT bundle IS NULL FROM sessions") == [["t"]]


async def test_a_shared_folder_serves_as_the_object_store(cluster, tmp_path):
    (folder := tmp_path / "objects").mkdir()
    a, _ = [await cluster.add(name, object_store_url=folder.as_uri()) for name in "ab"]
    box = await a.api.create()
    await box.text("k = 'a-plain-text'; open('f', 'w').write(k)")
    await a.api.request("POST", "/v1/nodes/a/drain")
    assert (await box.text("k"), (await box.get())["node"]) == ("'a-plain-text'", "b")
    stored = [path.read_bytes() for path in folder.glob("*/*")]
    assert stored
    assert all(data.startswith(b"CELLBLOB") and b"a-plain-text" not in data for data in stored)


async def test_a_node_that_does_not_fit_the_cluster_is_refused_with_the_cause(cluster, stores, a, tmp_path):
    async def refusal(name="new", **settings):
        with pytest.raises(SetupError) as raised:
            await cluster.add(name, **settings)
        return str(raised.value)

    (keys := tmp_path / "other-keys").mkdir()
    (keys / "2.key").write_text(secrets.token_hex(32))
    assert "is not among this node's keys" in await refusal(keys_dir=keys)
    (keys / "1.key").write_bytes((cluster.keys_dir / "1.key").read_bytes())
    assert "have the newest key" in await refusal(keys_dir=keys)
    assert "have the backend runsc" in await refusal(backend="docker")
    with mock.patch("tests.fakes.server.TOKEN", "another-token"):
        assert "another operator_token" in await refusal()
    with mock.patch("interpreter.cluster.membership.PROTOCOL", 2):
        assert "speak version 1 of the protocol, and this one 2" in await refusal()
    assert "A node named a is running" in await refusal(node_name="a")

    empty = stores.create()
    assert "is not this cluster's store" in await refusal(object_store_url=f"s3://{empty}")
    assert "belongs to the cluster" in await refusal("fresh", cluster_database_url=stores.database_url(empty))
    assert "does not exist" in await refusal(cluster_database_url=stores.database_url("none"))
    unreachable = await refusal(cluster_database_url=stores.database_url(empty, free_port()))
    assert "Cannot use cluster_database_url" in unreachable
    assert stores.store_environment()["AWS_SECRET_ACCESS_KEY"] not in unreachable
    assert "Cannot use object_store_url" in await refusal(
        cluster_database_url=stores.database_url(empty), object_store_url="s3://no-bucket"
    )
    cluster.sql("UPDATE alembic_version SET version_num = '9999'")
    assert "from a newer release" in await refusal()


async def test_a_single_servers_folder_is_no_nodes_and_the_other_way_round(cluster, a, clock):
    async with MemoryServer(cluster.folder / "single", clock) as single, connect(single) as api:
        assert (await api.create()).session["node"] is None
        assert [node["state"] for node in (await api.request("GET", "/v1/nodes")).json["items"]] == [
            "serving"
        ]
        assert (await api.request("POST", "/v1/nodes/any/drain")).refusal == (409, "not_a_cluster")
    with pytest.raises(SetupError, match="cellblock cluster import"):
        await cluster.add("single")
    await a.stop()
    with pytest.raises(SetupError, match="holds only a cache"):
        await MemoryServer(cluster.folder / "a", clock).start()
