"""A project's images in a cluster. Each node has an assets folder of its own."""

import asyncio
import threading

import pytest

from interpreter.cluster import assets
from interpreter.sandbox.images.library import ImageLibrary
from tests.fakes.server import MemoryServer
from tests.images.helpers import large_image, names, noise, once_ended, pull, root_of, stored, tree, upload
from tests.support import foreign_images
from tests.support.client import SMALL, connect, eventually
from tests.support.cluster import Cluster
from tests.support.container_images import USABLE, ContainerImage, archive, archive_of_folder, docker_save
from tests.support.registry import Registry, SlowRoute
from tests.support.server import ASSETS
from tests.support.tenants import new_tenant


async def test_an_image_is_shipped_to_every_node_and_deleted_from_all(cluster, a, b, monkeypatch):
    may_arrive, unpack = threading.Event(), assets.unpack
    monkeypatch.setattr(assets, "unpack", lambda *arguments: may_arrive.wait() and unpack(*arguments))
    base = USABLE | {"shared": noise(1000)}
    try:
        first = (await upload(a.api, docker_save(ContainerImage([base, {"own": b"1"}])))).expect(201)
        assert (await b.api.request("GET", "/v1/images/task")).json == first
        creating = asyncio.create_task(b.api.create(image="task"))
        async with new_tenant(b.api) as other:
            assert await names(await other.client()) == ["default"]
        assert not creating.done()
    finally:
        may_arrive.set()
    box = await creating
    roots = [root_of(node.data_dir, first) for node in (a, b)]
    assert tree(roots[0]) == tree(roots[1])
    assert len({(root / "etc/hostname").stat().st_mtime_ns for root in roots}) == 1

    second = (await upload(a.api, docker_save(ContainerImage([base, {"own": b"2"}])), "second")).expect(201)
    shared = root_of(b.data_dir, second) / "shared"
    await eventually(lambda: shared.exists() and shared.samefile(roots[1] / "shared"))
    assert shared.with_name("own").read_text() == "2"

    def is_kept():
        return second["digest"].removeprefix("sha256:") in str(
            cluster.sql("SELECT blob FROM blob_references")
        )

    assert is_kept()
    for name in ("task", "second"):
        (await b.api.request("DELETE", f"/v1/images/{name}")).expect(204)
    assert await names(a.api) == await names(b.api) == ["default"]
    assert not is_kept()
    await box.post("/hibernate")
    assert await box.text("1 + 1") == "2"


async def test_any_node_follows_a_pull_and_says_if_its_node_has_died(cluster):
    with Registry() as registry, SlowRoute(registry) as route:
        a, b = [await cluster.add(name, image_registries=[route.host]) for name in "ab"]
        registry.push("large:1", large_image())
        source = f"{route.host}/large:1"
        (await pull(a.api, source, wait=False)).expect(202)
        await eventually(route.is_holding.is_set)
        assert (await pull(b.api, source, wait=False)).expect(202)["progress"]["step"] == "downloading"
        assert await names(b.api) == ["default", "task"]
        assert stored(b.data_dir) == []
        await a.lose_lease()
        assert (await once_ended(b.api))["error"]["code"] == "import_interrupted"
        newer = (await upload(b.api, USABLE)).expect(201)

        async def has_failed():
            return b"image_import_failed" in (await a.api.request("GET", "/v1/audit")).body

        await a.come_back()
        route.release()
        await eventually(has_failed)
        assert (await a.api.request("GET", "/v1/images/task")).json == newer


@pytest.mark.thorough
async def test_a_servers_project_images_are_imported_with_it(cluster, clock, tmp_path):
    single = MemoryServer(tmp_path / "single", clock, keys_dir=cluster.keys_dir)
    async with single, connect(single) as api:
        image = (await upload(api, USABLE | {"kept": b"1"})).expect(201)
    imported = cluster.command("cluster", "import", single.data_dir, f"--keys-dir={cluster.keys_dir}")
    assert imported.returncode == 0, imported.stderr
    node = await cluster.add("a")
    await node.api.create(image="task")
    assert (root_of(node.data_dir, image) / "kept").read_text() == "1"


@pytest.mark.thorough
async def test_the_command_deletes_a_servers_image_from_all_nodes(cluster, a, tmp_path):
    (path := tmp_path / "mine.tar").write_bytes(archive(USABLE))
    library = ImageLibrary(a.data_dir / "images")
    for arguments, expected in ((["import", path], ["mine"]), (["delete", "mine"], [])):
        done = cluster.command("image", *arguments, assets_dir=tmp_path / "assets")
        assert done.returncode == 0, done.stderr
        await eventually(lambda expected=expected: library.names() == expected)


@pytest.mark.thorough
@pytest.mark.timeout(600)
async def test_a_real_session_moves_with_its_memory_on_an_image_that_has_lost_its_name(stores, tmp_path):
    (path := tmp_path / "tiny.tar").write_bytes(root := archive_of_folder(foreign_images.busybox()))
    own = {"default_image": "tiny", "pool_size": 0, "runsc_path": next((ASSETS / "runsc").glob("debian-*"))}
    with Cluster(stores, tmp_path, **own) as real:
        imported = real.command("image", "import", path, assets_dir=tmp_path / "a-assets")
        assert imported.returncode == 0, imported.stderr
        nodes = [real.add(name, assets_dir=tmp_path / f"{name}-assets") for name in "ab"]
        async with connect(nodes[0]) as a, connect(nodes[1]) as b:
            (await upload(a, docker_save(ContainerImage([root, {"app/kept": b"7"}], workdir="/app")))).expect(
                201
            )
            box = await b.create(image="task", limits=SMALL, root=True)
            await box.text("exec 9<kept; read first </app/kept; echo 8 >/app/made", language="bash")
            (await a.request("DELETE", "/v1/images/task")).expect(204)
            left = (await box.get())["node"]
            (await a.request("POST", f"/v1/nodes/{left}/drain")).expect(200)
            assert await box.text("echo $first $(cat - made <&9)", language="bash") == "7 78"
            assert (await box.get())["node"] != left
    assert real.errors() == []
