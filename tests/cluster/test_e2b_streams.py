"""E2B's watchers, terminals and metrics, through a node that does not hold the sandbox."""

import asyncio

import e2b
import pytest

from tests.agents.test_e2b import options
from tests.cluster.test_real_nodes import real  # noqa: F401
from tests.support.client import eventually

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(300)]


async def test_watchers_terminals_and_metrics_answer_on_another_node(real):  # noqa: F811
    real.skip_image_upload()
    a, b = real.add("a"), real.add("b")
    async with await e2b.AsyncSandbox.create(**options(a)) as near:
        holder = a.call("GET", f"/v1/sessions/{near.sandbox_id}")["node"]
        far = await e2b.AsyncSandbox.connect(near.sandbox_id, **options(b if holder == "a" else a))
        events, screen = asyncio.Queue(), []
        with pytest.raises(e2b.FileNotFoundException):
            await far.files.watch_dir("missing", events.put_nowait)
        watcher = await far.files.watch_dir(".", events.put_nowait)
        terminal = await far.pty.create(e2b.PtySize(rows=10, cols=50), screen.append)
        await far.pty.send_stdin(terminal.pid, b"mkdir typed; stty size; exit\n")
        assert (await terminal.wait()).exit_code == 0
        assert b"10 50" in b"".join(screen)
        assert (await events.get()).name == "typed"
        await watcher.stop()
        assert (await eventually(far.get_metrics))[0].mem_used > 0
