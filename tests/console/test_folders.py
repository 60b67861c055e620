"""Whole folders in the console's file panel."""

from playwright.async_api import expect

from tests.support import archives


async def test_a_folder_is_downloaded_as_a_zip_and_deleted_after_a_warning(box, console):
    page, name = console.page, "<b>春 #?"
    await box.upload(f"{name}/sub/a.csv", b"a,b")
    await console.open(box)
    await console.show("Files")
    for label, file, path in (
        (f"Download {name} as a zip", "春 #", "sub/a.csv"),
        ("Download this folder as a zip", "workspace.zip", f"{name}/sub/a.csv"),
    ):
        async with page.expect_download() as saving:
            await console.press(label)
        saved = await saving.value
        assert file in saved.suggested_filename
        assert archives.contents((await saved.path()).read_bytes())[path] == b"a,b"
    await console.is_accessible()

    await console.press(f"Delete {name}")
    await expect(page.get_by_role("dialog")).to_contain_text("All the files and folders in it")
    await console.confirm("Delete")
    await expect(console.panel.locator(".name")).to_have_count(0)
    assert (await box.get("/files"))["items"] == []
