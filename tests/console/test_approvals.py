"""Approvals and the timeline, as an approver reads them."""

import re

import pytest
from playwright.async_api import expect

from tests.support.server import TOKEN

LONG_NAME = "nightly-report-agent-for-the-finance-team"


def words(pattern):
    return re.compile(pattern, re.S)


async def test_an_approver_sees_all_that_would_change_and_the_timeline_tells_what_ran(tenant, plain, console):
    page, cards = console.page, console.cards
    await tenant.allow(plain.place, approve=["unlink"], deny=["rmtree"])
    box = await (await tenant.client(name=LONG_NAME)).create(name="<i>report")
    await box.text(
        "import os, urllib.request as r\nnames = [f'old-{n:02}.csv' for n in range(50)]\n"
        "for name in [*names, 'one', 'two', '/tmp/scratch']: open(name, 'w').close()\n"
        f"target = 'one'; r.urlopen('{plain.url}/<u>')\n"
        f"try: r.urlopen('http://127.0.0.1:{box.api.server.port}/')\nexcept OSError: 'the last line'"
    )
    many = await box.run("open('a', 'w').close(); print('would', 'go'); [*map(os.unlink, names)] # \u202e")
    outside = await box.run("os.unlink('/tmp/scratch'); import time; time.sleep(60)", timeout_s=1)
    changing = await box.run("os.unlink(target)")

    await page.goto(f"{box.api.server.url}/#token={TOKEN}")
    await page.get_by_role("link", name="Approvals 3").click()
    await expect(cards.first).to_contain_text(
        words(rf"in <i>report.*From {LONG_NAME} \(runner\), in the project acme / .*‹U\+202E›.*would go")
    )
    await expect(cards.first.locator("[data-change]")).to_have_text(
        [*(f"−old-{n:02}.csv" for n in range(50)), "+a"]
    )
    await expect(cards.nth(1)).to_contain_text(
        words("No file in the workspace changed, up to where.*Not looked at.*its 1 s were over.*as in /tmp")
    )
    await expect(cards.last.locator("[data-change]")).to_have_text("−one")
    for scheme in ("dark", "light"):
        await page.emulate_media(color_scheme=scheme)
        await console.is_accessible()

    await box.text("target = 'two'")
    await expect(cards.last).to_contain_text("This dry run is out of date")
    await console.press("Run it again", cards.last)
    await expect(cards.last.locator("[data-change]")).to_have_text("−two")
    await expect(cards.last).not_to_contain_text("out of date")

    await console.open(box, (await tenant.client("approver", name="<b>desk")).token)
    await expect(console.cells.last).to_contain_text(words(r"awaiting approval.*os.unlink\(target\)"))
    assert await console.code.count() == await console.button("Delete").count() == 0
    await page.get_by_role("link", name="Approvals 3").click()
    await cards.nth(1).get_by_label("Comment").fill("<s>No")
    for decision, card, job in (("Reject", 1, outside), ("Approve", 1, changing), ("Approve", 0, many)):
        left = await cards.count() - 1
        await console.press(decision, cards.nth(card))
        assert (await box.wait(job))["status"] == {"Reject": "rejected", "Approve": "ok"}[decision]
        await expect(cards).to_have_count(left)
    await box.run("os.remove('a')", dry_run=True)
    await box.run("os.remove('a'); 1 / 0", rollback_on_error=True)
    await box.run("shutil.rmtree('.')")

    history = [
        words(f"session created.*by {LONG_NAME}"),
        words(rf"the last line.*200GET {plain.url}/.*refusedGET .*CPU \d.*peak \d+ MB"),
        words("ok.*target = 'two'"),
        words("rejected: policy.*scratch.*by <b>desk.*<s>No"),
        words(r"ok.*unlink\(target\).*approvedby <b>desk \(approver\).*−two"),
        words("ok.*would.*50 files deleted, 1 file created.*−old-00.csv.*Show all 51 files"),
        words("dry run.*did not change.*1 file would be deleted"),
        words("rolled back.*were undone"),
        words("rejected: policy.*rejected.*rmtree"),
    ]
    await page.get_by_role("link", name="<i>report").first.click()
    await console.show("Timeline")
    await expect(console.steps).to_have_text(history)
    await expect(console.cells.nth(5)).to_contain_text(words("dry run.*1 file would be deleted"))
    for place in (console.steps.nth(5), console.cells.nth(4)):
        await console.press("Show all 51 files", place)
        await expect(place.locator("[data-change]")).to_have_count(51)
    assert await console.panel.evaluate("panel => panel.scrollWidth <= panel.clientWidth")

    await box.request("DELETE")
    await expect(page.get_by_role("main")).to_contain_text("has been deleted")
    await page.reload()
    await expect(console.steps).to_have_text([*history, words("session closed")])


@pytest.mark.slow
@pytest.mark.in_memory
async def test_a_click_decides_only_what_was_read(tenant, console):
    page, cards = console.page, console.cards
    await tenant.set_policy(approve=["risky"])
    boxes = [await tenant.box() for _ in range(2)]
    first, second = [await box.run("'risky'") for box in boxes]
    await page.goto(f"{boxes[0].api.server.url}/?token={TOKEN}#/approvals")
    await expect(cards.get_by_text("No file in the workspace changed.")).to_have_count(2)

    await expect(approve := console.button("Approve", cards.first)).to_be_enabled()
    place = await approve.bounding_box()
    await page.evaluate("""() => addEventListener("click", () => new MutationObserver((_, watcher) => {
        watcher.disconnect();
        // At the worst moment: just as the next card has taken the place of the first.
        setTimeout(() => document.elementFromPoint(...window.pointer).click());
    }).observe(document.querySelector(".approvals ul"), { childList: true }), { once: true })""")
    await page.evaluate("pointer => window.pointer = pointer", pointer := [place["x"] + 9, place["y"] + 9])
    await page.mouse.dblclick(*pointer)
    assert (await boxes[0].wait(first))["status"] == "ok"
    await expect(cards).to_have_count(1)
    await expect(approve).to_be_enabled()
    assert await approve.bounding_box() == place
    assert len(await tenant.pending()) == 1

    async def change_the_session_first(route):
        await boxes[1].upload("new", b"")
        await route.continue_()

    await page.route("**/approve", change_the_session_first, times=1)
    await approve.click()
    await expect(page.get_by_role("alert")).to_contain_text("Nothing was approved")
    await expect(cards).to_contain_text("out of date")
    await approve.click()
    assert (await boxes[1].wait(second))["status"] == "ok"


@pytest.mark.slow
@pytest.mark.in_memory
async def test_requests_are_listed_as_they_were_made_whichever_is_answered_first(box, console):
    async def answered_out_of_order(route):
        page = await (await route.fetch()).json()
        for asked in [record for record in page["items"] if record["type"] == "execution_requested"]:
            steps = [("egress_request", "slow"), ("egress_refused", "fast"), ("egress_response", "slow")]
            sizes = {"method": "GET", "status": 200, "bytes_sent": 0, "bytes_received": 0}
            own = {"execution_id": asked["execution_id"], "time": asked["time"], **sizes}
            page["items"][-1:-1] = [
                {**own, "type": kind, "request_id": url, "url": url} for kind, url in steps
            ]
        await route.fulfill(json=page)

    await box.text("1")
    await console.page.route("**/v1/audit?*", answered_out_of_order, times=1)
    await console.open(box)
    await console.show("Timeline")
    await expect(console.steps.last.locator(".line")).to_contain_text(["200GET slow", "refusedGET fast"])


@pytest.mark.docker
@pytest.mark.parametrize("backend_name", ["docker"])
async def test_on_docker_an_approver_is_told_that_nothing_was_looked_at(tenant, console):
    await tenant.set_policy(approve=["unlink"])
    box = await tenant.box()
    await box.upload("old.csv", b"")
    held = await box.run("import os; os.unlink('old.csv')")
    await console.page.goto(f"{box.api.server.url}/?token={TOKEN}#/approvals")
    await expect(console.cards.get_by_role("link")).to_have_text(box.id[:8])
    await expect(console.cards).to_contain_text(words("There is no dry run.*Not looked atAnything that"))
    await expect(console.cards.get_by_role("button")).to_have_text(["Reject", "Approve"])
    await console.press("Approve")
    assert (await box.wait(held))["files"] == [{"path": "old.csv", "size": 0, "change": "deleted"}]
    await console.open(box)
    await console.show("Timeline")
    await expect(console.steps.last).to_contain_text(words("ok.*approvedby the operator.*−old.csv"))
