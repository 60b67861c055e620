"""The routes of `cellblock lab`, called as Lab's page calls them."""

import asyncio
import base64
import hashlib
import json
from urllib.parse import quote

import nbformat
import psutil
import pytest

from tests.support.client import SMALL, connect
from tests.support.jupyter import channels
from tests.support.lab import cellblock_lab, lab_client, text_file
from tests.support.server import TOKEN

NAME = "in-lab"


@pytest.fixture(scope="module")
def process(runsc_server, tmp_path_factory):
    with cellblock_lab(runsc_server, tmp_path_factory.mktemp("lab"), NAME) as started:
        runsc_server.call("DELETE", f"/v1/sessions/{NAME}")
        yield started
    log = (started.folder / ".log").read_text()
    assert "Traceback" not in log and "Unclosed" not in log and TOKEN not in log


@pytest.fixture
async def box(process, api):
    """A new session for each test, which Lab finds by its name."""
    return await api.create(name=NAME, limits=SMALL)


@pytest.fixture
async def lab(process, box):
    async with lab_client(process) as client:
        assert (await client.request("GET", "/cellblock/status")).expect(200)["name"] == NAME
        yield client


async def test_files_of_any_name_are_saved_renamed_and_deleted_in_the_workspace(lab, box):
    odd = ["春 é+#?&.txt", "100%25 %s.md", "-rf", "a\\b'\"<i>", "two\nlines", ".env", "trust", "x" * 255]
    for name in odd:
        assert (await lab.contents("PUT", name, text_file(name))).expect(201)["path"] == name
        assert await box.download(name) == name.encode()
        assert (await lab.contents("GET", name)).expect(200)["content"] == name
        assert (await lab.request("GET", f"/files/{quote(name)}")).body == name.encode()
    assert await lab.names() == sorted(odd)
    assert "100%25 %s.md" in (await lab.contents("PATCH", odd[1], {"path": "-rf"})).expect(409)["message"]
    (await lab.contents("PATCH", odd[0], {"path": "new"})).expect(200)
    for name in ["new", *odd[1:]]:
        (await lab.contents("DELETE", name)).expect(204)
    await box.command("sh", "-c", r"echo raw > $(printf 'a\377')")
    [not_text] = await lab.names()
    assert (await lab.contents("GET", not_text)).expect(200)["content"] == "raw\n"
    for path in ("..%2Flocal-file.txt", "a%2F..%2F..%2Fetc%2Fpasswd", "local-file.txt"):
        assert (await lab.request("GET", f"/api/contents/{path}")).expect(404)["reason"] == "file_not_found"
        assert (await lab.request("GET", f"/files/{path}")).status == 404
    assert "itself" in (await lab.request("DELETE", "/api/contents/a%2F..")).expect(400)["message"]


async def test_new_items_and_copies_get_free_names(lab, box):
    await box.upload("runs/checkpoints/epoch-1", b"weights")
    bodies = [{"type": "notebook"}, {"type": "directory"}, {"ext": ".py"}, {"copy_from": "Untitled.ipynb"}]
    bodies += [{"copy_from": "runs"}, {"copy_from": "runs-Copy1"}]
    made = [(await lab.contents("POST", "", body)).expect(201)["name"] for body in bodies]
    assert made[:4] == ["Untitled.ipynb", "Untitled Folder", "untitled.py", "Untitled-Copy1.ipynb"]
    assert made[4:] == ["runs-Copy1", "runs-Copy2"]
    nbformat.validate(json.loads(await box.download("Untitled-Copy1.ipynb")))
    assert await lab.names("runs-Copy2/checkpoints") == ["epoch-1"]
    assert "into itself" in (await lab.contents("POST", "runs", {"copy_from": "runs"})).expect(400)["message"]


async def test_a_folder_is_deleted_with_its_files_but_not_what_its_links_lead_to(lab, box):
    await box.command("sh", "-c", "mkdir -p a/b kept; touch a/b/c a/.d kept/e; ln -s ../kept a/link")
    (await lab.contents("DELETE", "a")).expect(204)
    assert (await lab.names(), await lab.names("kept")) == (["kept"], ["e"])


async def test_a_link_leads_out_of_the_workspace_to_another_file_system(lab, box):
    await box.command(
        "sh", "-c", "mkdir /tmp/data; echo 1 > /tmp/data/in.csv; ln -s /tmp/data data; echo 2 > b"
    )
    assert (await lab.contents("GET", "data", query="?content=0")).expect(200)["type"] == "directory"
    assert (await lab.request("GET", "/files/data/in.csv")).body == b"1\n"
    (await lab.contents("PUT", "data/a", text_file("3"))).expect(201)
    (await lab.contents("PATCH", "b", {"path": "data/b"})).expect(200)
    assert (await lab.names(), await lab.names("data")) == (["data"], ["a", "b", "in.csv"])
    (await lab.contents("DELETE", "data")).expect(204)
    assert await box.download("/tmp/data/b") == b"2\n"


async def test_a_checkpoint_follows_its_file_and_is_on_no_disk(lab, box, process):
    (await lab.contents("PUT", "d/a.txt", text_file("first"))).expect(201)
    assert (await lab.contents("GET", "d/a.txt/checkpoints")).expect(200) == []
    made = (await lab.contents("POST", "d/a.txt/checkpoints")).expect(201)
    (await lab.contents("PUT", "d/a.txt", text_file("second"))).expect(200)
    (await lab.contents("PATCH", "d", {"path": "e"})).expect(200)
    assert (await lab.contents("GET", "e/a.txt/checkpoints")).expect(200) == [made]
    (await lab.contents("POST", f"e/a.txt/checkpoints/{made['id']}")).expect(204)
    assert await box.download("e/a.txt") == b"first"
    assert await lab.names("e") == ["a.txt"] and not list(process.folder.rglob("*checkpoint*"))


async def test_a_large_file_is_streamed_but_not_opened(lab, box, process):
    await box.command("sh", "-c", "truncate -s 200M 'big one.bin'")
    before, size = psutil.Process(process.pid).memory_info().rss, 0
    async with lab.http.get(lab.url("/files/big%20one.bin?download=1")) as response:
        assert response.headers["Content-Disposition"].endswith("big%20one.bin")
        async for chunk in response.content.iter_any():
            size += len(chunk)
            assert psutil.Process(process.pid).memory_info().rss < before + 80 * 2**20
    assert size == 200 * 2**20
    assert (await lab.request("HEAD", "/files/big%20one.bin")).headers["Content-Length"] == str(size)
    assert "32 MB" in (await lab.contents("GET", "big one.bin")).expect(413)["message"]


async def test_an_upload_in_chunks_arrives_whole_or_leaves_nothing_on_a_full_disk(lab, box):
    async def send(path, chunk, data):
        content = base64.b64encode(data).decode()
        body = {"type": "file", "format": "base64", "content": content, "chunk": chunk}
        return await lab.contents("PUT", path, body)

    name, parts = "é" * 127, [b"a" * 2**20, b"b" * 2**20, b"end"]
    for chunk, part in zip((1, 2, -1), parts, strict=True):
        (await send(name, chunk, part)).expect(200, 201)
    digest = (await lab.contents("GET", name, query="?content=0&hash=1")).expect(200)["hash"]
    assert digest == hashlib.sha256(b"".join(parts)).hexdigest()

    await box.command("sh", "-c", "head -c 28M /dev/zero > filler")
    (await send("more", 1, parts[0])).expect(201)
    assert "No space left" in (await send("more", 2, parts[0] * 2)).expect(413)["message"]
    assert "disk_mb" in (await lab.contents("PUT", name, text_file("x" * 2**22))).expect(413)["message"]
    assert await lab.names() == ["filler", name]
    assert await box.download(name) == b"".join(parts)


async def test_no_file_or_export_can_run_in_labs_origin_or_start_a_local_program(lab, box):
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell("6 * 7", metadata={"trusted": True})]
    )
    notebook.metadata.language_info = {"name": "x", "file_extension": ".js", "nbconvert_exporter": "webpdf"}
    await box.upload("my work.ipynb", json.dumps(notebook).encode())
    await box.command("touch", "a.js", "a.mjs", "a.html", "a.svg")
    opened = (await lab.contents("GET", "my work.ipynb", query="?type=notebook")).expect(200)
    assert opened["content"]["cells"][0]["metadata"] == {"trusted": False}

    formats = (await lab.request("GET", "/api/nbconvert")).expect(200)
    assert formats.keys() == {"html", "markdown", "notebook", "python", "script", "slides"}
    exports = [f"/nbconvert/{name}/my%20work.ipynb" for name in ("html", "markdown", "script")]
    for path in ["/files/a.js", "/files/a.mjs", "/files/a.html", "/files/a.svg", *exports]:
        response = await lab.request("GET", path)
        assert response.status == 200 and "script" not in response.headers["Content-Type"]
        assert response.headers["Content-Security-Policy"].startswith("sandbox allow-scripts;")
        assert response.headers["X-Content-Type-Options"] == "nosniff"
    assert response.body.strip() == b"6 * 7"
    for name in ("pdf", "webpdf", "latex"):
        refused = await lab.request("GET", f"/nbconvert/{name}/my%20work.ipynb")
        assert refused.status == 403 and b"run nbconvert there" in refused.body


async def test_nothing_local_is_offered_and_no_route_is_open_to_strangers(lab, box, process):
    assert (await lab.request("GET", "/lsp/status")).status == 404
    assert (await lab.request("GET", "/api/terminals")).expect(200) == []
    for name in ("1", "%2E%2E", "..%2Fkernels"):
        assert (await lab.request("GET", f"/api/terminals/{name}")).status == 404
    for path in ("/lab/api/extensions", "/lab/api/build", "/lab/api/plugins"):
        assert "installs nothing" in (await lab.request("POST", path, {})).expect(403)["message"]
    specs = (await lab.request("GET", "/api/kernelspecs")).expect(200)["kernelspecs"]
    assert specs.keys() == {"python3", "bash", "shared"}
    logo = await lab.request("GET", specs["shared"]["resources"]["logo-64x64"])
    assert logo.body.startswith(b"\x89PNG")
    await box.upload("a", b"private")
    paths = ["/api/contents/a", "/files/a", "/nbconvert/html/a", "/api/kernels", "/api/sessions"]
    paths += ["/api/kernelspecs", f"/api/kernels/{box.id}/channels", "/cellblock/status"]
    paths += ["/api/terminals", "/api/terminals/1", "/terminals/websocket/1"]
    async with connect(process, TOKEN) as stranger:
        for path in paths:
            response = await stranger.request("GET", path, allow_redirects=False)
            assert response.status == 403 or response.headers["Location"].startswith("/login"), path


async def test_each_notebook_has_its_own_kernel_in_its_folder_unless_it_asks_for_the_shared_one(lab, box):
    async def open_notebook(path, name):
        body = {"path": path, "name": "", "type": "notebook", "kernel": {"name": name}}
        return (await lab.request("POST", "/api/sessions", body)).expect(201)

    async def value(notebook, code):
        async with channels(lab, notebook["kernel"]["id"], v1=notebook is own) as kernel:
            return (await kernel.run(code)).value

    async def kernel_ids():
        return [kernel["id"] for kernel in (await box.get("/kernels"))["items"]]

    await box.text("import os; os.mkdir('sub'); from_model = 7")
    own, again = await asyncio.gather(*(open_notebook("sub/a.ipynb", "python3") for _ in range(2)))
    shared = await open_notebook("b.ipynb", "shared")
    assert own["id"] == again["id"] and await kernel_ids() == [box.id, own["kernel"]["id"]]
    assert await value(own, "import os; os.getcwd(), 'from_model' in dir()") == "('/workspace/sub', False)"
    assert (shared["kernel"]["name"], await value(shared, "from_model")) == ("shared", "7")

    route = f"/api/sessions/{own['id']}"
    assert (await lab.request("PATCH", route, {"path": "c.ipynb"})).expect(200)["path"] == "c.ipynb"
    assert (
        "cobol" in (await lab.request("PATCH", route, {"kernel": {"name": "cobol"}})).expect(400)["message"]
    )
    changed = (await lab.request("PATCH", route, {"kernel": {"name": "bash"}})).expect(200)
    assert await kernel_ids() == [box.id, changed["kernel"]["id"]]
    for notebook in (own, shared):
        (await lab.request("DELETE", f"/api/sessions/{notebook['id']}")).expect(204)
    assert (await lab.request("GET", "/api/sessions")).json == []
    assert (await kernel_ids(), await box.text("from_model")) == ([box.id], "7")


async def test_polling_neither_keeps_the_session_awake_nor_wakes_it(lab, box):
    async def poll():
        for path in ("/api/kernels", "/api/sessions", "/api/kernelspecs", "/cellblock/status"):
            (await lab.request("GET", path)).expect(200)
        return await lab.names()

    await box.upload("a", b"1")
    used_at = (await box.get())["last_activity"]
    assert await poll() == ["a"] and (await box.get())["last_activity"] == used_at
    await box.post("/hibernate")
    assert await poll() == ["a"] and (await box.get())["state"] == "hibernated"

    await box.upload("b", b"2")
    await box.post("/hibernate")
    assert await poll() == ["a", "b"]
    await box.post("/hibernate")
    assert await poll() == ["a", "b"] and (await box.get())["state"] == "hibernated"
    assert (await lab.contents("GET", "b", query="?type=file")).expect(200)["content"] == "2"


@pytest.mark.thorough
async def test_polling_a_folder_that_cannot_be_listed_wakes_the_session_only_once(lab, box):
    await box.command("mkdir", "-m", "0", "locked")
    for _ in range(2):
        await box.post("/hibernate")
        assert (await lab.contents("GET", "locked")).expect(403)["reason"] == "permission_denied"
    assert (await box.get())["state"] == "hibernated"


async def test_a_session_that_has_ended_is_told_of_and_its_successor_takes_the_open_documents(api, lab, box):
    await box.request("DELETE")
    notebook = {"path": "a.ipynb", "kernel": {"name": "python3"}}
    for method, path, body in [
        ("GET", "/api/contents", None),
        ("GET", "/api/contents/a?content=0", None),
        ("PUT", "/api/contents/a", text_file("unsaved")),
        ("POST", "/api/sessions", notebook),
    ]:
        assert f"'{NAME}' was deleted" in (await lab.request(method, path, body)).expect(410)["message"]
    open_now = (await api.request("GET", "/v1/sessions")).json["items"]
    assert not {NAME, box.id} & {session["name"] for session in open_now}

    successor = await api.create(name=NAME, limits=SMALL)
    assert "a new one has its name" in (await lab.contents("PUT", "a", text_file("x"))).expect(409)["message"]
    (await lab.contents("PUT", "a", text_file("unsaved"))).expect(201)
    assert await successor.download("a") == b"unsaved"
