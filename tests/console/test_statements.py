"""Connections to a database, and their statements, in the timeline."""

from playwright.async_api import expect

from tests.support.databases import Postgres
from tests.tenants.test_databases import box_with


async def test_the_timeline_shows_each_connection_and_its_statements_as_text(tenant, console):
    with Postgres(has_tls=False) as database:
        box = await box_with(tenant, database)
        await box.text("with connect() as db:\n    for n in range(52): db.execute(f\"SELECT '<b>{n}</b>'\")")
        await console.open(box)
        await console.show("Timeline")
        step = console.steps.last
        await expect(step).to_contain_text(f"closedshop · TCP postgres://{database.place}")
        await expect(step).to_contain_text("queryshop · SELECT '<b>49</b>'The export has 2 more statements.")
        await console.is_accessible()
