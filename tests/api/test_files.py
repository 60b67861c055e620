import asyncio
import hashlib
import os

import pytest

from tests.support.client import eventually
from tests.support.server import TOKEN


@pytest.mark.quick
async def test_names_and_bytes_are_exact(box):
    files = {
        name: os.urandom(99)
        for name in ("春 é.csv", "秋 é.csv", "秋 e\u0301.csv", "a+b%20&?#.txt", 'q"\r\nX: 1', "empty")
    }
    files["empty"] = b""
    for name, data in files.items():
        assert (await box.upload(name, data))["size"] == len(data)
    assert {entry["name"] for entry in (await box.get("/files"))["items"]} == files.keys()
    assert {name: await box.download(name) for name in files} == files
    assert await box.text("len(open('春 é.csv', 'rb').read())") == "99"


async def test_an_upload_is_visible_at_once_and_belongs_to_the_user(shared):
    await shared.text("import os; os.listdir()")
    await shared.upload("late.csv", b"a,b")
    assert await shared.text("'late.csv' in os.listdir(), open('late.csv', 'r+').read()") == "(True, 'a,b')"


async def test_folders_paths_and_deletion(box):
    assert (await box.request("PUT", "/files/a/b/c.sh", data=b"echo 1")).expect(200)["path"] == "a/b/c.sh"
    await box.command("chmod", "755", "a/b/c.sh")
    await box.upload("/mnt/data/a/b/c.sh", b"#!/bin/sh\necho 2")
    assert (await box.command("a/b/c.sh"))["stdout"] == "2\n"
    [entry] = (await box.get("/files?path=a"))["items"]
    assert (entry["path"], entry["type"]) == ("a/b", "directory")

    assert (
        (await box.file("GET", "a")).refusal
        == (await box.file("PUT", "a", data=b"")).refusal
        == (400, "is_a_directory")
    )
    assert (await box.file("PUT", "a/b/c.sh/d", data=b"")).refusal == (400, "not_a_directory")
    assert (await box.file("DELETE", "a")).refusal == (409, "directory_not_empty")
    assert (
        (await box.file("GET", "x\0y")).refusal
        == (await box.file("GET", "x" * 300)).refusal
        == (400, "invalid_path")
    )
    assert (await box.file("DELETE", "a/b/c.sh")).status == 204
    assert (await box.file("GET", "a/b/c.sh")).refusal == (404, "file_not_found")


async def test_listings_are_paged_and_survive_odd_names_and_times(box):
    result = await box.run(
        "import os\nfor name in b'a', b'b\\xff', b'c': open(name, 'w').close()\nos.utime('a', (0, -9e9))"
    )
    assert len(result["files"]) == 3
    first = await box.get("/files?limit=2")
    second = await box.get(f"/files?limit=2&after={first['next']}")
    assert ([entry["name"] for entry in first["items"] + second["items"]], second["next"]) == (
        ["a", r"b\udcff", "c"],
        None,
    )


async def test_changes_are_reported_for_cells_and_commands(box):
    for name in ("same", "edited", "gone", "deep/moved"):
        await box.upload(name, b"old")
    result = await box.run(
        "import os\nopen('edited', 'w').write('new'); os.remove('gone'); os.rename('deep/moved', 'deep/er')"
    )
    changes = {file["path"]: file["change"] for file in result["files"]}
    assert changes == {"edited": "modified", "gone": "deleted", "deep/moved": "deleted", "deep/er": "created"}
    assert "modified edited (3 bytes); created deep/er (3 bytes); deleted gone" in result["text"]
    assert (await box.run("open('same').read()"))["files"] == []
    assert (await box.command("sh", "-c", "echo >> deep/er"))["files"] == [
        {"path": "deep/er", "size": 4, "change": "modified"}
    ]

    many = await box.run("for n in range(1100): open(f'deep/{n}', 'w').close()")
    assert len(many["files"]) == 1000
    assert "too many" in many["text"]


@pytest.mark.quick
async def test_no_path_reaches_what_the_code_could_not_read(server, box):
    links = {
        "environ": "/proc/self/environ",
        "link": "/proc/self/fd/3",
        "fds": "/proc/self/fd",
        "host": str(server.log_path),
        "zero": "/dev/zero",
        "loop": "loop",
        "etc": "/etc",
    }
    await box.text(
        f"import os\nfor name, target in {links}.items(): os.symlink(target, name)\n"
        "os.mkfifo('fifo'); os.close(os.open('locked', os.O_CREAT, 0))"
    )
    for path in [
        *links,
        "fifo",
        "locked",
        "/etc/shadow",
        "/proc/1/mem",
        "/proc/self/maps",
        f"../../..{server.log_path}",
    ]:
        assert 400 <= (await box.file("GET", path)).status < 500, path
    for descriptor in range(12):
        for method in ("GET", "PUT"):
            assert 400 <= (await box.file(method, f"/proc/self/fd/{descriptor}", data=b"x")).status < 500
    for folder in ("fds", "/root", "/proc/1"):
        assert (await box.request("GET", f"/files?path={folder}")).refusal == (403, "permission_denied")
    for path in ("etc/passwd", "/opt/cellblock/launch.py", "/dev/new", "locked"):
        assert (await box.file("PUT", path, data=b"x")).refusal == (403, "permission_denied"), path
    assert (await box.download("etc/passwd")).decode() == await box.text("print(open('/etc/passwd').read())")


async def test_an_upload_that_fails_midway_leaves_the_old_file_whole(server, box):
    await box.upload("file", b"old")

    async def entries():
        return (await box.command("ls", "-A"))["stdout"].split()

    async def has_entries(count):
        return len(await entries()) == count

    _, writer = await asyncio.open_connection("127.0.0.1", server.port)
    line = f"PUT {box.path}/files/file?token={TOKEN} HTTP/1.1"
    writer.write(f"{line}\r\nHost: x\r\nContent-Length: 999999\r\n\r\nnew".encode())
    await eventually(lambda: has_entries(2))
    assert await box.download("file") == b"old"
    writer.close()
    await eventually(lambda: has_entries(1))

    async def too_much():
        for _ in range(40):
            yield bytes(1 << 20)

    assert (await box.file("PUT", "file", data=too_much())).refusal == (413, "disk_full")
    assert (await entries(), await box.download("file")) == (["file"], b"old")


@pytest.mark.parametrize("name", ["page.html", "image.svg"])
async def test_a_browser_is_told_never_to_run_a_download(shared, name):
    await shared.upload(name, b"<script>alert(1)</script>")
    headers = (await shared.file("GET", name)).headers
    assert headers["Content-Type"] == "application/octet-stream"
    assert headers["Content-Disposition"] == f"attachment; filename*=UTF-8''{name}"
    assert headers["X-Content-Type-Options"] == "nosniff"
    assert "sandbox" in headers["Content-Security-Policy"]


@pytest.mark.thorough
async def test_200_mb_are_streamed_both_ways(server, api, shared):
    block, sent, received = os.urandom(10**6), hashlib.sha256(), hashlib.sha256()

    async def chunks():
        for number in range(200):
            sent.update(chunk := bytes([number]) + block[1:])
            yield chunk

    server.reset_peak()
    before = server.resident_mb()
    assert (await shared.upload("big", chunks()))["size"] == 200 * 10**6
    async with api.http.get(api.url(f"{shared.path}/files/big")) as response:
        assert await shared.text("'not held up by a stalled download'")
        async for chunk in response.content.iter_any():
            received.update(chunk)
    assert received.digest() == sent.digest()
    assert server.peak_mb() - before < 20
    await shared.file("DELETE", "big")
