import asyncio
from contextlib import asynccontextmanager

import pytest

from interpreter import InspectConfig
from tests.support.client import SMALL
from tests.support.server import TOKEN


@pytest.fixture
def provider(api, monkeypatch):
    """Found as Inspect finds it, by its entry point."""
    from inspect_ai.util._sandbox.registry import registry_find_sandboxenv

    monkeypatch.setenv("CELLBLOCK_URL", api.server.url)
    monkeypatch.setenv("CELLBLOCK_TOKEN", TOKEN)
    return registry_find_sandboxenv("cellblock")


@asynccontextmanager
async def sample(provider, config, **metadata):
    environments = await provider.sample_init("checks", config, metadata)
    yield environments["default"]
    await provider.sample_cleanup("checks", config, environments, False)


@pytest.fixture
async def sandbox(provider):
    async with sample(provider, None) as environment:
        yield environment


async def failed_checks(sandbox):
    """One test, not fifty: collecting them would have every worker import Inspect."""
    from inspect_ai.util._sandbox import self_check

    async def outcome(name):
        try:
            await getattr(self_check, name)(sandbox)
        except Exception as error:
            return error

    # These mostly sleep.
    waiting = {
        name: asyncio.create_task(outcome(name)) for name in self_check.__all__ if "timeout_kills" in name
    }
    outcomes = {name: await outcome(name) for name in self_check.__all__ if name not in waiting}
    outcomes |= {name: await task for name, task in waiting.items()}
    assert len(outcomes) >= 50
    return {name: error for name, error in outcomes.items() if error}


@pytest.mark.thorough
@pytest.mark.timeout(400)
async def test_all_of_inspects_own_checks_pass(provider):
    """Three of them add a user as root, and three others need a default user that a file's mode binds."""
    async with sample(provider, InspectConfig(root=True, user="user")) as sandbox:
        assert await failed_checks(sandbox) == {}


@pytest.mark.thorough
@pytest.mark.timeout(400)
async def test_without_root_only_the_checks_that_add_a_user_fail(sandbox):
    failures = {name: type(error).__name__ for name, error in (await failed_checks(sandbox)).items()}
    names = ("test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user")
    assert failures == dict.fromkeys(names, "SandboxUserUnsupportedError")


async def test_a_compose_file_with_one_service_is_read_and_any_other_is_refused(provider, api, tmp_path):
    service = ["image: default", "working_dir: /task", "environment: [ID=$SAMPLE_METADATA_ID]", "init: true"]
    lines = ["version: '3'", "services:", "  default:", *(f"    {line}" for line in service), ""]
    (path := tmp_path / "compose.yaml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    async with sample(provider, str(path), id=7) as sandbox:
        await sandbox.write_file("given", "text")
        assert (
            await sandbox.exec(["sh", "-c", "echo $ID $PWD $(id -un) *"])
        ).stdout == "7 /task root given\n"

    path.write_text("services: {default: {image: default}, database: {image: default}}")
    for config, cause in (
        (path, "has 2 services: default, database"),
        ("Dockerfile", "builds no Dockerfile"),
    ):
        with pytest.raises(ValueError, match=cause):
            await provider.sample_init("checks", str(config), {})
    with pytest.raises(RuntimeError, match=r"could not be prepared.*nobody-at-all"):
        await provider.sample_init("checks", InspectConfig(root=True, user="nobody-at-all"), {})
    left = (await api.request("GET", "/v1/sessions")).json["items"]
    assert [session for session in left if "inspect_task" in session["metadata"]] == []


async def test_long_output_is_whole_up_to_inspects_limit_and_a_lost_session_is_no_failed_command(sandbox):
    from inspect_ai.util import OutputLimitExceededError, SandboxUnavailableError, SandboxUserUnsupportedError

    with pytest.raises(SandboxUserUnsupportedError, match="root=True"):
        await sandbox.exec(["true"], user="root")
    assert (await sandbox.exec(["seq", "300000"])).stdout == "".join(f"{n + 1}\n" for n in range(300_000))
    with pytest.raises(OutputLimitExceededError):
        await sandbox.exec(["seq", "1500000"])
    await sandbox.session.delete()
    with pytest.raises(SandboxUnavailableError):
        await sandbox.exec(["true"])


@pytest.mark.thorough
def test_an_eval_with_the_mock_model(provider, client, tmp_path):
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.log import read_eval_log
    from inspect_ai.model import ModelOutput, ModelUsage, get_model
    from inspect_ai.scorer import includes
    from inspect_ai.solver import generate, use_tools
    from inspect_ai.tool import bash, python

    def scripted(messages, *_):
        """Has one tool make a file and the other read it, then repeats what it was told."""
        results = [message.text for message in messages if message.role == "tool"]
        calls = [
            ("bash", {"command": "cat n start > both"}),
            ("python", {"code": "print(sum(map(int, open('both'))))"}),
        ]
        is_done = len(results) == len(calls)
        output = (
            ModelOutput.from_content("mock", results[-1])
            if is_done
            else ModelOutput.for_tool_call("mock", *calls[len(results)])
        )
        # Otherwise Inspect would fetch a tokenizer to count them.
        output.usage = ModelUsage(input_tokens=1, output_tokens=1, total_tokens=2)
        return output

    config = InspectConfig(limits=SMALL, env={"START": "100"})
    task = Task(
        dataset=[
            Sample("Add.", target=str(100 + n), files={"n": f"{n}\n"}, setup="echo $START > start")
            for n in (1, 2)
        ],
        solver=[use_tools(bash(), python()), generate()],
        scorer=includes(),
        sandbox=("cellblock", config),
    )
    [log] = eval(
        task, get_model("mockllm/model", custom_outputs=scripted), log_dir=str(tmp_path), display="none"
    )
    assert log.status == "success", log.error
    assert (log.results.completed_samples, log.results.scores[0].metrics["accuracy"].value) == (2, 1)
    assert read_eval_log(log.location).eval.sandbox.config == config
    assert [found for found in client.sessions() if "inspect_task" in found.metadata] == []


@pytest.mark.thorough
@pytest.mark.parametrize("config", [None, InspectConfig(root=True), InspectConfig(root=True, user="user")])
def test_the_tools_that_inspect_installs_in_a_sandbox(provider, tmp_path, config):
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.solver import solver
    from inspect_ai.tool import bash_session, text_editor

    seen = []

    @solver
    def edit_and_show():
        async def solve(state, _):
            await text_editor()(command="create", path="/workspace/a", file_text="edited")
            seen.append(await bash_session()(action="type_submit", input="cat a"))
            return state

        return solve

    task = Task([Sample("Edit.")], solver=edit_and_show(), sandbox=("cellblock", config))
    [log] = eval(task, "mockllm/model", log_dir=str(tmp_path), display="none")
    assert log.status == "success", log.error
    assert "edited" in seen[0]
