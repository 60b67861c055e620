"""A session's folders: downloaded as zips, and deleted with all that is in them."""

import asyncio
import io
import zipfile
from urllib.parse import quote

import aiohttp
import pytest

from interpreter import AsyncClient
from interpreter.errors import NoConnection, NotFound
from tests.fakes.supervisor import FakeSupervisor
from tests.support import archives
from tests.support.client import eventually
from tests.support.server import TOKEN


async def archive(box, path):
    return await box.request("GET", f"/archive?path={quote(path, safe='')}")


async def delete(box, path):
    return await box.request("DELETE", f"/files/{quote(path, safe='')}?recursive=true")


async def shell(box, script):
    result = await box.command("sh", "-ec", script)
    assert result["exit_code"] == 0, result["stderr"]
    return result["stdout"].split()


@pytest.mark.quick
@pytest.mark.every_backend
async def test_a_folder_is_downloaded_and_deleted_and_no_link_is_followed(box):
    await shell(
        box,
        """mkdir -p out/春/empty out/shut kept; echo kept >kept/f; cd out
        printf 'a,b' >春/é.csv; chmod 750 春/é.csv; touch -d @0 春/é.csv; head -c 700000 /dev/urandom >noise
        ln -s 春/é.csv inside; ln -s ../kept outside; ln -s /dev/zero zero; mkfifo fifo
        echo x >'..\\x'; touch locked; chmod 0 locked shut""",
    )
    reply = await archive(box, "out")
    assert reply.headers["Content-Type"] == "application/zip"
    assert reply.headers["Content-Disposition"] == "attachment; filename*=UTF-8''out.zip"
    found = archives.contents(reply.body)
    assert [*found] == ["..%5Cx", "noise", "春/", "春/empty/", "春/é.csv", "inside", archives.REPORT]
    assert (found["春/é.csv"], found["noise"]) == (b"a,b", await box.download("out/noise"))
    assert zipfile.ZipFile(io.BytesIO(reply.body)).getinfo("春/é.csv").external_attr >> 16 == 0o100750
    reported = [line.partition(":")[0] for line in archives.report(reply.body)]
    assert reported == [r"'..\\x'", "'fifo'", "'locked'", "'outside'", "'shut'", "'zero'"]

    assert (await delete(box, "out/outside/")).status == 204
    await shell(box, "ln -s ../kept out/outside")
    assert (await delete(box, "out")).status == 204
    everything = await box.request("GET", "/archive")
    assert everything.headers["Content-Disposition"].endswith("workspace.zip")
    assert archives.contents(everything.body) == {"kept/": b"", "kept/f": b"kept\n"}


async def test_what_cannot_be_sent_or_deleted_is_refused_with_nothing_lost(box):
    await shell(
        box, "mkdir -p a/b /tmp/t; touch a/b/f /tmp/t/f; ln -s /proc/self own; truncate -s 65G /tmp/t/f"
    )
    for path, refusal in {
        "missing": (404, "file_not_found"),
        "a/b/f": (400, "not_a_directory"),
        "x\0": (400, "invalid_path"),
        "own": (403, "permission_denied"),
        "/root": (403, "permission_denied"),
        "/tmp": (413, "archive_too_large"),
    }.items():
        assert (await archive(box, path)).refusal == refusal, path
    assert (await box.request("POST", "/links", {"path": "/tmp", "archive": True})).status == 413
    for path in (".", "/workspace", "/workspace/", "a/..", "/mnt/data/.", "../workspace"):
        assert "The workspace itself cannot be deleted" in (await delete(box, path)).message, path
    for path in ("/", "/tmp", "a/b/..", "/proc"):
        assert (await delete(box, path)).refusal == (400, "invalid_path"), path
    assert (await delete(box, "/usr/share")).refusal == (403, "permission_denied")
    assert (await delete(box, "missing")).refusal == (404, "file_not_found")
    assert "recursive=true" in (await box.file("DELETE", "a")).message
    assert await shell(box, "ls a/b/f /tmp/t/f") == ["/tmp/t/f", "a/b/f"]
    assert "'shm': left out, as another file system is mounted there" in archives.report(
        (await archive(box, "/dev")).body
    )


async def test_both_are_audited_and_work_on_a_hibernated_session(tenant):
    box = await tenant.box()
    await shell(box, "mkdir -p a/b; printf 123 >a/b/f")
    await box.post("/hibernate")
    link = await box.post("/links", path="a", archive=True)
    async with aiohttp.ClientSession() as anonymous, anonymous.get(link["url"]) as response:
        assert (link["size"], archives.contents(await response.read())) == (3, {"b/": b"", "b/f": b"123"})
    await box.post("/hibernate")
    assert (await delete(box, "a")).status == 204
    await box.post("/hibernate")
    assert (await archive(box, "a")).status == 404

    await shell(box, "mkdir -p c/fixed; touch c/fixed/f; chmod 555 c/fixed")
    assert "Permission denied, at 'fixed/f' in it" in (await delete(box, "c")).message
    records = await tenant.audit("file_downloaded", "file_deleted")
    facts = ("path", "entries", "size", "archive", "by_link", "recursive")
    assert [{name: record[name] for name in facts if name in record} for record in records] == [
        {"path": "a/", "entries": 2, "size": 3, "archive": True, "by_link": True},
        {"path": "a", "entries": 3, "recursive": True},
    ]


async def test_many_files_and_a_deep_tree(box):
    await box.text(
        "import os\nos.mkdir('many')\nfor n in range(2500): open(f'many/{n}', 'w').write(str(n))\n"
        "for _ in range(1100): os.mkdir('deep'); os.chdir('deep')\nos.chdir('/workspace')"
    )
    assert archives.contents((await archive(box, "many")).body) == {f"{n}": b"%d" % n for n in range(2500)}
    assert "100 levels" in (await archive(box, "deep")).message
    assert [(await delete(box, path)).status for path in ("many", "deep")] == [204, 204]
    assert await box.text("os.listdir()") == "[]"


def test_the_sdk_saves_a_zip_warns_of_what_it_lacks_and_deletes(session, tmp_path):
    session.files.write("/tmp/a b&c/d", "1")
    saved = session.files.download_folder("/tmp/a b&c/", tmp_path)
    assert (saved.name, archives.contents(saved.read_bytes())) == ("a b&c.zip", {"d": b"1"})
    session.command(["mkfifo", "/tmp/a b&c/fifo"])
    with pytest.warns(UserWarning, match=archives.REPORT):
        session.files.download_folder("/tmp/a b&c", saved)
    session.files.delete("/tmp/a b&c", recursive=True)
    with pytest.raises(NotFound):
        session.files.download_folder("/tmp/a b&c", saved)
    assert (list(tmp_path.iterdir()), len(archives.report(saved.read_bytes()))) == ([saved], 1)


@pytest.mark.in_memory
async def test_an_old_supervisor_deletes_what_it_can_and_the_rest_is_refused_with_the_reason(
    box, monkeypatch
):
    for call in ("call_read_folder", "call_delete_tree"):
        monkeypatch.delattr(FakeSupervisor, call, raising=False)
    await box.upload("a/b", b"")
    for reply in (await archive(box, "a"), await delete(box, "a")):
        assert reply.refusal == (409, "session_too_old")
        assert "earlier release" in reply.message
    assert [(await delete(box, path)).status for path in ("a/b", "a")] == [204, 204]


def answer_with(monkeypatch, call, *replies):
    async def handler(self, _, __, channel):
        for reply in replies:
            channel.send_record(reply)

    monkeypatch.setattr(FakeSupervisor, f"call_{call}", handler, raising=False)


def files_named(*names, is_last=False):
    fields = {"type": "file", "depth": 0, "mode": 0, "modified_s": 0, "size": 0}
    return {"result": {"items": [{**fields, "name": name.hex()} for name in names], "is_last": is_last}}


@pytest.mark.in_memory
@pytest.mark.parametrize(
    "ending",
    [
        files_named(b"../x", is_last=True),
        {"result": {"items": 1}},
        {"error": {"code": "EIO", "message": "no"}},
    ],
    ids=["a name that leads out", "nonsense", "an error"],
)
async def test_an_archive_that_fails_midway_breaks_off(server, box, monkeypatch, tmp_path, ending):
    totals = {"result": {"totals": {"entries": 2, "size": 0}}}
    answer_with(monkeypatch, "read_folder", totals, files_named(b"a", b"b"), ending)
    with pytest.raises(aiohttp.ClientPayloadError):
        await archive(box, "")
    async with AsyncClient(server.url, TOKEN, retry_s=0) as client:
        with pytest.raises(NoConnection):
            await (await client.get_session(box.id)).files.download_folder("", tmp_path / "out.zip")
    assert not (tmp_path / "out.zip").exists()


@pytest.mark.in_memory
async def test_a_deletion_that_stops_midway_is_audited(tenant, monkeypatch):
    box, progress = await tenant.box(), {"result": {"deleted": 7, "is_last": False}}
    answer_with(monkeypatch, "delete_tree", progress, {"error": {"code": "EACCES", "message": "Denied"}})
    assert "Denied. Entries already deleted: 7." in (await delete(box, "a")).message
    [record] = await tenant.audit("file_deleted")
    assert (record["entries"], record["incomplete"]) == (7, True)

    has_begun = asyncio.Event()

    async def never_end(*_):
        has_begun.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(FakeSupervisor, "call_delete_tree", never_end)
    request = asyncio.create_task(delete(box, "a"))
    await has_begun.wait()
    request.cancel()
    await asyncio.wait([request])

    async def is_recorded():
        return [record for record in await tenant.audit("file_deleted") if record.get("unconfirmed")]

    assert (await eventually(is_recorded))[0]["recursive"]


@pytest.mark.thorough
async def test_a_large_archive_is_streamed_and_holds_up_no_cell(server, api, shared):
    await shell(shared, "mkdir /tmp/large; head -c 200000000 /dev/urandom >/tmp/large/f")
    await archive(shared, "/etc/default")
    server.reset_peak()
    before, received = server.resident_mb(), 0
    async with api.http.get(api.url(f"{shared.path}/archive?path=/tmp/large")) as response:
        assert await shared.text("'not held up by a stalled download'")
        async for chunk in response.content.iter_any():
            received += len(chunk)
    assert received > 200 * 10**6
    assert server.peak_mb() - before < 20
    assert (await delete(shared, "/tmp/large")).status == 204
