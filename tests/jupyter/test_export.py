import nbformat
import pytest

from tests.support.jupyter import channels

pytestmark = [pytest.mark.every_backend, pytest.mark.thorough(on="docker")]


async def test_the_history_is_a_valid_notebook_with_outputs(api, box):
    assert nbformat.reads((await box.request("GET", "/notebook")).body, 4).cells == []
    await box.run("print('é' * 700_000); display({'image/png': 'AAAA'}, raw=True); 7")
    await box.run("echo shell", language="bash")
    async with channels(api, box.id) as kernel:
        await kernel.run("'unseen'", silent=True)
        await kernel.run("1/0")
    await box.run("import os; os._exit(3)")

    response = await box.request("GET", "/notebook")
    assert response.headers["Content-Disposition"].endswith(".ipynb")
    nbformat.validate(response.json)
    notebook = nbformat.reads(response.body, 4)
    assert notebook.metadata.kernelspec.name == "python3"
    assert [[output.output_type for output in cell.outputs] for cell in notebook.cells] == [
        ["stream", "display_data", "execute_result"],
        ["stream"],
        ["error"],
        ["stream"],
    ]
    assert notebook.cells[1].source == "%%bash\necho shell"
    assert "exited with code 3" in notebook.cells[3].outputs[0].text

    bash = (await box.get("/kernels"))["items"][1]["id"]
    only_bash = await box.get(f"/notebook?kernel_id={bash}")
    assert [cell["source"] for cell in only_bash["cells"]] == ["echo shell"]
    assert only_bash["metadata"]["kernelspec"]["language"] == "bash"
