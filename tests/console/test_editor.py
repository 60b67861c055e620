"""The box to run code."""

import re

import pytest
from playwright.async_api import expect

HEAVY = "import pandas, matplotlib.pyplot, sklearn.ensemble, seaborn; kept = 7"


async def test_code_is_indented_completed_recalled_edited_and_stopped_after_heavy_imports(api, console):
    box, page, keys, cells = await api.create(), console.page, console.page.keyboard, console.cells
    await console.open(box)
    await console.run("rainfall = {'😀': 763}; rain_days = 9")
    await expect(cells.first).to_have_attribute("data-status", "ok")

    await keys.type("for _ in '😀':\nprint(rain")
    await expect(page.locator(".editor .ace_keyword").first).to_have_text("for")
    await keys.press("Tab")
    await expect(offered := page.locator(".ace_autocomplete .ace_line:visible")).to_have_text(
        ["rain_days", "rainfall"]
    )
    await console.is_accessible()
    for key in ("ArrowDown", "Enter", *".val", "Tab"):
        await keys.press(key)
    await expect(offered).to_have_text(["values"])
    await keys.press("Tab")
    await keys.type("())\n")
    for key in ("Shift+Tab", "Tab", "Tab", "Shift+Tab", "Shift+Tab", "Backspace", "Escape", "Tab"):
        await keys.press(key)
    await expect(page.get_by_label("Language")).to_be_focused()
    await console.press("Run")
    await expect(cells.nth(1).locator(".outputs")).to_contain_text("dict_values([763])")
    loop = "for _ in '😀':\n    print(rainfall.values())"
    assert (await box.get("/executions"))["items"][1]["code"] == loop

    await page.reload()
    await expect(cells).to_have_count(2)
    await console.code.press("ArrowUp")
    await console.box_has(loop)
    await console.write("a draft")
    await console.press("Edit", cells.first)
    await console.confirm("Replace")
    await console.box_has("rainfall = {'😀': 763}; rain_days = 9")
    await console.press("Copy", cells.nth(1))
    await console.write("")
    await keys.press("Control+v")
    await console.box_has(loop)
    await console.button("Run again", cells.nth(1)).dblclick()
    await expect(cells.nth(2).locator(".outputs")).to_contain_text("dict_values([763])")

    await console.run(f"{HEAVY}\nprint('looping')\nwhile True: pass")
    await expect(cells.last.locator(".outputs")).to_contain_text("looping")
    await keys.type("kep")
    await keys.press("Tab")
    await expect(console.status).to_contain_text("The kernel is busy")
    await console.press("Stop")
    await expect(cells.last).to_have_attribute("data-status", "cancelled")
    assert await box.text("kept") == "7"
    await expect(cells).to_have_count(5)


@pytest.mark.slow
@pytest.mark.in_memory
async def test_nothing_that_was_typed_is_lost_misdirected_or_run_twice(server, tenant, console):
    page, keys, cells = console.page, console.page.keyboard, console.cells
    box, runner = await tenant.box(), await tenant.client()
    await box.text("import time; runs = 0")
    await console.open(box, runner.token)

    async def lose_the_reply(route):
        await route.fetch()
        await route.abort()

    await page.route("**/executions", lose_the_reply, times=1)
    await console.write("runs += 1")
    await keys.press("Shift+Enter")
    await expect(console.status).to_contain_text("it will not run twice")
    await page.reload()
    await console.box_has("runs += 1")
    await console.press("Run")
    await expect(console.status).to_contain_text("it was not run again")
    await console.box_has("")
    assert await box.text("runs") == "1"

    asking = server.backend.hold("job_start")
    await console.run("input('First?')")
    await keys.type("the_next_cell")
    asking.release()
    await expect(page.get_by_label("First?")).to_be_visible()
    await keys.type(" = 1")
    await console.box_has("the_next_cell = 1")
    await page.get_by_label("First?").click()
    await keys.type("yes\n")
    await expect(console.code).to_be_focused()

    async def reply_after_the_prompt(route):
        response = await route.fetch()
        await expect(page.get_by_label("Second?")).to_be_visible()
        await route.fulfill(response=response)

    await page.route("**/executions", reply_after_the_prompt, times=1)
    await console.run("input('Second?')")
    await expect(page.get_by_label("Second?")).to_be_focused()
    await keys.type("yes\n")
    await expect(console.code).to_be_focused()

    await box.post("/hibernate")
    await expect(page.locator(".about .badge")).to_have_text("hibernated")
    waking = server.backend.hold("restore")
    await console.write("time.sleep(200)")
    await keys.press("Shift+Enter")
    await expect(console.status).to_have_text("Waking the session…")
    await keys.type("runs += 10")
    await keys.press("Shift+Enter")
    await expect(console.status).to_contain_text("so this was not")
    waking.release()
    await console.box_has("runs += 10")
    await keys.press("Shift+Enter")
    await console.box_has("")

    await page.reload()
    await expect(cells.last).to_contain_text(re.compile(r"queued.*runs \+= 10"))
    await console.press("Stop", cells.last)
    await expect(cells.last).to_have_attribute("data-status", "cancelled")
    await console.press("Stop")
    assert await box.text("runs") == "1"

    await console.write("a draft")
    await tenant.operator.request("DELETE", f"/v1/tokens/{runner.token_id}")
    await page.get_by_label("Token").fill((await tenant.client()).token)
    await console.is_accessible()
    await console.press("Sign in")
    await console.box_has("a draft")
