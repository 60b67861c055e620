"""Signing in to the console at a real provider."""

import pytest
from playwright.async_api import expect

from tests.support.client import SMALL
from tests.support.company import identity
from tests.support.provider import CLIENT_ID

pytestmark = pytest.mark.in_memory


async def sign_in(console, user, button="Continue"):
    await console.press("Sign in with your account")
    await console.page.get_by_label("User", exact=True).fill(user)
    await console.press(button)


async def test_a_user_signs_in_shares_a_session_makes_a_token_and_is_removed(console, company, realm):
    realm.set_groups(ana="analysts sellers")
    bo, page = await company.user("bo", "analysts"), console.page
    await bo.create(name="not-hers", limits=SMALL)
    box = await (await company.user("ana", "analysts sellers")).create(name="hers", limits=SMALL)
    await page.goto(f"{company.server.url}/#/sessions/{box.id}")
    await expect(console.button("Sign in with your account")).to_be_visible()
    await console.is_accessible()
    await sign_in(console, "ana")
    await console.is_live()
    assert page.url == f"{company.server.url}/#/sessions/{box.id}"
    assert any("code_challenge_method=S256" in url for url in realm.change())
    await expect(page.get_by_text("private to ana@example.com")).to_be_visible()
    await expect(page.get_by_text("not-hers")).to_have_count(0)

    await console.press("Share")
    await page.get_by_label("Users").fill("bo@example.com")
    await console.confirm("Share")
    await expect(page.get_by_text("shared with bo@example.com")).to_be_visible()
    (await bo.request("GET", box.path)).expect(200)

    await page.get_by_role("link", name="Account").click()
    await expect(page.get_by_role("navigation", name="Account").get_by_role("link")).to_have_text(
        ["Usage", "Tokens"]
    )
    await page.get_by_role("link", name="Tokens").click()
    await page.get_by_role("combobox", name="Project").select_option(label="acme / sales")
    await expect(page.get_by_text("Your own tokens for acme / sales")).to_be_visible()
    await console.press("New token")
    await page.get_by_label("Name").fill("script")
    await console.confirm("Create")
    script = await company.with_token(await page.get_by_role("dialog").locator("pre").inner_text())
    assert (await identity(script)).json["project_name"] == "sales"

    (await company.operator.request("DELETE", "/v1/users/ana@example.com")).expect(204)
    await expect(console.button("Sign in with your account")).to_be_visible()
    await console.press("Sign in with your account")
    await expect(page.get_by_role("alert")).to_contain_text("was removed from this server")


async def test_each_way_that_a_sign_in_fails_is_explained(console, company, realm, clock):
    realm.set_groups(ana="analysts", outsider="unknown")
    page, refusal = console.page, console.page.get_by_role("alert")
    await page.goto(f"{company.server.url}/#state=of-a-stranger&code=theirs")
    await expect(refusal).to_contain_text("not begun in this tab")

    await sign_in(console, "ana", "Refuse")
    await expect(refusal).to_have_text("The provider did not sign you in: <b>No</b>")
    await sign_in(console, "outsider")
    await expect(refusal).to_contain_text("in no group that this server grants")
    await page.context.clear_cookies()

    # The provider's ID token is replaced by one with each fault in turn.
    for words, id_token in (
        ("its issuer", realm.jwt("ana", "leads", aud=CLIENT_ID, iss=f"{realm.issuer}x")),
        ("its audience", realm.jwt("ana", "leads")),
        ("its algorithm", realm.jwt("ana", "leads", aud=CLIENT_ID, algorithm="none")),
        ("has expired", realm.jwt("ana", "leads", aud=CLIENT_ID, exp=1)),
        ("for another sign-in", realm.jwt("ana", "leads", aud=CLIENT_ID, nonce="another")),
    ):
        realm.change(idToken=id_token)
        await sign_in(console, "ana")
        await expect(refusal).to_contain_text(words)
        await page.context.clear_cookies()

    realm.change(idToken=None, isDown=True)
    await company.server.restart()
    await console.press("Sign in with your account")
    await expect(refusal).to_contain_text("cannot be used now")
    realm.change(isDown=False)
    clock.leap(60)
    await sign_in(console, "ana")
    await console.press("Sign out")

    realm.use_keys("second")
    await page.context.clear_cookies()
    clock.leap(60)
    await sign_in(console, "ana")
    await expect(console.button("Sign out")).to_be_visible()
    assert (
        len((await company.operator.request("GET", f"/v1/tokens?project_id={company.data.id}")).json["items"])
        == 1
    )
