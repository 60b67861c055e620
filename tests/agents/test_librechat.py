"""With LibreChat's own npm client, on real sandboxes."""

import base64
import json
import re
import subprocess
import uuid
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.support import node
from tests.support.librechat import User, ids, refs

pytestmark = pytest.mark.any_runsc


@pytest.fixture(scope="module")
def client_step():
    script = node.install(Path(__file__).parent / "librechat") / "chat.js"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(["node", script], cwd=script.parent, **pipes) as process:

        def step(**fields):
            print(json.dumps(fields), file=process.stdin)
            line = next(line for line in process.stdout if line.startswith("outcome "))
            outcome = json.loads(line.removeprefix("outcome "))
            assert "error" not in outcome, outcome["error"]
            return outcome["value"]

        yield step
        process.kill()


class Conversation:
    def __init__(self, step, user, *, is_stateful=True):
        self._step, self.user, self._attached, name = step, user, [], uuid.uuid4().hex
        self._fields = {"url": user.url, "headers": user.headers, "user": user.name, "conversation": name}
        self._fields["hint"] = f"v2:conversation:{name}" if is_stateful else None

    def attach(self, files, kind="user"):
        encoded = {name: base64.b64encode(content).decode() for name, content in files.items()}
        uploaded = self._step(step="upload", kind=kind, files=encoded, **self._fields)
        assert uploaded["message"] == "success"
        self._attached += (attached := refs(uploaded, kind))
        return attached

    def list(self, batch):
        return self._step(step="list", batch=batch, **self._fields)

    def call(self, *calls):
        attached, self._attached = self._attached, []
        return self._step(step="call", calls=calls, files=attached, **self._fields)

    def code(self, code, lang="py", **arguments):
        return self.call(("execute_code", {"lang": lang, "code": code, **arguments}))[0]

    def bash(self, command, **arguments):
        return self.call(("bash_tool", {"command": command, **arguments}))[0]

    def with_tools(self, code, language="code", **arguments):
        return self.call((f"run_tools_with_{language}", {"code": code, **arguments}))[0]


@pytest.fixture
def chat(api, client_step):
    return Conversation(client_step, User(api.server, "ann"))


def names(result):
    return [file["name"] for file in result["files"]]


async def test_a_conversation_keeps_its_variables_and_files_and_no_other_sees_them(api, client_step, chat):
    [upload] = chat.attach({"sales é.csv": b"kind,size\na,1\nb,2\n"})
    assert [(file["id"], file["name"]) for file in chat.list(upload["storage_session_id"])] == [
        (upload["id"], "sales é.csv")
    ]
    described = (await chat.user.describe(upload)).expect(200)
    assert described["originalFilename"] == "sales é.csv"
    assert abs((datetime.now(UTC) - datetime.fromisoformat(described["lastModified"])).total_seconds()) < 3600

    read = chat.code("import pandas; table = pandas.read_csv('/mnt/data/sales é.csv'); print(len(table))")
    assert (read["text"], read["files"]) == ("stdout:\n2", [])
    made = chat.code("""
import os, matplotlib.pyplot as plt
os.mkdir('/mnt/data/out')
table.to_csv('/mnt/data/out/copy.csv', index=False)
table.plot()
plt.savefig('/mnt/data/chart.png')""")
    assert sorted(names(made)) == ["chart.png", "out/copy.csv"]
    assert "2 persisted file(s) are available in /mnt/data, including 1 image(s)" in made["text"]
    chart, copy = sorted(made["files"], key=lambda file: file["name"])
    assert re.fullmatch(r"[A-Za-z0-9_-]{21}/[A-Za-z0-9_-]{21}", ids(chart))
    assert (await chat.user.download(chart)).startswith(b"\x89PNG")

    shown = chat.code("import plotly.graph_objects as go\ntable.plot(); plt.show(); go.Figure().show()")
    picture, page = shown["files"]
    assert (await chat.user.download(picture)).startswith(b"\x89PNG")
    assert b"Plotly.newPlot" in await chat.user.download(page)

    changed = chat.bash("echo c,3 >> 'sales é.csv'; rm out/copy.csv; ls /mnt/data/figure-* | wc -l")
    assert changed["text"].startswith("stdout:\n2\n")
    assert (names(changed), "out/copy.csv" in changed["known"]) == (["sales é.csv"], False)
    assert await chat.user.download(copy) == await chat.user.download(upload) == b"kind,size\na,1\nb,2\n"
    assert chat.bash("tail -1 'sales é.csv'; ls out")["text"] == "stdout:\nc,3"

    probe = "import os; print(os.listdir('/mnt/data'), 'table' in globals())"
    assert Conversation(client_step, chat.user).code(probe)["text"] == "stdout:\n[] False"
    # A model can add any field to its call, such as another user's ids.
    other = Conversation(client_step, User(api.server, "bob"))
    refused = other.code(probe, files=[upload], session_id=upload["storage_session_id"], user_id="ann")
    assert refused["text"].startswith("stdout:\n[] False\n\nstderr:\n['/mnt/data/sales é.csv' could not be")
    assert (await other.user.fetch(chart)).status == 404


async def test_an_agent_without_sessions_has_a_new_sandbox_for_each_call_and_keeps_its_files(
    api, client_step
):
    chat = Conversation(client_step, User(api.server, "ann", has_jwt=False), is_stateful=False)
    data = bytes(range(256)) * 4096
    chat.attach({"data.bin": data})
    chat.attach({"skills/sum/SKILL.md": b"# Sum", "skills/sum/run.sh": b"wc -c < $1"}, kind="skill")
    first = chat.bash(
        "bash skills/sum/run.sh data.bin; cp data.bin copy.bin; echo > skills/sum/run.sh; touch /tmp/x"
    )
    assert (first["text"].splitlines()[1], names(first)) == (str(len(data)), ["copy.bin"])
    assert await chat.user.download(first["files"][0]) == data
    second = chat.bash("bash skills/sum/run.sh copy.bin; test -e /tmp/x || echo gone")
    assert second["text"].startswith(f"stdout:\n{len(data)}\ngone\n")
    left = (await api.request("GET", "/v1/sessions")).json["items"]
    assert {session["metadata"].get("librechat") for session in left} - {None} == {"files"}


def test_results_read_well_to_a_model(chat):
    failed = chat.code("print('before')\n1 / 0")["text"]
    assert re.fullmatch(
        r"stdout:\nbefore\n\nstderr:\n.*1 / 0.*ZeroDivisionError: division by zero", failed, re.S
    )
    assert (
        chat.bash("echo out; echo err >&2; exit 3")["text"] == "stdout:\nout\n\nstderr:\nerr\n[Exit code 3]"
    )
    assert "This sandbox cannot run rs: it has no rustc. Use Python or bash." in chat.code("", "rs")["text"]
    assert (
        chat.code("import sys; print(sys.argv[1:])", args=["a b", "$c"])["text"] == "stdout:\n['a b', '$c']"
    )
    assert chat.bash('echo "$2"', args=["a", "b c"])["text"] == "stdout:\nb c"
    assert chat.bash(f"# {'é' * 100_000}\necho long; ls /mnt/data")["text"] == "stdout:\nlong"

    many = chat.bash("mkdir .git; touch .git/HEAD; for n in {1..52}; do echo $n > $n.txt; done")
    assert len(many["files"]) == 50
    assert "2 file(s) were omitted from delivery (max_files: 2)" in many["text"]


@pytest.mark.quick
async def test_its_server_reads_files_through_bash_exactly(api):
    user, content = User(api.server, "ann"), "a\r\n\x1b[1mb\rc\n" + "same line\n" * 20_000 + "é"
    files = await user.upload({"a.txt": content.encode(), "skills/s/run.sh": b"echo kept"}, "skill")
    read = await user.run("cat '/mnt/data/a.txt'; rm a.txt; echo broken > skills/s/run.sh", files=files)
    assert (read["stdout"], read["stderr"], read["files"], "deleted_files" in read) == (
        content,
        "",
        [],
        False,
    )
    assert (await user.run("bash skills/s/run.sh; ls a.txt", files=files))["stdout"] == "kept\na.txt\n"


@pytest.mark.thorough
async def test_a_conversation_outlives_hibernation_and_its_server(own_server, client_step):
    api = await own_server()
    chat = Conversation(client_step, User(api.server, "ann"))
    [upload] = chat.attach({"n.txt": b"6"})
    chat.code("n = int(open('n.txt').read())")
    api.server.kill()
    api.server.start()
    chat.code("n *= 7; open('n.txt', 'w').write(str(n))")
    for session in (await api.request("GET", "/v1/sessions")).json["items"]:
        (await api.request("POST", f"/v1/sessions/{session['id']}/hibernate")).expect(200)
    api.server.kill()
    api.server.start()
    assert chat.code("print(n, open('n.txt').read())")["text"] == "stdout:\n42 42"
    assert await chat.user.download(upload) == b"6"


async def test_python_calls_tools_together_and_gets_their_errors(api, chat):
    chat.attach({"cities.txt": b"Oslo\nLisbon\n"})
    done = chat.with_tools("""
cities = open('/mnt/data/cities.txt').read().split() + [f'town {n}' for n in range(40)]
found = await asyncio.gather(*(get_weather(city=city) for city in cities))
print(found[:2], len(await import_tool(rows=1_000_000)))
for city in ('Atlantis', 7):
    try:
        await get_weather(city=city)
    except Exception as error:
        print(error)
json.dump(found, open('/mnt/data/found.json', 'w'))""")
    assert done["text"].splitlines()[1:4] == [
        "[{'city': 'Oslo', 'degrees': 4}, {'city': 'Lisbon', 'degrees': 6}] 1000000",
        "get_weather(): no station in Atlantis",
        "get_weather(): its arguments do not fit its schema: at city, 7 is not of type 'string'.",
    ]
    assert done["most_at_once"] > 1
    assert len(json.loads(await chat.user.download(*done["files"]))) == 42

    failed = chat.with_tools("print('before')\nawait get_weather(city='Atlantis')")["text"]
    assert re.fullmatch(
        r"stdout:\nbefore\n\nstderr:\n.*get_weather\(\): no station in Atlantis", failed, re.S
    )
    # With no tools, the client wraps the code in `asyncio.run` and sends it to /exec.
    plain = chat.with_tools("import asyncio\nprint(await asyncio.sleep(0, 2))", tool_manifest=[])
    assert plain["text"] == "stdout:\n2"

    given_up = chat.with_tools("for _ in range(30):\n    await get_weather(city='Oslo')")
    assert (given_up["status"], "maximum round trips" in given_up["text"]) == ("error", True)
    assert chat.code("print(1)")["text"] == "stdout:\n1"
    assert chat.with_tools("print(await import_tool(rows=2))")["text"] == "stdout:\néé"


@pytest.mark.parametrize("is_stateful", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_bash_calls_tools_together_and_gets_their_errors(api, client_step, is_stateful):
    chat = Conversation(client_step, User(api.server, "ann"), is_stateful=is_stateful)
    script = r"""set -euo pipefail
for city in Oslo Lisbon "St John's"; do
  { found=$(get_weather "{\"city\": \"$city\"}"); printf '%s\n' "$found" > "/mnt/data/$city.json"; } &
done
wait
jq .degrees /mnt/data/*.json | xargs
import '{"rows": 2}'
bash -c 'import "{\"rows\": 100000}"' | wc -c
get_weather '{"city": "Atlantis"}' || get_weather '{city' || get_weather '[]' || get_weather || exit 4
"""
    done = chat.with_tools(script, "bash")
    lines = done["text"].splitlines()
    assert lines[1:5] == ["6 4 9", '"éé"', "200003", "get_weather(): no station in Atlantis"]
    assert lines[5].startswith("get_weather: its argument is not JSON: ")
    assert lines[6].startswith("get_weather: its argument must be a JSON object")
    assert ("'city' is a required property" in lines[7], lines[8]) == (True, "[Exit code 4]")
    assert sorted(names(done)) == ["Lisbon.json", "Oslo.json", "St John's.json"]


async def start_with_tools(user, code, **fields):
    body = {
        "lang": "bash",
        "code": code,
        "tools": [{"name": "look.up"}],
        "runtime_session_hint": "a",
    } | fields
    return (await user.request("POST", "/exec/programmatic", json=body)).expect(200)


async def answer(user, waiting, result):
    results = [{"call_id": call["id"], "result": result, "is_error": False} for call in waiting["tool_calls"]]
    body = {"continuation_token": waiting["continuation_token"], "tool_results": results}
    return await user.request("POST", "/exec/programmatic", json=body)


async def test_a_script_with_tools_is_guarded_and_audited_and_only_its_user_goes_on_with_it(api, tenant):
    await tenant.set_policy(deny=[r"(?m)^curl '"])
    token = (await tenant.client()).token
    ann, bob = User(api.server, "ann", token), User(api.server, "bob", token)
    rejected = await start_with_tools(ann, "echo \"a\"\ncurl 'x'")
    assert (rejected["status"], "policy" in rejected["stderr"]) == ("error", True)

    odd = [{"name": "look.up", "parameters": {"$ref": "other.json"}}]
    waiting = await start_with_tools(ann, """look_up '{"n": 1}'""", tools=odd)
    assert [(call["name"], call["input"]) for call in waiting["tool_calls"]] == [("look.up", {"n": 1})]
    for other in (bob, User(api.server, "ann")):
        assert (await answer(other, waiting, "theirs")).json["error"] == "session_not_found"
    wrong = await answer(ann, waiting | {"tool_calls": [{"id": "call_0"}]}, 1)
    assert (wrong.status, wrong.json["error"]) == (400, "call_not_pending")
    [session] = (await api.request("GET", f"/v1/sessions?project_id={tenant.id}")).json["items"]
    (await api.request("POST", f"/v1/sessions/{session['id']}/hibernate")).expect(200)
    for result in ({"a": [1]}, "sent again"):
        done = (await answer(ann, waiting, result)).json
        assert (done["status"], done["stdout"]) == ("completed", '{"a":[1]}\n')
    records = await tenant.audit("function_called", "function_answered")
    assert [record["actor"]["user"] for record in records] == ["ann", "ann"]

    stopped = await start_with_tools(ann, "sleep 100", timeout=200)
    assert "time limit" in stopped["stdout"] + stopped["stderr"]


@pytest.mark.thorough
async def test_a_script_that_waits_for_a_tool_outlives_its_server(own_server):
    api = await own_server()
    user = User(api.server, "ann")
    waiting = await start_with_tools(user, "look_up | tee found.json", runtime_session_hint=None)
    api.server.kill()
    api.server.start()
    done = (await answer(user, waiting, 7)).expect(200)
    assert (done["stdout"][:2], await user.download(*done["files"])) == ("7\n", b"7\n")
    left = (await api.request("GET", "/v1/sessions")).json["items"]
    assert [session["metadata"]["librechat"] for session in left] == ["files"]
