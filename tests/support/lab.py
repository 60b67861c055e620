"""`cellblock lab` in a process and a folder of its own, and a client that calls it as its page does."""

from contextlib import asynccontextmanager, contextmanager
from urllib.parse import quote

from playwright.async_api import expect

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


async def interrupt_answer_and_restart(page, run, *, sleeping_cell, asking_cell):
    """In an open notebook, interrupt a cell that sleeps, answer one that asks, and restart the kernel."""
    sleeping = await run(sleeping_cell)
    await expect(sleeping).to_contain_text("asleep")
    await page.locator("jp-button[data-command='notebook:interrupt-kernel']").click()
    await expect(sleeping).to_contain_text("KeyboardInterrupt")

    asking = await run(asking_cell)
    await asking.locator("input").fill("Oslo")
    await asking.locator("input").press("Enter")
    await expect(asking).to_contain_text("hello Oslo")

    await page.locator("jp-button[data-command='notebook:restart-kernel']").click()
    async with page.expect_response(lambda response: "/restart" in response.url):
        await page.locator(".jp-Dialog .jp-mod-accept").click()
