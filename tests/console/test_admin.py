"""The console's admin pages."""

import pytest
from playwright.async_api import expect

from tests.support.client import SMALL, connect
from tests.support.container_images import USABLE, ContainerImage, archive, docker_save
from tests.support.registry import Registry
from tests.support.server import TOKEN

in_memory = pytest.mark.in_memory
MARKUP = "<img src=x onerror=alert(1)>"


async def open_admin(console, server, name, token=TOKEN):
    await console.page.goto(f"{server.url}/?token={token}#/admin/{name}")
    await expect(console.page.get_by_role("heading", name=name)).to_be_visible()


async def go_to(console, name):
    await console.page.get_by_role("link", name=name, exact=True).click()
    await expect(console.page.get_by_role("heading", name=name)).to_be_visible()


async def fill_in(console, button, verb, **fields):
    await console.press(button)
    for label, value in fields.items():
        await console.page.get_by_role("dialog").get_by_label(label, exact=True).fill(value)
    await console.confirm(verb)


def rows(console, text=""):
    return console.page.locator("tbody tr").filter(has_text=text)


@in_memory
async def test_the_operator_makes_a_project_with_a_token_and_a_secret(console, api):
    page = console.page
    await open_admin(console, api.server, "projects")
    await fill_in(console, "New project", "Create", Organisation=MARKUP, Name="data")
    await expect(rows(console, MARKUP)).to_have_count(1)
    await console.is_accessible()
    await page.get_by_role("combobox", name="Project").select_option(label=f"{MARKUP} / data")

    await go_to(console, "Tokens")
    await fill_in(console, "New token", "Create", Name="etl")
    token = await page.get_by_role("dialog", name="The new token").locator("pre").inner_text()
    await console.confirm("Done")
    async with connect(api.server, token) as etl:
        own = (await etl.request("GET", "/v1/identity")).expect(200)
        assert (own["project_name"], own["role"]) == ("data", "runner")
        await console.press("Revoke etl")
        await console.confirm("Revoke")
        await expect(page.get_by_text("No tokens")).to_be_visible()
        assert (await etl.request("GET", "/v1/identity")).status == 401

    await go_to(console, "Secrets")
    await fill_in(console, "New secret", "Save", Name="API_KEY", Value="the-real-value", Hosts="*")
    await expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("hosts")
    await page.get_by_label("Hosts").fill("a.example; b.example")
    await console.confirm("Save")
    await expect(rows(console, "API_KEY")).to_contain_text("a.example, b.example")
    assert "the-real-value" not in await page.content()
    await console.press("Delete API_KEY")
    await console.confirm("Delete")
    await expect(page.get_by_text("No secrets")).to_be_visible()

    await go_to(console, "Nodes")
    await expect(rows(console)).to_contain_text("serving")
    await go_to(console, "Projects")
    await console.press(f"Delete {MARKUP} / data")
    await console.confirm("Delete")
    await expect(rows(console)).to_have_count(1)


@in_memory
async def test_the_policy_is_checked_as_it_is_typed_and_no_change_is_lost(console, api):
    page, path = console.page, "/v1/projects/default"
    verdict = page.locator(".admin [role=status]")

    async def write(text):
        await page.get_by_label("Policy", exact=True).press("Control+a")
        await page.keyboard.press("Delete")
        await page.keyboard.insert_text(text)

    await open_admin(console, api.server, "policy")
    await expect(verdict).to_have_text("This policy is in force.")
    for text, words in (
        ('{\n"deny": [\n}', "Line 3"),
        ('{"denny": []}', "denny"),
        ('deny = ["("]', "deny[0]"),
    ):
        await write(text)
        await expect(verdict).to_contain_text(words)
        await expect(console.button("Save")).to_be_disabled()
    await console.is_accessible()

    await write('deny = ["rm -rf"]')
    await expect(verdict).to_contain_text("not yet saved")
    await page.reload()
    await expect(verdict).to_contain_text("not yet saved")
    (await api.request("PUT", f"{path}/policy", {"deny": ["theirs"]})).expect(200)
    await console.press("Save")
    await console.confirm("Replace")
    await expect(verdict).to_have_text("This policy is in force.")
    assert (await api.request("GET", path)).json["policy"]["deny"] == ["rm -rf"]


@in_memory
async def test_a_projects_admin_has_its_usage_as_charts_and_a_csv(console, tenant):
    for name, cells in ((MARKUP, 3), ("etl", 2)):
        box = await (await tenant.client(name=name)).create(limits=SMALL)
        for _ in range(cells):
            await box.text("1")
    await (await tenant.operator.create()).text("1")
    page, admin = console.page, await tenant.client("admin")
    await open_admin(console, admin.server, "usage", admin.token)
    await expect(rows(console)).to_have_count(2)
    await expect(rows(console, MARKUP).get_by_role("cell").nth(2)).to_have_text("3")
    await expect(page.locator(".charts svg")).to_have_count(5)
    await page.get_by_label("Grouping").select_option("project")
    await expect(rows(console).get_by_role("cell").nth(1)).to_have_text(["5"])
    await console.is_accessible()
    async with page.expect_download() as saved:
        await console.press("Export CSV")
    assert tenant.id in (await (await saved.value).path()).read_text()

    await expect(page.get_by_role("link", name="Projects")).to_have_count(0)
    await go_to(console, "Policy")
    await expect(page.get_by_text("Only the operator can change it.")).to_be_visible()


@in_memory
async def test_the_operator_removes_and_restores_a_user(console, company):
    ana = await company.user("ana", "analysts")
    for api in (ana, await company.user("bo", "leads")):
        (await api.request("GET", "/v1/identity")).expect(200)
    await open_admin(console, company.server, "users")
    await console.page.get_by_label("Find a user").fill("ANA")
    await expect(rows(console)).to_contain_text("acme / data: runner")
    await console.press("Remove ana@example.com")
    await console.confirm("Remove")
    await expect(rows(console)).to_contain_text("removed")
    assert (await ana.request("GET", "/v1/identity")).status == 401
    await console.press("Restore ana@example.com")
    await expect(rows(console)).to_contain_text("active")


@pytest.mark.root
async def test_a_volume_is_made_and_deleted(console, tenant):
    admin = await tenant.client("admin")
    await open_admin(console, admin.server, "volumes", admin.token)
    await fill_in(console, "New volume", "Create", **{"Name": "datasets", "Size, MB": "16"})
    await expect(rows(console, "datasets")).to_contain_text("16 MB")
    await console.press("Delete datasets")
    await console.confirm("Delete")
    await expect(rows(console, "datasets")).to_have_count(0)


async def test_images_are_pulled_uploaded_and_deleted(console, own_memory_server, tmp_path):
    page, image = console.page, ContainerImage([USABLE])
    with Registry() as registry:
        api = await own_memory_server(image_registries=[registry.host])
        await open_admin(console, api.server, "images")
        await fill_in(
            console, "Pull an image", "Pull", Name="pulled", Source=registry.push("team/a:1", image)
        )
        await expect(rows(console, "pulled")).to_contain_text("ready")

    await console.press("Upload")
    await page.get_by_label("Name").fill("own")
    for content in (b"not an archive", archive(docker_save(image))):
        (tmp_path / "image.tar").write_bytes(content)
        await page.get_by_label("An archive").set_input_files(tmp_path / "image.tar")
        await console.confirm("Upload")
        if content.startswith(b"not"):
            await expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("archive")
    await expect(rows(console, "an upload")).to_contain_text("ready")
    await console.press("Delete pulled")
    await console.confirm("Delete")
    await expect(rows(console, "pulled")).to_have_count(0)


async def test_the_timeline_shows_the_trace_beside_memory_and_cpu(console, tenant):
    await tenant.set_policy(trace=True)
    box = await tenant.box()
    await box.text(f"import subprocess; subprocess.run(['sh', '-c', 'sleep 2; : > notes', {MARKUP!r}])")
    await console.open(box)
    await console.show("Timeline")
    step = console.steps.filter(has_text="Trace: 2 processes, 1 file")
    await expect(step.locator(".trace code")).to_contain_text([MARKUP, "sleep 2", "/workspace/notes"])
    await expect(console.panel.locator("figure")).to_contain_text(["Memory", "CPU"])
    await console.is_accessible()
