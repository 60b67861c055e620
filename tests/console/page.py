"""The console's page, used as a person would."""

from axe_playwright_python.async_playwright import Axe
from playwright.async_api import expect

from tests.support.server import TOKEN


class Console:
    """As a context manager, it fails the test if the page's scripts have raised."""

    def __init__(self, page):
        self.page, self.cells = page, page.locator("article.cell")
        self.code, self.panel = page.get_by_label("Code", exact=True), page.get_by_role("tabpanel")
        self.typed, self.status = page.locator(".editor .ace_line"), page.locator(".composer [role=status]")
        self.cards, self.steps = page.locator(".approvals li.card"), page.locator(".timeline > li")
        self._faults = []

    def __enter__(self):
        self.page.on("pageerror", lambda error: self._faults.append(error.stack or error.message))
        return self

    def __exit__(self, *_):
        assert self._faults == []

    async def open(self, box, token=TOKEN):
        await self.page.goto(f"{box.api.server.url}/?token={token}#/sessions/{box.id}")
        await self.is_live()

    async def is_live(self):
        await expect(self.page.locator("cellblock-transcript")).to_have_attribute("state", "live")

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True)

    async def press(self, name, within=None):
        await self.button(name, within).click()

    async def confirm(self, verb):
        await self.press(verb, self.page.get_by_role("dialog"))

    async def show(self, tab):
        await self.page.get_by_role("tab", name=tab).click()

    async def write(self, code):
        """Replace what is in the box, as by pasting."""
        await self.code.press("Control+a")
        await self.page.keyboard.press("Delete")
        await self.page.keyboard.insert_text(code)
        await self.box_has(code)

    async def box_has(self, code):
        await expect(self.typed).to_have_text(code.split("\n"))

    async def run(self, code):
        await self.write(code)
        await self.page.keyboard.press("Shift+Enter")
        await self.box_has("")

    def frame(self, cell, number=0):
        return self.cells.nth(cell).locator(".framed").nth(number).frame_locator("iframe")

    async def is_accessible(self):
        """Check that axe-core finds no serious fault in the page as it is now."""
        found = (await Axe().run(self.page)).response["violations"]
        serious = [fault for fault in found if fault["impact"] in ("serious", "critical")]
        nodes = [f"{node['html']} {node['failureSummary']}" for fault in serious for node in fault["nodes"]]
        assert not nodes, nodes
