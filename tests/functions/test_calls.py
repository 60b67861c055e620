"""Functions that code can call, on a real kernel, through the native API."""

import pytest

from tests.functions.helpers import ADD, ASK, answer, audited, post_answer, with_calls
from tests.support.client import printed, until


@pytest.mark.quick
@pytest.mark.every_backend
async def test_code_calls_a_function_in_a_loop_and_each_call_is_audited(box):
    code = "total = 0\nfor n in range(3):\n    print(n)\n    total = add(total, b=n)\ntotal"
    response = await box.request("POST", "/executions", {"code": code, "functions": [ADD]})
    cell, seen = response.expect(202), []
    while cell["status"] == "waiting_for_function":
        [call] = cell["function_calls"]
        seen.append((call["name"], call["arguments"], printed(cell["outputs"])))
        cell = await answer(box, cell, value=sum(call["arguments"].values()))
    assert seen == [
        ("add", {"a": 0, "b": 0}, "0\n"),
        ("add", {"a": 0, "b": 1}, "0\n1\n"),
        ("add", {"a": 1, "b": 2}, "0\n1\n2\n"),
    ]
    assert (cell["status"], cell["text"], cell["function_calls"]) == ("ok", "0\n1\n2\n3", [])
    calls, answers = await audited(box, "function_called"), await audited(box, "function_answered")
    assert [record["arguments"] for record in calls] == ['{"a":0,"b":0}', '{"a":0,"b":1}', '{"a":1,"b":2}']
    assert [record["call_id"] for record in answers] == [record["call_id"] for record in calls]
    assert {record["execution_id"] for record in calls + answers} == {cell["id"]}
    assert (await audited(box, "execution_requested"))[-1]["functions"] == ["add"]


async def test_threads_tasks_and_processes_call_at_once_and_get_their_own_answers(box):
    for code, functions in [
        (
            "from concurrent.futures import *\nlist(ThreadPoolExecutor(4).map(lambda n: ask(n=n), range(4)))",
            [ASK],
        ),
        ("import asyncio\nawait asyncio.gather(*(ask(n=n) for n in range(4)))", [ASK | {"awaitable": True}]),
        (
            "import multiprocessing as m\ndef f(n): return ask(n=n)\n"
            "with m.Pool(4) as p: r = p.map(f, range(4), 1)\nr",
            [ASK],
        ),
    ]:
        cell = await with_calls(box, await box.run(code, functions=functions), 4)
        for call in reversed(cell["function_calls"]):
            answered = await post_answer(box, cell, {"id": call["id"], "value": call["arguments"]["n"] * 10})
        assert answered.expect(200)["text"] == "[0, 10, 20, 30]"


async def test_errors_are_raised_in_the_code_and_bad_calls_never_reach_the_caller(box):
    cell = await box.run("try: ask()\nexcept FunctionError as e: print(e)\nask()", functions=[ASK])
    cell = await answer(box, await answer(box, cell, error="no such order"), error="<b>down</b>")
    assert printed(cell["outputs"]) == "ask(): no such order\n"
    assert (cell["error"]["ename"], cell["error"]["evalue"]) == ("FunctionError", "ask(): <b>down</b>")
    assert "hooks" not in cell["text"]
    for code, error, why in [
        ("add(1, 'two')", "TypeError", "at b, 'two' is not of type 'number'"),
        ("add(1)", "TypeError", "'b' is a required property"),
        ("add(1, 2, c=3)", "TypeError", "'c' was unexpected"),
        ("add(1, 2, 3)", "TypeError", "takes 2 arguments by position"),
        ("add(1, a=2)", "TypeError", "two values for the argument 'a'"),
        ("add(1, float('nan'))", "TypeError", "not JSON compliant"),
        ("add(1, object())", "TypeError", "a object is not JSON"),
        ("add(1, 'x' * 2**20)", "ValueError", "the limit is 1,048,576"),
        ("x = 1\nfor _ in range(100): x = [x]\nadd(1, x)", "TypeError", "more than 64 levels deep"),
        ("ask()", "FunctionError", "not among the functions that were sent with this cell"),
    ]:
        cell = await box.run(code, functions=[ADD])
        assert cell["error"]["ename"] == error and why in cell["error"]["evalue"], code
    verdicts = [record["verdict"] for record in await audited(box, "function_called")]
    assert verdicts == ["allow"] * 2 + ["deny"] * 4


async def test_code_that_writes_to_the_socket_itself_is_checked_all_the_same(box):
    code = """
import socket
address = "\\0cellblock.functions." + get_ipython().kernel.get_parent()["header"]["msg_id"]
infinite = b'{"name": "add", "arguments": {"a": 1e999, "b": 1}}'
for line in [b'{"name": "other", "arguments": {}}', b'\\xff[', infinite]:
    with socket.socket(socket.AF_UNIX) as s:
        s.connect(address); s.sendall(line + b"\\n"); print(b"error" in s.makefile("rb").read())
"""
    assert await box.text(code, functions=[ADD]) == "True\nTrue\nTrue"
    assert "function_call" not in {event["type"] for event in await box.events()}


async def test_a_large_value_reaches_the_code_and_neither_the_result_nor_the_log(box):
    cell = await box.run(
        "import numpy, datetime\nlen(ask(a=numpy.arange(2), d=datetime.date(2020, 1, 2)))", functions=[ASK]
    )
    assert cell["function_calls"][0]["arguments"] == {"a": [0, 1], "d": "2020-01-02"}
    too_large = await post_answer(
        box, cell, {"id": cell["function_calls"][0]["id"], "value": "x" * (9 << 20)}
    )
    assert too_large.status == 413
    assert (await answer(box, cell, value='"' * (3 << 20)))["text"] == str(3 << 20)
    assert len(str(await box.events())) < 10_000


async def test_a_function_is_no_variable_and_gives_back_the_name_that_it_took(box):
    await box.text("ask = 5")
    text = await box.text("help(add); callable(ask)", functions=[ADD, ASK, {"name": "len"}])
    assert "add(a, b)" in text and "Add two numbers." in text and text.endswith("True")
    assert await box.text("ask, len('ab')") == "(5, 2)"
    assert [variable["name"] for variable in (await box.get("/variables"))["items"]] == ["ask"]


async def test_only_the_codes_own_time_counts_towards_its_limit(box):
    cell = await box.run("ask()\nprint('answered')\nwhile True: pass", functions=[ASK], timeout_s=2)
    assert (await box.command("sleep", "3.5"))["status"] == "ok"
    cell = await answer(box, cell, value=None)
    assert (cell["status"], printed(cell["outputs"])) == ("timeout", "answered\n")


async def test_a_call_ends_with_its_cell_or_when_the_code_stops_waiting(box):
    cell = await box.run("x = 1; ask()", functions=[ASK])
    cancelled = await box.post(f"/executions/{cell['id']}/cancel")
    assert (cancelled["status"], cancelled["function_calls"]) == ("cancelled", [])
    late = await post_answer(box, cell, {"id": cell["function_calls"][0]["id"], "value": 1})
    assert late.refusal == (409, "call_not_pending") and "cancelled" in late.message

    code = (
        "import asyncio\nfirst = asyncio.ensure_future(ask(n=1))\nawait ask(n=2)\n"
        "first.cancel()\nawait ask(n=3) + x"
    )
    cell = await with_calls(box, await box.run(code, functions=[ASK | {"awaitable": True}]), 2)
    ids = {call["arguments"]["n"]: call["id"] for call in cell["function_calls"]}
    async with box.socket() as socket:
        await socket.send_json(
            {"type": "function_result", "execution_id": cell["id"], "id": ids[2], "value": 0}
        )
        while (event := (await until(socket, "function_result"))[-1])["id"] != ids[1]:
            pass
    assert event["was_answered"] is False
    assert (await answer(box, await box.wait(cell), value=1))["text"] == "2"


async def test_a_dry_run_makes_no_call_and_a_rollback_keeps_those_that_were_made(box):
    dry = await box.run("ask()", functions=[ASK], dry_run=True)
    assert dry["error"]["evalue"] == "ask() was not called, because this is a dry run."
    assert await audited(box, "function_called") == []
    cell = await answer(
        box, await box.run("x = ask()\n1 / x", functions=[ASK], rollback_on_error=True), value=0
    )
    assert (cell["status"], cell["rolled_back"]) == ("error", True)
    assert await box.text("'x' in dir()") == "False"
    assert len(await audited(box, "function_called")) == 1


async def test_a_waiting_cell_hibernates_and_an_answer_wakes_it(box):
    cell = await box.run("x = 40\nfor _ in range(2): x += ask()\nx", functions=[ASK])
    for _ in range(2):
        assert (await box.post("/hibernate"))["state"] == "hibernated"
        assert (await box.wait(cell))["function_calls"] == cell["function_calls"]
        assert (await box.get())["state"] == "hibernated"
        cell = await answer(box, cell, value=1)
    assert (cell["text"], cell["state_lost"]) == ("42", False)


async def test_calls_that_wait_together_have_a_limit_on_their_size(box):
    code = "import asyncio\ncalls = [asyncio.ensure_future(ask(x='x' * 10**6)) for _ in range(9)]\n"
    code += (
        "done, _ = await asyncio.wait(calls, return_when='FIRST_COMPLETED')\nprint(done.pop().exception())"
    )
    cell = await box.run(code, functions=[ASK | {"awaitable": True}], wait=False)
    async with box.stream("GET", f"/executions/{cell['id']}") as events:
        await events.read()
    assert "over 8 MiB of arguments" in (await box.wait(cell))["text"]
