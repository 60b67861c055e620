"""The console's tab for terminals."""

import pytest
from playwright.async_api import expect

from tests.support.client import eventually


def rows_of(console):
    return console.page.frame_locator(".terminals iframe").locator(".xterm-rows")


async def test_a_terminal_is_opened_typed_in_resized_and_found_again(box, console, tmp_path):
    page, rows = console.page, rows_of(console)
    await page.set_viewport_size({"width": 1400, "height": 800})
    await console.open(box)
    await console.show("Terminal")
    await expect(console.panel).to_contain_text("No terminals")
    await console.press("New terminal")
    await expect(rows).to_contain_text("user@sandbox:/workspace$")
    # The second printf asks the terminal what it is.
    await page.keyboard.type(
        r"printf '\e[32m<b>%s</b>\e[0m\n' $((6 * 7)); printf '\e[c'; read -sd c; echo $?!" "\n"
    )
    await expect(rows).to_contain_text("<b>42</b>")
    await expect(rows).to_contain_text("0!")

    async def size():
        [terminal] = (await box.get("/terminals"))["items"]
        return terminal["rows"], terminal["cols"]

    first = await size()
    assert first[0] == await rows.locator("> div").count() and first[1] >= 80
    await page.screenshot(path=tmp_path / "terminal.png")
    await console.is_accessible()
    await page.set_viewport_size({"width": 1400, "height": 600})

    async def is_lower():
        return (await size())[0] < first[0]

    await eventually(is_lower)
    await page.keyboard.press("Shift+Tab")
    await expect(page.get_by_label("Screen reader")).to_be_focused()

    await page.reload()
    await expect(rows).to_contain_text("<b>42</b>")
    await page.frame_locator(".terminals iframe").locator(".xterm-screen").click()
    await page.keyboard.type("exit 3\n")
    await expect(console.panel).to_contain_text("It exited with code 3.")
    await console.press("Close")
    await expect(console.panel).to_contain_text("No terminals")
    await console.show("Timeline")
    await expect(console.steps.filter(has_text="terminal closed")).to_contain_text("exit code 3")


@pytest.mark.thorough
async def test_a_viewer_only_watches_and_a_guarded_project_is_told_why_it_has_none(tenant, console):
    box, page, rows = await tenant.box(), console.page, rows_of(console)
    terminal = await box.post("/terminals", name="<i>work", rows=10)
    typing = f"/terminals/{terminal['id']}/input"
    await box.post("/hibernate")
    await console.open(box, (await tenant.client("viewer")).token)
    await console.show("Terminal")
    await expect(console.panel).to_contain_text("hibernated")
    await expect(page.get_by_label("Which terminal")).to_have_text("<i>work")
    await expect(console.button("New terminal")).to_have_count(0)
    assert (await box.get())["state"] == "hibernated"
    (await box.request("POST", typing, {"data": "seq 1000000; echo $((6 * 7))!\r"})).expect(204)
    await expect(rows).to_contain_text("42!")
    await expect(rows.locator("> div")).to_have_count(10)
    await page.get_by_label("Screen reader").check()
    await expect(page.frame_locator(".terminals iframe").get_by_role("list")).to_contain_text("42!")

    await tenant.set_policy(deny=["rm"])
    await expect(console.panel).to_contain_text("policy no longer allows it")
    await page.goto("about:blank")
    await console.open(box, box.api.token)
    await console.press("New terminal")
    await expect(page.locator(".alerts")).to_contain_text("keystrokes cannot be screened")


@pytest.mark.thorough
async def test_the_screen_goes_on_after_the_server_is_killed(own_server, console):
    api = await own_server(base_path="/cb")
    box, rows = await api.create(), rows_of(console)
    await console.open(box)
    await console.show("Terminal")
    await console.press("New terminal")
    await expect(rows).to_contain_text("$")
    await console.page.keyboard.type("x=41; echo set$x\n")
    await expect(rows).to_contain_text("set41")
    api.server.kill()
    await expect(console.panel).to_contain_text("Reconnecting")
    api.server.start()
    await expect(console.panel).to_contain_text("Shift+Tab")
    await console.page.keyboard.type("echo $((x + 1))!\n")
    await expect(rows).to_contain_text("42!")
    assert (await rows.inner_text()).count("set41") == 1
