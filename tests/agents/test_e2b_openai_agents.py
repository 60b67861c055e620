"""With OpenAI's Agents SDK. It pins an older E2B SDK, and so has a virtual environment of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from interpreter.sandbox import host_tools
from tests.agents.test_e2b import variables
from tests.test_examples import blocks

FOLDER = Path(__file__).with_name("openai_agents")


@pytest.fixture(scope="module")
def python():
    """The environment's Python. It is made once for all workers, and kept for later runs."""
    requirements, venv = FOLDER / "requirements.txt", FOLDER / ".venv"
    stamp = venv / "installed.txt"
    with host_tools.locked_scratch(FOLDER / ".install", lambda message: None):
        if not stamp.exists() or stamp.read_text() != requirements.read_text():
            uv = find_uv_bin()
            host_tools.run("make an environment", [uv, "venv", "--clear", "--python", sys.executable, venv])
            host_tools.run("install the Agents SDK", [uv, "pip", "sync", "--python", venv, requirements])
            stamp.write_text(requirements.read_text())
    return venv / "bin/python"


@pytest.mark.parametrize(
    "chosen",
    [
        {"sandbox_type": "e2b"},
        pytest.param(
            {"sandbox_type": "e2b_code_interpreter", "pause_on_exit": True}, marks=pytest.mark.thorough
        ),
        pytest.param(
            {"sandbox_type": "e2b", "workspace_persistence": "snapshot"}, marks=pytest.mark.thorough
        ),
    ],
)
async def test_a_sandbox_agent_edits_and_runs_code_uses_a_terminal_and_is_resumed(
    python, tenant, tmp_path, chosen
):
    key = (await tenant.client()).token.replace("cb_", "e2b_")
    environment = os.environ | variables(tenant.operator.server) | {"E2B_API_KEY": key, "HOME": str(tmp_path)}
    # Compiling the SDK takes longer than running it.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    argv = [python, FOLDER / "agent.py", tmp_path, json.dumps(chosen), *blocks("e2b.md", "py")]
    done = subprocess.run(argv, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    patched, ran, _, typed, from_the_docs = seen["outputs"]
    assert "src/answer.py" in patched
    assert "exited with code 3" in ran and ran.endswith("42\n")
    assert "Hello, Ada" in typed and "exited with code 0" in typed
    assert from_the_docs.endswith("/workspace\n")
    assert (seen["kept"], seen["is_same"]) == ("42\n", "pause_on_exit" in chosen)


@pytest.mark.thorough
async def test_a_key_that_starts_e2b_is_checked_like_any_other(own_server):
    api = await own_server(operator_token="e2b_" + "0" * 40)
    for key, status in (("e2b_" + "0" * 40, 200), ("e2b_" + "1" * 40, 401), ("e2b_", 401)):
        assert (
            await api.request("GET", "/e2b/api/v2/sandboxes", headers={"X-API-Key": key})
        ).status == status
