"""The main path, in the system's Firefox."""

from tests.support.firefox import ENTER, SHIFT, TAB, firefox


async def test_code_is_completed_run_typeset_and_approved(tenant, tmp_path):
    await tenant.set_policy(approve=["unlink"])
    box, admin = await tenant.box(), await tenant.client("admin", name="desk")
    await box.text(
        "import os; from IPython.display import Math; open('old.csv', 'w').close(); rainfall = 763"
    )
    async with firefox(tmp_path) as tab:
        await tab.open(f"{box.api.server.url}/?token={admin.token}#/sessions/{box.id}")
        await tab.click(".editor")
        await tab.type(f"if True:{ENTER}display(Math('x^2')); print(rainf{TAB}")
        await tab.find(".ace_autocomplete .ace_line", "rainfall")
        await tab.type(f"{TAB})")
        await tab.type(ENTER, holding=SHIFT)
        await tab.find("[data-kind=stdout]", "763")
        await tab.find(".math svg[aria-label*='x^2']", in_frame=True)

        await tab.find(".editor .ace_placeholder")
        await tab.type("os.unlink('old.csv')")
        await tab.click("button", "^Run$")
        await tab.click("a", "Approvals1")
        await tab.find("[data-change=deleted]", "old.csv")
        await tab.click("button", "^Approve$")
        await tab.find("p", "Nothing waits")
        await tab.click(".sessions a")
        await tab.click("[role=tab]", "Timeline")
        await tab.find(".timeline > li", "ok.*approvedby desk.*old.csv")
        assert tab.errors == []
