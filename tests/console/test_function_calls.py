"""A cell's function calls, in the transcript and the timeline."""

from playwright.async_api import expect

from tests.functions.helpers import ASK, answer


async def test_the_console_shows_a_waiting_cell_and_its_calls_as_text(tenant, console):
    box = await tenant.box()
    cell = await box.run("ask(q='<b>why</b>')", functions=[ASK])
    await console.open(box)
    await expect(console.page.locator("[data-status=waiting_for_function]")).to_contain_text(
        "waiting for function"
    )
    await answer(box, cell, error="no")
    await console.show("Timeline")
    await expect(console.steps.last).to_contain_text('failedask({"q":"<b>why</b>"})')
