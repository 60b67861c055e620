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
        await expect(console.code).to_have_value("")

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
    assert (await api.request("GET", "/v1/sessions/second")).status == 404
    sent = [url.partition("#")[0] for url in asked if not url.startswith("blob:")]
    assert [url for url in sent if TOKEN in url or not url.startswith(api.server.url)] == []


async def test_a_prompt_takes_the_focus_even_if_it_comes_before_the_reply_to_its_cell(box, console):
    page, prompt = console.page, console.page.get_by_label("Where?")

    async def reply_after_the_prompt(route):
        response = await route.fetch()
        await expect(prompt).to_be_visible()
        await route.fulfill(response=response)

    await console.open(box)
    await page.route("**/executions", reply_after_the_prompt)
    await console.code.fill("input('Where? ')")
    await console.code.press("Shift+Enter")
    await expect(prompt).to_be_focused()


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
    await expect(page.locator(".alerts")).to_contain_text(re.compile("stopped at data/big.bin.*disk_mb"))
    await console.press("Delete <b>deep.txt")
    await console.confirm("Delete")
    await expect(console.panel.locator(".name")).to_have_count(0)
    assert await page.locator("main b, main img").count() == 0


async def test_an_approver_decides_from_a_dry_run_and_the_timeline_tells_it_all(tenant, plain, console):
    page = console.page
    await tenant.allow(plain.place, approve=["unlink"])
    box = await tenant.box(name="<i>report")
    await box.upload("old.csv", b"")
    await box.text(
        f"import os, urllib.request as r; r.urlopen('{plain.url}/<u>');\n"
        f"try: r.urlopen('http://127.0.0.1:{box.api.server.port}/')\nexcept OSError: pass"
    )
    kept = await box.run("os.unlink('old.csv'); print('would', 'go') # \u202e")
    refused = await box.run("os.unlink('other')")

    await console.open(box, (await tenant.client("approver", name="<b>desk")).token)
    await expect(console.cells.last).to_contain_text(re.compile(r"awaiting approval.*os.unlink\('other'\)"))
    assert await console.code.count() == await page.get_by_role("button", name="Delete").count() == 0
    await page.get_by_role("link", name="Approvals 2").click()
    cards = page.locator(".approvals li.card")
    await expect(cards.first).to_contain_text(re.compile(r"in <i>report.*‹U\+202E›.*Dry run.*would go", re.S))
    await expect(cards.first.locator("[data-change=deleted]")).to_contain_text("old.csv")
    await cards.last.get_by_label("Comment").fill("<s>No")
    await console.press("Reject", cards.last)
    await expect(cards).to_have_count(1)
    await console.press("Approve")
    assert [(await box.wait(job))["status"] for job in (kept, refused)] == ["ok", "rejected"]

    await page.get_by_role("link", name="<i>report").first.click()
    await console.show("Timeline")
    await expect(console.panel.locator(".timeline > li")).to_contain_text(
        [
            "session created",
            re.compile(rf"200GET {plain.url}/.*refusedGET .*CPU \d.*peak \d+ MB", re.S),
            re.compile(r"ok.*approved<b>desk.*old\.csv", re.S),
            re.compile(r"rejected: policy.*<s>No", re.S),
        ]
    )

    await console.open(box, (viewer := await tenant.client("viewer")).token)
    assert await page.get_by_role("link", name="Approvals").count() == 0
    await tenant.operator.request("DELETE", f"/v1/tokens/{viewer.token_id}")
    await expect(page.get_by_label("Token")).to_be_visible()
