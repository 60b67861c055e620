import asyncio
import inspect
import multiprocessing
import pickle
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser

import pytest

import interpreter
from interpreter import AsyncClient, Client, Invalid, NoConnection, NotFound, RunFailed, Unauthorized
from tests.support.client import SMALL, eventually
from tests.support.server import TOKEN, environment

SLEEP = "print('begun', flush=True); import time; time.sleep(600)"


@pytest.mark.quick
def test_a_session_keeps_state_forks_and_goes_with_its_block(client):
    with client.session(limits=SMALL, env={"CITY": "Oslo"}) as session:
        assert session.run("import os; items = [os.environ['CITY']]").ok
        session.files.write("note.txt", "é")
        with session.fork() as twin:
            assert twin.run("items.append(open('note.txt').read()); items").value == "['Oslo', 'é']"
        assert {found.name: found.preview for found in session.variables()}["items"] == "['Oslo']"
        assert [cell.code for cell in session.history()] == session.notebook()["cells"][0]["source"].split(
            "\n"
        )
        assert session.id in [found.id for found in client.sessions()]
    for gone in (session, twin):
        with pytest.raises(NotFound) as error:
            gone.run("1")
        assert error.value.code == "session_not_found"


def test_a_named_or_borrowed_session_outlives_its_block(client):
    with client.session("shared") as session:
        session.run("kept = 3")
    with client.get_session(session.id) as again:
        assert again.run("kept").value == "3"
    assert session.info().state == "running"


@pytest.mark.quick
def test_a_result_has_its_parts_and_raises_only_when_asked(session):
    result = session.run("import sys; print('out'); print('err', file=sys.stderr); 6 * 7")
    assert (result.stdout, result.stderr, result.value, result.check().ok) == ("out\n", "err\n", "42", True)
    failed = session.run("1/0")
    assert failed.error.ename == "ZeroDivisionError"
    with pytest.raises(RunFailed, match="division by zero") as error:
        failed.check()
    assert pickle.loads(pickle.dumps(error.value)).result.id == failed.id
    assert session.run("import os; os.environ.get('ONCE')", env={"ONCE": "a"}).value == "'a'"
    assert session.run("'ONCE' in os.environ").value == "False"


def test_refusals_are_typed_and_name_their_cause(server, client, session):
    with pytest.raises(Invalid, match="timeout: unknown field") as error:
        session.run("1", timeout=3)
    assert vars(pickle.loads(pickle.dumps(error.value))) == vars(error.value)
    with pytest.raises(Invalid, match="JSON"):
        session.run("'\ud800'")
    with pytest.raises(NotFound, match=r"nothing\.txt"):
        session.files.read("nothing.txt")
    with pytest.raises(Unauthorized), Client(server.url, "wrong") as stranger:
        stranger.sessions()


def test_a_server_that_was_never_there_is_not_waited_for(unused_tcp_port):
    with pytest.raises(NoConnection, match="cellblock serve"):
        Client(f"127.0.0.1:{unused_tcp_port}", TOKEN, retry_s=10**6).sessions()


@pytest.mark.quick
def test_streams_prompts_and_processes(session):
    events = list(session.stream("print(1); 2"))
    assert ("".join(event.text for event in events), events[-1].status) == ("1\n2\n", "ok")
    cell = session.start("input('city? ').upper()", allow_input=True)
    for event in cell:
        if event.type == "input_request":
            cell.answer(event.prompt + "oslo")
    assert session.cell(cell.id).result().value == "'CITY? OSLO'"
    assert session.command("echo $A; exit 3", env={"A": "é"}).exit_code == 3
    assert session.command(["echo", "$A; b"]).stdout == "$A; b\n"
    process = session.start_command(["wc", "-c"], keep_stdin_open=True)
    process.feed(b"\xff" * 5_000_000, close=True)
    assert "".join(event.text for event in process) == process.result().stdout == "5000000\n"


def test_leaving_a_stream_cancels_its_cell(session):
    for event in session.stream(SLEEP):
        if event.text:
            break
    assert session.history()[-1].status == "cancelled"


@pytest.mark.quick
def test_files_go_both_ways_under_any_name(session, tmp_path):
    (tmp_path / "春 é#?%2F.csv").write_bytes(b"\xef\xbb\xbfa,b\r\n")
    entry = session.files.upload(tmp_path / "春 é#?%2F.csv")
    assert session.files.read_text(entry.path) == "a,b\r\n"
    session.files.write("/tmp/sdk/empty", b"")
    assert [(found.name, found.size) for found in session.files.list("/tmp/sdk")] == [("empty", 0)]
    (out := tmp_path / "out").mkdir()
    assert session.files.download(entry.path, out).read_bytes() == b"\xef\xbb\xbfa,b\r\n"
    with urllib.request.urlopen(session.files.link(entry.path).url) as response:
        assert response.read() == b"\xef\xbb\xbfa,b\r\n"
    session.files.delete(entry.path)
    with pytest.raises(NotFound):
        session.files.download(entry.path, out)
    assert [(path.name, path.stat().st_size) for path in out.iterdir()] == [(entry.name, 8)]
    with pytest.raises(FileNotFoundError):
        session.files.upload(tmp_path / "missing")


def test_threads_and_forked_workers_share_a_client(session):
    session.run("n = 0")
    with ThreadPoolExecutor(8) as threads:
        assert sorted(threads.map(lambda _: int(session.run("n += 1; n").value), range(16))) == [
            *range(1, 17)
        ]
    worker = multiprocessing.get_context("fork").Process(target=session.run, args=["n += 100"])
    worker.start()
    worker.join()
    assert session.run("n").value == "116"


async def test_the_async_client_does_the_same_and_cancelling_a_task_stops_its_cell(api):
    async with AsyncClient(api.server.url, TOKEN) as client:
        assert (await client.run("echo $A", language="bash", env={"A": "1"}, limits=SMALL)).stdout == "1\n"
        async with client.session("shared") as session:
            assert [event.text async for event in session.stream("3") if event.text] == ["3\n"]
            running = asyncio.create_task(session.run(SLEEP))

            async def has_begun():
                return (await session.history())[-1].stdout == "begun\n" and (await session.info()).busy

            await eventually(has_begun)
            running.cancel()
            await asyncio.wait([running])
            assert (await session.history())[-1].status == "cancelled"


def test_every_async_method_has_its_blocking_twin():
    for name in ("Client", "Session", "Files", "Cell", "Process"):
        blocking, original = getattr(interpreter, name), getattr(interpreter, f"Async{name}")
        for method in (name for name in dir(original) if not name.startswith("_")):
            assert inspect.signature(getattr(blocking, method)) == inspect.signature(
                getattr(original, method)
            )
    assert all(getattr(interpreter, name) for name in interpreter.__all__)


def test_a_script_imports_no_server_and_ctrl_c_stops_its_cell(server, session):
    script = f"""
import signal, sys
from interpreter import Client
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
session = Client().session("shared")
print([name for name in ("tornado", "sqlalchemy", "typer", "pydantic_settings") if name in sys.modules])
try:
    session.run({SLEEP!r} + " # from a script")
except KeyboardInterrupt:
    print(session.history()[-1].status)
"""
    env = environment(url=server.url, token=TOKEN)
    with subprocess.Popen(
        [sys.executable, "-W", "error", "-c", script], env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as running:
        next(event for event in session.events() if "from a script" in getattr(event, "code", ""))
        running.send_signal(signal.SIGINT)
        assert running.communicate() == (b"[]\ncancelled\n", b"")


class Tags(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.found = []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def test_a_result_displays_itself_and_gives_the_sandboxs_markup_no_rights(session):
    result = session.run("""
import pandas, matplotlib.pyplot as plt
print('<img src=x onerror=alert(1)>')
plt.plot([1]); plt.show()
display({'image/png': '"><script>alert(2)</script>', 'application/javascript': 'alert(3)'}, raw=True)
display({'text/html': '"></iframe><img src=x onerror=alert(4)>'}, raw=True)
pandas.DataFrame({'a': [1]})""")
    tags = Tags(result._repr_html_()).found
    assert [tag for tag, _ in tags] == ["pre", "div", "img", "pre", "iframe", "iframe"]
    assert tags[2][1]["src"].startswith("data:image/png;base64,iVBOR")
    assert result.images[0].startswith(b"\x89PNG")
    for _, frame in tags[4:]:
        assert (frame["sandbox"], "default-src 'none'" in frame["srcdoc"]) == ("", True)
    assert "<table" in tags[5][1]["srcdoc"]


def test_the_blocking_client_works_in_a_real_notebook(server, session):
    from nbclient import NotebookClient
    from nbformat.v4 import new_code_cell, new_notebook

    opening = f"from interpreter import AsyncClient, Client; where = {server.url!r}, {TOKEN!r}"
    cells = [f"{opening}; Client(*where).session('shared').run('6 * 7')"]
    cells += ["await (await AsyncClient(*where).session('shared')).run('_ + 1')"]
    notebook = NotebookClient(new_notebook(cells=list(map(new_code_cell, cells)))).execute()
    shown = [cell.outputs[-1].data for cell in notebook.cells]
    assert [data["text/plain"] for data in shown] == ["42", "43"]
    assert ">42</pre>" in shown[0]["text/html"]
