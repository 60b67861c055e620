"""Runs the examples in the docs, as they are written."""

import asyncio
import io
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import redirect_stdout
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.support.server import TOKEN

DOCS = Path(__file__).parent.parent / "docs"
PLOT = {"code": "import matplotlib.pyplot as plt; plt.plot([2, 3, 5])"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)


class ScriptedModel(BaseHTTPRequestHandler):
    """Speaks for both vendors. It asks for a plot, then says whether it was sent a PNG."""

    def do_POST(self):
        request = self.rfile.read(int(self.headers["Content-Length"]))
        is_first = len(json.loads(request)["messages"]) == 1
        said = f"Saw a picture: {b'iVBOR' in request}"
        if self.path.endswith("/messages"):
            use = {"type": "tool_use", "id": "1", "name": "run_code", "input": PLOT}
            reply = {"role": "assistant", "content": [use if is_first else {"type": "text", "text": said}]}
        else:
            call = {
                "type": "function",
                "id": "1",
                "function": {"name": "run_code", "arguments": json.dumps(PLOT)},
            }
            reply = {
                "choices": [
                    {"message": {"role": "assistant", "content": said, "tool_calls": [call] * is_first}}
                ]
            }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


@pytest.fixture
def surroundings(api, monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), ScriptedModel) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        variables = {"CELLBLOCK_URL": api.server.url, "CELLBLOCK_TOKEN": TOKEN, "INSPECT_DISPLAY": "none"}
        for vendor in ("ANTHROPIC", "OPENAI"):
            variables |= {
                f"{vendor}_BASE_URL": f"http://127.0.0.1:{model.server_port}",
                f"{vendor}_API_KEY": "none",
            }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(tmp_path)
        yield
        model.shutdown()


@pytest.mark.usefixtures("surroundings")
@pytest.mark.parametrize(
    ("page", "count", "printed"),
    [
        ("sdk.md", 2, "Oslo\nLima\n"),
        ("agents.md", 5, "Saw a picture: True\n" * 2 + "one\ntwo\n"),
        ("e2b.md", 1, ""),
        ("tenants.md", 1, "deleted\nok\n"),
        ("harnesses.md", 3, ""),
        ("root.md", 1, "['agent']\n['agent', '42']\n"),
        ("terminals.md", 2, "3\n42\n"),
    ],
    ids=lambda value: value if str(value).endswith(".md") else "",
)
def test_the_python_examples(page, count, printed, monkeypatch):
    for exports in blocks(page, "sh"):
        exported = subprocess.check_output(["bash", "-c", f"{exports}env"], text=True)
        for name, value in re.findall(r"^(E2B_\w+)=(.*)", exported, re.MULTILINE):
            monkeypatch.setenv(name, value)
    examples = blocks(page, "python")
    with redirect_stdout(io.StringIO()) as output:
        for example in examples:
            exec(compile(example, page, "exec"), {"__name__": "__main__", "MODEL": "any"})
    assert (len(examples), output.getvalue()) == (count, printed)


@pytest.mark.usefixtures("surroundings")
def test_the_mcp_configuration():
    from mcp import Client, StdioServerParameters

    [configuration] = map(json.loads, blocks("agents.md", "json"))
    env = os.environ | {"PATH": str(Path(sys.executable).parent)}

    async def first_tool():
        async with Client(
            StdioServerParameters(**configuration["mcpServers"]["cellblock"], env=env)
        ) as client:
            return (await client.list_tools()).tools[0].name

    assert asyncio.run(first_tool()) == "run_code"
