"""Volumes on a file system that the nodes share, and changes of limits across nodes."""

import asyncio

import pytest

from tests.cluster.helpers import drain, listed, through
from tests.cluster.test_real_nodes import real  # noqa: F401
from tests.fakes.server import MemoryServer
from tests.support.client import Box, connect
from tests.support.tenants import new_tenant
from tests.support.volumes import Volume, new_volume
from tests.tenants.test_databases import postgres  # noqa: F401

ENGINE = """
import os
from sqlalchemy import create_engine, text
engine = create_engine(os.environ['SHOP_URL'], pool_pre_ping=True)
"""


@pytest.fixture
def quota_program(tmp_path):
    """A real cap on a folder, with no need of a file server."""
    (program := tmp_path / "set-quota").write_text('#!/bin/sh\nexec mount -t tmpfs -o "size=$2" tmpfs "$1"\n')
    program.chmod(0o755)
    return program


@pytest.mark.root
async def test_volumes_need_a_shared_folder_and_a_cap_or_the_operators_leave(cluster, a, quota_program):
    async def create(node, **request):
        return await node.api.request("POST", "/v1/volumes", {"name": "data", **request})

    assert "volumes_dir" in (await create(a)).message
    b = await cluster.add("b", volumes_dir=cluster.folder / "shared")
    assert (await create(b)).refusal == (501, "volume_cap_unavailable")
    c = await cluster.add("c", volumes_dir=cluster.folder / "shared", volume_quota_path=quota_program)
    volume = await new_volume(c.api, size_mb=2)
    try:
        seen_by_b = Volume(b.api, volume.volume)
        await seen_by_b.upload("small", b"1")
        assert (await seen_by_b.file("PUT", "large", data=bytes(3 << 20))).refusal == (413, "volume_full")
        assert (
            "which all nodes must share" in (await Volume(a.api, volume.volume).file("GET", "small")).message
        )
        box = await seen_by_b.box()
        await box.post("/hibernate")
        assert (await c.api.request("DELETE", volume.path)).refusal == (409, "volume_in_use")
        await box.request("DELETE")
    finally:
        (await c.api.request("DELETE", volume.path)).expect(204)
    assert await listed(b, "/v1/volumes") == list((cluster.folder / "shared").iterdir()) == []


async def test_a_change_of_memory_counts_on_all_nodes_and_moves_with_its_session(cluster, a, b):
    async with new_tenant(a.api, total_memory_mb=2048) as tenant:
        request = {"limits": {"memory_mb": 512}}
        path = f"/v1/sessions?project_id={tenant.id}"
        boxes = [Box(n.api, (await n.api.request("POST", path, request)).expect(201)) for n in (a, b)]
        change = {"limits": {"memory_mb": 1536}, "metadata": {"grown": True}}
        answers = await asyncio.gather(*(through(b, box).request("PATCH", body=change) for box in boxes))
        assert sorted(answer.status for answer in answers) == [200, 429]
        grown, other = boxes if answers[0].status == 200 else reversed(boxes)
        await grown.text("x = 41")
        await drain(b, (await grown.get())["node"])
        assert (await grown.text("x"), (await grown.get())["limits"]["memory_mb"]) == ("41", 1536)
        await grown.request("DELETE")
        (await other.request("PATCH", body={"limits": {"memory_mb": 2048}})).expect(200)
    assert cluster.sql("SELECT sum(memory_mb) FROM project_usage") == [["0"]]


@pytest.mark.root
@pytest.mark.timeout(300)
async def test_sessions_on_two_nodes_share_a_volume_and_keep_files_and_a_database_in_a_move(real, postgres):  # noqa: F811
    real.skip_image_upload()
    options = {"volumes_dir": real.folder / "shared", "allow_uncapped_volumes": True, "use_templates": False}
    a, b = real.add("a", **options), real.add("b", **options)
    async with connect(a) as on_a, connect(b) as on_b:
        volume = await new_volume(on_a, size_mb=None)
        secret = {"value": postgres.password, "hosts": [postgres.place]}
        (await on_b.request("PUT", "/v1/projects/default/secrets/PASSWORD", secret)).expect(200)
        (await on_b.request("PUT", "/v1/projects/default/policy", {"tcp": [postgres.rule()]})).expect(200)
        writer, reader = await volume.box(), await Volume(on_b, volume.volume).box(read_only=True)
        await writer.text(f"log = open('{volume.mounted_at}/log', 'ab', buffering=0); log.write(b'1')")
        await writer.text(ENGINE)
        assert await writer.text(query := "engine.connect().scalar(text('SELECT user'))") == "'scram'"
        (await on_b.request("POST", "/v1/nodes/a/drain")).expect(200)
        assert await writer.text(query) == "'scram'"
        await writer.text("log.write(b'2')")
        assert (await writer.get())["node"] == "b"
        assert await reader.text(f"open('{volume.mounted_at}/log').read()") == "'12'"


@pytest.mark.root
async def test_a_servers_volumes_are_imported_with_it(cluster, clock, tmp_path):
    single = MemoryServer(tmp_path / "single", clock, keys_dir=cluster.keys_dir)
    async with single, connect(single) as api:
        volume = await new_volume(api)
        await volume.upload("deep/kept", b"1")
    options = {"volumes_dir": tmp_path / "shared", "allow_uncapped_volumes": True}
    arguments = ("cluster", "import", single.data_dir, f"--keys-dir={cluster.keys_dir}")
    assert "cannot be imported" in cluster.command(*arguments).stderr
    imported = cluster.command(*arguments, **options)
    assert imported.returncode == 0, imported.stderr
    node = await cluster.add("a", **options)
    assert await Volume(node.api, volume.volume).download("deep/kept") == b"1"
