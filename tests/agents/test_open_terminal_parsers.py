"""The parts of the Open Terminal API that need no server, against simple models of them."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.api.open_terminal import edits, lines
from interpreter.api.open_terminal.caller import absolute, session_name
from interpreter.api.open_terminal.commands import unescape
from interpreter.errors import Invalid, TooLarge
from interpreter.kernels.queries import skills
from interpreter.models import SessionRequest

TEXTS = st.text("ab\r\né😀", max_size=20)
LINE_NUMBERS = st.none() | st.integers(1, 6)
IDS = st.text("aA:~/ é", min_size=1, max_size=3) | st.text(min_size=1, max_size=256)


@given(TEXTS, LINE_NUMBERS, LINE_NUMBERS, st.integers(1, 9))
def test_a_range_of_lines_does_not_depend_on_the_chunks(text, first, last, size):
    picked, data = lines.LineRange(first, last), text.encode()
    for start in range(0, len(data), size):
        picked.feed(data[start : start + size])
    whole = re.sub("\r\n?", "\n", text).splitlines(keepends=True)
    assert picked.finish() == {"content": "".join(whole[(first or 1) - 1 : last]), "total_lines": len(whole)}


def test_a_range_that_is_too_long_is_refused_and_not_cut():
    with pytest.raises(TooLarge, match="start_line"):
        lines.LineRange(None, None).feed(b"a" * (lines.MAX_READ_CHARS + 1))


@given(TEXTS, LINE_NUMBERS, LINE_NUMBERS)
def test_a_replacement_changes_only_its_lines(text, first, last):
    old = text.encode().splitlines(keepends=True)
    chosen = range(len(old))[(first or 1) - 1 : last]
    wanted = b"".join(line.replace(b"a", b"xy") if at in chosen else line for at, line in enumerate(old))
    change = edits.Replacement(
        target="a", replacement="xy", start_line=first, end_line=last, allow_multiple=True
    )
    if wanted == text.encode():
        with pytest.raises(Invalid, match="not found"):
            edits.apply(wanted, [change])
    else:
        assert edits.apply(text.encode(), [change]) == wanted


@given(st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(["\n", "\r\n"]))
def test_new_lines_get_the_files_own_ends(in_file, sent):
    change = edits.Replacement(target=f"b{sent}c", replacement=f"x{sent}y{sent}z")
    assert edits.apply(in_file.join("abcd").encode(), [change]) == in_file.join("axyzd").encode()


@given(st.tuples(IDS, st.none() | IDS), st.tuples(IDS, st.none() | IDS))
def test_no_two_callers_share_a_sessions_name(one, other):
    name = SessionRequest(name=session_name(*one)).name
    assert (name == session_name(*other)) == (one == other)
    assert name != session_name(name.removeprefix("open-webui:"), None) or name == f"open-webui:{one[0]}"


@given(st.text("a./~", max_size=8))
def test_a_resolved_path_is_absolute_and_stays_as_it_is(path):
    resolved = absolute(path)
    assert (resolved[0], absolute(resolved), {"", ".", ".."} & {*resolved.split("/")[1:-1]}) == (
        "/",
        resolved,
        set(),
    )


@given(st.text(st.characters(max_codepoint=0xD7FF)))
def test_escapes_in_input_are_undone(text):
    assert unescape(text.encode("unicode_escape").decode()) == text
    assert unescape(r"\d \ud800 \x") == r"\d \ud800 \x"


@given(st.lists(st.sampled_from(["---", "\n", "name", ":", " ", "|", ">", "'", "x"])).map("".join))
def test_any_front_matter_can_be_parsed(text):
    fields, body = skills.parse(f"---\nfirst: 'a b'\n{text}\n---\nBody")
    assert (fields["first"][:3], body[-4:]) == ("a b", "Body")
