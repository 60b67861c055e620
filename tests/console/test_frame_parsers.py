"""How an output's frame cuts LaTeX and disarms a library's markup."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

RUN = """async ([text, markup]) => {
    const { splitLatex } = await import("./markup.js");
    const { escapeOtherTags } = await import("./lock.js");
    const innerHTML = escapeOtherTags(markup);
    const tagsIn = (parent) => [...Object.assign(parent, { innerHTML }).querySelectorAll("*")];
    const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
    const parents = [document.createElement("div"), svg];
    return [splitLatex(text), parents.flatMap(tagsIn).map((element) => element.localName)];
}"""
TEXT = st.lists(st.sampled_from(["a", " ", "\n", "<b>", r"\$"]), min_size=1, max_size=3).map("".join)
TEX = st.lists(st.sampled_from(["x", "^2", r"\$ ", r"\frac{1}{2}", "\n"]), min_size=1, max_size=3).map(
    "".join
)
DELIMITERS = st.sampled_from([("$", "$"), ("$$", "$$"), (r"\(", r"\)"), (r"\[", r"\]")])
MARKUP = st.lists(
    st.sampled_from(
        [*'<</> \n\0"=', "<b", "<a", "<LINK", "<style>", "</style>", "<textarea>", "<!--", "ase", "\u00a0"]
    ),
    max_size=20,
).map("".join)


@pytest.mark.in_memory
async def test_each_formula_is_found_and_no_other_tag_survives(server, console):
    await console.page.goto(f"{server.url}/console/frame/index.html")
    loop = asyncio.get_running_loop()

    @given(st.lists(st.tuples(TEXT, DELIMITERS, TEX), max_size=4), MARKUP)
    def check(pieces, markup):
        text = "".join(before + start + tex + end for before, (start, end), tex in pieces)
        parts, tags = asyncio.run_coroutine_threadsafe(
            console.page.evaluate(RUN, [text, markup]), loop
        ).result()
        formulas = [{"tex": tex, "isInline": start in ("$", r"\(")} for _, (start, _), tex in pieces]
        assert [part for part in parts if isinstance(part, dict)] == formulas
        words = "".join(before for before, _, _ in pieces).replace(r"\$", "$")
        assert "".join(part for part in parts if isinstance(part, str)) == words
        assert set(tags) <= {"b", "style", "textarea"}

    await asyncio.to_thread(check)
