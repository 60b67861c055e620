"""JupyterLab in a real browser, with Cellblock as its gateway."""

import nbformat
import pytest
from playwright.async_api import expect

from tests.support.browser import browser_page
from tests.support.lab import interrupt_answer_and_restart
from tests.support.peers import LAB, peer
from tests.support.server import TOKEN

pytestmark = pytest.mark.every_backend

CELLS = [
    "from_model + 1",
    "import matplotlib.pyplot as plt\nplt.figure(figsize=(4, 1.5)); plt.bar(['a', 'b'], [3, from_model]);",
    "import ipywidgets as w\nb, out = w.Button(description='Press'), w.Output()\n"
    "b.on_click(out.capture()(lambda _: print('pressed', 6 * 7)))\nw.HBox([b, out, w.Image(value=b'\\xff')])",
    "import time; print('asleep'); time.sleep(600)",
    "print('hello', input('name?'))",
    "'from_model' in dir()",
    "import os; os._exit(3)",
]


@pytest.mark.timeout(300)
@pytest.mark.thorough
async def test_lab_runs_plots_interrupts_and_restarts_in_a_models_kernel(server, box, tmp_path):
    await box.text("from_model = 7")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(notebook, tmp_path / "work.ipynb")
    command = (*LAB, f"--gateway-url={server.url}/s/{box.id}")
    with peer(command, tmp_path, JUPYTER_GATEWAY_AUTH_TOKEN=TOKEN) as lab:
        async with browser_page() as page:

            async def run(number):
                cell = page.locator(".jp-Notebook .jp-CodeCell").nth(number)
                await cell.locator(".cm-content").click()
                await page.keyboard.press("Control+Enter")
                return cell.locator(".jp-OutputArea").first

            async def kernel_is_idle():
                await expect(page.locator("#jp-main-statusbar")).to_contain_text("Python 3 | Idle")

            try:
                await page.goto(f"{lab.url}/lab/tree/work.ipynb?token={TOKEN}")
                await kernel_is_idle()
                await expect(await run(0)).to_contain_text("8")
                await expect((await run(1)).locator("img")).to_be_visible()

                widgets = await run(2)
                await widgets.get_by_role("button", name="Press").click()
                await expect(widgets.locator(".widget-output")).to_contain_text("pressed 42")

                await interrupt_answer_and_restart(page, run, sleeping_cell=3, asking_cell=4)
                await kernel_is_idle()
                await expect(await run(5)).to_contain_text("False")

                await expect(await run(6)).to_contain_text("The kernel exited with code 3")
                await page.locator(".jp-Dialog .jp-mod-accept").click()
                await kernel_is_idle()
            finally:
                await page.screenshot(path=tmp_path / "lab.png")
    assert (await box.run("1"))["state_lost"]
