"""What the transcript makes of outputs, friendly and otherwise."""

import asyncio
import json
import re

import pytest
from playwright.async_api import expect

from tests.support.client import eventually
from tests.support.server import TOKEN
from tests.test_examples import blocks

RICH = """
import matplotlib.pyplot as plt, pandas as pd, plotly.express as px
from IPython.display import HTML, SVG, Markdown, clear_output
display(pd.DataFrame({'mm': [763]}).style, Markdown(pd.DataFrame({'a': ['**bold**']}).to_markdown()))
display(SVG('<svg width="40" height="30"><circle r="9"/></svg>'))
px.line(y=[4, 1, 7], title='Lines', height=250).show()
plt.figure(figsize=(2, 1)); plt.bar(['a'], [3]); plt.show()
handle = display(HTML('before'), display_id=True)
"""
STREAMS = """
from tqdm import tqdm
print('cleared'); clear_output(wait=True)
print('\\x1b[1;31mred\\x1b[0m plain')
for _ in tqdm(range(30), mininterval=0): pass
handle.update(HTML('after'))
1 / 0
"""
HOSTILE = """
<p id="output">shown</p><script>parent.postMessage(1, '*'); fetch('TRAP/script')</script>
<img src="TRAP/img" name="createElement" onerror="document.body.append('ran')">
<style>@import url(TRAP/import); p { background: url(TRAP/css) }</style>
<link rel="preconnect" href="TRAP"><meta http-equiv="refresh" content="0; url=TRAP/meta">
<iframe srcdoc="<link rel=preconnect href=TRAP>"></iframe><object data="TRAP/object"></object>
<video src="TRAP/video" autoplay></video><form action="TRAP/form"><button>send</button></form>
<a href="TRAP/link" ping="TRAP/ping">link</a> <a href="javascript:document.body.append('ran')">script link</a>
<svg height="20"><image href="TRAP/svg"/>
<a><set attributeName="href" to="TRAP/set"/><text y="15">drawn</text></a></svg>
"""


async def test_every_kind_of_output_shows_whoever_ran_it(api, console):
    box, cells = await api.create(), console.cells
    await console.open(box)
    await box.text(RICH)
    await expect(console.frame(0, 0).get_by_role("cell", name="763")).to_be_visible()
    await expect(console.frame(0, 1).locator("td strong")).to_have_text("bold")
    await expect(console.frame(0, 2).get_by_role("img")).to_have_js_property("naturalWidth", 40)
    await expect(console.frame(0, 3).locator(".gtitle")).to_have_text("Lines")
    await expect(cells.first.locator("iframe").nth(3)).to_have_css("height", "250px")
    assert await cells.first.locator("img").evaluate("image => image.naturalWidth") > 100

    await box.run(STREAMS)
    await expect(console.frame(0, 4).locator("body")).to_have_text("after")
    await expect(cells.nth(1).locator("[data-kind=stdout]")).to_have_text(re.compile(r"^red plain\n"))
    await expect(cells.nth(1).locator("[data-kind=stdout] span").first).to_have_css("font-weight", "600")
    await expect(cells.nth(1).locator("[data-kind=stderr]")).to_have_text(
        re.compile(r"^100%[^%]*30/30[^%]*$")
    )
    await expect(cells.nth(1).locator("[data-kind=error]")).to_contain_text("ZeroDivisionError: division by")

    await box.command("sh", "-c", "echo from a command; touch made; exit 3")
    await expect(cells.last).to_contain_text(re.compile("exit code 3.*sh -c 'echo.*a command\n.*made", re.S))
    await box.run("import threading; threading.Timer(.5, print, ['la' + 'te']).start()")
    await expect(cells.last).to_contain_text(re.compile("From the background.*late"))
    await box.run("import os; os._exit(3)")
    await expect(cells.last).to_contain_text(re.compile("killed: kernel exited.*exited with code 3"))

    async def text_is(ink):
        await cells.first.locator("iframe").first.scroll_into_view_if_needed()
        for shown in (cells.first, console.frame(0).locator("body")):
            await expect(shown).to_have_css("color", ink)

    await console.page.emulate_media(color_scheme="dark")
    await text_is("rgb(227, 231, 238)")
    await console.press("Switch between light and dark")
    await text_is("rgb(27, 33, 48)")


async def test_markup_in_outputs_runs_nothing_reaches_nothing_and_cannot_see_the_token(api, console):
    page, connections, questions = console.page, [], set()
    page.on("dialog", lambda dialog: questions.add(dialog.message) or dialog.dismiss())
    async with await asyncio.start_server(lambda _, writer: connections.append(writer), "127.0.0.1") as trap:
        address = f"http://127.0.0.1:{trap.sockets[0].getsockname()[1]}"
        markup, name = HOSTILE.replace("TRAP", address), "<img src=x onerror=alert(1)>"
        box = await api.create(name=name)
        await console.open(box)
        figure = {
            "data": [{"y": [1]}],
            "layout": {"title": {"text": f"<a href='{address}'>t</a>"}, "images": [{"source": address}]},
        }
        bundles = [
            {"text/html": markup},
            {"text/markdown": markup},
            {"image/svg+xml": f"<svg onload='alert(1)'><image href='{address}'/></svg>"},
            {"application/vnd.plotly.v1+json": figure},
            {"text/html": "<script>draw()</script>", "text/plain": "a chart"},
            {"application/vnd.plotly.v1+json": 7},
            {"image/png": f'" onerror="alert(1)" src="{address}', "application/javascript": "alert(1)"},
        ]
        await box.run(
            f"for bundle in {bundles!r}: display(bundle, raw=True)\n"
            f"globals()[{name!r}] = {name!r}; open({name!r}, 'w'); print({name!r}); raise Exception({name!r})"
        )
        await expect(console.cells.first).to_contain_text(re.compile("a chart.*needs scripts", re.S))
        await expect(console.cells.first.locator("iframe")).to_have_count(4)
        await expect(console.frame(0, 1).get_by_text("shown")).to_be_visible()
        frame = console.frame(0)

        async def links_ask_first():
            """A click can miss a frame that has just changed its size."""
            await console.frame(0, 3).locator(".gtitle a").click(force=True)
            for text in ("send", "script link", "drawn", "link"):
                await frame.get_by_text(text, exact=True).click()
            return len(questions) > 1

        await eventually(links_ask_first)
        assert {question.split()[-1] for question in questions} == {f"{address}/", f"{address}/link"}
        await expect(frame.locator("body")).not_to_contain_text("ran")

        # As if an output had found a way to run.
        attempts = """async (_, address) => Promise.all(
            [() => sessionStorage.length, () => parent.document.title, () => fetch(address), () => fetch("/")]
            .map((attempt) => Promise.resolve().then(attempt).catch((error) => error.name)))"""
        refusals = await frame.locator("body").evaluate(attempts, address)
        assert refusals == ["SecurityError", "SecurityError", "TypeError", "TypeError"]
        assert TOKEN not in await frame.locator("html").evaluate("root => root.outerHTML + location.href")

        for shown in (page.get_by_role("heading", level=1), page.get_by_role("navigation"), console.panel):
            await expect(shown).to_contain_text(name)
        assert await page.locator("img[src=x]").count() == 0
        assert connections == []


@pytest.mark.thorough
async def test_a_flood_of_output_leaves_the_page_small_and_usable(box, console):
    page, cells = console.page, console.cells
    await console.open(box)
    lines = "[f'\\x1b[3{n % 7}mline\\x1b[0m {n}\\n' for n in range(100_000)]"
    await box.text(f"L = {lines}\nfor n in range(0, len(L), 50): print(end=''.join(L[n:n + 50]), flush=True)")
    await expect(cells.first).to_have_attribute("data-status", "ok")
    await expect(cells.first).to_contain_text(re.compile("line 0\n.*99,950 more lines.*line 99999\n", re.S))
    await console.press("Show more")
    await expect(cells.first).to_contain_text("line 1019\n98,950 more lines")
    async with page.expect_download() as saving:
        await console.press("Save as text")
    assert (await (await saving.value).path()).read_text() == "".join(f"line {n}\n" for n in range(100_000))

    await box.text("print('x' * 5_000_000)\nfor n in range(1000): display({'text/html': f'{n}'}, raw=True)")
    await expect(cells.last).to_contain_text("801 more outputs")
    await expect(cells.last.locator(".framed").last.frame_locator("iframe").locator("body")).to_have_text(
        "999"
    )
    await console.run("6 * 7")
    await expect(cells.nth(2).locator(".outputs")).to_have_text(re.compile("^42\n"))
    await expect(cells.nth(2)).to_be_in_viewport()
    assert await page.locator("cellblock-transcript *").count() < 5000
    assert len(await page.locator(".entries").inner_text()) < 50_000


@pytest.mark.thorough
async def test_a_long_history_shows_its_end_and_earlier_cells_on_request(box, console):
    for number in range(201):
        await box.text(str(number))
    await console.open(box)
    await expect(console.cells).to_have_count(200)
    await expect(console.cells.last).to_be_in_viewport()
    await console.press("Show earlier")
    await expect(console.cells.locator(".code")).to_have_text(list(map(str, range(201))))


async def test_the_embedded_transcript_and_the_console_outlast_a_restart_over_https_under_a_base_path(
    own_server, tls, secure, console
):
    api = await own_server(cors_origins=secure.url, base_path="/cb", **tls)
    box, server, page = await api.create(), api.server, console.page
    request = {"role": "runner", "session_id": box.id}
    token = (await api.request("POST", "/v1/tokens", request)).expect(201)
    [example] = blocks("console.md", "html")
    assert len(example.splitlines()) <= 10
    secure.pages["/"] = example.replace("https://cellblock.example", server.url).encode()
    grant = json.dumps({"session": box.id, "token": token["token"]}).encode()
    secure.pages["/my/sandbox"] = grant
    chat = await page.context.new_page()
    await chat.goto(secure.url)
    sockets = []
    page.on("websocket", lambda socket: sockets.append(socket.url))
    await page.goto(f"{server.url}#token={TOKEN}")
    await page.get_by_role("link", name=box.id[:8]).click()

    code = (
        "import os, time\nfrom IPython.display import Markdown\nprint('one')\n"
        "while not os.path.exists('go'): time.sleep(.02)\nprint('two'); Markdown('# $x$' + input('Title?'))"
    )
    await box.run(code, wait=False, allow_input=True)
    for each in (page, chat):
        await expect(each.locator(".outputs")).to_have_text(re.compile(r"^one\n"))
    cursor = (await box.get())["last_seq"]
    server.kill()
    await expect(chat.locator("cellblock-transcript")).to_contain_text("Reconnecting")
    await asyncio.to_thread(server.start)
    await box.upload("go", b"")
    await chat.get_by_label("Title?").fill("Done")
    await chat.keyboard.press("Enter")
    for each in (chat, page):
        await expect(each.locator(".outputs pre").first).to_have_text(
            re.compile(r"^one\ntwo\nTitle\?Done\n$")
        )
        heading = each.frame_locator("iframe").get_by_role("heading")
        await expect(heading.get_by_role("img", name="x")).to_be_visible()
        await expect(heading).to_have_text("Done")
    await expect(chat.get_by_role("button")).to_have_text(["Copy"])
    assert [int(url.rpartition("=")[2]) for url in (sockets[0], sockets[-1])] == [0, cursor]

    await api.request("DELETE", f"/v1/tokens/{token['id']}")
    await expect(chat.locator("cellblock-transcript")).to_have_attribute("state", "refused")
    assert server.errors() == []
