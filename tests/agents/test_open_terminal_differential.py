"""The same requests, to the real Open Terminal server and to Cellblock, get the same statuses and bodies.

`comparable` has what differs in every reply, and `DIFFERENCES` the rest. Mend a new difference, or list it
there and in docs/open-webui.md. The real server has no sandbox, so every command here must be harmless.
"""

import io
import json
import zipfile

import pytest

from tests.support.client import eventually
from tests.support.open_terminal import Chat, close_code, read_until, real_server, shown

pytestmark = pytest.mark.any_runsc
PICTURE = b"\x89PNG\r\n\x1a\n\x00\xff"
SKILL = "---\nname: tidy up\ndescription: >\n  Cleans\n  a table.\n---\n\n# Steps\nDrop blanks.\n"
NOTEBOOK = {
    "nbformat": 4,
    "nbformat_minor": 5,
    "metadata": {},
    "cells": [
        {"id": "a", "cell_type": "markdown", "metadata": {}, "source": "# Sums"},
        {"id": "b", "cell_type": "code", "metadata": {}, "source": ["x = 6\n", "print(x)"], "outputs": []}
        | {"execution_count": None},
    ],
}
FILES = {
    "notes.txt": "one\ntwo\nThree 😀 two\nfour",
    "empty.txt": "",
    "src/app.py": "import os\n\ndef two():\n    return 2  # a.b\n",
    "src/deep/two.md": "# Title\n",
    "src/.hidden/two.txt": "two\n",
    "naïve name.txt": "é\n",
    "page/index.html": "<script src='app.js'></script>",
    "old.txt": "".join(f"line {number}\n" for number in range(12)),
    "new.txt": "line  0\nline 1, changed\n" + "".join(f"line {number}\n" for number in range(2, 11)),
    ".agents/skills/tidy/SKILL.md": SKILL,
    ".agents/skills/tidy/scripts/run.py": "",
    ".claude/skills/plain/SKILL.md": "---\ndescription: 'Says hello'\n---\nHello.",
    ".claude/skills/undescribed/SKILL.md": "Nothing.",
}
MAKE_DOCUMENTS = """python3 -c '
import docx, openpyxl, pptx
from reportlab.pdfgen.canvas import Canvas
word = docx.Document()
word.add_paragraph("Before")
row = word.add_table(1, 2).rows[0]
row.cells[0].text, row.cells[1].text = "a", "b"
word.add_paragraph("After")
word.save("a.docx")
book = openpyxl.Workbook()
book.active.append(["n", None, 2])
book.active.append([1.5, "x", 3])
book.save("a.xlsx")
deck = pptx.Presentation()
deck.slides.add_slide(deck.slide_layouts[5]).shapes.title.text = "Hi"
deck.save("a.pptx")
pdf = Canvas("a.pdf")
for text in ("First", "Second"):
    pdf.drawString(9, 9, text)
    pdf.showPage()
pdf.save()'"""


def read(name, content, lines):
    return 200, "application/json", {"path": f"HOME/{name}", "content": content, "total_lines": lines}


def found(query, path, *matches):
    return 200, "application/json", {"query": query, "path": path, "matches": [*matches], "truncated": False}


# What Cellblock answers instead, and why.
DIFFERENCES = {
    "config with no token": (401, "Open WebUI checks a connection here, and should notice a wrong token"),
    "tools with no token": (401, "As for our own OpenAPI document. Open WebUI sends the token"),
    "no user": (400, "There is no shared sandbox to fall back on"),
    "CRLF is kept": ((200, 9, b"x\r\ny\r\nc\r\n"), "An edit leaves the other lines as they were"),
    "an empty target": ((422, None, b""), "It would match between all characters"),
    "replace in a binary file": (415, "The real server fails with a 500"),
    "a form feed": (read("in/feed", "a\fb\n", 1), "Lines are counted as an editor counts them"),
    "a path from ~": (read("notes.txt", FILES["notes.txt"], 4), "Models write such paths"),
    "grep for null": (found("null", "HOME"), "Only an optional argument can be left out in that way"),
    "exactly max_results": (
        found("one", "HOME/notes.txt", {"file": "HOME/notes.txt", "line": 1, "content": "one"}),
        "`truncated` is true only if something was left out",
    ),
    "a missing cwd": (200, "The real server fails with a 500. Our command fails, and says why"),
    "a cell's error": ("ZeroDivisionError", "The output is the cell's own exception, with no wrapper"),
}


def comparable(value):
    """Leave out of a JSON body what differs on purpose in every reply, or by chance."""
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if not isinstance(value, dict):
        return value
    if message := value.get("detail") or value.get("error"):
        # Our errors are in our own words. They are always one string in `detail`, which Open WebUI can show.
        return {"has a message": bool(message)}
    # Times and ids are chance. Offsets are cursors, and there is no log file in the sandbox.
    varying = {"modified", "created_at", "pid", "next_offset" * ("output" in value), "log_path"}
    varying |= {"id"} if value.get("source") != "terminal" else set()
    # A folder's size is its file system's. A process's name is its interpreter's.
    varying |= {"size"} if value.get("type") == "directory" else {"process"}
    value = {key: "..." if key in varying else comparable(item) for key, item in value.items()}
    if isinstance(value.get("output"), list):
        # Where output is cut into pieces is chance. Only ours has `notes`, such as why a command ended.
        value |= {"output": shown(value), "notes": None}
    return value


class Recorder(Chat):
    """A chat that keeps each reply in a form that can be compared."""

    def __init__(self, api, home, **options):
        super().__init__(api, **options)
        self.home, self.replies = home, {}

    def keep(self, label, value):
        assert label not in self.replies
        self.replies[label] = value

    def keep_reply(self, label, response):
        kind, body = response.headers.get("Content-Type", ""), response.body
        if kind == "application/json":
            body = comparable(json.loads(body.decode().replace(self.home, "HOME")))
        elif kind == "application/zip":
            with zipfile.ZipFile(io.BytesIO(body)) as archive:
                # Ours also has an entry for each folder, so that an empty one is kept.
                files = {name: archive.read(name) for name in archive.namelist() if not name.endswith("/")}
            body = response.headers["Content-Disposition"], files
        self.keep(label, (response.status, kind, body))

    async def ask(self, label, method, route, body=None, /, **query):
        self.keep_reply(label, response := await self.request(method, route, body, **query))
        return response.json if response.headers.get("Content-Type") == "application/json" else None

    async def ask_each(self, route, *queries):
        for query in queries:
            await self.ask(f"{route} {query}".replace(self.home, "HOME"), "GET", route, **query)

    async def post_each(self, route, *bodies):
        for body in bodies:
            await self.ask(f"POST {route} {body}".replace(self.home, "HOME"), "POST", route, body)


async def discovery(chat):
    await chat.ask_each("/health", {})
    await chat.ask_each("/api/config", {})
    await chat.ask_each("/api/v1/policies", {})
    chat.keep("a system prompt", list(await chat.get("/system")))
    for label, route in (("config", "/api/config"), ("tools", "/openapi.json"), ("files", "/files/list")):
        response = await chat.request("GET", route, headers={"Authorization": ""})
        chat.keep(f"{label} with no token", response.status)
    await chat.ask("a wrong token", "GET", "/execute", headers={"Authorization": "Bearer wrong"})
    chat.keep("no user", (await Chat(chat.api, None, base=chat.base).request("GET", "/execute")).status)
    document = await chat.get("/openapi.json")
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            chat.keep(f"the tool {operation['operationId']}", (method, path, arguments(operation, document)))


def arguments(operation, document):
    """Give the place, the type and the need of each argument of a tool."""

    def shape(schema):
        if "$ref" in schema:
            return shape(document["components"]["schemas"][schema["$ref"].rpartition("/")[2]])
        if "anyOf" in schema:
            return shape(schema["anyOf"][0])
        if "properties" in schema:
            return {
                name: (shape(each), name in schema["required"]) for name, each in schema["properties"].items()
            }
        return [shape(schema["items"])] if "items" in schema else schema["type"]

    listed = {
        p["name"]: (p["in"], shape(p["schema"]), p["required"]) for p in operation.get("parameters", ())
    }
    body = operation.get("requestBody")
    return listed, body and shape(body["content"]["application/json"]["schema"])


async def an_empty_workspace(chat):
    for route in ("/files/cwd", "/files/list", "/execute", "/ports", "/skills", "/api/terminals"):
        await chat.ask(f"at first, {route}", "GET", route)
    await chat.ask("at first, AGENTS.md", "GET", "/files/read", path=f"{chat.home}/AGENTS.md")
    await chat.ask("at first, a skill", "GET", "/skills/read", name="tidy up")
    await chat.ask("at first, home", "POST", "/files/cwd", {"path": chat.home})


async def writing_and_reading(chat):
    await chat.post_each("/files/write", *({"path": path, "content": text} for path, text in FILES.items()))
    await chat.post_each(
        "/files/write", {"path": "src", "content": ""}, {"path": "x"}, {"content": 1, "path": "x"}
    )
    for name, content in (
        ("a.png", PICTURE),
        ("a.bin", PICTURE),
        ("../up.txt", b"up"),
        ("ü.csv", b"a\r\nb\r\n"),
    ):
        chat.keep_reply(f"upload {name}", await chat.upload(f"{chat.home}/in/box", name, content))
    await chat.ask("an upload with no file", "POST", "/files/upload", data={"a": "b"}, directory=".")
    await chat.ask(
        "malformed JSON", "POST", "/files/write", data=b"{", headers={"Content-Type": "application/json"}
    )
    await chat.run("ln -s notes.txt link && ln -s nowhere broken && ln -s src/deep shortcut")
    folders = (".", "src/", "in/box", "src/../page", "shortcut", "missing", "notes.txt", "null")
    await chat.ask_each("/files/list", *({"directory": folder} for folder in folders))
    paths = (
        *list(FILES)[:6],
        "in/box/a.png",
        "in/box/a.bin",
        "in/box/ü.csv",
        "link",
        "broken",
        "src",
        "notes.txt/x",
    )
    for route in ("/files/read", "/files/display"):
        await chat.ask_each(route, {}, *({"path": path} for path in paths))
    ranges = ((2, 3), (3, "null"), ("null", 1), (4, 9), (5, 6), (3, 2), (0, 1), ("x", 1))
    await chat.ask_each(
        "/files/read", *({"path": "notes.txt", "start_line": a, "end_line": b} for a, b in ranges)
    )
    viewed = ("notes.txt", "empty.txt", "in/box/a.png", "in/box/a.bin", "page/index.html", "src", "missing")
    await chat.ask_each(
        "/files/view", *({"path": path} for path in viewed), {"path": "notes.txt", "preview": "true"}
    )
    await chat.ask("a page by its path", "GET", f"/files/serve{chat.home}/page/index.html")
    await chat.ask("a path from ~", "GET", "/files/read", path="~/notes.txt")
    await chat.post("/files/write", path="in/feed", content="a\fb\n")
    await chat.ask("a form feed", "GET", "/files/read", path="in/feed")
    selections = (["src"], ["notes.txt"], ["notes.txt", "src/deep", "in/box/a.png"], [], ["src", "missing"])
    await chat.post_each("/files/archive", *({"paths": paths} for paths in selections))


async def editing(chat):
    async def edit(label, text, *changes):
        await chat.post("/files/write", path="in/edited", content=text)
        reply = await chat.request("POST", "/files/replace", {"path": "in/edited", "replacements": changes})
        content = (await chat.request("GET", "/files/view", path="in/edited")).body
        chat.keep(label, (reply.status, reply.json.get("size"), content))

    def change(target, replacement="é", **more):
        return {"target": target, "replacement": replacement, **more}

    text = "a b\na c\na d\n"
    await edit("one match", text, change("b\na"))
    await edit("no match", text, change("z"))
    await edit("many matches", text, change("a"))
    await edit("all matches", text, change("a", allow_multiple=True))
    await edit("one line", text, change("a", start_line=2, end_line=2))
    await edit("from a line", text, change("a", start_line=2, allow_multiple=True))
    await edit("up to a line", text, change("a", end_line=1, start_line=None))
    await edit("past the end", text, change("a", start_line=9))
    await edit("in order", text, change("b", "x"), change("x", ""))
    await edit("the second fails", text, change("b"), change("z"))
    await edit("no changes", text)
    await edit("CRLF is kept", "a\r\nb\r\nc\r\n", change("a\nb", "x\ny"))
    await edit("an empty target", "", change(""))
    await chat.post_each(
        "/files/replace", *({"path": path, "replacements": []} for path in ("missing", "src"))
    )
    binary = await chat.request("POST", "/files/replace", {"path": "in/box/a.bin", "replacements": []})
    chat.keep("replace in a binary file", binary.status)


async def searching(chat):
    await chat.ask_each(
        "/files/grep",
        {"query": "tw+o", "path": "notes.txt"},
        {"query": "two", "path": "src", "include": ["*.py", "*.md"]},
        {"query": "three", "case_insensitive": "True", "include": "notes.*"},
        {"query": "a.b", "regex": "False", "path": "src"},
        {"query": "two", "match_per_line": "false", "path": "notes.txt"},
        {"query": "line", "path": "old.txt", "max_results": 2},
        {"query": "PNG", "path": "in"},
        {"query": "("},
        {"query": "a", "path": "missing"},
        {"query": "a", "max_results": 501},
    )
    await chat.ask("grep for null", "GET", "/files/grep", query="null")
    await chat.ask("exactly max_results", "GET", "/files/grep", query="one", path="notes.txt", max_results=1)
    await chat.ask_each(
        "/files/glob",
        {"pattern": "*.txt", "exclude": ["old*", "in/*", "src/*"]},
        {"pattern": "*", "path": "src", "type": "directory"},
        {"pattern": "src/*.md"},
        {"pattern": "*", "max_results": 2},
        {"pattern": "*", "path": "notes.txt"},
        {"pattern": "*", "type": "socket"},
    )
    await chat.ask_each(
        "/files/search",
        {"query": " TWO ", "show_hidden": "true"},
        {"query": "e", "type": "directory"},
        {"limit": 3},
        {"path": "missing"},
    )
    await chat.ask_each(
        "/files/matches", {"query": "two"}, {"query": "src", "offset": 1, "limit": 2}, {"query": " "}
    )
    await chat.run("cd src && git init -q . && echo deep > .gitignore")
    await chat.ask("in a repository", "GET", "/files/matches", query="two", path="src", show_hidden="true")
    await chat.post_each(
        "/files/compare",
        {"original": "old.txt", "revised": "new.txt"},
        {"original": "old.txt", "revised": "new.txt", "ignore_whitespace": True},
        {"original": "empty.txt", "revised": "in/box/ü.csv"},
        {"original": "old.txt", "revised": "in/box/a.bin"},
        {"original": "old.txt", "revised": "missing"},
    )
    await chat.ask_each("/skills", {})
    await chat.ask_each("/skills/read", {"name": "tidy up"}, {"name": "undescribed"})


async def folders(chat):
    await chat.post_each("/files/mkdir", {"path": "a/b"}, {"path": "a"}, {"path": "notes.txt"})
    moves = (
        ("old.txt", "a/b/c"),
        ("old.txt", "x"),
        ("new.txt", "notes.txt"),
        ("new.txt", "no/x"),
        ("a", "z"),
    )
    await chat.post_each("/files/move", *({"source": source, "destination": to} for source, to in moves))
    await chat.post_each("/files/cwd", {"path": "missing"}, {"path": "notes.txt"}, {"path": "z/b"})
    await chat.ask("the new cwd", "GET", "/files/cwd")
    await chat.ask("a tool's path starts there", "GET", "/files/read", path="c", end_line=1)
    await chat.ask("a browser's path does not", "GET", "/files/view", path="c")
    await chat.ask("a command starts there", "POST", "/execute", {"command": "pwd; ls", "cwd": ".."})
    await chat.ask("another chat's cwd", "GET", "/files/cwd", headers={"X-Session-Id": "second"})
    await chat.post("/files/cwd", path=".")
    for path in ("z", "new.txt", "link", "missing"):
        await chat.ask(f"delete {path}", "DELETE", "/files/delete", path=path)
    await chat.ask("what is left", "GET", "/files/glob", pattern="[nz]*")


async def commands(chat):
    chat.headers["X-Session-Id"] = "commands"
    await chat.post_each(
        "/execute",
        {"command": "echo é; echo two"},
        {"command": "echo a; echo oops >&2; echo b; exit 3"},
        {"command": "echo $CITY", "env": {"CITY": "Oslo"}, "cwd": None},
        {"command": ""},
        {},
    )
    await chat.ask("too long a wait", "POST", "/execute", {"command": "true"}, wait=301)
    # A terminal echoes what is typed, and a pipe does not.
    talker = await chat.start("stty -echo 2>/dev/null; echo ready; read a; echo got $a; read b; echo bye $b")
    path = f"/execute/{talker['id']}"
    offset = (await chat.until_it_shows(talker, "ready\r\n"))["next_offset"]
    await chat.ask("a running command", "GET", f"{path}/status", wait=0)
    await chat.ask("input with an escape", "POST", f"{path}/input", {"input": "né\\n"})
    await chat.until_it_shows(talker, "got né\r\n")
    await chat.ask("only newer output", "GET", f"{path}/status", wait=0, offset=offset)
    await chat.post(f"{path}/input", input="now\n")
    last = await chat.ask("an ended command", "GET", f"{path}/status", wait=60, tail="null")
    await chat.ask("nothing newer", "GET", f"{path}/status", offset=last["next_offset"])
    tail = await chat.get(f"{path}/status", tail=1)
    chat.keep("a tail", ("ready" in shown(tail), shown(tail)[-1], tail["truncated"]))
    await chat.ask("input after the end", "POST", f"{path}/input", {"input": "x"})
    await chat.ask("a kill after the end", "DELETE", path, {})
    await chat.ask("from another chat", "GET", f"{path}/status", headers={"X-Session-Id": "second"})
    await chat.ask("from another user", "DELETE", path, headers={"X-User-Id": "bob"})
    for force in (False, True):
        await chat.until_it_shows(sleeper := await chat.start("echo asleep; exec sleep 100"), "asleep\r\n")
        await chat.ask(f"kill, force={force}", "DELETE", f"/execute/{sleeper['id']}", {}, force=force)
        await chat.ask(f"killed, force={force}", "GET", f"/execute/{sleeper['id']}/status")
    await chat.ask("the chat's commands", "GET", "/execute")
    await chat.ask_each("/execute/nothing/status", {})
    chat.keep(
        "a missing cwd", (await chat.request("POST", "/execute", {"command": "true", "cwd": "no"})).status
    )


async def ports(chat):
    service = await chat.start("exec python3 -u -m http.server --bind 127.0.0.1 0", cwd="page")
    port = int(shown(await chat.until_it_shows(service, "...")).split(" port ")[1].split()[0])
    listed = (await chat.get("/ports"))["ports"]
    chat.keep("the ports", [comparable(each) | {"port": each["port"] == port} for each in listed])
    await chat.ask("a page", "GET", f"/proxy/{port}/", token="for the page")
    await chat.ask("a head", "HEAD", f"/proxy/{port}/index.html")
    chat.keep("the service's refusal", (await chat.request("POST", f"/proxy/{port}/", {})).status)
    await chat.until_it_shows(service, "GET /?token=for+the+page ")
    await chat.request("DELETE", f"/execute/{service['id']}")
    await chat.ask("a closed port", "GET", f"/proxy/{port}/")
    await chat.ask("no port at all", "GET", "/proxy/70000/")


async def shells(chat):
    terminal = await chat.ask("a new shell", "POST", "/api/terminals")
    path = f"/api/terminals/{terminal['id']}"
    chat.keep(
        "its id is the same in lists",
        [await chat.get(path)] == await chat.get("/api/terminals") == [terminal],
    )
    await chat.ask("another chat's shell", "GET", path, headers={"X-Session-Id": "second"})
    await chat.ask("no connected shell", "GET", "/api/terminals/user/output")
    async with chat.shell(terminal, token="wrong") as socket:
        chat.keep("a wrong token in a shell", await close_code(socket))
    async with chat.shell(terminal) as socket:
        await socket.send_json({"type": "ping"})
        await socket.send_json({"type": "resize", "cols": 99, "rows": 33})
        await socket.send_bytes(b"stty size\r")
        await read_until(socket, b"33 99\r\n")
        await chat.ask(
            "the model types", "POST", "/api/terminals/user/input", {"input": "echo $((6 * 7))x\n"}
        )
        await read_until(socket, b"42x\r\n")
        chat.keep("the model reads", "42x\r\n" in (await chat.get("/api/terminals/user/output"))["output"])
        async with chat.shell(terminal) as second:
            chat.keep("a second client", await close_code(second))

    async def has_ended():
        return await chat.get("/api/terminals") == []

    await eventually(has_ended)
    other = await chat.post("/api/terminals")
    for label in ("a deleted shell", "deleted again"):
        await chat.ask(label, "DELETE", f"/api/terminals/{other['id']}")


async def notebooks(chat):
    await chat.post("/files/write", path="sums.ipynb", content=json.dumps(NOTEBOOK))
    await chat.post_each("/notebooks", {"path": "missing.ipynb"}, {"path": "notes.txt"})
    path = f"/notebooks/{(await chat.ask('a kernel', 'POST', '/notebooks', {'path': 'sums.ipynb'}))['id']}"
    await chat.ask("its status", "GET", path)
    for cell in ({"cell_index": 1}, {"cell_index": 2}, {"cell_index": 1, "source": "x * 7"}):
        await chat.ask(f"the cell {cell}", "POST", f"{path}/execute", cell)
    saved = json.loads((await chat.get("/files/read", path="sums.ipynb"))["content"])["cells"][1]
    chat.keep("the saved cell", ("".join(saved["source"]), saved["execution_count"], len(saved["outputs"])))
    failed = await chat.post(f"{path}/execute", cell_index=1, source="1 / 0")
    chat.keep("a cell that fails", failed["status"])
    chat.keep("a cell's error", failed["outputs"][0]["ename"])
    await chat.ask("another user's kernel", "GET", path, headers={"X-User-Id": "bob"})
    for label in ("a stopped kernel", "stopped again"):
        await chat.ask(label, "DELETE", path)


@pytest.fixture
async def pair(api, tmp_path):
    async with real_server(tmp_path) as real:
        yield Recorder(real.api, real.home, base="", token=real.key), Recorder(api, "/workspace")


def differences(theirs, ours):
    assert theirs.replies.keys() == ours.replies.keys()
    return {
        label: (reply, ours.replies[label])
        for label, reply in theirs.replies.items()
        if reply != ours.replies[label]
    }


@pytest.mark.timeout(300)
async def test_the_same_requests_get_the_same_replies(pair):
    steps = (discovery, an_empty_workspace, writing_and_reading, editing, searching, folders, commands)
    for step in (*steps, ports, shells, notebooks):
        for chat in pair:
            await step(chat)
    seen = differences(*pair)
    assert {label: replies for label, replies in seen.items() if label not in DIFFERENCES} == {}
    assert {label: ours for label, (_, ours) in seen.items()} == {
        label: ours for label, (ours, _) in DIFFERENCES.items()
    }


@pytest.mark.thorough
async def test_documents_have_the_same_text(pair):
    theirs, ours = pair
    await ours.run(MAKE_DOCUMENTS)
    for name in ("a.docx", "a.xlsx", "a.pptx", "a.pdf"):
        # The real server takes a PDF that is valid UTF-8 for text. A comment at its end prevents that.
        content = (await ours.request("GET", "/files/view", path=name)).body + b"%\xff\n" * name.endswith(
            "pdf"
        )
        for chat in pair:
            (await chat.upload(".", name, content)).expect(200)
            await chat.ask_each("/files/read", {"path": name}, {"path": name, "start_line": 2, "end_line": 2})
    assert differences(theirs, ours) == {}
    assert (await ours.get("/files/read", path="a.docx"))["content"] == "Before\na\tb\nAfter"
