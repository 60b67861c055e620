"""With E2B's own SDK, told nothing but three environment variables."""

import asyncio
import base64
import io
import time
from datetime import UTC, datetime

import pytest

from tests.support.client import eventually
from tests.support.server import TOKEN


def variables(server):
    return {
        "E2B_API_KEY": TOKEN,
        "E2B_API_URL": f"{server.url}/e2b/api",
        "E2B_SANDBOX_URL": f"{server.url}/e2b/sandbox",
    }


def options(server, token=TOKEN):
    """The same, as arguments of the SDK's calls."""
    return {name[4:].lower(): value for name, value in variables(server).items()} | {"api_key": token}


@pytest.fixture
def e2b(api, monkeypatch):
    import e2b_code_interpreter

    for name, value in variables(api.server).items():
        monkeypatch.setenv(name, value)
    return e2b_code_interpreter


@pytest.fixture
def sandbox(e2b):
    with e2b.Sandbox.create(envs={"CITY": "Oslo"}) as made:
        yield made


def test_run_code(e2b, sandbox):
    seen = []
    callbacks = dict.fromkeys(("on_stdout", "on_stderr", "on_result", "on_error"), seen.append)
    done = sandbox.run_code(
        "import os, sys; print('a\\u2028\\n\\nb'); print('c', file=sys.stderr); os.environ['CITY']",
        **callbacks,
    )
    assert (done.logs.stdout, done.logs.stderr, done.text) == (["a\u2028\n\nb\n"], ["c\n"], "Oslo")
    assert (done.execution_count, done.error, len(seen)) == (1, None, 3)
    assert abs(seen[0].timestamp / 1e9 - time.time()) < 600

    rich = sandbox.run_code("""
import pandas, IPython.display as shown
pandas.DataFrame({'a': [1]}).plot(); shown.display(shown.JSON({'k': [1]}), shown.Markdown('# Hi'))
shown.display({'application/x-mine': 'own'}, raw=True); pandas.DataFrame({'a': [1]})""").results
    assert (rich[0].json, rich[1].markdown, rich[2].extra) == (
        {"k": [1]},
        "# Hi",
        {"application/x-mine": "own"},
    )
    assert [("<table" in (result.html or ""), result.is_main_result) for result in rich[3:]] == [
        (True, True),
        (False, False),
    ]
    assert base64.b64decode(rich[4].png).startswith(b"\x89PNG")

    error = sandbox.run_code("raise ValueError('é\\x1b' * 50_000)", on_error=seen.append).error
    assert (error.name, error.value, seen[-1]) == ("ValueError", "é\x1b" * 50_000, error)
    assert "Traceback" in error.traceback and "\x1b" not in error.traceback
    assert sandbox.run_code("os.environ['CITY']", envs={"CITY": "Lima"}).text == "Lima"

    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code("import time; time.sleep(600)", timeout=1)
    assert sandbox.run_code("os.environ['CITY']").text == "Oslo"
    assert "exited with code 3" in sandbox.run_code("os._exit(3)").error.value
    with pytest.raises(e2b.TimeoutException, match="killed"):
        sandbox.run_code("print(1); import time; time.sleep(600)", on_stdout=lambda _: sandbox.kill())


def test_contexts(e2b, sandbox):
    sandbox.run_code("where = 'first'")
    context = sandbox.create_code_context(cwd="work")
    assert (context.language, context.cwd) == ("python", "/home/user/work")
    assert sandbox.run_code("where", context=context).error.name == "NameError"
    sandbox.run_code("where = 'second'; open('mark', 'w').close()", context=context)
    assert sandbox.run_code("ls work", language="bash").logs.stdout == ["mark\n"]
    assert [found.language for found in sandbox.list_code_contexts()] == ["python", "python", "bash"]
    sandbox.restart_code_context(context)
    assert (
        sandbox.run_code("import os; os.listdir(), 'where' in dir()", context=context).text
        == "(['mark'], False)"
    )
    sandbox.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        sandbox.run_code("1", context=context)
    with pytest.raises(e2b.SandboxException, match=r"Permission denied|Read-only"):
        sandbox.create_code_context(cwd="/usr/mine")
    with pytest.raises(e2b.SandboxException, match="no language 'r'"):
        sandbox.run_code("1", language="r")


def test_files(e2b, sandbox):
    files, large = sandbox.files, bytes(range(256)) * 8000
    written = files.write("a/春 é.txt", "text\r\n--")
    assert (written.name, written.path) == ("春 é.txt", "/home/user/a/春 é.txt")
    files.write_files([{"path": '/tmp/"q".bin', "data": large}, {"path": "~/a/b/empty", "data": ""}])
    files.write("streamed", io.BytesIO(large))
    files.write("zipped", large, gzip=True)
    assert files.read("/workspace/a/春 é.txt") == "text\r\n--"
    assert [files.read(path, format="bytes") == large for path in ('/tmp/"q".bin', "streamed")] == [
        True,
        True,
    ]
    assert b"".join(files.read("zipped", format="stream")) == large

    sandbox.commands.run("ln -s b a/link; chmod 750 a/b")
    assert [(entry.path[11:], entry.type.value) for entry in files.list("a", depth=2)] == [
        ("a/b", "dir"),
        ("a/b/empty", "file"),
        ("a/link", "symlink"),
        ("a/春 é.txt", "file"),
    ]
    info = files.get_info("a/b")
    assert (info.permissions, info.mode, info.owner) == ("drwxr-x---", 0o750, "user")
    assert files.get_info("a/link").symlink_target == "b"
    assert [files.make_dir("c/d"), files.make_dir("c/d"), files.exists("c/d")] == [True, False, True]
    assert files.rename("streamed", "e/moved").size == len(large)
    for path in ("a", "zipped", "never there"):
        files.remove(path)
    assert [entry.name for entry in files.list("/home/user")] == ["c", "e"]
    assert not files.exists("e/moved/below")
    with pytest.raises(e2b.FileNotFoundException):
        files.read("a")
    with pytest.raises(e2b.SandboxException, match="exists"):
        files.make_dir("e/moved")


@pytest.mark.quick
def test_commands(e2b, sandbox):
    commands, seen = sandbox.commands, []
    done = commands.run("echo $CITY $A; pwd >&2", envs={"A": "é"}, cwd="/tmp", on_stdout=seen.append)
    assert (done.stdout, done.stderr, done.exit_code, seen) == ("Oslo é\n", "/tmp\n", 0, ["Oslo é\n"])
    with pytest.raises(e2b.CommandExitException) as failure:
        commands.run("cat; echo no >&2; exit 3")
    assert (failure.value.exit_code, failure.value.stderr) == (3, "no\n")
    with pytest.raises(e2b.TimeoutException):
        commands.run("sleep 600", timeout=0.5)

    counter = commands.run("od -An -tx1", background=True, stdin=True)
    counter.disconnect()
    commands.send_stdin(counter.pid, b"\xfb\xff")
    commands.stream_input(counter.pid, ["a", b"b"])
    again = commands.connect(counter.pid)
    again.close_stdin()
    assert again.wait().stdout == " fb ff 61 62\n"

    sleeper = commands.run("sleep 601", background=True, timeout=0)
    assert (sleeper.pid, "sleep 601") in [(found.pid, found.args[-1]) for found in commands.list()]
    assert [sleeper.kill(), sleeper.kill()] == [True, False]
    with pytest.raises(e2b.CommandExitException, match="-1"):
        sleeper.wait()


def listed(e2b, **query):
    pages, found = e2b.Sandbox.list(e2b.SandboxQuery(**query), limit=1), []
    while pages.has_next:
        found += [info.sandbox_id for info in pages.next_items()]
    return found


def test_a_sandboxs_life(e2b, shared):
    label = {"user é": "a&b=c %"}
    first = e2b.Sandbox.create(timeout=1000, metadata=label)
    first.run_code("kept = 7")
    [twin] = first.fork()
    assert twin.run_code("kept").text == "7"
    assert listed(e2b) == listed(e2b, metadata=label) == [twin.sandbox_id, first.sandbox_id]
    assert listed(e2b, metadata={"user é": "other"}) == []

    def seconds_left():
        return round((first.get_info().end_at - datetime.now(UTC)).total_seconds(), -3)

    e2b.Sandbox.connect(first.sandbox_id, timeout=5)
    assert seconds_left() == 1000
    first.set_timeout(5000)
    assert seconds_left() == 5000

    assert [first.pause(), first.pause(), first.is_running()] == [True, False, False]
    assert listed(e2b, state=[e2b.SandboxState.PAUSED]) == [first.sandbox_id]
    with pytest.raises(e2b.TimeoutException, match="paused"):
        first.run_code("1")
    assert e2b.Sandbox.connect(first.sandbox_id).run_code("kept").text == "7"

    twin.set_timeout(1)
    with pytest.raises(e2b.TimeoutException):
        twin.commands.run("sleep 600", timeout=0)
    assert [twin.is_running(), twin.kill(), first.kill(), first.kill()] == [False, False, True, False]
    for gone in (first.sandbox_id, shared.id):
        with pytest.raises(e2b.SandboxNotFoundException):
            e2b.Sandbox.connect(gone)


async def test_the_async_client_with_a_timeout_that_pauses_and_a_snapshot(e2b, api):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    async with await e2b.AsyncSandbox.create(lifecycle=lifecycle) as sandbox:
        await sandbox.files.write("n", "6")
        lines = asyncio.Queue()
        await sandbox.run_code("n = int(open('n').read()); print(n)", on_stdout=lines.put)
        assert lines.get_nowait().line == "6\n"
        echo = await sandbox.commands.run("cat", background=True, stdin=True, on_stdout=lines.put_nowait)
        await echo.send_stdin("live")
        assert await lines.get() == "live"

        await sandbox.set_timeout(0)

        async def is_saved():
            return (await api.request("GET", f"/v1/sessions/{sandbox.sandbox_id}")).json[
                "state"
            ] == "hibernated"

        await eventually(is_saved)
        assert (await sandbox.get_info()).state == "paused"
        assert (await sandbox.run_code("n * 7")).text == "42"
        assert (await sandbox.get_info()).state == "running"
        snapshot = await sandbox.create_snapshot("six")
    async with await e2b.AsyncSandbox.create("six") as copy:
        assert (await copy.run_code("n")).text == "6"
    assert await e2b.AsyncSandbox.list_snapshots().next_items() == [snapshot]
    assert await e2b.AsyncSandbox.delete_snapshot(snapshot.snapshot_id)


@pytest.mark.quick
async def test_what_is_not_supported_says_so_and_one_sandboxs_token_opens_no_other(e2b, sandbox, api, shared):
    for attempt in (
        lambda: e2b.Sandbox.create(allow_internet_access=True),
        lambda: e2b.Sandbox.create(network={"allow_out": ["example.com"]}),
        lambda: sandbox.commands.run("id", user="root"),
        lambda: sandbox.files.read("a", user="root"),
        lambda: sandbox.files.write("a", "", metadata={"k": "v"}),
        lambda: sandbox.pause(mode="filesystem"),
    ):
        with pytest.raises(e2b.SandboxException, match="Cellblock does not support"):
            attempt()
    with pytest.raises(e2b.SandboxException, match="no template 'mine'"):
        e2b.Sandbox.create("mine")
    with pytest.raises(e2b.AuthenticationException):
        e2b.Sandbox.create(api_key="wrong")
    assert (await api.request("GET", sandbox.download_url("a").removeprefix(api.server.url))).status == 501
    for target, status in ((sandbox.sandbox_id, 204), (shared.id, 401)):
        headers = {"E2b-Sandbox-Id": target, "X-Access-Token": sandbox.traffic_access_token}
        assert (await api.request("GET", "/e2b/sandbox/health", headers=headers)).status == status


def test_smolagents(e2b):
    from smolagents import ChatMessage, CodeAgent, Model

    class Scripted(Model):
        steps = iter(
            ["total = sum(numbers); print(total)", "final_answer({'total': total, 'long': 'x' * 50_000})"]
        )

        def generate(self, messages, **_):
            return ChatMessage(role="assistant", content=f"Thought: next.\n<code>{next(self.steps)}</code>")

    with CodeAgent(tools=[], model=Scripted(), executor_type="e2b", verbosity_level=-1) as agent:
        assert agent.run("Add them up.", additional_args={"numbers": [1, 2, 3]}) == {
            "total": 6,
            "long": "x" * 50_000,
        }
    assert listed(e2b) == []
