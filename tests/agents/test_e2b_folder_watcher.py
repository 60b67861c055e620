"""The supervisor's watcher, on a folder of the host's."""

import asyncio
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from interpreter.kernels.supervisor.base import CallError
from interpreter.kernels.supervisor.folder_watcher import FolderWatcher, Limits

LIMITS = Limits(folders=100, changes=1000, name_chars=10_000)
paths = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
steps = st.tuples(
    st.sampled_from(["mkdir", "mkdir", "write", "move", "move", "remove", "take"]), paths, paths
)


@pytest.fixture(autouse=True)
def as_ourselves(monkeypatch):
    monkeypatch.setattr(os, "seteuid", lambda _: None)
    monkeypatch.setattr(os, "setegid", lambda _: None)


def watching(use, limits=LIMITS):
    async def run(root):
        watcher = FolderWatcher(str(root), limits, recursive=True, with_entries=False)

        async def take():
            return [(change["kind"], change["name"]) for change in await watcher.take(limits.changes)]

        try:
            await watcher.start()
            await use(root, take)
        finally:
            watcher.close()

    with tempfile.TemporaryDirectory(dir="/tmp") as root:
        asyncio.run(run(Path(root)))


def change(kind, path, other):
    with suppress(OSError):
        if kind == "mkdir":
            path.mkdir(parents=True)
        elif kind == "write":
            path.write_text("1")
        elif kind == "move":
            path.rename(other)
        elif kind == "remove":
            shutil.rmtree(path) if path.is_dir() else path.unlink()


@settings(max_examples=100)
@given(st.lists(steps, max_size=15))
def test_whatever_came_before_each_folder_is_watched_under_its_present_name(history):
    async def use(root, take):
        for kind, path, other in history:
            await take() if kind == "take" else change(kind, root / path, root / other)
        await take()
        probes = [Path(folder, "probe") for folder, _, _ in os.walk(root)]
        for probe in probes:
            probe.symlink_to("nowhere")
        assert await take() == [("create", str(probe.relative_to(root))) for probe in probes]

    watching(use)


@pytest.mark.parametrize(
    ("limit", "why"),
    [
        ({"folders": 2}, "more than 2 folders"),
        ({"changes": 2}, "2 changes"),
        ({"name_chars": 2}, "2 changes"),
    ],
)
def test_past_a_limit_the_changes_so_far_come_first(limit, why):
    async def use(root, take):
        for name in "abc":
            (root / name).mkdir()
        assert await take() == [("create", "a"), ("create", "b")]
        with pytest.raises(CallError, match=why):
            await take()

    watching(use, LIMITS._replace(**limit))
