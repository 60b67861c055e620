"""The system's Chromium, headless."""

import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PATIENCE_MS = 90_000


@asynccontextmanager
async def browser_page(*flags, **options):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "This test needs Chromium on PATH."
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=[*QUIET, *flags])
        context = await browser.new_context(**{"viewport": {"width": 1300, "height": 1500}, **options})
        context.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        yield await context.new_page()
