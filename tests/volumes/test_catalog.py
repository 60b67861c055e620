"""Who has which volumes, and what a server that cannot cap one says. No sandbox is needed."""

import asyncio
import io
import json
import os
import shutil
import zipfile
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from interpreter import AsyncClient, Conflict, NotFound, settings
from interpreter.errors import SetupError
from interpreter.models import MountRequest
from interpreter.volumes import loop_devices, shared_folders
from tests.support.server import COMMAND, TOKEN, environment
from tests.support.tenants import new_tenant
from tests.support.volumes import Volume, new_volume

pytestmark = pytest.mark.in_memory


async def create(api, **request):
    return await api.request("POST", "/v1/volumes", request)


async def names(api, query=""):
    return [
        volume["name"] for volume in (await api.request("GET", f"/v1/volumes{query}")).expect(200)["items"]
    ]


@given(st.text(st.sampled_from("a./\\ \0é"), max_size=12))
def test_a_subpath_is_refused_or_stays_inside(text):
    try:
        subpath = MountRequest(name="v", subpath=text).subpath
    except ValidationError:
        return
    assert os.path.normpath(f"/v/{text}") == f"/v/{subpath}"


@pytest.mark.root
async def test_a_volume_is_its_projects_alone_and_its_use_is_audited(api):
    async with new_tenant(api) as tenant, new_tenant(api) as other:
        runner, viewer, outsider = await tenant.client(), await tenant.client("viewer"), await other.client()
        volume = await new_volume(runner, name="data")
        await volume.upload("a.txt", b"1")
        box = await volume.box()
        by_id = f"/v1/volumes/{volume.volume['id']}"
        assert (await api.request("GET", by_id)).json["project_id"] == tenant.id
        assert (await names(api), await names(api, f"?project_id={tenant.id}")) == ([], ["data"])

        for path in (by_id, volume.path, f"{by_id}/files/a.txt"):
            assert (await outsider.request("GET", path)).refusal == (404, "volume_not_found")
        mounting = await outsider.request("POST", "/v1/sessions", {"volumes": [volume.mount()]})
        assert mounting.refusal == (404, "volume_not_found")
        assert await (await new_volume(outsider, name="data")).names() == []

        seen = Volume(viewer, volume.volume)
        assert await seen.download("a.txt") == b"1"
        bound = Volume(await tenant.client(session_id=box.id), volume.volume)
        for refused in (
            await seen.file("PUT", "b", data=b""),
            await viewer.request("DELETE", volume.path),
            await create(viewer, name="more"),
            await bound.file("GET", "a.txt"),
            await bound.api.request("GET", "/v1/volumes"),
            await create(bound.api, name="more"),
        ):
            assert refused.refusal == (403, "permission_denied")

        await box.request("DELETE")
        assert (await api.request("DELETE", tenant.path)).refusal == (409, "project_conflict")
        await volume.delete("a.txt")
        (await runner.request("DELETE", volume.path)).expect(204)
        records = [record for record in await tenant.audit() if record.get("volume") == "data"]
        kinds = ["volume_created", "file_uploaded", "file_downloaded", "file_deleted", "volume_deleted"]
        assert [record["type"] for record in records] == kinds
        [created] = await tenant.audit("session_created")
        assert created["volumes"][0]["name"] == "data"


@pytest.mark.root
async def test_bad_requests_name_their_cause_and_leave_nothing(api, server):
    answers = await asyncio.gather(*(create(api, name="Data", size_mb=1) for _ in range(3)))
    assert sorted(answer.status for answer in answers) == [201, 409, 409]
    assert len(list(server.data_dir.glob("volumes/*"))) == 1
    for request in ({"name": "../x"}, {"name": ".."}, {"name": "a b"}, {"name": "a", "size_mb": 0}):
        assert (await create(api, **request)).refusal == (400, "invalid_request")
    assert (await create(api, name="a", size_mb=10**9)).refusal == (400, "limit_exceeded")
    free_mb = shutil.disk_usage(server.data_dir).free >> 20
    await server.restart(max_volume_mb=10**9)
    assert (await create(api, name="a", size_mb=free_mb + 10**4)).refusal == (507, "volume_storage_full")

    async def mount(*volumes, **fields):
        return await api.request("POST", "/v1/sessions", {"volumes": volumes, **fields})

    assert (await mount({"name": "data"})).message == "There is no volume 'data'. The project has: Data."
    assert "twice" in (await mount({"name": "Data"}, {"name": "Data", "subpath": "a"})).message
    assert "'..'" in (await mount({"name": "Data", "subpath": "a/../.."})).message
    assert (await mount({"name": "Data", "subpath": "a", "read_only": True})).refusal == (
        404,
        "file_not_found",
    )
    assert [(await mount({"name": "Data"}, name="s")).status for _ in range(2)] == [201, 200]
    assert (await mount({"name": "Data", "read_only": True}, name="s")).refusal == (409, "session_conflict")
    assert len((await api.request("GET", "/v1/sessions")).json["items"]) == 1


@pytest.mark.root
async def test_a_projects_quota_holds_the_sizes_of_its_volumes(api):
    async with new_tenant(api, total_volume_mb=10) as tenant:
        runner = await tenant.client()
        await new_volume(runner, size_mb=6)
        assert (await create(runner, name="more", size_mb=5)).refusal == (429, "quota_exceeded")


@pytest.mark.root
async def test_a_volume_that_is_out_of_reach_keeps_its_sessions_memory(api, server):
    volume = await new_volume(api)
    box = await volume.box()
    await box.text("x = 41")
    await server.stop()
    (server.data_dir / "volumes").rename(away := server.data_dir / "away")
    await server.start()
    assert (await volume.file("GET", "a")).refusal == (503, "volume_unavailable")
    refused = await box.request("POST", "/executions", {"code": "x"})
    assert f"The volume '{volume.name}' cannot be used" in refused.message
    away.rename(server.data_dir / "volumes")
    assert await box.text("x") == "41"


@pytest.mark.root
async def test_a_host_that_cannot_cap_a_volume_says_so_and_refuses(api, server, tmp_path):
    with mock.patch.object(loop_devices, "_CONTROL", tmp_path / "missing"):
        for request in ({}, {"size_mb": 5}):
            refused = await create(api, name="a", **request)
            assert (refused.refusal, "no loop devices" in refused.message) == (
                (501, "volume_cap_unavailable"),
                True,
            )
        await server.restart(allow_uncapped_volumes=True)
        assert (await create(api, name="a", size_mb=5)).status == 501
        assert (await create(api, name="a")).expect(201)["size_mb"] is None
    await server.restart(volume_quota_path="/bin/true")
    assert "the folder still holds" in (await create(api, name="b", size_mb=5)).message
    assert len(list(server.data_dir.glob("volumes/*"))) == 1


async def test_a_plain_user_and_a_backend_without_mounts_refuse_with_the_reason(api, server):
    with mock.patch("os.geteuid", return_value=1001):
        assert "runs as root" in (await create(api, name="a")).message
    server.backend.capabilities = replace(server.backend.capabilities, mounts_folders=False)
    await server.restart()
    assert (await create(api, name="a")).refusal[1] == "unsupported_by_backend"
    refused = await api.request("POST", "/v1/sessions", {"volumes": [{"name": "a"}]})
    assert refused.refusal[1] == "unsupported_by_backend"


async def test_a_shared_folder_is_for_the_projects_that_it_names(api, server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")

    async def project(org, name):
        return (await api.request("POST", "/v1/projects", {"org": org, "name": name})).expect(201)["id"]

    ours, theirs, unique = await project("a", "web"), await project("b", "web"), await project("b", "ml")
    labels = {"all": None, "by-id": [ours], "by-org": ["b/web"], "by-name": ["ml", "web"], "nobody": []}
    await server.restart(
        shared_folders=[{"name": n, "path": folder, "projects": p} for n, p in labels.items()]
    )
    assert [await names(api, f"?project_id={project}") for project in (ours, theirs, unique, "default")] == [
        ["all", "by-id"],
        ["all", "by-org"],
        ["all", "by-name"],
        ["all"],
    ]


async def test_the_files_of_a_shared_folder_that_are_closed_to_code_are_closed_to_clients(
    api, server, tmp_path
):
    (folder := tmp_path / "shared").mkdir()
    (folder / "closed").mkdir(mode=0o700)
    for name, mode in (("open", 0o644), ("key", 0o600), ("closed/open", 0o644)):
        (folder / name).write_text("secret" * (name != "open"))
        (folder / name).chmod(mode)
    await server.restart(shared_folders=[{"name": "shared", "path": folder}])
    shared = Volume(api, {"name": "shared"})
    assert await shared.download("open") == b""
    for path in ("files/key", "files/closed/open", "files?path=closed", "archive?path=closed"):
        assert (await api.request("GET", f"{shared.path}/{path}")).refusal == (403, "permission_denied")
    archive = zipfile.ZipFile(io.BytesIO((await api.request("GET", f"{shared.path}/archive")).body))
    assert "open" in archive.namelist()
    assert b"secret" not in b"".join(map(archive.read, archive.namelist()))


@pytest.mark.parametrize(
    ("path", "mode", "said"),
    [
        ("missing", None, "is not a folder"),
        ("closed", 0o700, "chmod"),
        (".", None, "holds the server's data_dir"),
        ("data/saved", 0o755, "is inside the server's data_dir"),
    ],
)
def test_a_folder_that_cannot_be_shared_stops_the_server(tmp_path, path, mode, said):
    if mode:
        (tmp_path / path).mkdir(mode=mode, parents=True)
    folders = json.dumps({"name": "a", "path": str(tmp_path / path)})
    with pytest.raises(SetupError, match=said):
        shared_folders.check(settings.load(data_dir=tmp_path / "data", shared_folders=folders))


@pytest.mark.root
async def test_the_sdk_and_the_command(server, tmp_path):
    async def cellblock(*arguments):
        env = environment(url=server.url, token=TOKEN)
        command = await asyncio.create_subprocess_exec(*COMMAND, *arguments, env=env, stdout=-1, cwd=tmp_path)
        printed, _ = await command.communicate()
        assert command.returncode == 0
        return printed.decode()

    (tmp_path / "in/deep").mkdir(parents=True)
    (tmp_path / "in/deep/a é.csv").write_text("1")
    async with AsyncClient(server.url, TOKEN) as client:
        volume = await client.volume("data", size_mb=8)
        assert (await cellblock("volume", "create", "data")).strip() == volume.id
        with pytest.raises(Conflict, match="size_mb 8, not 9"):
            await client.volume("data", size_mb=9)
        await cellblock("volume", "upload", "data", "in")
        assert await volume.files.read_text("in/deep/a é.csv") == "1"
        await cellblock("volume", "download", "data", ".")
        assert zipfile.ZipFile(tmp_path / "volume.zip").read("in/deep/a é.csv") == b"1"
        await cellblock("sessions", "create", "s", "-v", "data/in/deep:ro")
        assert json.loads(await cellblock("sessions", "resize", "s", "--cpus", "2"))["cpus"] == 2
        session = await client.get_session("s")
        [mount] = (await session.update(metadata={"a": 1})).volumes
        assert (mount.subpath, mount.read_only) == ("in/deep", True)
        await session.delete()
        await volume.delete()
        assert await client.volumes() == []
        with pytest.raises(NotFound):
            await client.get_volume("data")
