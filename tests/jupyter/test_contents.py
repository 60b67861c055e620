import base64
import hashlib
import json

import nbformat
import pytest

pytestmark = [pytest.mark.every_backend, pytest.mark.thorough(on="docker")]


@pytest.fixture
async def contents(api, shared):
    async def call(method, path, body=None):
        return await api.request(method, f"/s/shared/api/contents{path}", body)

    await shared.command("sh", "-c", "rm -rf desk; mkdir desk")
    return call


def encoded(data, **fields):
    return {"type": "file", "format": "base64", "content": base64.encodebytes(data).decode(), **fields}


async def test_files_are_the_workspaces(api, shared, contents):
    text = {"type": "file", "format": "text", "content": "春\r\n"}
    assert (await contents("PUT", "/desk/%C3%A9.txt", text)).expect(201)["path"] == "desk/é.txt"
    assert (await contents("PUT", "/desk/%C3%A9.txt", text)).status == 200
    assert await shared.download("desk/é.txt") == "春\r\n".encode()
    await shared.command(
        "sh", "-c", r"cd desk; printf '\377' > raw; touch .hidden; mkdir sub; ln -s sub link"
    )
    listing = (await contents("GET", "/desk/")).json["content"]
    assert {item["path"]: item["type"] for item in listing} == {
        "desk/link": "directory",
        "desk/raw": "file",
        "desk/sub": "directory",
        "desk/é.txt": "file",
    }
    assert (await contents("GET", "/desk/%C3%A9.txt")).json["content"] == "春\r\n"
    raw = (await contents("GET", "/desk/raw?hash=1")).json
    assert (raw["format"], raw["content"], raw["hash"]) == (
        "base64",
        "/w==",
        hashlib.sha256(b"\xff").hexdigest(),
    )
    assert (await contents("GET", "/desk/raw?content=0")).json["content"] is None
    assert (await contents("GET", "/desk/raw/checkpoints")).json == []
    assert (await api.request("GET", "/s/shared/files/desk/raw")).body == b"\xff"
    assert "desk" in [item["name"] for item in (await contents("GET", "")).json["content"]]
    assert (await api.request("GET", "/api/contents")).json["content"] == []


async def test_creating_copying_renaming_and_deleting(shared, contents):
    bodies = [{"type": "notebook"}, {"ext": ".ipynb"}, {"type": "directory"}, {"ext": "py"}]
    bodies.append({"copy_from": "/desk/Untitled.ipynb"})
    names = [(await contents("POST", "/desk", body)).expect(201)["name"] for body in bodies]
    assert names == [
        "Untitled.ipynb",
        "Untitled1.ipynb",
        "Untitled Folder",
        "untitled.py",
        "Untitled-Copy1.ipynb",
    ]
    nbformat.validate(json.loads(await shared.download("desk/Untitled-Copy1.ipynb")))
    assert (await contents("PATCH", "/desk/untitled.py", {"path": "desk/Untitled.ipynb"})).status == 409
    (await contents("PATCH", "/desk/untitled.py", {"path": "desk/Untitled Folder/a.py"})).expect(200)
    assert (await contents("DELETE", "/desk/Untitled%20Folder")).status == 409
    assert (await contents("DELETE", "/desk/Untitled%20Folder/a.py")).status == 204
    assert (await contents("DELETE", "/desk/Untitled%20Folder")).status == 204


async def test_a_notebook_comes_back_as_it_was_saved_even_from_windows(shared, contents):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("a = 'é'\nb = 2")])
    (await contents("PUT", "/desk/n.ipynb", {"type": "notebook", "content": notebook})).expect(201)
    saved = (await shared.download("desk/n.ipynb")).decode()
    assert saved == nbformat.writes(notebook) + "\n"
    await shared.upload("desk/n.ipynb", saved.replace("\n", "\r\n").encode("utf-8-sig"))
    assert (await contents("GET", "/desk/n.ipynb")).json["content"] == notebook


async def test_an_upload_in_chunks_replaces_the_file_only_at_its_end(shared, contents):
    await shared.upload("desk/big", b"old")
    for chunk in (1, 1, 2):
        (await contents("PUT", "/desk/big", encoded(bytes([chunk]) * 2**20, chunk=chunk))).expect(200)
    assert await shared.download("desk/big") == b"old"
    (await contents("PUT", "/desk/big", encoded(b"end", chunk=-1))).expect(200)
    assert await shared.download("desk/big") == b"\1" * 2**20 + b"\2" * 2**20 + b"end"
    assert [entry["name"] for entry in (await shared.get("/files?path=desk"))["items"]] == ["big"]


async def test_bad_requests_name_their_cause(shared, contents):
    await shared.command(
        "sh", "-c", r"cd desk; printf '\377' > x.ipynb; truncate -s 33M big; ln -s /proc/1/environ e"
    )
    for method, path, body, status, words in [
        ("GET", "/desk/none", None, 404, "none"),
        ("GET", "/..%2Fetc%2Fpasswd", None, 404, "outside"),
        ("GET", "/desk/e", None, 403, "desk/e"),
        ("GET", "/desk/x.ipynb", None, 400, "Unreadable notebook"),
        ("GET", "/desk/x.ipynb?type=file&format=text", None, 400, "UTF-8"),
        ("GET", "/desk?type=file", None, 400, "not a file"),
        ("GET", "/desk/big", None, 413, "32 MB"),
        ("PUT", "/desk/x.ipynb", {"type": "notebook", "content": []}, 400, "no notebook"),
        ("PUT", "/desk/x.ipynb", {"type": "file", "format": "base64", "content": "%"}, 400, "base64"),
        ("PUT", "/desk/x.ipynb", {"type": "file"}, 400, "content"),
        ("POST", "/desk/big/checkpoints", None, 403, "checkpoints"),
        ("POST", "/desk/big", None, 400, "is a file"),
    ]:
        assert words in (await contents(method, path, body)).expect(status)["message"]
    assert await shared.download("desk/x.ipynb") == b"\xff"


async def test_a_listing_can_show_hidden_files_and_leave_the_session_unused(shared, contents):
    await shared.command("sh", "-c", "cd desk; touch .hidden a; mkdir sub; ln -s sub link")
    used_at = (await shared.get())["last_activity"]
    listing = (await contents("GET", "/desk?wake=0&hidden=1")).expect(200)["content"]
    kinds = {item["name"]: item["type"] for item in listing}
    assert kinds == {".hidden": "file", "a": "file", "link": "directory", "sub": "directory"}
    assert (await contents("GET", "/desk/a?wake=0")).expect(400)["reason"] == "not_a_directory"
    assert (await shared.get())["last_activity"] == used_at
