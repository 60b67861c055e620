"""Real clients, unmodified. Open WebUI is too heavy to install, so its requests are made here."""

import json
import os
import subprocess
import sys
import unittest
import uuid
from pathlib import Path

import jupyter_kernel_test
import nbformat
import pytest
import websockets
from autogen_core import CancellationToken
from autogen_core.code_executor import CodeBlock
from autogen_ext.code_executors.docker_jupyter import DockerJupyterCodeExecutor
from autogen_ext.code_executors.docker_jupyter._jupyter_server import JupyterConnectionInfo
from jupyter_kernel_client import JupyterKernelClient

from tests.support.client import connect, printed
from tests.support.jupyter import cell
from tests.support.server import TOKEN

pytestmark = pytest.mark.every_backend

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
MANAGER = "jupyter_server.gateway.managers.GatewayKernelManager"
NBCLIENT = f"""
import sys, nbclient, nbformat
notebook = nbformat.read(sys.argv[1], 4)
nbclient.NotebookClient(notebook, kernel_manager_class={MANAGER!r}, allow_errors=True).execute()
nbformat.write(notebook, sys.argv[2])"""
PAPERMILL = (
    f"import sys, papermill; papermill.execute_notebook(*sys.argv[1:], kernel_manager_class={MANAGER!r})"
)


def execute(script, source, server, folder, prefix="", token=TOKEN):
    """In a process of its own, as the gateway client is configured once for each. It waits by spinning."""
    environment = {**os.environ, "JUPYTER_GATEWAY_URL": f"{server.url}/t/{token}{prefix}"}
    subprocess.run(
        ["nice", "-19", sys.executable, "-c", script, source, folder / "out.ipynb"],
        env=environment,
        check=True,
    )
    notebook = nbformat.read(folder / "out.ipynb", 4)
    return notebook, [output for cell in notebook.cells for output in cell.get("outputs", [])]


def kinds(outputs):
    return [kind for output in outputs for kind in output.get("data", [output.output_type])]


@pytest.mark.thorough(on="docker")
def test_papermill_runs_the_analysis_and_leaves_no_session(server, tmp_path):
    open_sessions = "SELECT id FROM sessions WHERE closed_at IS NULL"
    before = server.query(open_sessions)
    _, outputs = execute(PAPERMILL, NOTEBOOKS / "analysis.ipynb", server, tmp_path)
    assert (kinds(outputs).count("image/png"), kinds(outputs).count("text/html")) == (2, 1)
    assert "Right for 98% of the wines" in printed(outputs)
    assert "means.xlsx" in printed(outputs)
    assert printed(outputs, "stderr") == ""
    assert server.query(open_sessions) == before


@pytest.mark.thorough
async def test_nbclient_runs_the_notebook_on_limits(server, box, tmp_path):
    _, outputs = execute(NBCLIENT, NOTEBOOKS / "limits.ipynb", server, tmp_path, f"/s/{box.id}")
    assert "error" not in kinds(outputs)
    assert (printed(outputs).count("refused"), printed(outputs).count("allowed")) == (4, 0)
    for seen in ("gVisor", "uid=1000", "['lo']", "exit status -9"):
        assert seen in printed(outputs)
    assert "the process 'python' was killed" in printed(outputs, "stderr")


@pytest.mark.thorough(on="docker")
async def test_nbclient_runs_widgets_and_survives_binary_ones_and_a_crash(server, box, tmp_path):
    source = nbformat.read(NOTEBOOKS / "widgets.ipynb", 4)
    extra = [
        "import ipywidgets; ipywidgets.Image(value=b'\\xff')",
        "open('left', 'w'); import os; os._exit(3)",
        "7",
    ]
    source.cells += map(nbformat.v4.new_code_cell, extra)
    nbformat.write(source, tmp_path / "in.ipynb")
    notebook, outputs = execute(NBCLIENT, tmp_path / "in.ipynb", server, tmp_path, f"/s/{box.id}")
    assert outputs[0].data["text/plain"].startswith("π is about 3.14")
    assert "40/40" in printed(outputs, "stderr")
    widgets = notebook.metadata.widgets["application/vnd.jupyter.widget-state+json"].state.values()
    [captured] = (widget.state.outputs for widget in widgets if widget.model_name == "OutputModel")
    assert "image/png" in captured[0].data
    assert "binary data was left out" in printed(notebook.cells[-3].outputs, "stderr")
    assert [output.ename for output in outputs if output.output_type == "error"] == ["KernelExited"]
    assert outputs[-1].data == {"text/plain": "7"}
    assert await box.download("left") == b""


@pytest.mark.quick
def test_jupyter_kernel_client(server):
    with JupyterKernelClient(server_url=server.url, token=TOKEN) as kernel:
        kernel.execute("k = 7")
        result = kernel.execute("print(k); k + 1")
        assert (result["status"], printed(result["outputs"])) == ("ok", "7\n")
        assert result["outputs"][-1]["data"] == {"text/plain": "8"}
        assert "k" in [variable["name"] for variable in kernel.list_variables()]
        kernel.restart()
        assert kernel.execute("k")["outputs"][0]["ename"] == "NameError"


@pytest.mark.thorough(on="docker")
async def test_autogen(server, tmp_path):
    connection = JupyterConnectionInfo(host="127.0.0.1", port=server.port, use_https=False, token=TOKEN)
    async with DockerJupyterCodeExecutor(connection, output_dir=tmp_path) as executor:

        async def run(*codes):
            blocks = [CodeBlock(code=code, language="python") for code in codes]
            return await executor.execute_code_blocks(blocks, CancellationToken())

        result = await run("k = 7; print('\\1' * 2_000_000)", "from PIL import Image; Image.new('L', (k, k))")
        assert (result.exit_code, result.output.count("\1")) == (0, 2_000_000)
        assert result.output_files[0].read_bytes().startswith(b"\x89PNG")
        await executor.restart()
        assert "NameError" in (await run("k")).output
        assert "exited with code 3" in (await run("import os; os._exit(3)")).output


async def as_open_webui(server, base, code):
    """Its version 0.12: a new kernel for each run, and the code sent at once."""
    async with connect(server, token=None) as client:
        kernel_id = (await client.request("POST", f"{base}api/kernels?token={TOKEN}")).expect(201)["id"]
        url = f"ws://127.0.0.1:{server.port}{base}api/kernels/{kernel_id}/channels?token={TOKEN}"
        request_id, seen = uuid.uuid4().hex, []
        header = {"msg_id": request_id, "msg_type": "execute_request", "username": "user", "date": ""}
        header |= {"session": uuid.uuid4().hex, "version": "5.3"}
        async with websockets.connect(url) as socket:
            request = {"header": header, "parent_header": {}, "metadata": {}, "content": cell(code)}
            await socket.send(json.dumps({**request, "channel": "shell"}))
            while {"execution_state": "idle"} not in seen:
                message = json.loads(await socket.recv())
                if (
                    message["parent_header"].get("msg_id") == request_id
                    and message["msg_type"] != "execute_reply"
                ):
                    seen.append(message["content"])
        assert (await client.request("DELETE", f"{base}api/kernels/{kernel_id}?token={TOKEN}")).status == 204
    return seen


@pytest.mark.thorough(on="docker")
async def test_open_webui_keeps_state_only_under_a_sessions_url(server, shared):
    assert (
        printed(await as_open_webui(server, "/s/shared/", "in_chat = 7; print('é' * 2**20)"))
        == "é" * 2**20 + "\n"
    )
    assert printed(await as_open_webui(server, "/s/shared/", "print(in_chat)")) == "7\n"
    assert "NameError" in str(await as_open_webui(server, "/", "in_chat"))


@pytest.mark.thorough(on="docker")
def test_jupyter_kernel_tests_checks(server):
    class Checks(jupyter_kernel_test.KernelTests):
        language_name, file_extension = "python", ".py"
        code_hello_world = "print('hello, world')"
        code_stderr = "import sys; print('x', file=sys.stderr)"
        completion_samples = ({"text": "zi", "matches": {"zip"}},)
        complete_code_samples, incomplete_code_samples, invalid_code_samples = (
            ("1",),
            ("def f():",),
            ("import = 7",),
        )
        code_page_something, code_inspect_sample = "zip?", "zip"
        code_generate_error = "1/0"
        code_execute_result = ({"code": "1+2+3", "result": "6"}, {"code": "1*2*4", "result": "8"})
        code_display_data = ({"code": "display({'text/html': '<b>'}, raw=True)", "mime": "text/html"},)
        code_history_pattern, supported_history_operations = "1?2?3", ("tail", "search")
        code_clear_output = "from IPython.display import clear_output; clear_output()"

        @classmethod
        def setUpClass(cls):
            kernel = cls.enterClassContext(JupyterKernelClient(server_url=server.url, token=TOKEN))
            cls.kc = kernel._manager.client

        @classmethod
        def tearDownClass(cls):
            pass

    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(Checks).run(result)
    assert [traceback for _, traceback in result.errors + result.failures] == []
    # IPython numbers the current session 0 in a range, which fails that check on any server.
    assert [reason for _, reason in result.skipped] == ["History range not supported"]
    assert result.testsRun == 12
