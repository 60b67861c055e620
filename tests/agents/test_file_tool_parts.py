"""The edit, the reading by lines and the search's walk, with no server."""

import json
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.api.tools.edits import is_made, replace_once
from interpreter.api.tools.lines import LineWindow
from interpreter.errors import RequestError
from interpreter.kernels import search_files
from interpreter.models.searches import FileSearch

BOM = b"\xef\xbb\xbf"


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc\r\n"),
        (b"a\r\nb\r\n", "b", "b\nc", b"a\r\nb\r\nc\r\n"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\r\nb\r\n", "\nb", "", b"a\r\n"),
        (b"a\r\nb\r\n", "a\r", "x\r", b"x\r\nb\r\n"),
        (b"a\nb\n", "a\r\nb", "x\r\ny", b"x\ny\n"),
        (b"a\rb\r", "a\nb", "x\ny\nz", b"x\ry\rz\r"),
        (b"a\r\nb\nc\r\nd\n", "a\nb\nc\nd", "a\nB\nc\nd", b"a\r\nB\nc\r\nd\n"),
        (b"a\r\nb\nc\r\nd\n", "a\nb\nc\nd", "new\na\nc\nb\nd", b"new\r\na\r\nc\r\nb\nd\n"),
        (b"a\nb\r\n", "a\nb\n", "b\n", b"b\r\n"),
        (b"bar\r10%\nb\n", "b\n", "c\n", b"bar\r10%\nc\n"),
        (b"a", "a", "a\nb", b"a\nb"),
        (BOM + b"a\n", "a", "é", BOM + "é\n".encode()),
        (BOM + b"a\n", "\ufeffa", "b", BOM + b"b\n"),
        (b"caf\xe9 = 1\n", "1", "2", b"caf\xe9 = 2\n"),
        (b"a.c abc", "a.c", r"\1$&", rb"\1$& abc"),
    ],
)
def test_an_edit_keeps_line_ends_and_other_bytes(before, old, new, after):
    assert replace_once(before, old, new)[0] == after


@pytest.mark.parametrize(
    ("data", "old", "new", "told"),
    [
        (b"x\ny\r\nx\r\ny\n", "x\ny", "z", "matches 2 times, at lines 1, 3."),
        (b"aaa", "aa", "b", "matches 2 times, at line 1."),
        (b"a\n" * 5000, "a", "b", "5,000 times, at lines 1, 2, 3, 4, 5, 6, 7, 8, 9, 10 and further on"),
        (b"a\n", "b", "c", "not found"),
        (b"a\nlast", "last\n", "c\n", "Without the white space at its ends, it is at line 2"),
        (b"\nif a:\n\tb\n", "if a:\n    b", "c", "Its first line is at line 2"),
        (b"a\n", "", "b", "use write_file"),
        (b"a\r\n", "a\r\n", "a\n", "the same"),
        (b"a\0", "a", "b", "binary"),
        ("春".encode("utf-16"), "a", "b", "UTF-16"),
        (b"caf\xe9", "caf", "é", "not UTF-8"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_refused_edit_says_why(data, old, new, told):
    with pytest.raises(RequestError, match=re.escape(told)):
        replace_once(data, old, new)


pieces = st.lists(st.sampled_from(["a", "é", " ", "\n", "\r\n"]), max_size=12).map("".join)


@given(pieces, pieces, pieces, pieces)
def test_an_edit_changes_only_what_it_matched(head, middle, tail, new):
    old, new = f"<{middle}>".replace("\r\n", "\n"), new.replace("\r\n", "\n")
    before = f"{head}<{middle}>{tail}"
    edited, line = replace_once(before.encode(), old, new)
    after = edited.decode()
    assert after.startswith(head) and after.endswith(tail) and line == head.count("\n") + 1
    assert after[len(head) : len(after) - len(tail)].replace("\r\n", "\n") == new
    if len(ends := set(re.findall("\r?\n", before))) == 1:
        assert set(re.findall("\r?\n", after)) <= ends
    assert is_made(edited, old, new) and not is_made(before.encode(), old, old + "!")


def read(data, first, count, max_bytes, chunk_bytes):
    window = LineWindow(first, count, max_bytes)
    any(window.feed(data[at : at + chunk_bytes]) for at in range(0, len(data), chunk_bytes))
    return window.text_and_notice(len(data))


@given(pieces.filter(bool), st.none() | st.integers(1, 4), st.integers(24, 30), st.integers(1, 40))
def test_following_the_notices_reads_each_line_once(piece, count, max_bytes, chunk_bytes):
    content, first, whole = "\n".join([piece] * 4), 1, ""
    while first:
        text, notice = read(content.encode(), first, count, max_bytes, chunk_bytes)
        assert 0 < len(text.splitlines()) <= (count or 99) and len(text.encode()) <= max_bytes
        whole, first = whole + text, int(re.search(r"start_line (\d+)|$", notice)[1] or 0)
    total = len(content.splitlines())
    assert whole == content
    assert f"has {total} lines" in read(content.encode(), total + 1, count, max_bytes, chunk_bytes)[1]


def test_a_line_that_is_too_long_is_cut_between_characters():
    text, notice = read("a\n春春春\nb".encode(), 2, None, 7, 4)
    assert (text, "offset 8" in notice, "start_line 3" in notice) == ("春春", True, True)


def search(folder, pattern, **fields):
    call = FileSearch(pattern=pattern, **fields).model_dump_json()
    command = [sys.executable, "-I", "-S", search_files.__file__, call]
    return json.loads(subprocess.check_output(command, cwd=folder))["result"]


def places(found):
    return [(match["path"], match["line"]) for match in found["matches"]]


def test_a_search_counts_lines_across_blocks_and_finds_a_match_in_a_huge_line(tmp_path):
    rows = b"row\r\n" * 400_000
    (tmp_path / "big").write_bytes(BOM + b"hit\r\n" + rows + b"x" * 9_000_000 + b" hit\r\nhit")
    found = search(tmp_path, r"(^| )hit$")
    assert places(found) == [("big", 1), ("big", 400_002), ("big", 400_003)]
    assert found["matches"][1]["text"] == "..." + "x" * 296 + " hit"


def test_a_search_that_would_never_end_keeps_what_it_has_found(tmp_path):
    (tmp_path / "a").write_text("a\n" + "a" * 99 + "!\n")
    found = search(tmp_path, "^(a+)+$", timeout_s=0.3)
    assert (places(found), found["stopped_by"], found["last_path"]) == ([("a", 1)], "time", "a")


@pytest.mark.parametrize(
    ("glob", "paths"),
    [
        ("*.py", "a.py src/b.py src/deep/c.py"),
        ("**/*.{py,ts}", "a.py src/b.py src/d.ts src/deep/c.py"),
        ("src/**/*.py", "src/b.py src/deep/c.py"),
        ("b.py", "src/b.py"),
    ],
)
def test_a_glob_chooses_the_files(tmp_path, glob, paths):
    (tmp_path / "src/deep").mkdir(parents=True)
    for path in ("a.py", "src/b.py", "src/deep/c.py", "src/d.ts"):
        (tmp_path / path).write_text("x 1\nx 2\n")
    found = search(tmp_path, "X[[:space:]]", globs=[glob], ignore_case=True, first_match_only=True)
    assert places(found) == [(path, 1) for path in paths.split()]
