"""What a thread, task or process outputs after its cell has ended is in the next result."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.common import limits
from interpreter.sessions.state.background_output import BackgroundOutput
from tests.support.client import SMALL, eventually, printed
from tests.support.jupyter import channels

START, END = "[From background work of earlier cells:]", "[End of background output]"
# `when_told` does its work in a thread, once the file of that name has been uploaded.
HELPERS = """
import asyncio, os, threading, time
def when_told(name, work):
    def wait_and_work():
        while not os.path.exists(f'/tmp/{name}'):
            time.sleep(0.02)
        work()
    (thread := threading.Thread(target=wait_and_work)).start()
    return thread
"""


async def tell(box, name, and_wait_for):
    async def has_printed():
        return and_wait_for in printed([event for event in await box.events() if "output" in event])

    await box.upload(f"/tmp/{name}", b"")
    await eventually(has_printed)


async def test_the_next_result_shows_it_once_and_apart_from_its_own(api, box):
    await box.text(f"{HELPERS}\nthread = when_told('a', lambda: (print(42), display('shown'), 1 / 0))")
    result = await box.run("open('/tmp/a', 'w').close(); thread.join(); print('own')")
    assert (result["status"], printed(result["outputs"])) == ("ok", "own\n")
    assert printed(result["background_outputs"]) == "42\n"
    assert result["text"].startswith(f"{START}\n42\n'shown'\nException in thread")
    assert result["text"].endswith(f"ZeroDivisionError: division by zero\n{END}\nown\n")
    assert "/opt/cellblock" not in result["text"]
    assert (await box.get(f"/executions/{result['id']}"))["text"] == result["text"]
    assert await box.text("1") == "1"

    task = "go = asyncio.Event()\nasync def late():\n    await go.wait(); print('task')"
    await box.text(f"{task}\ntask = asyncio.create_task(late())")
    assert await box.text("go.set(); await task") == f"{START}\ntask\n{END}"

    failing = "async def fail():\n    await go.wait(); 1 / 0\ngo.clear(); task = asyncio.create_task(fail())"
    await box.text(failing)
    reported = await box.text("go.set(); await asyncio.wait([task]); await asyncio.sleep(0)")
    assert reported.startswith(f"{START}\nException in task") and "ZeroDivisionError" in reported
    await box.text(failing)
    assert await box.text("go.set()\ntry: await task\nexcept ZeroDivisionError: print('caught')") == "caught"

    await box.text("!(until [ -e /tmp/b ]; do sleep 0.02; done; echo process) &")
    await tell(box, "b", and_wait_for="process")
    assert await box.text("echo other kernel", language="bash") == "other kernel"
    async with channels(api, box.id) as kernel:
        assert (await kernel.run("print('notebook')")).printed() == "notebook\n"
        assert await box.text("1") == f"{START}\nprocess\n{END}\n1"

        starting = await kernel.submit("thread = when_told('c', lambda: print('for the notebook'))")
        await kernel.finish(starting)
        assert await box.text("open('/tmp/c', 'w').close(); thread.join()") == "[No output]"
        assert (await kernel.child(starting, "stream"))["content"]["text"] == "for the notebook\n"


async def test_a_flood_of_it_pushes_out_no_answer(box):
    await box.text(f"{HELPERS}\nthread = when_told('a', lambda: [print(n, 'x' * n) for n in range(600)])")
    result = await box.run("open('/tmp/a', 'w').close(); thread.join(); print('y' * 11_000)")
    assert result["text"].count("y" * 11_000) == 1
    assert printed(result["background_outputs"]).endswith(f"599 {'x' * 599}\n")
    assert len(printed(result["background_outputs"])) == limits.BACKGROUND_STREAM_CHARS
    assert (len(result["text"]) <= 16_000, "Of the background output" in result["notes"][0]) == (True, True)


async def test_it_lasts_through_a_dry_run_a_fork_hibernation_and_the_servers_death(own_server):
    api = await own_server()
    box = await api.create(limits=SMALL)
    await box.text(f"{HELPERS}\nthread = when_told('a', lambda: print(42))")
    await tell(box, "a", and_wait_for="42")
    expected = f"{START}\n42\n{END}\n1"
    assert (await box.text("1", dry_run=True)).startswith(expected)
    assert await (await box.fork()).text("1") == expected
    await box.post("/hibernate")
    api.server.kill()
    api.server.start()
    assert [await box.text("1"), await box.text("1")] == [expected, "1"]


def stream(name, text):
    return {"output_type": "stream", "name": name, "text": text}


def display(size):
    return {"output_type": "display_data", "data": {"text/plain": "d" * size}, "metadata": {}}


@given(
    st.lists(
        st.builds(stream, st.sampled_from(["stdout", "stderr"]), st.text("abc", min_size=1, max_size=30))
        | st.builds(display, st.integers(0, 300)),
        max_size=30,
    )
)
def test_what_is_kept_is_the_newest_within_the_limits_and_the_rest_is_counted(outputs):
    def text_of(some):
        return "".join(output.get("text", "") for output in some)

    kept = BackgroundOutput()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"STREAM_CHARS": 50, "RICH_BYTES": 300, "OUTPUTS": 5}.items():
            patch.setattr(limits, f"BACKGROUND_{name}", value)
        for output in outputs:
            kept.add(output)
    rich = [output["data"]["text/plain"] for output in kept.outputs if "data" in output]
    assert text_of(kept.outputs) == text_of(outputs)[kept.omitted_chars :]
    assert len(rich) + kept.omitted_outputs == sum("data" in output for output in outputs)
    assert len(text_of(kept.outputs)) <= 50 and len("".join(rich)) <= 300 and len(kept.outputs) <= 5
    assert not outputs or "data" in outputs[-1] or text_of(kept.outputs).endswith(outputs[-1]["text"])
