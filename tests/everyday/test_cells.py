"""Code that is written as for a script comes out right in a cell."""

import pytest

from tests.support.client import SMALL, ending, printed
from tests.support.jupyter import channels

OK = ("ok", None, False)
AWAITABLE = "import asyncio\nasync def later(value=3):\n    await asyncio.sleep(0.01)\n    return value\n"


def pictures(result):
    return sum("image/png" in output.get("data", {}) for output in result["outputs"])


async def test_a_stream_that_cannot_be_flushed_is_put_back(box):
    await box.text("import io, sys; k = 7")
    for code in [
        "sys.stdout = open('/tmp/log', 'w'); sys.stdout.close()",
        "with open('/tmp/log', 'w') as sys.stderr: pass",
        "sys.stdout = sys.stderr = None",
        "sys.stdout = object()",
        "_ = sys.stdout.detach()",
    ]:
        assert ending(await box.run(code)) == OK, code
        assert await box.text("print(k); print(k, file=sys.stderr)") == "7\n7"
        assert await box.text(f"{code}\nk") == "7"
        assert await box.text(f"{code}\ndisplay(k)") == "7"
        assert (await box.run(f"{code}\n1 / 0"))["error"]["ename"] == "ZeroDivisionError"
    assert "No space left" in await box.text("sys.stdout = open('/dev/full', 'w'); print('lost')")

    writes_only = "class Tee:\n    write = (seen := []).append\nsaved, sys.stdout = sys.stdout, Tee()"
    assert await box.text(f"{writes_only}\nprint('a')\nsys.stdout = saved\nTee.seen") == "['a', '\\n']"


async def test_a_shell_commands_output_follows_sys_stdout(box):
    assert await box.text("%%capture c\n!echo sh; echo problem >&2; sleep 20 &") == "[No output]"
    assert await box.text("c.stdout") == "'sh\\nproblem\\n'"
    assert await box.text("%%capture c\n!seq 100000") == "[No output]"
    assert await box.text("c.stdout.split() == [str(n + 1) for n in range(100000)]") == "True"
    stopped = await box.run("%%capture c\n!sleep 100", timeout_s=0.5)
    assert ending(stopped) == ("timeout", "timeout", False)


async def test_an_exit_is_a_scripts_and_a_notebook_sees_it_as_an_error(api, box):
    passing = "import unittest\nclass T(unittest.TestCase):\n    def test(self): assert {}\nunittest.main()"
    for code in [
        "exit()",
        "quit(0)",
        "import sys; sys.exit()",
        "exec('exit()', {})",
        "await asyncio.sleep(0); exit()",
        "async def leave(): exit()\nawait asyncio.create_task(leave())",
    ]:
        assert await box.text(f"import asyncio; print('before')\n{code}\nprint('after')") == "before"
    assert await box.text("exit") == "[No output]"
    assert (await box.text(passing.format(True))).endswith("OK")
    for code, value in [
        ("exit(1)", "1"),
        ("quit('why')", "why"),
        ("sys.exit('0')", "0"),
        (passing.format(False), "1"),
    ]:
        result = await box.run(code)
        assert (ending(result), result["error"]["evalue"]) == (("error", None, False), value)
        assert result["text"].endswith(f"SystemExit: {value}")
        assert "Ctrl-D" not in result["text"]

    async with channels(api, box.id) as kernel:
        for code, value in [("exit(1)", "1"), ("sys.exit(0)", "0")]:
            reply = (await kernel.run(code)).reply
            assert (reply["status"], reply["ename"], reply["evalue"]) == ("error", "SystemExit", value)


async def test_a_failure_that_is_only_shown_fails_the_cell(api, box):
    install = "%pip install --no-index no-such-package\nprint('went on')"
    result = await box.run(install)
    assert (result["status"], result["error"]["ename"]) == ("error", "InstallError")
    assert "went on" in printed(result["outputs"])
    await box.upload("failing.py", b"1 / 0")
    for code, name in [
        ("%run failing.py", "ZeroDivisionError"),
        ("class Unshowable:\n    def __repr__(self): return {}[1]\nUnshowable()", "KeyError"),
        ("import matplotlib.pyplot as plt; plt.title(r'$\\unknown$');", "ValueError"),
    ]:
        result = await box.run(code)
        assert (result["status"], result["error"]["ename"]) == ("error", name)
    assert await box.text("!echo pip install && exit 3") == (
        "pip install\n[A shell command in this cell ended with exit code 3.]"
    )
    assert await box.text("1") == "1"
    async with channels(api, box.id) as kernel:
        exchange = await kernel.run("!echo pip install >/dev/full")
        assert (exchange.reply["status"], exchange.of("error")) == ("ok", [])


@pytest.mark.parametrize("is_preloaded", [True, pytest.param(False, marks=pytest.mark.thorough)])
async def test_show_gives_the_picture_under_any_backend(box, is_preloaded):
    if not is_preloaded:
        (await box.request("POST", "/restart")).expect(200)
    for backend in ["Agg", "svg", "TkAgg", "pdf"]:
        use = f"import matplotlib; matplotlib.use('{backend}'); import matplotlib.pyplot as plt"
        assert pictures(await box.run(f"{use}; plt.plot([1]); plt.show()")) == 1, backend
        assert (
            pictures(await box.run("plt.figure(); plt.plot([1]); plt.figure(); plt.plot([2]); plt.show()"))
            == 2
        )
    assert pictures(await box.run("figure = plt.figure(); plt.plot([1]); figure.show(); plt.close()")) == 1
    assert pictures(await box.run("plt.plot([1]); plt.savefig('saved.pdf')")) == 0
    assert (await box.download("saved.pdf")).startswith(b"%PDF")


async def test_a_cell_can_run_an_event_loop(box):
    await box.text(AWAITABLE)
    both = "asyncio.gather(later(1), later(2))"
    for code, value in [
        ("asyncio.run(later())", "3"),
        ("with asyncio.Runner() as runner: print(runner.run(later()), runner.run(later(4)))", "3 4"),
        (
            f"loop = asyncio.get_event_loop(); got = loop.run_until_complete({both}); loop.close(); got",
            "[1, 2]",
        ),
        (
            f"own = asyncio.new_event_loop(); asyncio.set_event_loop(own); own.run_until_complete({both})",
            "[1, 2]",
        ),
        ("got = own.run_until_complete(later()); own.close(); got", "3"),
        ("loop.call_later(0.01, loop.stop); loop.run_forever(); 'stopped'", "'stopped'"),
        ("task = asyncio.create_task(later(5)); loop.run_until_complete(task)", "5"),
        (
            "await later(1), asyncio.run(later(2)), loop.run_until_complete(later()), await later(4)",
            "(1, 2, 3, 4)",
        ),
        (
            "async def f():\n    async with asyncio.timeout(60): return await later()\nasyncio.run(f())",
            "3",
        ),
    ]:
        assert await box.text(code) == value
    nested = await box.run("async def outer(): asyncio.run(later())\nasyncio.run(outer())")
    assert "running event loop" in nested["error"]["evalue"]

    await box.text(
        "async def endless():\n    global turns\n    while True: turns = await later(turns + 1)\nturns = 0"
    )
    for code in [
        "asyncio.run(endless())",
        "loop.run_until_complete(endless())",
        "await later(); asyncio.run(endless())",
        "await later(); loop.run_until_complete(endless())",
        "async def inner(): asyncio.run(endless())\nawait asyncio.create_task(inner())",
    ]:
        assert ending(await box.run(code, timeout_s=0.3)) == ("timeout", "timeout", False), code
        await box.text("await later(); before = turns; await later(); await later(); assert turns == before")


SPAWNED = """
import dataclasses, multiprocessing, threading
from concurrent.futures import ProcessPoolExecutor
SCALE, LOCK, offset = 10, threading.Lock(), 0
@dataclasses.dataclass
class Point:
    x: int
def set_offset(value):
    global offset
    offset = value
def scaled(n): return n * SCALE + offset
def moved(point): return Point(scaled(point.x))
def locked(n):
    with LOCK: return n
spawn = multiprocessing.get_context('spawn')
"""


async def test_spawned_workers_know_what_cells_have_defined(box):
    await box.text(SPAWNED)
    with_pool = "with spawn.Pool(2, set_offset, [1]) as pool: got = pool.map(moved, [Point(0), Point(1)])"
    assert await box.text(f"{with_pool}\ngot == [Point(1), Point(11)]") == "True"
    forkserver = "ProcessPoolExecutor(1, multiprocessing.get_context('forkserver'))"
    assert await box.text(f"with {forkserver} as pool: print(*pool.map(scaled, [2]))") == "20"

    refused = await box.run("with spawn.Pool(1) as pool: pool.map(locked, [1])")
    assert ending(refused) == ("error", None, False)
    assert "'locked' could not be sent to a spawned process (TypeError: cannot pickle" in refused["text"]
    await box.text("LARGE = bytes(65 << 20)\ndef large(n): return len(LARGE)")
    refused = await box.run("with spawn.Pool(1) as pool: print(pool.map(scaled, [1])); pool.map(large, [1])")
    assert (printed(refused["outputs"]), "over 64 MB" in refused["text"]) == ("[10]\n", True)


async def test_a_pool_whose_worker_dies_fails_at_once(box):
    for code in [
        "pool.map(os._exit, [3, 3, 3], 1)",
        "pool.apply(os._exit, [3])",
        "[*pool.imap(os._exit, [3])]",
        "[*pool.imap_unordered(os._exit, [3])]",
        "\n    def too_late(n): return n\n    pool.map(too_late, [1])",
    ]:
        result = await box.run(f"import multiprocessing, os\nwith multiprocessing.Pool(1) as pool: {code}")
        assert "A worker of this pool died" in result["error"]["evalue"], code


async def test_small_things(shared):
    result = await shared.run("from IPython.display import JSON; JSON({'m': float('nan'), 'n': [-1e999, 1]})")
    assert [output["data"]["application/json"] for output in result["outputs"]] == [
        {"m": None, "n": [None, 1]}
    ]
    assert (await shared.run("raise ValueError('\\ud800')"))["error"]["ename"] == "ValueError"
    assert await shared.text("%%bash\r\nif true; then\r\n  echo a \\\r\n b\r\nfi\r\n") == "a b"
    assert await shared.text("!echo a \\\r\n b\r\n") == "a b"
    assert (
        await shared.text("import nest_asyncio, nest_asyncio2; nest_asyncio.apply is nest_asyncio2.apply")
        == "True"
    )
    await shared.upload("own_module.py", b"VALUE = 3")
    assert await shared.text("import own_module; own_module.VALUE") == "3"


async def test_an_interrupts_traceback_reads_no_more_than_its_own_lines(api):
    """Resolving every module's path, and parsing libraries' files, is what would outlast the grace period."""
    box = await api.create(limits=SMALL)
    await box.text(
        "import fractions, inspect, sys, threading, xml.dom.minidom\n"
        "parsed = []\n"
        "sys.addaudithook(lambda event, given: event == 'compile' and parsed.append(str(given[1])))"
    )
    for code, line in [("while True: pass", "while True"), ("threading.Event().wait()", "threading.py")]:
        stopped = await box.wait(await box.begin(code, timeout_s=1))
        assert ending(stopped) == ("timeout", "timeout", False)
        assert line in stopped["text"]
    await box.run("1 / 0")
    assert await box.text("[name for name in parsed if name.endswith('/threading.py')]") == "[]"
    assert await box.text("xml.dom.minidom.__file__ in inspect.modulesbyfile") == "False"


async def test_bash_does_not_complain_of_a_process_that_a_signal_ended(box):
    assert await box.text("k=7; PS1=$(printf %9000s); yes | head -1", language="bash") == "y"
    await box.post("/hibernate")
    for each in (box, await box.fork()):
        assert await each.text("yes $k | head -1; test -t 2 || echo pipe", language="bash") == "7\npipe"
