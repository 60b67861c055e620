"""The transcript's terminal, run in the browser against a model that keeps a cell for each character."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

RUN = """async (pieces) => {
    const { Terminal } = await import("./console/transcript/terminal.js");
    const terminal = new Terminal();
    for (const piece of pieces) terminal.write(piece);
    return terminal.lines.map((line) => line.spans);
}"""
BOLD, PLAIN, UP, ERASE, TITLE = "\x1b[1m", "\x1b[0m", "\x1b[A", "\x1b[K", "\x1b]0;title\x1b\\"
TOKENS = st.lists(
    st.sampled_from(["a", "bc", "<é>", "\n", "\r", "\b", BOLD, PLAIN, UP, ERASE, TITLE]), max_size=40
)
NOISE = st.text("\x1b\x1b\x1b[[];:(\\\x07\r\n0123458mAKGDx😀", max_size=60)


def modelled(tokens):
    lines, row, column, is_bold = [[]], 0, 0, False
    for token in tokens:
        if token == "\n":
            row, column = row + 1, 0
            lines += [[]] * (row == len(lines))
        elif token in ("\r", "\b"):
            column = max(column - 1, 0) * (token == "\b")
        elif token in (BOLD, PLAIN):
            is_bold = token == BOLD
        elif token == UP:
            row = max(row - 1, 0)
        elif token == ERASE:
            del lines[row][column:]
        elif token != TITLE:
            lines[row] += [(" ", False)] * (column - len(lines[row]))
            lines[row][column : column + len(token)] = [(character, is_bold) for character in token]
            column += len(token)
    return lines


async def test_it_agrees_with_the_model_however_the_text_is_cut(server, console):
    await console.page.goto(server.url)
    loop = asyncio.get_running_loop()

    def shown(pieces):
        return asyncio.run_coroutine_threadsafe(console.page.evaluate(RUN, pieces), loop).result()

    @given(TOKENS, NOISE, st.integers(1, 9))
    def check(tokens, noise, size):
        def in_pieces(text):
            return [text[start : start + size] for start in range(0, len(text), size)]

        lines = shown(in_pieces("".join(tokens)))
        cells = [[(c, bool(span["style"])) for span in line for c in span["text"]] for line in lines]
        assert cells == modelled(tokens)
        assert shown(in_pieces(noise)) == shown([noise])

    await asyncio.to_thread(check)
    assert [line[0]["text"] for line in await console.page.evaluate(RUN, ["x" * 1999 + "😀y"])] == [
        "x" * 1999 + "😀",
        "y",
    ]
