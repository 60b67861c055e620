"""A project outside the checkout, which has installed the packed SDK and is compiled against its types."""

import asyncio
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from tests.support import node
from tests.support.server import TOKEN

ROOT = Path(__file__).parents[2]
SDK = ROOT / "clients/typescript"
CHAT = SDK / "examples/chat"
CONSUMER = Path(__file__).parent / "consumer"


def scenarios(module):
    """The names of the tests that a module in consumer/ exports."""
    return re.findall(
        r"^export (?:async )?function (\w+)", (CONSUMER / f"{module}.ts").read_text(), re.MULTILINE
    )


def _run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def build(folder):
    """Pack the SDK, install it in a new project below `folder`, and compile the tests and examples there."""
    _run("npm", "pack", "--pack-destination", folder, cwd=node.install(SDK))
    [tarball] = folder.glob("*.tgz")
    # Node.js finds the tests' other packages one level up, so the project's own has the SDK alone.
    (folder / "node_modules").symlink_to(node.install(CONSUMER) / "node_modules")
    project = folder / "project"
    shutil.copytree(CONSUMER, project, ignore=shutil.ignore_patterns("node_modules", "package*", ".*"))
    # Here sources are compiled in place, so the example's go where its own build puts the output.
    shutil.copytree(CHAT, project / "chat", ignore=shutil.ignore_patterns("dist", "*.ts", "*.json"))
    shutil.copytree(CHAT, project / "chat/dist", ignore=shutil.ignore_patterns("dist", "*.json"))
    (project / "package.json").write_text('{"type": "module"}')
    _run("npm", "install", "--offline", "--no-audit", "--no-fund", tarball, cwd=project)
    for page in (ROOT / "docs/typescript.md", SDK / "README.md"):
        for at, code in enumerate(
            re.findall(r"^```ts\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
        ):
            (project / f"example-{page.stem}-{at}.ts").write_text(code)
    _run(SDK / "node_modules/.bin/tsc", cwd=project)
    return project


class Project:
    def __init__(self, folder):
        self.folder = folder

    async def start(self, server, *arguments, **environment):
        """Start Node.js, with the server's URL and token in its environment."""
        found = {"CELLBLOCK_URL": server.url, "CELLBLOCK_TOKEN": TOKEN} if server else {}
        return await asyncio.create_subprocess_exec(
            "node",
            *arguments,
            cwd=self.folder,
            env=os.environ | found | {name: str(value) for name, value in environment.items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    async def run(self, server, module, name, on_request=None, **environment):
        """Run a scenario, and return its result. `on_request` carries out what it asks for with `ask`."""
        process = await self.start(server, "main.js", module, name, **environment)
        try:
            message = {}
            async for line in process.stdout:
                if "ask" in (message := json.loads(line)):
                    await on_request(message["ask"])
                    process.stdin.write(b"\n")
            assert await process.wait() == 0, "See the captured stderr."
            # Node.js also exits with 0 when nothing is left that could settle a promise.
            assert "result" in message, "The scenario never finished."
            return message["result"]
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
