import hashlib
import os

import pytest

from tests.support.client import ending, eventually, server_sent


@pytest.mark.quick
async def test_a_command_gets_its_input_folder_and_environment(box):
    script = 'cat; pwd; echo "$A" "$0" >&2; exit 3'
    result = await box.command("sh", "-c", script, "$(not run)", stdin="é\n", cwd="/tmp", env={"A": "a"})
    assert (result["status"], result["exit_code"]) == ("error", 3)
    assert (result["stdout"], result["stderr"]) == ("é\n/tmp\n", "a $(not run)\n")
    assert result in (await box.get("/commands"))["items"]


async def test_one_that_cannot_start_is_a_result(shared):
    missing = await shared.command("no-such-program")
    assert (missing["exit_code"], missing["stderr"]) == (127, "no-such-program: No such file or directory\n")
    assert (await shared.command("/etc/passwd"))["exit_code"] == 126
    assert "/nowhere: not a folder" in (await shared.command("true", cwd="/nowhere"))["stderr"]


async def test_large_input_whether_read_or_not(shared):
    assert (await shared.command("wc", "-c", stdin="x" * 3_000_000))["stdout"] == "3000000\n"
    assert (await shared.command("true", stdin="x" * 3_000_000))["status"] == "ok"


async def test_it_can_be_fed_bytes_and_streamed(shared):
    command, data = await shared.command("sha256sum", keep_stdin_open=True, wait=False), os.urandom(500_000)
    path = f"/commands/{command['id']}"
    async with shared.stream("GET", path) as response:
        (await shared.request("POST", f"{path}/stdin", data=data)).expect(204)
        (await shared.request("POST", f"{path}/stdin?close=true", data=data)).expect(204)
        started, output, finished = [event async for event in server_sent(response)]
    assert (started["argv"], finished["exit_code"]) == (["sha256sum"], 0)
    assert output["text"].split()[0] == hashlib.sha256(data * 2).hexdigest()
    assert (await shared.request("POST", f"{path}/stdin", data=b"late")).refusal == (409, "already_finished")


async def test_it_can_be_signalled_or_cancelled(shared):
    command = await shared.command("sleep", "600", wait=False)
    assert (await shared.request("POST", f"/commands/{command['id']}/stdin", data=b"x")).refusal == (
        409,
        "stdin_closed",
    )
    (await shared.request("POST", f"/commands/{command['id']}/signal", {"signal": "SIGUSR1"})).expect(204)
    result = await shared.wait(command)
    assert (result["status"], result["exit_code"]) == ("killed", -10)
    command = await shared.command("sleep", "600", wait=False)
    assert (await shared.request("POST", f"/commands/{command['id']}/cancel")).json["status"] == "cancelled"


async def test_a_timeout_ends_all_that_it_started(box):
    result = await box.command(
        "sh", "-c", "trap '' TERM; echo so far; setsid sleep 600 & sleep 600", timeout_s=4
    )
    assert (ending(result), result["stdout"]) == (("timeout", "timeout", False), "so far\n")
    assert (await box.command("pgrep", "sleep"))["stdout"] == ""


async def test_what_it_leaves_in_the_background_neither_holds_it_nor_dies(box):
    result = await box.command("sh", "-c", "(sleep .5; echo late; touch done) & echo early > /dev/stdout")
    assert (result["status"], result["stdout"]) == ("ok", "early\n")

    async def is_done():
        return (await box.file("GET", "done")).status == 200

    await eventually(is_done)


async def test_long_output_keeps_both_ends(shared):
    result = await shared.command("seq", "1000000")
    assert result["truncated"]
    assert result["stdout"].startswith("1\n2\n")
    assert result["stdout"].endswith("\n1000000\n")
    assert "characters left out" in result["stdout"]
