"""A cell that waits for a function's result moves between nodes, and is answered through any."""

from tests.cluster.helpers import drain, through
from tests.functions.helpers import ASK, answer
from tests.support.client import ending

CODE = "x = ask()\ny = ask()\nx + y + ask()"


async def test_a_waiting_cell_is_answered_through_another_node_and_moves_there(a, b):
    box = await a.api.create()
    cell = await answer(through(b, box), await box.run(CODE, functions=[ASK]), value=1)
    await drain(b, "a")
    assert (await box.wait(cell))["function_calls"] == cell["function_calls"]
    cell = await answer(box, await answer(box, cell, value=2), value=3)
    assert (ending(cell), cell["text"], (await box.get())["node"]) == (("ok", None, False), "6", "b")


async def test_a_hibernated_waiting_cell_outlives_its_node(a, b):
    box = await a.api.create()
    cell = await box.run("ask()", functions=[ASK])
    await box.post("/hibernate")
    await a.lose_lease()
    box = through(b, box)
    assert ending(await answer(box, cell, value=1)) == ("ok", None, False)
