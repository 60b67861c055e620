"""Holds the manual to the product: its links, its lists, the messages that it quotes, and its examples."""

import ast
import io
import os
import re
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from interpreter.settings import Settings
from tests.support.server import TOKEN

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    """Give the path, anchor and title of each relative link and picture."""
    for token in (child for block in parse(page) for child in block.children or ()):
        url = token.attrs.get("href", token.attrs.get("src"))
        if url is not None and not url.startswith(("http://", "https://")):
            path, _, anchor = url.partition("#")
            yield (page.parent / path).resolve() if path else page.resolve(), anchor, token.attrs.get("title")


def anchors(page):
    """Give the anchors that GitHub makes of a page's headings."""
    tokens = parse(page)
    headings = (tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open")
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def code_blocks(page):
    return [(token.info, token.content) for token in parse(page) if token.type == "fence"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_their_files_headings_and_tests(page):
    for target, anchor, test in links(page):
        assert target.exists()
        if anchor:
            assert anchor in anchors(target), target
        if test:
            assert f"def {test}(" in target.read_text(), f"{target} has no {test}"


def test_the_readme_links_to_every_page():
    linked = {target for target, _, _ in links(ROOT / "README.md")}
    assert [page for page in PAGES if page.resolve() not in linked and page.name != "README.md"] == []


def test_every_setting_is_documented():
    page = (DOCS / "reference/settings.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}`" not in page] == []


def test_troubleshooting_quotes_real_messages_and_codes():
    strings = "\n".join(
        node.value
        for module in (ROOT / "interpreter").rglob("*.py")
        for node in ast.walk(ast.parse(module.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    page = (DOCS / "troubleshooting.md").read_text()
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", page, re.MULTILINE))
    quoted = [part.strip() for quote in re.findall(r'"(.*?)"', first_cells) for part in quote.split("…")]
    codes = re.findall(r"`([a-z]+(?:_[a-z]+)+)`", first_cells)
    assert quoted
    assert codes
    assert [text for text in (*quoted, *codes) if text not in strings] == []


@pytest.fixture
def terminal(api, monkeypatch, tmp_path):
    """What a reader has after the tutorial's first step: a server, the command, and an empty folder."""
    monkeypatch.setenv("CELLBLOCK_URL", api.server.url)
    monkeypatch.setenv("CELLBLOCK_TOKEN", TOKEN)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


def run_block(language, code, variables):
    """Run a block of Bash or Python, and give what it printed."""
    if language == "sh":
        shell = subprocess.run(
            ["bash", "-e", "-c", code], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        assert shell.returncode == 0, shell.stdout
        return shell.stdout
    assert language == "python"
    with redirect_stdout(io.StringIO()) as output:
        exec(code, variables)
    return output.getvalue()


@pytest.mark.usefixtures("terminal")
def test_the_tutorial_prints_what_it_shows():
    """A `text` block is the output of the block before it, with `...` for what is left out."""
    serve, activate, *steps = code_blocks(DOCS / "tutorial.md")
    assert serve[1] == "make serve\n"
    assert "activate" in activate[1]
    variables = {}
    for (language, code), (next_language, shown) in zip(steps, [*steps[1:], ("", "")], strict=True):
        if language != "text":
            expected = shown.strip() if next_language == "text" else ""
            printed = run_block(language, code, variables).strip()
            assert re.fullmatch(re.escape(expected).replace(r"\.\.\.", ".*"), printed, re.DOTALL), printed
    assert Path("rain.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("terminal")
def test_the_readmes_example():
    _, example = code_blocks(ROOT / "README.md")
    last_answer = run_block(*example, {}).splitlines()[-1]
    assert '"status":"ok"' in last_answer
    assert r'"text":"763\n"' in last_answer


@pytest.mark.usefixtures("terminal")
@pytest.mark.parametrize("page", ["sessions.md", "saving.md", "functions.md"])
def test_the_examples_of_a_guide(page):
    examples = [block for block in code_blocks(DOCS / page) if block[0] == "python"]
    assert examples
    for example in examples:
        run_block(*example, {})
