import pytest

from tests.console.page import Console
from tests.support.browser import browser_page


@pytest.fixture
async def console():
    # Servers that speak HTTPS have certificates of their own making.
    async with browser_page(ignore_https_errors=True) as page:
        with Console(page) as opened:
            yield opened
