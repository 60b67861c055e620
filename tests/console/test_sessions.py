"""The console's own work, against a real server."""

import re

import nbformat
import pytest
from playwright.async_api import expect

from tests.support.client import Box, eventually
from tests.support.server import TOKEN


async def drop(page, *paths):
    """As from a file manager."""
    browser = await page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for step in ("dragEnter", "dragOver", "dragOver", "drop"):
        await browser.send("Input.dispatchDragEvent", {"type": step, "x": 600, "y": 600, "data": data})


async def tab_to(page, target):
    await expect(target).to_be_visible()
    for _ in range(60):
        if await target.evaluate("element => element.matches(':focus')"):
            return
        await page.keyboard.press("Tab")
    raise AssertionError("Tab does not reach it")


@pytest.mark.quick
async def test_a_newcomer_signs_in_and_takes_a_session_through_its_life_by_keyboard(api, console):
    page, keys, asked = console.page, console.page.keyboard, []
    page.on("request", lambda request: asked.append(request.url))
    page.on("websocket", lambda socket: asked.append(socket.url.replace("ws:", "http:")))
    state = page.locator(".about .badge")

    async def choose(name, within=page):
        await tab_to(page, within.get_by_role("button", name=name, exact=True))
        await keys.press("Enter")

    async def run(code):
        await tab_to(page, console.code)
        await keys.type(code)
        await keys.press("Shift+Enter")
        await console.box_has("")

    await page.goto(api.server.url)
    await page.get_by_label("Token").fill("wrong-token")
    await keys.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("wrong or was revoked")
    await page.goto(f"{api.server.url}/#token={TOKEN}")
    await choose("New session")
    assert TOKEN not in page.url
    await page.get_by_label("Name", exact=True).fill("a/b")
    await keys.press("Enter")
    await expect(page.get_by_role("dialog")).to_contain_text("cannot be '.' or '..', or hold '/'")
    await page.get_by_label("Name", exact=True).fill("first")
    await keys.press("Enter")
    await expect(page.get_by_role("heading", name="first")).to_be_visible()
    box = Box(api, (await api.request("GET", "/v1/sessions/first")).expect(200))

    await run("if True:\ncity = input('Where? ')")
    await expect(page.get_by_label("Where?")).to_be_focused()
    await keys.type("Oslo\n")
    await expect(console.cells.last).to_contain_text("Where? Oslo")
    await expect(console.panel).to_contain_text(re.compile("city.*str.*'Oslo'"))

    await run("while True: pass")
    await expect(page.locator(".about [data-meter=CPU]")).to_contain_text(
        re.compile(r"(0\.[1-9]|1\.)\d+ of 1")
    )
    await expect(page.locator(".about [data-meter=Memory]")).to_contain_text(re.compile(r"\d\d MB of 2 GB"))
    await expect(state).to_have_text("busy")
    await choose("Interrupt")
    await expect(console.cells.last).to_contain_text("Interrupted on request")

    await choose("Hibernate")
    await expect(console.panel).to_contain_text("looking does not wake it")
    await page.reload()
    await expect(console.cells).to_have_count(2)
    await expect(console.panel).to_contain_text("looking does not wake it")
    assert (await box.get())["state"] == "hibernated"

    async with page.expect_download() as saving:
        await choose("Export notebook")
    notebook = nbformat.read(await (await saving.value).path(), 4)
    assert notebook.cells[0].source == "if True:\n    city = input('Where? ')"

    await choose("Fork")
    await keys.type("second\n")
    await expect(page.get_by_role("heading", name="second")).to_be_visible()
    await run("city * 2")
    await expect(console.cells.last).to_contain_text("OsloOslo")
    await choose("Delete")
    await choose("Delete", page.get_by_role("dialog"))
    await expect(page.get_by_role("link", name="second")).to_have_count(0)
    await expect(console.steps).to_contain_text(["session created", "city * 2", "session closed"])
    assert (await api.request("GET", "/v1/sessions/second")).status == 404
    sent = [url.partition("#")[0] for url in asked if not url.startswith("blob:")]
    assert [url for url in sent if TOKEN in url or not url.startswith(api.server.url)] == []


async def test_files_are_dropped_browsed_downloaded_and_never_replaced_unasked(box, console, tmp_path):
    page, odd = console.page, "<img src=x onerror=alert(1)> 春 #?%2F.csv"
    (tmp_path / "data").mkdir()
    for name, text in {odd: "a,b", "plain.txt": "old", "data/<b>deep.txt": "deep"}.items():
        (tmp_path / name).write_text(text)
    await console.open(box)
    await drop(page, *tmp_path.iterdir())
    await expect(console.panel.locator(".name")).to_have_text(["data/", odd, "plain.txt"])
    assert await box.download(odd) == b"a,b"
    async with page.expect_download() as saving:
        await console.press(odd)
    assert (await (await saving.value).path()).read_bytes() == b"a,b"

    (tmp_path / "plain.txt").write_text("new")
    await drop(page, tmp_path / "plain.txt")
    await expect(page.get_by_role("dialog")).to_contain_text("Replace 1 file?")
    assert await box.download("plain.txt") == b"old"
    await console.confirm("Replace")

    async def is_replaced():
        return await box.download("plain.txt") == b"new"

    await eventually(is_replaced)
    await console.press("data/")
    await expect(console.panel.locator(".name")).to_have_text(["<b>deep.txt"])
    (tmp_path / "big.bin").write_bytes(bytes(33 << 20))
    await page.locator("input[type=file]").set_input_files(tmp_path / "big.bin")
    await expect(page.locator(".alerts")).to_contain_text(re.compile("stopped at data/big.bin.*does not fit"))
    await console.press("Delete <b>deep.txt")
    await console.confirm("Delete")
    await expect(console.panel.locator(".name")).to_have_count(0)
    await console.show("Timeline")
    await expect(console.steps).to_contain_text(
        [
            re.compile(f"file {what}.*by the operator.*{name}")
            for what, name in (
                ("uploaded", "春"),
                ("downloaded", "through a link"),
                ("deleted", "<b>deep.txt"),
            )
        ]
    )
    assert await page.locator("main b, main img").count() == 0


@pytest.mark.slow
@pytest.mark.in_memory
async def test_the_page_offers_only_what_can_be_done_and_tells_the_truth_about_it(
    server, api, tenant, clock, console
):
    page, dialog = console.page, console.page.get_by_role("dialog")
    box = await tenant.box(name="taken")
    await page.goto(f"{server.url}/#token={TOKEN}")
    await page.get_by_role("combobox", name="Project").select_option(tenant.id)
    await console.is_accessible()
    await console.press("New session")
    for name, memory_mb, refusal in (
        ("taken", "", "That name is taken. Choose another."),
        (
            "new",
            "1e9",
            re.compile(r"^“Memory, MB” is 1000000000, above this server's limit of \d+\. Ask for less\.$"),
        ),
    ):
        await page.get_by_label("Name", exact=True).fill(name)
        await page.get_by_label("Memory, MB").fill(memory_mb)
        await console.confirm("Create")
        await expect(dialog.get_by_role("alert")).to_have_text(refusal)
    await console.is_accessible()

    await page.get_by_label("Memory, MB").fill("")
    starting = server.backend.hold("start")
    await console.confirm("Create")
    await expect(dialog).to_contain_text("too late to cancel")
    await expect(console.button("Cancel")).to_be_disabled()
    await page.keyboard.press("Escape")
    await expect(dialog).to_be_visible()
    starting.release()
    await expect(page.get_by_role("heading", name="new", exact=True)).to_be_visible()
    assert (await box.api.request("GET", "/v1/sessions/new")).json["project_id"] == tenant.id

    await page.route("**/v1/**", lambda route: route.abort())
    await console.press("Hibernate")
    await expect(page.locator(".alerts")).to_contain_text("The server cannot be reached.")
    await page.unroute("**/v1/**")
    await expect(page.locator(".alerts")).to_be_empty()

    await box.upload("kept.txt", b"")
    await box.run("input('Who?')", allow_input=True)
    offered = page.get_by_role("main").get_by_role("button")
    await console.open(box, (await tenant.client("viewer")).token)
    await console.show("Files")
    await expect(console.cells.last).to_contain_text("Who?")
    await expect(offered).to_have_text(["Export notebook", "workspace", "Zip", "kept.txt", "Copy"])
    await expect(page.get_by_role("main").get_by_role("textbox")).to_have_count(0)

    ending = await api.create(limits={"ttl_s": 600})
    await ending.text("1")
    await console.open(ending)
    await expect(console.button("Upload")).to_be_visible()
    await clock.advance(700)
    await expect(offered).to_have_text(["Export notebook", "Delete", "Export", "Copy"])
