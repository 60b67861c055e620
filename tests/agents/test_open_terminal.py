"""What Cellblock adds to Open Terminal's API: a session for each user or chat, under guards and audit."""

import asyncio
import io
import json
import zipfile

import pytest

from interpreter.api.open_terminal import caller, commands
from interpreter.common import limits
from tests.support.client import connect, eventually
from tests.support.open_terminal import Chat, close_code, read_until, shown

pytestmark = pytest.mark.any_runsc
PER_CHAT = "/open-terminal/chat"
ECHO_SERVICE = """
from http.server import *
class Echo(BaseHTTPRequestHandler):
    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(201)
        for name in ("Set-Cookie", "Content-Security-Policy", "Access-Control-Allow-Origin"):
            self.send_header(name, "token=stolen")
        self.end_headers()
        self.wfile.write(f"{self.path}\\n{self.headers}".encode() + body)
service = HTTPServer(("127.0.0.1", 8123), Echo)
print("serving")
service.serve_forever()
"""


async def sessions(api):
    return {each["name"]: each for each in (await api.request("GET", "/v1/sessions")).expect(200)["items"]}


async def names(chat, directory="."):
    return [entry["name"] for entry in (await chat.get("/files/list", directory=directory))["entries"]]


async def chat_of(tenant, role="runner", **options):
    api = await tenant.client(role)
    return Chat(api, token=api.token, **options)


# Whose session it is


@pytest.mark.in_memory
async def test_the_url_says_whether_a_user_or_a_chat_has_a_session(api):
    for base, seen_in_another_chat in (("/open-terminal/user", ["mine"]), (PER_CHAT, [])):
        await Chat(api, base=base).post("/files/write", path="mine", content="")
        assert await names(Chat(api, chat="second", base=base)) == seen_in_another_chat
        assert await names(Chat(api, "bob", base=base)) == []
    assert {name: each["metadata"] for name, each in (await sessions(api)).items()} == {
        "open-webui:ann": {"open_webui_user": "ann"},
        "open-webui:ann:first": {"open_webui_user": "ann", "open_webui_chat": "first"},
    }


@pytest.mark.in_memory
async def test_a_request_that_names_no_session_is_refused(api):
    await Chat(api, chat=None).run("touch a")
    for chat, cause in (
        (Chat(api, None), "X-User-Id"),
        (Chat(api, chat=None, base=PER_CHAT), "X-Session-Id"),
    ):
        for method, route in (("GET", "/files/list"), ("POST", "/api/terminals"), ("GET", "/proxy/80/")):
            assert cause in (await chat.request(method, route)).expect(400)["detail"]
    assert (await Chat(api).request("GET", "/execute", headers={"X-User-Id": ""})).status == 400
    assert (await Chat(api, "x" * 257).request("GET", "/execute")).status == 422
    twice = [("X-User-Id", "ann"), ("X-User-Id", "bob")]
    assert (await api.request("GET", "/open-terminal/user/execute", headers=twice)).status == 422
    assert "/open-terminal/user" in (await api.request("GET", "/open-terminal/execute")).expect(404)["detail"]
    async with connect(api.server, None) as anonymous:
        assert (await Chat(anonymous).request("GET", "/execute", token=Chat(api).token)).status == 401
    assert list(await sessions(api)) == ["open-webui:ann"]


@pytest.mark.in_memory
async def test_opening_a_chat_makes_no_session_and_first_uses_at_once_make_one(api):
    chat = Chat(api)
    for route in ("/files/cwd", "/files/list", "/skills", "/execute", "/ports", "/api/terminals"):
        await chat.get(route)
    await chat.post("/files/cwd", path="/workspace/")
    assert (await chat.request("GET", "/files/read", path="AGENTS.md")).status == 404
    assert await sessions(api) == {}
    await asyncio.gather(*(chat.run(f"touch {name}") for name in "abcd"))
    assert (await names(chat), len(await sessions(api))) == (list("abcd"), 1)


@pytest.mark.in_memory
async def test_a_session_can_be_made_ahead_and_a_deleted_one_starts_afresh(api):
    box = await api.create(name="open-webui:ann", limits={"memory_mb": 300}, egress=False)
    await box.upload("given", b"")
    assert await names(Chat(api)) == ["given"]
    await box.request("DELETE")
    assert await Chat(api).run("ls") == ""


@pytest.mark.in_memory
async def test_projects_roles_and_quotas_apply(api, tenant):
    await Chat(api).run("touch elsewhere")
    ann, viewer = await chat_of(tenant), await chat_of(tenant, "viewer")
    await tenant.set_policy(max_sessions=1)
    await ann.run("touch here")
    assert await names(viewer) == ["here"]
    for method, route in (("POST", "/execute"), ("POST", "/files/write"), ("GET", "/proxy/80/")):
        assert (await viewer.request(method, route)).status == 403
    refused = await Chat(ann.api, "bob").request("POST", "/execute", {"command": "true"})
    assert (refused.status, "max_sessions" in refused.json["detail"]) == (429, True)


@pytest.mark.in_memory
async def test_each_chat_has_a_working_folder_and_the_oldest_gives_way(api):
    await Chat(api).post("/files/mkdir", path="a")
    chats = [Chat(api, chat=f"temporary:{number}") for number in range(caller.MAX_REMEMBERED_FOLDERS + 1)]
    await chats[0].post("/files/cwd", path="a")
    await asyncio.gather(*(chat.post("/files/cwd", path="a") for chat in chats[1:]))
    folders = [(await chat.get("/files/cwd"))["cwd"] for chat in chats]
    assert folders == ["/workspace"] + ["/workspace/a"] * caller.MAX_REMEMBERED_FOLDERS


@pytest.mark.in_memory
async def test_files_folders_and_commands_outlast_hibernation_and_a_servers_death(api):
    chat, path = Chat(api), "/v1/sessions/open-webui:ann"
    await chat.post("/files/write", path="a/b", content="kept")
    await chat.post("/files/cwd", path="a")
    done = await chat.post("/execute", command="echo done")
    (await api.request("POST", f"{path}/hibernate")).expect(200)
    await api.server.restart()
    # What Open WebUI polls for wakes nothing.
    assert await chat.get("/ports") == {"ports": []}
    assert [process["id"] for process in await chat.get("/execute")] == [done["id"]]
    assert shown(await chat.get(f"/execute/{done['id']}/status")) == "done\r\n"
    assert (await api.request("GET", path)).json["state"] == "hibernated"
    assert (await chat.get("/files/read", path="b"))["content"] == "kept"

    reader = await chat.start("cat")
    await chat.post(f"/execute/{reader['id']}/input", input="before\n")
    await chat.until_it_shows(reader, "before")
    await api.server.crash()
    await api.server.start()
    await chat.post(f"/execute/{reader['id']}/input", input="after\n\\x04")
    ended = await chat.get(f"/execute/{reader['id']}/status")
    assert (ended["status"], shown(ended)) == ("done", "before\r\nafter\r\n")


# Guards and audit


@pytest.mark.in_memory
async def test_guards_see_commands_and_the_audit_log_names_the_user(api, tenant):
    chat = await chat_of(tenant)
    assert (await chat.get("/api/config"))["features"]["terminal"]
    await tenant.set_policy(deny=["forbidden"], approve=["risky"], mask=["email"])
    assert not (await chat.get("/api/config"))["features"]["terminal"]
    assert (await chat.request("POST", "/api/terminals")).status == 403
    for body in ({"command": "echo forbidden"}, {"command": "echo $A", "env": {"A": "forbidden"}}):
        assert "forbidden" in (await chat.request("POST", "/execute", body)).expect(403)["detail"]
    assert await chat.get("/execute") == []
    assert "ann@example.com" not in await chat.run("echo ann@example.com")

    held = await chat.start("echo risky")
    assert (held["status"], "approver" in held["notes"][0]) == ("running", True)
    [approval] = await tenant.pending()
    assert approval["requested_by"]["user"] == "ann"
    (await api.request("POST", f"/v1/approvals/{approval['id']}/approve")).expect(200)
    assert shown(await chat.get(f"/execute/{held['id']}/status")) == "risky\r\n"
    withdrawn = await chat.start("echo risky")
    (await chat.request("DELETE", f"/execute/{withdrawn['id']}", force=True)).expect(200)
    await tenant.pending(0)

    shell = await chat.start("bash")
    assert (await chat.request("POST", f"/execute/{shell['id']}/input", {"input": "ls\n"})).status == 403
    await chat.post(f"/execute/{shell['id']}/input", input="\x04")
    (await chat.upload(".", "a", b"1")).expect(200)
    await chat.get("/files/read", path="a")
    await chat.post("/files/move", source="a", destination="b")
    (await chat.request("DELETE", "/files/delete", path="b")).expect(200)
    kinds = ["session_created", "execution_requested", "execution_finished"]
    kinds += ["file_uploaded", "file_downloaded", "file_moved", "file_deleted"]
    records = await tenant.audit(*kinds)
    assert {record["type"] for record in records} == set(kinds)
    assert {(r["actor"]["user"], r["actor"]["chat"], r["actor"]["token_id"]) for r in records} == {
        ("ann", "first", chat.api.token_id)
    }


# Limits and bad input


@pytest.mark.in_memory
async def test_a_reply_has_the_end_of_a_long_output_and_old_commands_leave_the_list(api, clock):
    chat = Chat(api)
    await chat.post("/files/write", path="long", content="a" * commands.MAX_OUTPUT_CHARS + "z")
    result = await chat.post("/execute", command="echo first; cat long")
    assert (shown(result), result["truncated"]) == ("a" * (commands.MAX_OUTPUT_CHARS - 1) + "z", True)
    running = await chat.start("cat")
    await clock.advance(commands.LISTED_FOR_S + 1)
    assert [process["id"] for process in await chat.get("/execute")] == [running["id"]]
    assert (await chat.get(f"/execute/{result['id']}/status", offset=10**18))["output"] == []


@pytest.mark.in_memory
async def test_bad_input_is_refused_with_its_cause(api):
    chat, long = Chat(api), "a" * limits.MAX_PATH_CHARS
    await chat.post("/files/write", path="a", content="a" * 1000)
    growth = [{"target": "a", "replacement": "a" * 1000, "allow_multiple": True}] * 2
    cut_short = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nhalf'
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    for status, cause, request in (
        (422, "command", chat.request("POST", "/execute", {"command": "a\0"})),
        (422, "env", chat.request("POST", "/execute", {"command": "true", "env": {"A=": ""}})),
        (400, "path", chat.request("POST", "/execute", {"command": "true", "cwd": long})),
        (422, "wait", chat.request("POST", "/execute", {"command": "true"}, wait="nan")),
        (422, "JSON", chat.request("POST", "/files/write", data=b'{"path": "a", "content": "\\ud800"}')),
        (400, "NUL", chat.request("GET", "/files/serve/a%00")),
        (400, "path", chat.request("GET", "/files/grep", query="a", path=long)),
        (422, "query", chat.request("GET", "/files/grep", query="." * 1500, regex=False)),
        (413, "bytes", chat.request("POST", "/files/replace", {"path": "a", "replacements": growth})),
        (422, "boundary", chat.request("POST", "/files/upload", data=cut_short, headers=form, directory=".")),
        (422, "egress", chat.request("GET", "/proxy/3128/")),
        (409, "earlier release", chat.request("GET", "/files/glob", pattern="*")),
    ):
        assert cause in (await request).expect(status)["detail"]
    assert (await chat.get("/files/read", path="a"))["content"] == "a" * 1000


# On real sandboxes


@pytest.mark.quick
async def test_two_users_see_nothing_of_each_other(tenant):
    ann = await chat_of(tenant)
    bob = Chat(ann.api, "bob", token=ann.token)
    (await ann.upload("/workspace", "service.py", ECHO_SERVICE.encode())).expect(200)
    service = await ann.start("touch /tmp/anns; exec python3 service.py")
    await ann.until_it_shows(service, "serving")
    terminal = await ann.post("/api/terminals")

    seen = await bob.run("ls /tmp . ; cat /proc/[0-9]*/cmdline")
    assert ("cmdline" in seen, "anns" in seen, "service" in seen) == (True, False, False)
    assert (await bob.get("/ports"), await bob.get("/api/terminals")) == ({"ports": []}, [])
    assert len(await bob.get("/execute")) == 1
    for method, route, query in (
        ("GET", "/files/view", {"path": "service.py"}),
        ("GET", f"/execute/{service['id']}/status", {}),
        ("DELETE", f"/execute/{service['id']}", {}),
        ("GET", "/proxy/8123/", {}),
        ("DELETE", f"/api/terminals/{terminal['id']}", {}),
    ):
        assert (await bob.request(method, route, **query)).status == 404
    with pytest.raises(Exception, match="404"):
        async with bob.shell(terminal):
            pass

    # Neither the service nor its pages get at the token, or at Open WebUI's cookies.
    assert [each["port"] for each in (await ann.get("/ports"))["ports"]] == [8123]
    for _ in range(2):
        reply = await ann.request(
            "PUT", "/proxy/8123/a%20b", data=b"sent", headers={"Cookie": "token=jwt"}, c=1
        )
    assert (reply.status, reply.body[:10], reply.body[-4:]) == (201, b"/a%20b?c=1", b"sent")
    assert [secret for secret in (ann.token, "jwt", "X-User-Id") if secret.encode() in reply.body] == []
    assert "stolen" not in str(reply.headers)
    for page in (reply, await ann.request("GET", "/files/serve/workspace/service.py")):
        policy = page.headers["Content-Security-Policy"].split()
        assert (policy[0], "allow-same-origin" in policy) == ("sandbox", False)
    await ann.get("/files/matches", query="Echo")
    records = await tenant.audit("port_opened", "files_queried", "terminal_opened")
    assert sorted((record["type"], record["actor"]["user"]) for record in records) == [
        ("files_queried", "ann"),
        ("port_opened", "ann"),
        ("terminal_opened", "ann"),
    ]

    await ann.post(f"/execute/{service['id']}/input", input="\\x03")
    assert "KeyboardInterrupt" in shown(await ann.get(f"/execute/{service['id']}/status", wait=60))


async def test_odd_files_are_read_without_running_anything_and_a_cells_port_is_listed(api):
    chat = Chat(api)
    await chat.run(
        "mkfifo odd.txt; echo odd > $'odd\\xff'; echo odd > odd.pdf; ln -s . loop; mkdir -p empty;"
        'for name in json re site pypdf; do echo \'open("ran", "w")\' > $name.py; done;'
        "git init -q . && git config core.fsmonitor 'touch ran'"
    )
    found = (await chat.get("/files/matches", query="odd"))["results"]
    assert [(each["name"], len(each["content_matches"])) for each in found] == [
        ("odd\\udcff", 1),
        ("odd.pdf", 1),
    ]
    assert (await chat.get("/files/read", path=found[0]["path"]))["content"] == "odd\n"
    assert len((await chat.get("/files/glob", pattern="odd*"))["matches"]) == 3
    assert "document" in (await chat.request("GET", "/files/read", path="odd.pdf")).expect(415)["detail"]
    assert (await chat.request("GET", "/files/read", path="odd.txt")).status == 400
    assert (
        await chat.request("POST", "/files/compare", {"original": "odd.txt", "revised": "re.py"})
    ).status == 400
    assert (await chat.request("POST", "/files/archive", {"paths": ["odd.txt"]})).status == 400
    assert (await chat.request("DELETE", "/files/delete", path="~")).status == 400
    archive = await chat.request("POST", "/files/archive", {"paths": ["empty", "re.py"]})
    assert zipfile.ZipFile(io.BytesIO(archive.body)).namelist() == ["empty/", "re.py"]
    assert not (await chat.get("/files/list", directory="/usr"))["writable"]
    assert "ran" not in await names(chat)

    box = await api.create(name="open-webui:ann")
    await box.text("import socket; service = socket.create_server(('127.0.0.1', 8123))")
    assert [each["port"] for each in (await chat.get("/ports"))["ports"]] == [8123]


@pytest.mark.thorough
async def test_forgotten_shells_and_kernels_give_way(api):
    chat = Chat(api)
    first, *_ = [await chat.post("/api/terminals") for _ in range(limits.MAX_TERMINALS + 1)]
    assert (await chat.request("GET", f"/api/terminals/{first['id']}")).status == 404
    notebook = {"nbformat": 4, "cells": [{"cell_type": "code", "source": "1 + 1"}]}
    await chat.post("/files/write", path="a.ipynb", content=json.dumps(notebook))
    first, *_, last = [await chat.post("/notebooks", path="a.ipynb") for _ in range(limits.MAX_KERNELS)]
    assert (await chat.request("GET", f"/notebooks/{first['id']}")).status == 404
    assert (await chat.post(f"/notebooks/{last['id']}/execute", cell_index=0))["execution_count"] == 1


@pytest.mark.thorough
async def test_a_shell_and_a_service_outlast_hibernation_and_a_real_servers_death(own_server):
    api = await own_server()
    chat, path = Chat(api), "/v1/sessions/open-webui:ann"
    await chat.post("/files/write", path="service.py", content=ECHO_SERVICE)
    await chat.run("nohup python3 service.py >log 2>&1 & until grep -q serving log; do sleep .1; done")
    async with chat.shell(await chat.post("/api/terminals")) as socket:
        await socket.send_bytes(b"x=6; echo $x$x\r")
        await read_until(socket, b"66")
        (await api.request("POST", f"{path}/hibernate")).expect(200)
        await socket.send_bytes(b"echo $((x * 7))\r")
        await read_until(socket, b"42\r\n")
        reader = await chat.start("echo ready; read line; echo got $line")
        await chat.until_it_shows(reader, "ready")
        api.server.kill()
    await asyncio.to_thread(api.server.start)
    await chat.post(f"/execute/{reader['id']}/input", input="it\n")
    await chat.until_it_shows(reader, "got it")
    assert (await chat.request("PUT", "/proxy/8123/", data=b"up")).status == 201


async def test_a_shell_needs_both_its_ticket_and_its_token(tenant):
    chat, other = await chat_of(tenant), await chat_of(tenant)
    terminal = await chat.post("/api/terminals")
    for forged in (terminal["id"][:36], terminal["id"] + "a"):
        with pytest.raises(Exception, match="403"):
            async with chat.shell({"id": forged}):
                pass
    async with chat.shell(terminal, token=other.token) as socket:
        await socket.send_json({"type": "auth", "token": chat.token})
        await socket.send_bytes(b"touch typed\r")
        assert (await socket.receive()).data == 4001
    async with chat.shell(terminal) as socket:
        await socket.send_bytes(b"echo $(ls)$((6 * 7))\r")
        assert b"typed" not in await read_until(socket, b"42\r\n")
        await tenant.operator.request("DELETE", f"/v1/tokens/{chat.api.token_id}")
        assert await close_code(socket) == 1008

    async def has_ended():
        return await other.get("/api/terminals") == []

    await eventually(has_ended)
