"""A terminal on a cluster of real nodes."""

import pytest

from tests.support.client import SMALL, Box, connect
from tests.support.cluster import Cluster
from tests.terminals.screen import attached, shell


@pytest.mark.thorough
@pytest.mark.timeout(300)
async def test_a_terminal_is_reached_through_any_node_and_moves_with_its_session(stores, tmp_path):
    with Cluster(stores, tmp_path, pool_size=0) as cluster:
        cluster.skip_image_upload()
        a = cluster.add("a")
        async with connect(a) as at_a:
            box = await at_a.create(limits=SMALL)
        async with connect(cluster.add("b")) as at_b:
            box = Box(at_b, box.session)
            async with shell(box) as before:
                await before.type("x=7\r")
                assert await before.run("echo $x") == "7"
                assert (await box.get())["node"] == "a"
                (await at_b.request("POST", "/v1/nodes/a/drain")).expect(200, 202)
                await before.next("error")
                assert (await before.socket.receive()).data == 1012
            async with attached(box, before.terminal, before.position) as screen:
                assert await screen.run("echo $((x + 1))") == "8"
            assert (await box.get())["node"] == "b"
            (await box.request("DELETE")).expect(204)
    assert cluster.errors() == []
