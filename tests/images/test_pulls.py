"""Pulls with the real skopeo from a real registry."""

import asyncio
import json
import subprocess

import psutil
import pytest

from interpreter.common import limits
from tests.images.helpers import large_image, names, noise, once_ended, pull, root_of, stored, upload
from tests.support.client import eventually
from tests.support.container_images import (
    OTHER_ARCHITECTURE,
    USABLE,
    ContainerImage,
    blob_name,
    digest,
    docker_save,
    index_of,
)
from tests.support.registry import ENCODED_LOGIN, PASSWORD, USERNAME
from tests.support.server import COMMAND, environment
from tests.support.tenants import new_tenant
from tests.support.token_registry import with_tokens

LOGIN = {"username": USERNAME, "password": PASSWORD}


def marked(mark, **fields):
    return ContainerImage([USABLE, {"mark": mark.encode()}], **fields)


async def assert_nothing_is_left(api):
    assert stored(api.server.data_dir) == []
    assert await names(api) == ["default"]
    assert (await api.request("GET", "/v1/images/task")).status == 404


async def test_an_index_gives_this_hosts_image_by_tag_and_by_digest(operator, registry):
    images = marked("theirs", architecture=OTHER_ARCHITECTURE), marked("ours", workdir="/app")
    source = registry.push("team/index:1", *images)
    by_tag = (await pull(operator, source)).expect(201)
    assert (root_of(operator.server.data_dir, by_tag) / "mark").read_text() == "ours"
    assert [by_tag[key] for key in ("source", "source_digest", "workdir")] == [
        source,
        digest(index_of(*images)),
        "/app",
    ]
    pinned = f"{registry.host}/team/index:moved@{by_tag['source_digest']}"
    assert (await pull(operator, pinned, "pinned")).expect(201)["digest"] == by_tag["digest"]


async def test_dockers_format_and_every_compression_are_read(operator, registry):
    for number, fields in enumerate(
        [{"is_docker_format": True}, {"compression": "zstd"}, {"compression": None}]
    ):
        source = registry.push(f"formats:{number}", marked(str(fields), **fields))
        image = (await pull(operator, source)).expect(201)
        assert (root_of(operator.server.data_dir, image) / "mark").read_text() == str(fields)


async def test_a_layer_is_stored_once_and_only_a_project_that_has_it_need_not_show_it(operator, registry):
    base = USABLE | {"secret": noise(1000, 7)}
    first, second = ContainerImage([base, {"a": b""}]), ContainerImage([base, {"b": b""}])
    sources = registry.push("shared:1", first), registry.push("shared:2", second)
    without_base = docker_save(second) | {blob_name(second.blobs[0]): None}
    async with new_tenant(operator) as tenant:
        other = await tenant.client("admin")
        images = [(await pull(operator, sources[0], "first")).expect(201)]
        registry.file_of(first.blobs[0]).unlink()
        images.append((await pull(operator, sources[1], "second")).expect(201))

        assert (await pull(other, sources[1])).refusal == (502, "pull_failed")
        assert (await upload(other, without_base)).refusal == (400, "invalid_image")
        pretender = ContainerImage([USABLE], diff_ids=[digest(first.tars[0])])
        assert (await upload(other, docker_save(pretender))).refusal == (400, "digest_mismatch")
        images.append((await upload(other, docker_save(second))).expect(201))
    assert len({(root_of(operator.server.data_dir, image) / "secret").stat().st_ino for image in images}) == 1


async def test_each_failure_names_its_cause_and_leaves_nothing(operator, registry):
    damaged, swapped = marked("damaged"), marked("swapped")
    foreign = marked("foreign", layer_fields={"urls": [f"http://{registry.host}/elsewhere"]})
    other = marked("other", architecture=OTHER_ARCHITECTURE)
    lying, junk = ContainerImage([USABLE], diff_ids=[digest(b"")]), ContainerImage([USABLE, noise(2000)])
    third = marked("third", architecture="mips")
    registry.push("bad:swapped", swapped)
    cases = [
        (registry.push("bad:damaged", damaged), 400, "digest_mismatch", digest(damaged.blobs[1])),
        (f"{registry.host}/bad@{digest(swapped.manifest)}", 400, "digest_mismatch", "manifest"),
        (registry.push("bad:lie", lying), 400, "digest_mismatch", "says"),
        (registry.push("bad:other", other), 400, "wrong_platform", "is for linux/s390x"),
        (registry.push("bad:index", other, third), 400, "wrong_platform", "linux/mips"),
        (registry.push("bad:junk", junk), 400, "invalid_image", "not a whole tar"),
        (registry.push("bad:foreign", foreign), 400, "invalid_image", "foreign layers"),
        (f"{registry.host}/bad:unknown", 404, "source_not_found", "bad:unknown"),
        (f"{registry.host}/unauthorized:eof", 404, "source_not_found", "has no image"),
        (f"{USERNAME}:{PASSWORD}@{registry.host}/bad", 400, "invalid_reference", "no login"),
    ]
    registry.file_of(damaged.blobs[1]).write_bytes(bytes(len(damaged.blobs[1])))
    registry.file_of(swapped.manifest).write_bytes(swapped.manifest + b" ")
    for source, status, code, words in cases:
        reply = await pull(operator, source)
        assert (reply.refusal, words in reply.message) == ((status, code), True), reply.message
        assert PASSWORD not in reply.message
        await assert_nothing_is_left(operator)
    assert "/elsewhere" not in (registry.folder / "log").read_text()


async def test_a_registry_must_be_allowed_and_skopeo_installed(own_memory_server, registry, monkeypatch):
    api = await own_memory_server()
    source = registry.push("unlisted:1", marked(""))
    assert (await pull(api, source)).refusal == (403, "registry_not_allowed")
    [record] = (await api.request("GET", "/v1/audit")).json["items"]
    assert (record["type"], record["source"]) == ("image_import_failed", source)
    await api.server.restart(image_registries=[registry.host])
    monkeypatch.setenv("PATH", "")
    assert (await pull(api, source)).refusal == (501, "pull_tool_missing")


async def test_plain_http_is_not_tried_where_https_is_asked_for(own_memory_server, registry):
    api = await own_memory_server(image_registries=[f"https://{registry.host}"])
    reply = await pull(api, registry.push("plain:1", marked("")))
    assert (reply.refusal, "cannot be reached" in reply.message) == ((502, "pull_failed"), True)


async def test_https_is_verified_and_a_token_is_fetched_with_or_without_a_login(
    own_memory_server, registry, tmp_path, monkeypatch
):
    for name in ("public/task:1", "private/task:1"):
        registry.push(name, marked(name))
    with with_tokens(registry, tmp_path) as (host, certificate):
        api = await own_memory_server(image_registries=[f"https://{host}"])
        public, private = f"{host}/public/task:1", f"{host}/private/task:1"
        reply = await pull(api, public)
        assert (reply.refusal, "certificate is not trusted" in reply.message) == ((502, "pull_failed"), True)

        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        for credentials in (None, LOGIN | {"password": "wrong"}):
            assert (await pull(api, private, credentials=credentials)).refusal == (403, "registry_denied")
        await assert_nothing_is_left(api)
        for source, credentials in ((public, None), (private, LOGIN)):
            image = (await pull(api, source, credentials=credentials)).expect(201)
            assert source.endswith((root_of(api.server.data_dir, image) / "mark").read_text())


async def test_only_so_many_failures_are_kept(operator, registry, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROJECT_IMAGES", 1)
    for name in ("task", "later"):
        (await pull(operator, f"{registry.host}/unknown", name, wait=False)).expect(202)
        assert (await once_ended(operator, name))["error"]["code"] == "source_not_found"
    await assert_nothing_is_left(operator)


@pytest.mark.parametrize("kind", ["docker-archive", "oci-archive"])
async def test_the_archives_of_a_real_tool_are_read(operator, registry, tmp_path, kind):
    source = registry.push("saved:1", marked("saved", workdir="/app"))
    argv = ["skopeo", "copy", "--quiet", "--src-tls-verify=false", f"docker://{source}", f"{kind}:image.tar"]
    subprocess.run(argv, cwd=tmp_path, check=True)
    image = (await upload(operator, (tmp_path / "image.tar").read_bytes())).expect(201)
    assert (image["workdir"], (root_of(operator.server.data_dir, image) / "mark").read_text()) == (
        "/app",
        "saved",
    )


async def test_only_the_requests_credentials_are_used_and_they_are_kept_nowhere(
    operator, private_registry, tmp_path, monkeypatch, caplog
):
    (login := tmp_path / "home/.docker/config.json").parent.mkdir(parents=True)
    login.write_text(json.dumps({"auths": {private_registry.host: {"auth": ENCODED_LOGIN}}}))
    for name, value in (
        ("HOME", login.parents[1]),
        ("DOCKER_CONFIG", login.parent),
        ("REGISTRY_AUTH_FILE", login),
    ):
        monkeypatch.setenv(name, str(value))
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append((a, k)) or popen(*a, **k))
    source = private_registry.push("private:1", marked(""))
    for credentials, words in (
        (None, "no credentials"),
        (LOGIN | {"password": "wrong"}, "these credentials"),
    ):
        reply = await pull(operator, source, credentials=credentials)
        assert (reply.refusal, words in reply.message) == ((403, "registry_denied"), True)
        await assert_nothing_is_left(operator)
    image = (await pull(operator, source, credentials=LOGIN)).expect(201)
    files = (path.read_bytes() for path in operator.server.data_dir.rglob("*") if path.is_file())
    traces = str([image, started, caplog.text, *files])
    assert "skopeo" in traces
    assert PASSWORD not in traces
    assert ENCODED_LOGIN not in traces


@pytest.fixture
def slow_source(registry, slow_route):
    registry.push("large:1", large_image())
    return f"{slow_route.host}/large:1"


def running_tools():
    return [child for child in psutil.Process().children() if child.name() == "skopeo"]


async def test_a_pull_shows_progress_is_shared_and_outlives_its_client(operator, slow_route, slow_source):
    async def progress():
        found = (await operator.request("GET", "/v1/images/task")).json.get("progress")
        return found and found["done_bytes"] and found

    leaving = asyncio.create_task(pull(operator, slow_source))
    shown = await eventually(progress)
    assert (shown["step"], shown["total_bytes"]) == ("downloading", sum(map(len, large_image().blobs)))
    assert shown["done_bytes"] < shown["total_bytes"]
    leaving.cancel()
    assert (await pull(operator, slow_source, wait=False)).expect(202)["state"] == "importing"
    assert (await pull(operator, slow_source, credentials=LOGIN)).refusal == (409, "import_in_progress")
    slow_route.release()
    assert (await once_ended(operator))["state"] == "ready"
    records = (await operator.request("GET", "/v1/audit")).json["items"]
    assert [record["type"] for record in records] == ["image_import_started", "image_imported"]


async def test_a_pull_that_breaks_off_says_so_to_one_who_polls_for_a_while(
    operator, slow_route, slow_source, clock
):
    (await pull(operator, slow_source, wait=False)).expect(202)
    await eventually(slow_route.is_holding.is_set)
    slow_route.break_off()
    image = await once_ended(operator)
    assert (image["state"], image["digest"], image["error"]["code"]) == ("failed", None, "pull_failed")
    assert "broke off" in image["error"]["message"]
    assert await names(operator) == ["default"]
    clock.leap(limits.FAILED_IMPORT_KEPT_S)
    await clock.advance(3)
    await assert_nothing_is_left(operator)


@pytest.mark.parametrize(
    ("ending", "refusal"),
    [
        ("deletion", (409, "import_cancelled")),
        ("silence", (502, "pull_failed")),
        ("time", (503, "import_timed_out")),
        ("shutdown", (503, "shutting_down")),
    ],
)
async def test_a_stalled_pull_is_ended(
    operator, slow_route, slow_source, clock, monkeypatch, ending, refusal
):
    pulling = asyncio.create_task(pull(operator, slow_source))
    await eventually(slow_route.is_holding.is_set)
    assert running_tools()
    if ending == "deletion":
        (await operator.request("DELETE", "/v1/images/task")).expect(204)
    elif ending == "silence":
        monkeypatch.setattr(limits, "PULL_IDLE_TIMEOUT_S", 0)
    elif ending == "time":
        monkeypatch.setattr(limits, "PULL_IDLE_TIMEOUT_S", 10**9)
        clock.leap(limits.IMPORT_TIMEOUT_S)
    else:
        # The test's clock would wait for the pull's thread before it let the server stop.
        monkeypatch.setattr(clock, "advance", lambda _: asyncio.sleep(0))
        await operator.server.restart()
    assert (await pulling).refusal == refusal
    assert running_tools() == []
    await assert_nothing_is_left(operator)


async def test_a_project_has_only_so_many_pulls_and_the_rest_wait(
    operator, slow_route, slow_source, monkeypatch
):
    monkeypatch.setattr(limits, "MAX_PROJECT_IMPORTS", 3)
    for name in "abc":
        (await pull(operator, slow_source, name, wait=False)).expect(202)
    assert (await pull(operator, slow_source, "d")).refusal == (429, "too_many_imports")
    assert (await operator.request("GET", "/v1/images/c")).json["progress"]["step"] == "waiting"
    async with new_tenant(operator) as tenant:
        (await upload(await tenant.client("admin"), USABLE)).expect(201)
    slow_route.release()
    images = [await once_ended(operator, name) for name in "abc"]
    assert len({(root_of(operator.server.data_dir, image) / "data").stat().st_ino for image in images}) == 1


async def test_a_pull_past_the_quota_downloads_no_layer(operator, registry, slow_route):
    registry.push("huge:1", ContainerImage([USABLE | {"data": noise(2 * limits.MIB)}]))
    bomb = registry.push("huge:2", ContainerImage([USABLE | {"data": bytes(2 * limits.MIB)}]))
    async with new_tenant(operator, total_image_mb=1) as tenant:
        admin = await tenant.client("admin")
        for source in (f"{slow_route.host}/huge:1", bomb):
            assert (await pull(admin, source)).refusal == (429, "quota_exceeded")
            await assert_nothing_is_left(admin)
    assert not slow_route.is_holding.is_set()


def test_the_command_pulls_with_a_login_and_deletes(private_registry, tmp_path):
    source = private_registry.push("team/command:1", marked("command"))

    def command(*arguments, **options):
        env = environment(assets_dir=tmp_path, image_registries=private_registry.host)
        return subprocess.run(
            [*COMMAND, "image", *arguments], env=env, capture_output=True, text=True, **options
        )

    pulled = command("pull", source, "--username", USERNAME, input=f"{PASSWORD}\n")
    assert "downloading 2 of 2 layers" in pulled.stderr
    assert (tmp_path / "images/names/command/root/mark").read_text() == "command"
    assert command("delete", "command").returncode == 0
    assert "There is no image 'command'" in command("delete", "command").stderr
