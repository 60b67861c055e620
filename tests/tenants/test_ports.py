import asyncio

import aiohttp
import pytest
from playwright.async_api import expect
from yarl import URL

from tests.support.browser import browser_page
from tests.support.client import connect

SERVICE = """
import tornado.httpserver, tornado.web, tornado.websocket
class Echo(tornado.web.RequestHandler):
    def get(self):
        self.add_header("Set-Cookie", "own=1; Domain=localhost")
        self.add_header("Set-Cookie", "cellblock_ticket=forged")
        asked = self.request
        self.write({"uri": asked.uri, "headers": dict(asked.headers), "size": len(asked.body)})
    post = get
class Page(tornado.web.RequestHandler):
    def get(self):
        # With an icon, or the browser would ask Echo for one, and might get its cookie in time.
        self.write('''<link rel="icon" href="data:,"><body><script>
        const s = new WebSocket(`ws://${location.host}/socket`);
        s.onopen = () => s.send("hi");
        s.onmessage = e => document.body.textContent = [e.data, location.search, document.cookie].join("|");
        </script>''')
class Socket(tornado.websocket.WebSocketHandler):
    def on_message(self, message):
        self.write_message(message.upper())
tornado.web.Application([("/socket", Socket), ("/", Page), ("/.*", Echo)]).listen(8000);
"""


async def call(api, link, path, method="GET", headers=None, **options):
    """Only browsers are sure to resolve a name under localhost."""
    sent = {"Host": URL(link["origin"]).raw_authority, **(headers or {})}
    return await api.request(method, path, headers=sent, allow_redirects=False, **options)


@pytest.mark.every_backend
async def test_a_ticket_opens_one_port_on_its_own_origin_and_the_service_never_sees_it(tenant):
    box = await tenant.box()
    await box.text(SERVICE)
    link, other = await box.post("/ports", port=8000), await box.post("/ports", port=8001)
    ticket, server = link["ticket"], box.api.server
    assert link["origin"] == f"http://8000-{box.id}.localhost:{server.port}"
    async with connect(server, token=None) as visitor:
        for path, headers in (
            (f"/v1/sessions?a=1&cellblock_ticket={ticket}", {"Referer": link["url"]}),
            ("/v1/sessions?a=1", {"X-Cellblock-Ticket": ticket}),
            ("/v1/sessions?a=1", {"Cookie": f"own=1; cellblock_ticket={ticket}"}),
        ):
            answer = await call(visitor, link, path, "POST", headers, data=bytes(3 * 10**6))
            assert (answer.json["uri"], answer.json["size"]) == ("/v1/sessions?a=1", 3 * 10**6)
            assert ticket not in answer.body.decode()
            assert answer.headers.getall("Set-Cookie") == ["own=1"]
        assert answer.json["headers"]["Cookie"] == "own=1"

        for target, headers, status in (
            (link, {"Authorization": f"Bearer {box.api.token}"}, 401),
            (link, {"X-Cellblock-Ticket": other["ticket"]}, 403),
            (link, {"Cookie": f"cellblock_ticket={ticket}", "Origin": other["origin"]}, 403),
            (other, {"X-Cellblock-Ticket": other["ticket"]}, 502),
        ):
            assert (await call(visitor, target, "/x", headers=headers)).status == status
        assert (await visitor.request("GET", f"{box.path}?token={ticket}")).status == 401
        assert (await box.request("GET", headers={"Origin": link["origin"]})).status == 403
        assert (await box.request("POST", "/ports", {"port": 3128})).status == 400

        host = {"Host": URL(link["origin"]).raw_authority}
        async with visitor.http.ws_connect(
            visitor.url(f"/socket?cellblock_ticket={ticket}"), headers=host
        ) as socket:
            # Long enough to be frozen, were nothing connected.
            await asyncio.sleep(3)
            await socket.send_str("x" * 10**6)
            assert await socket.receive_str() == "X" * 10**6
            (await tenant.operator.request("DELETE", f"/v1/tokens/{box.api.token_id}")).expect(204)
            assert (await socket.receive()).type in (aiohttp.WSMsgType.CLOSED, aiohttp.WSMsgType.ERROR)
        assert (await call(visitor, link, f"/x?cellblock_ticket={ticket}")).status == 410


async def test_a_browser_opens_the_link_of_a_hibernated_service(tenant):
    box = await tenant.box()
    await box.text(SERVICE)
    link = await box.post("/ports", port=8000)
    await box.post("/hibernate")
    async with browser_page() as page:
        await page.goto(link["url"])
        await expect(page.locator("body")).to_have_text("HI||")
