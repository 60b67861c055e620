"""A notebook's everyday outputs, and the figures of other libraries."""

import asyncio
import re

import pytest
from playwright.async_api import expect

MATHS = r"""
import sympy
from IPython.display import HTML, Latex, Markdown, Math
x = sympy.Symbol('x')
display(sympy.Matrix([[1 / x, sympy.sqrt(x)], [2, sympy.Integral(x, x)]]), Math(r'e^{i\pi}'))
display(Latex(r'For \$5, $a<b$ and \begin{eqnarray} c &=& d \end{eqnarray} but $\frac{$'))
Markdown('It costs $5 or $10.\n\n*$a_1 * b_1$* is not `$code$`.\n\n$$\\sum_i i$$')
"""
WIDE = """
import numpy as np, pandas as pd, plotly.express as px
px.line(y=[4, 1, 7], width=1000, height=250).show()
display(pd.DataFrame(np.arange(750).reshape(50, 15) * 1234.5678))
pd.DataFrame({'mm': [763, 6]}).style.highlight_max()
"""
MOVING = """
import matplotlib.animation, matplotlib.pyplot as plt
from tqdm.auto import tqdm
for _ in tqdm(range(3), desc='outer', mininterval=0):
    for _ in tqdm(range(9), leave=False): pass
figure, axes = plt.subplots(figsize=(2, 1)); plt.close()
HTML(matplotlib.animation.FuncAnimation(figure, lambda n: axes.set_title(n), frames=3).to_jshtml())
"""
FITS = "root => root.scrollWidth <= root.clientWidth"


async def drawn(console, cell, number=0):
    """A frame loads only when it is near the view."""
    await console.cells.nth(cell).locator(".framed").nth(number).scroll_into_view_if_needed()
    return console.frame(cell, number)


@pytest.mark.thorough
async def test_a_notebooks_outputs_are_readable_in_light_and_dark_and_on_small_screens(api, console):
    box, page, cells = await api.create(), console.page, console.cells
    await page.emulate_media(color_scheme="dark")
    await console.open(box)
    await box.text(MATHS)
    for number, formulas in enumerate(
        [[r"\begin{matrix}"], [r"e^{i\pi}"], ["a<b", "eqnarray"], ["a_1 * b_1", r"\sum_i"]]
    ):
        typeset = (await drawn(console, 0, number)).locator(".math svg:has(use)[role=img]")
        await expect(typeset).to_have_count(len(formulas))
        labels = await typeset.evaluate_all("all => all.map((each) => each.ariaLabel)")
        assert all(part in label for part, label in zip(formulas, labels, strict=True))
    await expect(typeset.first).to_have_css("color", "rgb(227, 231, 238)")
    await expect(console.frame(0, 2).locator("body")).to_have_text(
        re.compile(r"For \$5,.*\(not typeset: Missing")
    )
    await expect(console.frame(0, 3).locator("p")).to_have_text(["It costs $5 or $10.", "is not $code$."])

    await box.text(WIDE)
    plot, table, styled = [await drawn(console, 1, number) for number in range(3)]
    await expect(styled.get_by_role("cell", name="763")).to_have_css("color", "rgb(27, 33, 48)")
    await expect(table.get_by_role("cell").last).to_be_attached()
    assert await table.locator("html").evaluate("root => root.scrollWidth > root.clientWidth + 99")
    assert (
        await table.locator("#output").evaluate("output => getComputedStyle(output).overflowX") == "visible"
    )

    assert re.match(r"outer: 100%\|█+\| 3/3 [^%]*$", await box.text(MOVING))
    await expect(cells.last.locator(".display:visible").first).to_have_text(re.compile(r"^outer: 100%.* 3/3"))
    await expect(cells.last.locator(".display:visible")).to_have_count(2)
    first = await (picture := cells.last.get_by_alt_text("An animation")).get_attribute("src")
    await cells.last.get_by_label("Frame").fill("2")
    await expect(picture).not_to_have_attribute("src", first)
    assert await picture.evaluate("picture => picture.decode().then(() => picture.naturalWidth)") == 200
    await console.press("Play")
    await expect(picture).to_have_attribute("src", first)
    await console.press("Pause")
    await console.is_accessible()

    await console.write("\n".join(["a_long_cell = 1"] * 3))
    await page.keyboard.insert_text("\nmore" * 40)
    for width, height in ((1024, 640), (375, 667)):
        await page.set_viewport_size({"width": width, "height": height})
        await page.emulate_media(color_scheme="light")
        await page.reload()
        await expect(console.button("Play")).to_be_in_viewport()
        await expect(console.button("Run")).to_be_in_viewport(ratio=1)
        assert (await page.locator("cellblock-transcript").bounding_box())["height"] > 0.35 * height
        assert await page.locator("html").evaluate(FITS)
        plot = await drawn(console, 1)
        await expect(plot.locator(".xtick").last).to_be_visible()
        assert await plot.locator(".main-svg").first.evaluate(
            "svg => svg.getBoundingClientRect().right <= innerWidth"
        )
        await console.show("Variables")
        await expect(console.panel.get_by_text("figure", exact=True)).to_be_visible()
    await console.is_accessible()


async def test_figures_are_drawn_from_their_data_or_say_why_not_and_reach_nothing(box, console):
    # Here, as every worker would otherwise spend seconds on these libraries.
    from tests.console import figures

    page, cells, connections = console.page, console.cells, []
    async with await asyncio.start_server(lambda _, writer: connections.append(writer), "127.0.0.1") as trap:
        address = f"http://127.0.0.1:{trap.sockets[0].getsockname()[1]}"
        markup = (
            f"<b>shown</b><link rel=preconnect href={address}><meta http-equiv=refresh content='0;{address}'>"
        )
        await console.open(box)

        chart = figures.altair_chart(href=figures.altair.value(address))
        spec = chart.to_dict() | {"usermeta": {"embedOptions": {"actions": True}}}
        await box.text(
            figures.displaying(chart._repr_mimebundle_(), {"application/vnd.vegalite.v5+json": spec})
        )
        for number in range(2):
            frame = await drawn(console, 0, number)
            await (bar := frame.get_by_label("city: Oslo; mm: 763")).click()
            await expect(frame.locator("#vg-tooltip-element")).to_have_text("763")
            assert await frame.locator("a").count() == 0
        await expect(bar).to_be_visible()

        plot = figures.bokeh_plot(tooltips=f"@y {markup}")
        await box.text(figures.displaying(*figures.bokeh_outputs(figures.under_widgets(markup, plot))))
        await expect(cells.nth(1).locator(".display:visible")).to_have_count(1)
        frame = await drawn(console, 1)
        await expect(frame.locator("b")).to_have_text("shown")
        await expect(frame.get_by_text("Lima")).to_be_visible()
        await frame.locator(".bk-events").hover()
        await expect(frame.locator(".bk-tooltip-content")).to_contain_text("763 shown<link")
        assert await frame.locator("link").count() == 0

        await box.text(figures.displaying(figures.folium_map(f"Oslo {markup}")))
        shapes = (frame := await drawn(console, 2)).locator(".leaflet-overlay-pane path")
        await expect(shapes).to_have_count(4)
        colours = await shapes.evaluate_all("all => all.map((each) => each.getAttribute('fill'))")
        assert colours[:2] == ["#eff3ff", "#08519c"]
        await shapes.nth(2).hover()
        await expect(frame.get_by_role("tooltip")).to_have_text("Oslo shown763 mm")
        await expect(cells.nth(2)).to_contain_text("its base map is on the network")

        undrawable = [
            figures.altair_chart(f"{address}/rain.csv")._repr_mimebundle_(),
            figures.bokeh_outputs(figures.bokeh_with_callback(f"location = '{address}'"))[-1],
            {"text/html": figures.folium.Map()._repr_html_()},
        ]
        await box.text(figures.displaying(*undrawable))
        await cells.nth(3).scroll_into_view_if_needed()
        await expect(cells.nth(3).locator(".remark")).to_contain_text(
            ["in a file or on the network", "JavaScript callbacks", "nothing that can be drawn"]
        )
        assert connections == []
        assert all(frame.url.endswith("/console/frame/index.html") for frame in page.frames[1:])
