"""Code that asks for input gets an answer or an error, and never hangs."""

import pytest

from tests.support.client import ending, until


async def test_without_allow_input_it_is_an_error_at_once(shared):
    result = await shared.run("input('city?')")
    assert result["error"]["ename"] == "StdinNotImplementedError"
    assert "allow_input" in result["text"]


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "!read -p 'go? ' reply; echo $?"),
        ("python", "import sys; print(len(sys.stdin.read()) + 1)"),
        ("python", "import subprocess; print(subprocess.call(['cat']) + 1)"),
        ("bash", "read -p 'go? ' reply; echo $?"),
    ],
)
async def test_reading_stdin_gives_its_end(shared, language, code):
    assert await shared.text(code, language=language) == "1"


@pytest.mark.any_runsc
@pytest.mark.quick
async def test_each_prompt_is_answered_over_http(shared):
    asking = await shared.request(
        "POST", "/executions", {"code": "print('hi'); input('city?') + input('more?')", "allow_input": True}
    )
    execution = asking.expect(202)
    assert (execution["status"], execution["input_request"]) == (
        "waiting_for_input",
        {"prompt": "city?", "password": False},
    )
    assert execution["text"] == "hi\n[Waiting for input. The prompt is: 'city?']"
    path = f"/executions/{execution['id']}/input"
    assert (await shared.request("POST", path, {"value": "Zürich"})).expect(202)["input_request"][
        "prompt"
    ] == "more?"
    result = (await shared.request("POST", path, {"value": "!"})).expect(200)
    assert (result["text"], result["input_request"]) == ("hi\n'Zürich!'", None)
    assert (await shared.request("POST", path, {"value": "again"})).refusal == (409, "not_waiting_for_input")


@pytest.mark.any_runsc
@pytest.mark.quick
async def test_a_prompt_is_answered_after_a_reconnect(box):
    async with box.socket() as socket:
        await socket.send_json({"type": "execute", "code": "print(input('city?'))", "allow_input": True})
        prompt = (await until(socket, "input_request"))[-1]
    async with box.socket(after=prompt["seq"]) as socket:
        await socket.send_json({"type": "input", "value": "Oslo"})
        reply, output, finished = await until(socket, "finished")
    assert (reply["value"], output["output"]["text"], finished["status"]) == ("Oslo", "Oslo\n", "ok")


async def test_a_prompt_can_be_interrupted_or_time_out(shared):
    asking = await shared.run("k = 7; input()", allow_input=True)
    (await shared.request("POST", "/interrupt")).expect(200)
    assert ending(await shared.wait(asking)) == ("interrupted", None, False)

    asking = await shared.run("input()", allow_input=True, timeout_s=2.5)
    async with shared.socket(after=(await shared.events())[-2]["seq"]) as socket:
        assert (await until(socket, "finished"))[-1]["status"] == "timeout"
    assert await shared.text("k") == "7"


@pytest.mark.any_runsc
async def test_a_password_is_stored_and_logged_nowhere(own_server):
    api = await own_server(log_level="debug")
    box = await api.create()
    asking = await box.run("import getpass; len(getpass.getpass('secret?'))", allow_input=True)
    assert asking["input_request"] == {"prompt": "secret?", "password": True}
    path = f"/executions/{asking['id']}/input"
    assert b"hunter2" not in (await box.request("POST", path, {"value": ["hunter2hunter2"]})).body
    assert (await box.request("POST", path, {"value": "hunter2hunter2"})).expect(200)["text"] == "14"
    assert [event["value"] for event in await box.events() if event["type"] == "input_reply"] == [None]
    stored = [api.server.log_path, *api.server.data_dir.glob("cellblock.db*")]
    assert not any(b"hunter2" in path.read_bytes() for path in stored)
