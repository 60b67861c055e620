import pytest
from playwright.async_api import expect

from tests.support.browser import browser_page
from tests.support.server import TOKEN


class Console:
    """A page, used as a person would."""

    def __init__(self, page):
        self.page, self.cells = page, page.locator("article.cell")
        self.code, self.panel = page.get_by_label("Code", exact=True), page.get_by_role("tabpanel")

    async def open(self, box, token=TOKEN):
        await self.page.goto(f"{box.api.server.url}/?token={token}#/sessions/{box.id}")
        await self.is_live()

    async def is_live(self):
        await expect(self.page.locator("cellblock-transcript")).to_have_attribute("state", "live")

    async def press(self, name, within=None):
        await (within or self.page).get_by_role("button", name=name, exact=True).click()

    async def confirm(self, verb):
        await self.press(verb, self.page.get_by_role("dialog"))

    async def show(self, tab):
        await self.page.get_by_role("tab", name=tab).click()

    def frame(self, cell, number=0):
        return self.cells.nth(cell).locator("iframe").nth(number).content_frame


@pytest.fixture
async def console():
    async with browser_page() as page:
        faults = []
        page.on("pageerror", lambda error: faults.append(error.stack or error.message))
        yield Console(page)
        assert faults == []
