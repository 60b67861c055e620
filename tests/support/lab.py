"""`cellblock lab` in a process and a folder of its own, and a client that calls it as its page does."""

from contextlib import asynccontextmanager, contextmanager
from urllib.parse import quote

from tests.support.client import connect
from tests.support.peers import peer
from tests.support.server import TOKEN

LAB_TOKEN = "lab-token-9876543210"
FLAGS = ("--port={port}", "--no-browser", f"--IdentityProvider.token={LAB_TOKEN}")


@contextmanager
def cellblock_lab(server, folder, *arguments, **environment):
    folder.mkdir(exist_ok=True)
    (folder / "local-file.txt").write_text("of this machine")
    command = ("interpreter", "lab", *arguments, "--", *FLAGS)
    with peer(
        command, folder, **{"CELLBLOCK_URL": server.url, "CELLBLOCK_TOKEN": TOKEN} | environment
    ) as lab:
        lab.folder = folder
        yield lab


@asynccontextmanager
async def lab_client(lab):
    async with connect(lab, LAB_TOKEN) as api:

        async def contents(method, path, body=None, query=""):
            return await api.request(method, f"/api/contents/{quote(path)}{query}", body)

        async def names(folder=""):
            return sorted(item["name"] for item in (await contents("GET", folder)).expect(200)["content"])

        api.contents, api.names = contents, names
        yield api


def text_file(content):
    return {"type": "file", "format": "text", "content": content}
