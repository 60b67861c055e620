"""Renews docs/console.png, from a real server."""

import asyncio
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from playwright.async_api import expect

from tests.console.page import Console
from tests.support.browser import browser_page
from tests.support.client import connect
from tests.support.docker import ROOT
from tests.support.server import Server
from tests.support.tenants import Tenant

RAIN = b"month,Oslo,Lima\n" + b"".join(
    b"%d,%d,%d\n" % (month, oslo, month % 2)
    for month, oslo in enumerate((49, 36, 47, 41, 53, 65, 81, 89, 90), 1)
)
TABLE = """import pandas as pd
rain = pd.read_csv("rain.csv", index_col="month")
rain.describe().T.round(1)"""
FIT = """import numpy as np, sympy
slope, start = np.polyfit(rain.index, rain.Oslo, 1).round(1)
display(sympy.Eq(sympy.Symbol("y"), slope * sympy.Symbol("t") + start))
rain.plot.bar(figsize=(6.4, 1.7), rot=0).figure.savefig("rain.png")"""


async def take(server):
    async with (
        connect(server) as operator,
        AsyncExitStack() as stack,
        browser_page(viewport={"width": 1440, "height": 940}) as page,
    ):
        tenant = Tenant(operator, stack, {"id": "default"})
        await tenant.set_policy(approve=["savefig"])
        agent, reviewer = await tenant.client(name="chat-agent"), await tenant.client("admin", name="review")
        await (await agent.create(name="sales-report")).post("/hibernate")
        box = await agent.create(name="rainfall")
        await box.upload("rain.csv", RAIN)
        await box.text(TABLE)
        held = await box.run(FIT)
        (await reviewer.request("POST", f"{box.path}/executions/{held['id']}/approve", {})).expect(200)

        console = Console(page)
        await console.open(box, reviewer.token)
        await console.show("Timeline")
        await console.write("rain.Oslo.idxmax()  # the wettest month")
        await expect(console.frame(1).get_by_role("img")).to_be_visible()
        # The CPU's meter needs two readings.
        await expect(page.locator(".about [data-meter=CPU]")).to_contain_text("0.0")
        await page.screenshot(path=ROOT / "docs/console.png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), pool_size=0) as running:
        asyncio.run(take(running))
