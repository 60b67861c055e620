"""Output is never lost, misplaced or allowed to swamp the server."""

import asyncio

import nbformat
import pytest

from tests.support.client import ending, eventually, printed, server_sent, until


@pytest.mark.thorough
async def test_first_output_is_never_missing_after_create_or_restart(api):
    for _ in range(3):
        box = await api.create()
        assert await box.text("print('first')") == "first"
        (await box.request("POST", "/restart")).expect(200)
        assert await box.text("print('first')") == "first"
        await box.request("DELETE")


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=late).start()",
        "threading.Timer(.1, late).start()",
        "concurrent.futures.ThreadPoolExecutor().submit(late)",
        "task = asyncio.ensure_future(asyncio.to_thread(late))",
    ],
)
async def test_late_output_is_logged_with_no_owner_and_kept_apart_in_the_next_result(shared, start):
    setup = """
import asyncio, concurrent.futures, threading
go, done = threading.Event(), threading.Event()
def late():
    go.wait(); print('late'); display('shown late'); done.set()
"""
    await shared.text(setup + start)
    cursor = (await shared.events())[-1]["seq"]
    result = await shared.run("go.set(); await asyncio.to_thread(done.wait); print('next')")
    assert (printed(result["outputs"]), printed(result["background_outputs"])) == ("next\n", "late\n")
    unowned = [event for event in await shared.events(cursor) if event["execution_id"] is None]
    assert printed(unowned) == "late\n"
    assert unowned[-1]["output"]["data"] == {"text/plain": "'shown late'"}


@pytest.mark.parametrize(
    "pool",
    [
        "concurrent.futures.ThreadPoolExecutor(1)",
        "multiprocessing.pool.ThreadPool(1)",
        "multiprocessing.Pool(1)",
    ],
)
async def test_an_old_pool_prints_into_the_cell_that_uses_it(shared, pool):
    await shared.text(
        f"import concurrent.futures, multiprocessing.pool\npool = {pool}\nlist(pool.map(abs, [1]))"
    )
    assert await shared.text("with pool: list(pool.map(print, ['mine']))") == "mine"


async def test_output_below_python_keeps_its_cell_and_its_order(shared):
    code = (
        "import os\nprint('a'); os.system('echo b'); print('c')\n"
        "os.write(1, b'd\\n'); display('e'); print('f')"
    )
    assert await shared.text(code) == "a\nb\nc\nd\n'e'\nf"


FLOOD = "import ctypes, os, sys, threading\nfor n in range(20_000): print(n)\n"
FLOODED = "".join(f"{n}\n" for n in range(20_000))


async def all_printed(box, code):
    cursor = (await box.events())[-1]["seq"]
    result = await box.run(code)
    return result, await box.events(cursor)


async def test_a_flood_of_prints_keeps_its_order_with_all_other_output(shared):
    mixed = """
write = ctypes.CDLL(None).write
for n in range(1500):
    print('a', n); print('b'); write(1, b'c', 1); print('d'); sys.stdout.buffer.write(b'\\xff')
    print('e', file=sys.stderr, end='')
os.system('echo child'); print('x' * 300_000)"""
    _, events = await all_printed(shared, FLOOD + mixed)
    in_order = "".join(event["output"]["text"] for event in events if event["type"] == "output")
    expected = "".join(f"a {n}\nb\ncd\n\ufffde" for n in range(1500))
    assert in_order == f"{FLOODED}{expected}child\n{'x' * 300_000}\n"
    assert printed(events, "stderr") == "e" * 1500


async def test_threads_and_forked_children_that_flood_at_once_lose_no_line(shared):
    code = """
def flood(name):
    for n in range(5000): sys.stdout.write(f'{name} {n}\\n')
if not (child := os.fork()):
    flood('child'); os._exit(0)
threads = [threading.Thread(target=flood, args=[name]) for name in 'ab']
[thread.start() for thread in threads]; flood('main')
[thread.join() for thread in threads]; os.waitpid(child, 0);"""
    _, events = await all_printed(shared, FLOOD + code)
    lines = printed(events).removeprefix(FLOODED).splitlines()
    for name in ("child", "a", "b", "main"):
        assert [line for line in lines if line.startswith(name)] == [f"{name} {n}" for n in range(5000)]


@pytest.mark.quick
async def test_a_flood_is_whole_after_a_fork_a_wake_and_a_crash(box):
    await box.text(FLOOD)
    copy = await box.fork()
    await box.post("/hibernate")
    for each in (copy, box):
        result, events = await all_printed(each, FLOOD + "os.kill(os.getpid(), 9)")
        assert (result["cause"], printed(events) == FLOODED) == ("kernel_exited", True)


async def test_a_floods_end_arrives_while_its_cell_goes_on(box):
    job = await box.begin(FLOOD + "threading.Event().wait()")

    async def has_arrived():
        return printed(await box.events()).endswith(FLOODED)

    await eventually(has_arrived)
    await box.post("/interrupt")
    assert (await box.wait(job))["status"] == "interrupted"


async def test_code_that_spoils_its_print_buffer_harms_only_its_own_output(box):
    spoil = """
[number] = (n for n in os.listdir('/proc/self/fd') if 'prints' in os.path.realpath(f'/proc/self/fd/{n}'))
os.pwrite(int(number), os.urandom(5000), 0); os.ftruncate(int(number), 3); print('lost')"""
    await box.upload("kept", b"")
    await box.run(FLOOD + spoil)
    (await box.request("POST", "/restart")).expect(200)
    assert await box.text("import os; os.listdir()") == "['kept']"


async def test_c_code_that_writes_while_holding_the_gil(shared):
    code = "import ctypes\nfor fd in 1, 2: ctypes.PyDLL(None).write(fd, 'é'.encode() * 150_000, 300_000)"
    outputs = (await shared.run(code))["outputs"]
    assert printed(outputs) == printed(outputs, "stderr") == "é" * 150_000


async def test_bytes_that_are_not_text(shared):
    assert await shared.text("import os; os.write(1, b'\\xfe ok\\n');") == "\ufffd ok"
    assert await shared.text("os.write(1, b'cut \\xe2\\x82');") == "cut \ufffd"
    assert await shared.text("print('\\ud800')") == "\\ud800"
    assert await shared.text("import sys; sys.stdout.buffer.write(b'\\xff!\\n');") == "\ufffd!"
    assert (await shared.run("raise ValueError('\\udcff')"))["error"]["ename"] == "ValueError"
    assert await shared.text("1 + 1") == "2"


async def test_code_may_replace_its_streams(box):
    assert (
        await box.text("import io, sys\nsys.stdout = io.TextIOWrapper(sys.stdout.buffer)\nprint('one')")
        == "one"
    )
    assert await box.text("print('two')") == "two"
    assert await box.text("import os\nos.dup2(os.open('/dev/null', os.O_WRONLY), 1)\n3") == "3"


@pytest.mark.any_runsc
async def test_huge_output_keeps_head_tail_count_and_error(server, box):
    server.reset_peak()
    before = server.resident_mb()
    result = await box.run("print('start'); print('row\\n' * 10**7); print('end'); 1/0")
    assert (result["status"], result["error"]["ename"], result["truncated"]) == (
        "error",
        "ZeroDivisionError",
        True,
    )
    assert len(result["text"]) <= 16_000
    assert result["text"].startswith("start\nrow\n[The line above came 10,000,000 times in a row]\n\nend\n")
    assert "ZeroDivisionError: division by zero" in result["text"]
    assert "[... 38,95" in printed(result["outputs"], "stderr")
    assert server.peak_mb() - before < 30
    assert printed(await box.events()) == "start\n" + "row\n" * 10**7 + "\nend\n"


async def test_a_flood_is_stopped_at_the_output_limit(own_server):
    box = await (await own_server(max_output_mb=2)).create()
    result = await box.run("kept = 1\nwhile True: print('x' * 1000)")
    assert ending(result) == ("killed", "output_limit", False)
    assert result["truncated"]
    assert "2 MB of output" in result["text"]
    assert "were discarded" in result["text"]
    assert await box.text("kept") == "1"
    assert ending(await box.command("yes")) == ("killed", "output_limit", False)

    cursor = (await box.events())[-1]["seq"]
    await box.text("import threading\nt = threading.Timer(.2, print, ['y' * 5_000_000]); t.start()")
    await box.text("t.join()")
    late = [event for event in await box.events(cursor) if event["execution_id"] is None]
    assert len(printed(late)) < 2_200_000
    assert (late[-1]["type"], late[-1]["reason"]) == ("dropped", "output_limit")


@pytest.mark.parametrize(
    "flood", ["while True: print('x' * 100)", "!yes", "while True: display('x' * 10**5)"]
)
async def test_an_interrupt_overtakes_a_flood(box, flood):
    running = await box.begin(flood)
    (await box.request("POST", "/interrupt")).expect(200)
    assert ending(await box.wait(running)) == ("interrupted", None, False)


@pytest.mark.thorough
async def test_a_huge_display_object_is_dropped_and_explained(server, box):
    server.reset_peak()
    before = server.resident_mb()
    result = await box.run(
        "from IPython.display import HTML\ndisplay(HTML('x' * 50_000_000)); print('after')"
    )
    assert (result["status"], result["truncated"], printed(result["outputs"])) == ("ok", True, "after\n")
    assert "47.7 MB was dropped" in result["text"]
    assert server.peak_mb() - before < 20

    result = await box.run("raise ValueError('x' * 20_000_000)")
    assert (result["status"], result["truncated"]) == ("error", True)
    assert "was dropped" in result["text"]


@pytest.mark.thorough
async def test_many_large_displays_are_bounded_in_the_result(box):
    result = await box.run("for _ in range(10): display({'image/png': 'A' * 3_000_000}, raw=True)")
    assert (len(result["outputs"]), result["truncated"]) == (5, True)
    assert "5 rich outputs" in result["text"]
    assert sum(event["type"] == "output" for event in await box.events()) == 10


@pytest.mark.any_runsc
async def test_a_stalled_reader_costs_no_one_else_and_misses_nothing(server, box, shared):
    async with box.socket() as stalled, box.stream("GET", "/events") as stalled_too:
        before = server.resident_mb()
        running = await box.run("for n in range(50000): print(n, 'x' * 600, flush=True)", wait=False)
        assert await shared.text("'unaffected'") == "'unaffected'"
        assert (await box.wait(running))["status"] == "ok"
        assert server.resident_mb() - before < 25

        expected = "".join(f"{n} {'x' * 600}\n" for n in range(50000))
        events = await until(stalled, "finished")
        assert printed(events) == expected
        assert len(events) < 5000, "consecutive chunks are merged"
        async for event in server_sent(stalled_too):
            assert event == events[event["seq"] - 1]
            if event["type"] == "finished":
                break


@pytest.mark.any_runsc
async def test_progress_bar_updates_for_a_notebook_and_ends_for_a_model(shared):
    cursor = (await shared.events())[-1]["seq"]
    code = "import time\nfrom tqdm import tqdm\nfor _ in tqdm(range(100), mininterval=0): time.sleep(.01)"
    [line] = (await shared.text(code)).splitlines()
    assert line.startswith("100%")
    updates = [event for event in await shared.events(cursor) if event["type"] == "output"]
    assert len(updates) > 3
    assert " 50%" in printed(updates, "stderr")


async def test_a_picture_is_one_typed_image_and_words_in_text(shared):
    result = await shared.run("import matplotlib.pyplot as plt\nplt.bar(['a'], [3]); plt.show()")
    [output] = result["outputs"]
    nbformat.validate(nbformat.from_dict(output), "output", version=4)
    assert output["data"]["image/png"].startswith("iVBOR")
    assert result["text"] == "[Image (image/png): <Figure size 640x480 with 1 Axes>]"


@pytest.mark.any_runsc
async def test_plotly_json_is_kept_and_described(shared):
    result = await shared.run("import plotly.express as px\npx.line(y=[4, 1, 7], title='Sales').show()")
    [output] = result["outputs"]
    assert output["data"]["application/vnd.plotly.v1+json"]["data"][0]["type"] == "scatter"
    assert result["text"].startswith("[Plotly figure 'Sales' with 1 trace: scatter. It needs a browser")


@pytest.mark.parametrize(
    "style", ["", "import seaborn; seaborn.set_theme()", "plt.rc('font', family='serif')"]
)
async def test_titles_in_many_scripts_have_their_glyphs(box, style):
    title = "收入 매출 доход ひらがな आय دخل הכנסה รายได้ আয় வருமானம் ገቢ 📈"
    result = await box.run(f"import matplotlib.pyplot as plt\n{style}\nplt.title({title!r}); plt.show()")
    assert [output["output_type"] for output in result["outputs"]] == ["display_data"], result["text"]


async def test_the_font_cache_is_ready(box):
    code = """
import glob, os
[cache] = glob.glob('/tmp/.cache/matplotlib/fontlist*'); before = os.stat(cache).st_mtime_ns
import matplotlib.pyplot as plt
plt.title('收入'); plt.savefig('/tmp/x.png'); plt.close()
os.stat(cache).st_mtime_ns == before"""
    assert await box.text(code) == "True"


@pytest.mark.any_runsc
async def test_clear_output_and_display_updates_are_applied(shared):
    code = """
from IPython.display import clear_output
print('gone'); clear_output(wait=True)
handle = display('first', display_id=True); print('kept'); handle.update('second')"""
    result = await shared.run(code)
    assert result["text"] == "'second'\nkept\n"
    kinds = [event["type"] for event in await shared.events() if event["execution_id"] == result["id"]]
    assert {"clear_output", "update_display"} < set(kinds)


async def test_forged_kernel_messages_harm_nothing(box):
    code = """
kernel = get_ipython().kernel
def forge(kind, content): kernel.session.send(kernel.iopub_socket, kind, content, kernel.get_parent())
forge('display_data', {'data': 7})
forge('error', {'ename': None})
forge('display_data', b'{"data": ' + b'[' * 100000)
forge('display_data', b'{"data": {"application/json": NaN}}')
forge('display_data', {'data': {'text/plain': {'a': 1}, 'application/vnd.plotly.v1+json': 3}})
forge('input_request', {'prompt': 'no one asked'})
forge(['not', 'text'], {})
kernel.iopub_socket.send_multipart([b'<IDS|MSG>', b'', b'\\xff', b'[]', b'', b''])
print('end')"""
    result = await box.run(code)
    assert (result["status"], result["truncated"], printed(result["outputs"])) == ("ok", True, "end\n")
    assert "not a valid Jupyter message" in result["text"]
    for output in result["outputs"]:
        nbformat.validate(nbformat.from_dict(output), "output", version=4)


@pytest.mark.any_runsc
@pytest.mark.quick
async def test_a_dropped_socket_resumes_with_each_number_once(box):
    async with box.socket() as socket:
        await socket.send_json(
            {"type": "execute", "code": "import time\nfor n in range(30): print(n); time.sleep(.03)"}
        )
        seen = await until(socket, "output") + await until(socket, "output")
    await asyncio.sleep(0.2)
    async with box.socket(after=seen[-1]["seq"]) as socket:
        seen += await until(socket, "finished")
    assert [event["seq"] for event in seen] == list(range(1, len(seen) + 1))
    assert printed(seen).split() == [str(n) for n in range(30)]


@pytest.mark.any_runsc
@pytest.mark.quick
async def test_a_dropped_stream_resumes_by_last_event_id_and_runs_once(box):
    body = {
        "code": "import time\nruns = globals().get('runs', 0) + 1\n"
        "for n in range(30): print(n); time.sleep(.03)"
    }
    seen = []
    async with box.stream("POST", "/executions", body, **{"Idempotency-Key": "k"}) as response:
        async for event in server_sent(response):
            seen.append(event)
            if len(seen) == 3:
                break
    resume = {"Idempotency-Key": "k", "Last-Event-ID": str(seen[-1]["seq"])}
    async with box.stream("POST", "/executions", body, **resume) as response:
        seen += [event async for event in server_sent(response)]
    assert printed(seen).split() == [str(n) for n in range(30)]
    assert (seen[0]["type"], seen[-1]["type"]) == ("started", "finished")
    assert await box.text("runs") == "1"


@pytest.mark.any_runsc
async def test_a_waiting_client_may_leave(box):
    code = "import os, time\nwhile not os.path.exists('go'): time.sleep(.01)\n'done'"
    waiting = asyncio.create_task(box.run(code))

    async def listed():
        return (await box.get("/executions"))["items"]

    [execution] = await eventually(listed)
    waiting.cancel()
    await box.upload("go", b"")
    assert (await box.wait(execution))["outputs"][0]["data"] == {"text/plain": "'done'"}
