"""A project's images through the API: who has them, what they count for, and how long they last."""

import asyncio
import io
import shutil

import pytest

from interpreter import AsyncClient
from interpreter.common import limits
from interpreter.errors import Invalid, SetupError
from interpreter.sandbox import assets
from interpreter.sandbox.images import own_python
from tests.backup.test_archive import backup_of, restored
from tests.images.helpers import names, noise, pull, root_of, stored, upload
from tests.support.client import eventually
from tests.support.container_images import ELF, USABLE, ContainerImage, archive, docker_save
from tests.support.server import TOKEN
from tests.support.tenants import new_tenant


def of_size(kilobytes, seed=0):
    return USABLE | {"data": noise(kilobytes * 1024, seed)}


async def test_an_upload_is_described_used_audited_and_kept_over_a_restart(operator):
    async with new_tenant(operator) as tenant:
        admin = await tenant.client("admin")
        reply = await upload(admin, docker_save(ContainerImage([of_size(100)], workdir="app")))
        image = reply.expect(201)
        assert reply.headers["Location"] == "/v1/images/task"
        assert (image["state"], image["project_id"], image["workdir"]) == ("ready", tenant.id, "/app")
        assert 100 * 1024 < image["size_bytes"] < 200 * 1024
        await operator.server.restart()
        assert (await admin.request("GET", "/v1/images/task")).json == image
        assert (await admin.request("GET", "/v1/images?after=default")).json["items"] == [image]
        assert (await admin.request("GET", "/v1/images?limit=1")).json["next"] == "default"
        assert (await tenant.box(image="task")).session["image"] == "task"
        (await admin.request("DELETE", "/v1/images/task")).expect(204)
        records = await tenant.audit("image_imported", "image_deleted")
        facts = [(r["image"], r["digest"], r["actor"]["token_id"]) for r in records]
        assert facts == [("task", image["digest"], admin.token_id)] * 2


async def test_no_other_project_can_see_use_or_delete_an_image(operator):
    async def views(api, owner):
        requests = [
            ("GET", "/v1/images", None),
            ("GET", "/v1/images/task", None),
            ("GET", f"/v1/images/{owner.id}%2Ftask", None),
            ("GET", f"/v1/images/task?project_id={owner.id}", None),
            ("DELETE", "/v1/images/task", None),
            ("POST", "/v1/sessions", {"image": "task"}),
            ("POST", "/v1/sessions", {"image": f"{owner.id}/task"}),
            ("POST", "/v1/run", {"image": "task", "code": "1"}),
            ("POST", "/e2b/api/v2/sandboxes", {"templateID": "task"}),
            ("GET", "/api/kernelspecs", None),
            ("POST", "/api/kernels", {"name": "python3-task"}),
        ]
        replies = [await api.request(*request) for request in requests]
        return [(reply.status, reply.body) for reply in replies]

    async with new_tenant(operator) as owner, new_tenant(operator) as other:
        admin, stranger = await owner.client("admin"), await other.client("admin")
        before = await views(stranger, owner)
        (await upload(admin, USABLE)).expect(201)
        assert await views(stranger, owner) == before
        assert [status for status, _ in before] == [200, 404, 404, 404, 404, 400, 400, 400, 400, 200, 400]

        assert "python3-task" in (await admin.request("GET", "/api/kernelspecs")).json["kernelspecs"]
        (await admin.request("POST", "/api/kernels", {"name": "python3-task"})).expect(201)
        (await admin.request("POST", "/e2b/api/v2/sandboxes", {"templateID": "task"})).expect(201)
        assert await names(operator) == ["default"]
        (await operator.request("GET", f"/v1/images/task?project_id={owner.id}")).expect(200)


async def test_a_projects_image_hides_the_servers_of_that_name_from_it_alone(operator):
    async with new_tenant(operator) as owner, new_tenant(operator) as other:
        admin = await owner.client("admin")
        assert (await admin.request("DELETE", "/v1/images/default")).refusal == (403, "image_read_only")
        own = (await upload(operator, USABLE, "default", f"?project_id={owner.id}")).expect(201)["digest"]
        records = [operator.server.record((await tenant.box()).id) for tenant in (owner, other)]
        assert [own.endswith(record["image"]["digest"]) for record in records] == [True, False]


async def test_only_an_admin_changes_images_and_a_bound_token_sees_none(operator, registry):
    async with new_tenant(operator) as tenant:
        (await upload(await tenant.client("admin"), USABLE)).expect(201)
        runner, bound = await tenant.client(), await tenant.client(session_id=(await tenant.box()).id)
        replies = [
            await upload(runner, USABLE),
            await pull(runner, f"{registry.host}/any"),
            await runner.request("DELETE", "/v1/images/task"),
        ]
        assert {reply.refusal for reply in replies} == {(403, "permission_denied")}
        assert (await names(runner), await names(bound)) == (["default", "task"], ["default"])


async def test_the_quota_counts_each_image_once_and_stops_an_archive_before_it_is_written(operator):
    async with new_tenant(operator, total_image_mb=1) as tenant:
        admin = await tenant.client("admin")
        (await upload(admin, of_size(400))).expect(201)
        (await upload(admin, of_size(400), "alias")).expect(201)
        (await upload(admin, of_size(400, 1), "second")).expect(201)
        (await upload(admin, of_size(400, 2), "second")).expect(201)
        before = stored(operator.server.data_dir)
        refusal = await upload(admin, of_size(400, 3), "third")
        assert (refusal.refusal, "total_image_mb of 1" in refusal.message) == ((429, "quota_exceeded"), True)
        # Were the file read, it would be found to be cut short.
        assert (await upload(admin, archive(of_size(2000))[:200_000], "third")).refusal == refusal.refusal
        assert stored(operator.server.data_dir) == before
        (await admin.request("DELETE", "/v1/images/second")).expect(204)
        (await upload(admin, of_size(400, 3), "third")).expect(201)


async def test_names_and_their_number_are_checked(operator, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROJECT_IMAGES", 1)
    for name in ("Task", "a%2Fb", ".hidden", "x" * 64):
        assert (await upload(operator, USABLE, name)).refusal == (400, "invalid_request")
    (await upload(operator, USABLE)).expect(201)
    assert (await upload(operator, USABLE, "second")).refusal == (429, "too_many_images")
    (await upload(operator, of_size(1))).expect(201)


async def test_a_bad_archive_keeps_the_image_that_has_the_name_and_its_client_hears_why(operator):
    image = (await upload(operator, USABLE)).expect(201)
    before = stored(operator.server.data_dir)
    refusal = await upload(operator, noise(1000) * 40_000)
    assert (refusal.refusal, "not a whole tar archive" in refusal.message) == ((400, "invalid_image"), True)
    assert (await operator.request("GET", "/v1/images/task")).json == image
    assert stored(operator.server.data_dir) == before


async def test_a_root_filesystem_for_another_processor_is_named_as_such(operator):
    reply = await upload(operator, USABLE | {"usr/bin/bash": ELF[:18] + bytes(46)})
    assert reply.refusal == (400, "wrong_platform")


async def test_a_fault_of_the_host_is_not_blamed_on_the_image_or_shown_to_a_project(operator, monkeypatch):
    def fail(*_):
        raise SetupError("uv said: index.example.com is down")

    monkeypatch.setattr(own_python, "obtain", fail)
    reply = await upload(operator, USABLE | {"usr/bin/bash": None})
    assert (reply.refusal, "example.com" in reply.message) == ((503, "own_python_unavailable"), False)
    assert stored(operator.server.data_dir) == []


async def test_an_upload_shows_its_progress_and_leaves_nothing_if_its_client_goes(operator):
    async def half():
        yield archive(of_size(2000))[: 2**20]
        await asyncio.Event().wait()

    async def received():
        progress = (await operator.request("GET", "/v1/images/task")).json.get("progress")
        return progress and progress["done_bytes"] and progress["step"]

    async def is_gone():
        return (await operator.request("GET", "/v1/images/task")).status == 404

    sending = asyncio.create_task(operator.request("PUT", "/v1/images/task", data=half()))
    assert await eventually(received) == "receiving"
    assert (await upload(operator, USABLE)).refusal == (409, "import_in_progress")
    sending.cancel()
    await eventually(is_gone)
    assert stored(operator.server.data_dir) == []


async def test_files_are_collected_once_no_name_has_them(operator):
    folder = operator.server.data_dir

    def collect():
        for _ in ("mark", "remove"):
            assets.collect(folder, 0)
        return len(stored(folder))

    async with new_tenant(operator) as tenant:
        for name, query in (("a", ""), ("b", f"?project_id={tenant.id}")):
            image = ContainerImage([USABLE, {name: b""}])
            (await upload(operator, docker_save(image), name, query)).expect(201)
        assert collect() == 2 + 3
        (await operator.request("DELETE", "/v1/images/a")).expect(204)
        assert collect() == 1 + 2
    (await operator.request("DELETE", tenant.path)).expect(204)
    assert collect() == 0
    assert [record["image"] for record in await tenant.audit("image_deleted")] == ["b"]


async def test_an_image_whose_files_are_lost_says_so_and_can_be_sent_again(operator):
    shutil.rmtree(root_of(operator.server.data_dir, (await upload(operator, USABLE)).json).parent)
    assert (await operator.request("POST", "/v1/sessions", {"image": "task"})).refusal == (
        409,
        "image_missing",
    )
    (await upload(operator, USABLE)).expect(201)
    await operator.create(image="task")


async def test_a_backend_with_no_library_refuses(own_memory_server, monkeypatch):
    api = await own_memory_server()
    monkeypatch.setattr("tests.fakes.server.ImageLibrary", lambda _: None)
    await api.server.restart()
    for reply in (await upload(api, USABLE), await pull(api, "registry.example.com/task")):
        assert (reply.refusal, "kubernetes_images" in reply.message) == (
            (409, "unsupported_by_backend"),
            True,
        )
    assert await names(api) == ["default"]


async def test_the_sdk_uploads_a_path_or_a_file_and_pulls_with_progress(
    operator, registry, slow_route, tmp_path
):
    (path := tmp_path / "root.tar").write_bytes(archive(USABLE))
    registry.push("sdk:1", ContainerImage([of_size(500)]))
    steps = []

    def note(progress):
        steps.append(progress.step)
        if progress.step == "downloading":
            slow_route.release()

    async with AsyncClient(operator.server.url, TOKEN) as client:
        with path.open("rb") as file:
            images = [await client.admin.upload_image(n, body) for n, body in (("a", path), ("b", file))]
            assert not file.closed
        assert images[0].digest == images[1].digest
        pulled = await client.admin.pull_image("c", f"{slow_route.host}/sdk:1", on_progress=note)
        assert "downloading" in steps
        assert await client.admin.get_image("c") == pulled
        await client.admin.delete_image("a")
        assert [image.name for image in await client.admin.images()] == ["b", "c", "default"]
        with pytest.raises(Invalid, match="not a whole tar"):
            await client.admin.upload_image("d", io.BytesIO(b"junk"))


async def test_the_pool_of_a_projects_image_is_shown_to_it_alone(own_memory_server):
    operator = await own_memory_server(use_templates=True)
    async with new_tenant(operator) as owner, new_tenant(operator) as other:
        admin, stranger = await owner.client("admin"), await other.client("admin")
        (await upload(admin, USABLE, "private-task")).expect(201)
        await admin.create(image="private-task")
        pools = [(await api.request("GET", "/v1/pool")).body for api in (admin, stranger)]
        assert [b"private-task" in pool for pool in pools] == [True, False]


async def test_a_backup_has_a_projects_images(operator, tmp_path):
    image = (await upload(operator, of_size(1))).expect(201)
    await operator.server.stop()
    restored(backup_of(operator.server.data_dir), tmp_path / "new")
    assert (root_of(tmp_path / "new", image) / "data").read_bytes() == noise(1024)
