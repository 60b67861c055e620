import re

import pytest

from tests.support.client import connect, eventually
from tests.support.server import TOKEN


@pytest.mark.quick
async def test_a_link_gives_one_file_for_a_time_and_nothing_else(server, shared, box):
    for path in ("a b/é.html", "other"):
        await box.upload(path, b"<script>")
    await shared.upload("a b/é.html", b"another session's")
    link = await box.post("/links", path="a b/é.html")
    target = link["url"].removeprefix(server.url)
    expiry = re.search(r"/(\d+)\.", target)[1]
    assert TOKEN not in target
    async with connect(server, token=None) as stranger:
        got = await stranger.request("GET", target)
        assert (got.body, got.headers["Content-Disposition"][:10]) == (b"<script>", "attachment")
        for altered in (
            target.rpartition("/")[0] + "/other",
            target + "%2F..%2F..%2Fother",
            target.replace(box.id, shared.id),
            target.replace(expiry, str(int(expiry) + 1)),
            target.replace(f"{expiry}.", "%C3%A9."),
        ):
            assert (await stranger.request("GET", altered)).refusal == (403, "link_invalid")
        assert (await stranger.request("PUT", target, data=b"")).status == 401

        brief = (await box.post("/links", path="other", ttl_s=0.01))["url"].removeprefix(server.url)

        async def has_expired():
            return b"link_expired" in (await stranger.request("GET", brief)).body

        await eventually(has_expired)
        assert (await box.request("POST", "/links", {"path": "a b"})).refusal == (400, "invalid_path")
        await box.request("DELETE")
        assert (await stranger.request("GET", target)).status == 410
