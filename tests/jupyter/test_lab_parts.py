"""The parts of the JupyterLab extension that need no server."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.client.lab import checkpoints
from interpreter.client.lab.contents import workspace_path
from interpreter.client.lab.remote import LabError


@given(st.lists(st.sampled_from(["..", ".", "", "a", "..a", " "]), max_size=8).map("/".join))
def test_a_path_stays_in_the_workspace_or_is_refused(path):
    try:
        normal = workspace_path(path)
    except LabError as error:
        assert error.status_code == 404 and ".." in path.split("/")
    else:
        assert normal == "" or not {"", ".", ".."} & set(normal.split("/"))
        assert workspace_path(normal) == normal


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 8), ("MAX_FILES", 2)])
async def test_the_oldest_checkpoint_gives_way(monkeypatch, limit, value):
    async def get(path, **_):
        return {"content": "AAAA"}

    monkeypatch.setattr(checkpoints, limit, value)
    kept = checkpoints.MemoryCheckpoints()
    for path in ("a", "b", "a", "c"):
        await kept.create_checkpoint(SimpleNamespace(get=get), path)
    assert [len(await kept.list_checkpoints(path)) for path in "abc"] == [1, 0, 1]
