"""`cellblock lab` in a real browser."""

import json
import re

import nbformat
import pytest
from playwright.async_api import expect

from tests.support.browser import browser_page
from tests.support.client import eventually
from tests.support.lab import LAB_TOKEN, cellblock_lab, interrupt_answer_and_restart
from tests.support.server import TOKEN

pytestmark = pytest.mark.every_backend

# Each would leave a mark on Lab's page if it ran there.
SCRIPTS = """from IPython.display import HTML, Javascript, Markdown, display
mark = "top.ranInLab = true"
display(Javascript(mark), Markdown(f"<script>{mark}</script>"))
display(HTML(f"<img src=none onerror='{mark}'>plain"))
lab_script = "<script src=/lab/extensions/cellblock/static/remoteEntry.js></script>"
display(w.HTML(f"<iframe name=second-lab height=40 srcdoc='{lab_script}after'></iframe>"))
attempt = f"try {{ {mark} }} catch (error) {{ document.write('framed: ' + error.name) }}"
display(HTML(f"<div style='height: 90px'></div><script>{attempt}</script>"))"""
CELLS = [
    "import os; print(os.getcwd(), open('uploaded.csv').read(), 'from_model' in dir())",
    "import matplotlib.pyplot as plt\nplt.figure(figsize=(4, 1.5)); plt.bar(['a', 'b'], [3, 7]);",
    "import io, ipywidgets as w\nb, out, png = w.Button(description='Press'), w.Output(), io.BytesIO()\n"
    "b.on_click(out.capture()(lambda _: print('pressed', 6 * 7)))\n"
    "plt.imsave(png, [[0, 1, 2]] * 2)\nw.HBox([b, out, w.Image(value=png.getvalue())])",
    SCRIPTS,
    "import time; print('asleep'); time.sleep(600)",
    "print('hello', input('name?'))",
    "print('w' in dir(), __import__('os').getcwd())",
    "import os; os._exit(3)",
    "'planted'",
]


def planted_notebook():
    """Code in the sandbox could have written it, with an output that claims to be trusted."""
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    html = {"text/html": "<b>stored</b><script>top.ranInLab = true</script>"}
    notebook.cells[-1].update(outputs=[nbformat.v4.new_output("display_data", html)])
    notebook.cells[-1].metadata.trusted = True
    return json.dumps(notebook)


async def use_a_terminal(page, box):
    """Lab draws on a canvas, so the session's files tell what the terminal did."""
    await page.locator("jp-button[data-command='launcher:create']").first.click()
    async with page.expect_websocket(lambda socket: "/terminals/" in socket.url) as opening:
        await page.locator(".jp-LauncherCard:visible", has_text="Terminal").click()
    await opening.value

    async def has_labs_size():
        return [terminal for terminal in (await box.get("/terminals"))["items"] if terminal["rows"] > 24]

    [terminal] = await eventually(has_labs_size)
    await page.locator(".jp-Terminal .xterm-screen").click()
    await page.keyboard.type(
        r"echo $(hostname; pwd; stty size) > /tmp/facts; printf '\e]0;%s\a' $((6 * 7)); read"
    )
    await page.keyboard.press("Enter")
    await expect(page.locator(".lm-DockPanel-tabBar .lm-mod-current")).to_have_text("42")
    terminal = await box.get(f"/terminals/{terminal['name']}")
    facts = f"sandbox /workspace/sales 2026 {terminal['rows']} {terminal['cols']}\n"
    assert (await box.download("/tmp/facts")).decode() == facts
    await page.keyboard.type("\nexit\n")
    await expect(page.locator(".jp-Terminal")).to_have_count(0)


@pytest.mark.timeout(300)
@pytest.mark.thorough(on="docker")
async def test_lab_uploads_runs_saves_and_downloads_in_the_session_alone(server, box, tmp_path):
    await box.text("from_model = 7")
    await box.upload("sales 2026/work.ipynb", planted_notebook().encode())
    with cellblock_lab(server, tmp_path / "local", box.id) as lab:
        async with browser_page(viewport={"width": 1300, "height": 2000}) as page:
            cells, listing = page.locator(".jp-Notebook .jp-CodeCell"), page.locator(".jp-DirListing-content")

            async def run(number):
                await cells.nth(number).locator(".cm-content").click()
                await page.keyboard.press("Control+Enter")
                return cells.nth(number).locator(".jp-OutputArea").first

            async def kernel_is_idle():
                await expect(page.locator("#jp-main-statusbar")).to_contain_text("Python 3 | Idle")

            try:
                await page.goto(f"{lab.url}/lab?token={LAB_TOKEN}")
                await expect(page.locator("#jp-main-statusbar")).to_contain_text(f"{box.id} (running)")
                await expect(listing.locator(".jp-DirListing-itemText")).to_have_text(["sales 2026"])
                await expect(page.locator(".jp-Launcher")).to_contain_text("Python 3 (shared)")
                assert LAB_TOKEN not in page.url and TOKEN not in await page.content()

                await listing.get_by_text("sales 2026").dblclick()
                await expect(listing).to_contain_text("work.ipynb")
                async with page.expect_file_chooser() as choosing:
                    await page.locator("jp-button[title='Upload Files']").click()
                upload = {"name": "uploaded.csv", "mimeType": "text/csv", "buffer": b"north,3"}
                await (await choosing.value).set_files(upload)
                await expect(listing).to_contain_text("uploaded.csv")

                await listing.get_by_text("work.ipynb").dblclick()
                await kernel_is_idle()
                await expect(cells.last).to_contain_text("stored")
                await expect(cells.last.locator("iframe, script")).to_have_count(0)
                await expect(await run(0)).to_contain_text("/workspace/sales 2026 north,3 False")
                await expect((await run(1)).locator("img")).to_be_visible()

                widgets = await run(2)
                await widgets.get_by_role("button", name="Press").click()
                await expect(widgets.locator(".widget-output")).to_contain_text("pressed 42")
                await expect(widgets.locator("img.widget-image")).to_have_js_property("naturalWidth", 3)

                scripts = await run(3)
                frame = scripts.locator(".cellblock-frame")
                await expect(frame.content_frame.locator("body")).to_contain_text("framed: SecurityError")
                await expect(frame).to_have_attribute("style", re.compile(r"height: 1\d\dpx"))
                await expect(scripts).to_contain_text("plain")
                second_lab = scripts.locator("[name=second-lab]").content_frame.locator("body")
                await expect(second_lab).to_have_text("after")
                assert await second_lab.evaluate("() => window._JUPYTERLAB") is None

                await interrupt_answer_and_restart(page, run, sleeping_cell=4, asking_cell=5)
                await kernel_is_idle()
                await expect(await run(6)).to_contain_text("False /workspace/sales 2026")

                await expect(await run(7)).to_contain_text("The kernel exited with code 3")
                await page.locator(".jp-Dialog .jp-mod-accept").click()
                await kernel_is_idle()

                await page.locator("jp-button[data-command='docmanager:save']").click()

                async def is_saved():
                    return b"hello Oslo" in await box.download("sales 2026/work.ipynb")

                await eventually(is_saved)

                await listing.get_by_text("uploaded.csv").click(button="right")
                async with page.expect_download() as downloading:
                    await page.locator(".lm-Menu [data-command='filebrowser:download']").click()
                assert (await (await downloading.value).path()).read_bytes() == b"north,3"
                assert await page.evaluate("window.ranInLab") is None

                await use_a_terminal(page, box)
            finally:
                await page.screenshot(path=tmp_path / "lab.png")
    assert await box.text("from_model") == "7"
    assert [path.name for path in lab.folder.glob("[!.]*")] == ["local-file.txt"]
    assert not list(lab.folder.rglob(".ipynb_checkpoints"))
