"""The packed SDK, and the chat example, in Chromium."""

import json
import signal
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as WebServer
from axe_playwright_python.async_playwright import Axe
from playwright.async_api import expect

from tests.support.browser import browser_page
from tests.support.client import SMALL, eventually
from tests.support.server import TOKEN
from tests.typescript.project import scenarios

pytestmark = pytest.mark.any_runsc
PAGE = '<script type="importmap">{"imports": {"cellblock": "/node_modules/cellblock/dist/index.js"}}</script>'
RUN = """async ([name, url, token]) => {
    const { Client } = await import("cellblock");
    await (await import("/tour.js"))[name](new Client({ url, token }), url);
}"""
REFUSAL = """async ([url, token]) => {
    const { Client } = await import("cellblock");
    return new Client({ url, token }).sessions().catch((error) => [error.name, error.message]);
}"""
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


@asynccontextmanager
async def site(project):
    """Serve the project's files, and give their origin."""

    async def index(_):
        return web.Response(text=PAGE, content_type="text/html")

    app = web.Application()
    app.add_routes([web.get("/", index), web.static("/", project.folder)])
    async with WebServer(app, host="127.0.0.1") as server:
        yield f"http://127.0.0.1:{server.port}"


@pytest.mark.thorough
@pytest.mark.root
async def test_a_page_of_a_listed_origin_can_make_every_call(project, own_server):
    async with site(project) as listed, site(project) as other, browser_page() as page:
        server = (await own_server(cors_origins=listed, limits_profiles=json.dumps([SMALL]))).server
        await page.goto(listed)
        for name in scenarios("tour"):
            await page.evaluate(RUN, [name, server.url, TOKEN])
        await page.goto(other)
        name, message = await page.evaluate(REFUSAL, [server.url, TOKEN])
    assert name == "NoConnection"
    assert f"{other} in cors_origins" in message
    assert server.errors() == []


@asynccontextmanager
async def chat(project, server):
    """Start the example, and give its link."""
    process = await project.start(server, "chat/dist/server.js")
    try:
        yield (await process.stdout.readline()).decode().split()[-1]
    finally:
        process.send_signal(signal.SIGINT)
        await process.wait()


async def say(page, text):
    await expect(page.get_by_role("button")).to_have_text("Send")
    await page.get_by_label("Message").fill(text)
    await page.keyboard.press("Enter")


async def test_the_chat_streams_outputs_as_text_and_stops_code(project, api, tmp_path):
    async def sessions():
        return {session["id"] for session in (await api.request("GET", "/v1/sessions")).json["items"]}

    before = await sessions()
    async with (
        chat(project, api.server) as link,
        browser_page(viewport={"width": 900, "height": 1100}) as page,
    ):
        await page.goto(link)
        await say(page, "Where does it rain most?")
        await expect(page.locator(".reply").last).to_contain_text("Done.")
        await expect(page.locator(".output")).to_have_text("Bergen: 2250 mm Oslo: 763 mm Lima: 6 mm")
        assert (
            await page.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") > 300
        )
        table = await page.request.get(await page.get_by_role("link", name="rain.csv").get_attribute("href"))
        assert "Oslo,763" in await table.text()

        forged = {"text/html": MARKUP, "image/png": MARKUP}
        await say(page, f"run print({MARKUP!r}); display({forged!r}, raw=True); open('<b>', 'w'); 1 / 0")
        await expect(page.locator(".reply").last).to_contain_text("That failed.")
        await expect(page.locator(".output").last).to_contain_text(MARKUP)
        await expect(page.get_by_role("link").last).to_have_text("<b>")
        assert (await page.locator("img, b").count(), await page.title()) == (1, "A chat on Cellblock")

        await say(page, "run print(rain.max(), flush=True); time.sleep(1000)")
        await expect(page.locator(".output").last).to_have_text("2250")
        await page.get_by_role("button", name="Stop").click()
        await expect(page.locator(".problem").last).to_have_text("Stopped.")
        [own] = await sessions() - before

        async def is_cancelled():
            cells = (await api.request("GET", f"/v1/sessions/{own}/executions")).json["items"]
            return cells[-1]["status"] == "cancelled"

        await eventually(is_cancelled)
        await page.screenshot(path=tmp_path / "chat.png", full_page=True)
        assert (await Axe().run(page)).response["violations"] == []
        assert (await page.request.post(link.rsplit("/", 2)[0] + "/chat/1", data="run 1")).status == 404
    assert await sessions() == before
