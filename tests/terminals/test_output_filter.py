"""What a client is shown of a terminal's bytes, however they are cut and wherever it starts."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from interpreter.sandbox.terminal_calls import Chunk
from interpreter.sessions.terminals.viewer import OutputFilter

KINDS = ["email", "card", "key"]
PRIVATE_KEY = "-----BEGIN PRIVATE KEY-----\r\n" + "QUJD\r\n" * 20 + "-----END PRIVATE KEY-----"
SECRETS = {
    "ann@example.com": "[e-mail]",
    "4111 1111 1111 1111": "[card number]",
    "ghp_" + "Z" * 36: "[key]",
    PRIVATE_KEY: "[key]",
}
SEPARATORS = [", ", "\r\n;", "\x1b[K", "\x1b[?25h", "\x1b[1;31m", "\x1b(B", " 春, "]
pieces = st.lists(st.tuples(st.sampled_from([*SECRETS, "word"]), st.sampled_from(SEPARATORS)), max_size=6)
texts = st.lists(st.sampled_from("a é春😀"), max_size=12).map(lambda letters: "".join(letters).encode())
cuts = st.lists(st.floats(0, 1), max_size=12)


def outputs(raw, cuts, kinds=(), after=0, kept_from=0):
    """Feed a filter as the sandbox would, which has lost the output before `kept_from`."""
    output_filter = OutputFilter(after, is_masked=bool(kinds))
    start = output_filter.position if kept_from <= output_filter.position <= len(raw) else kept_from
    edges = [start, *sorted(start + int(cut * (len(raw) - start)) for cut in cuts), len(raw)]
    chunks = [Chunk(first, raw[first:last], (24, 80), None) for first, last in pairwise(edges)]
    chunks.append(Chunk(len(raw), b"", (24, 80), 0))
    return list(filter(None, (output_filter.feed(chunk, kinds, "") for chunk in chunks)))


def joined(found):
    return "".join(output.text for output in found)


@given(st.lists(st.sampled_from([*"a é春😀".encode(), 0xFF]), max_size=12).map(bytes) | texts, cuts)
def test_bytes_pass_unchanged_in_whole_characters_and_resume_at_any_position_given(raw, cuts):
    found = outputs(raw, cuts)
    assert b"".join(output.data for output in found) == raw
    assert joined(found) == raw.decode(errors="replace")
    for number, output in enumerate(found):
        assert joined(outputs(raw, [], after=output.position)) == joined(found[number + 1 :])


@given(pieces, cuts)
def test_masks_hold_however_the_output_is_cut_and_spare_control_sequences(pieces, cuts):
    raw = "".join(word + separator for word, separator in pieces).encode()
    masked = "".join(SECRETS.get(word, word) + separator for word, separator in pieces)
    found = outputs(raw, cuts, KINDS)
    assert joined(found) == masked
    for number, output in enumerate(found):
        assert joined(outputs(raw, [], KINDS, output.position)) == joined(found[number + 1 :])


@given(pieces, cuts, st.integers(0, 400), st.integers(0, 400))
def test_no_starting_point_shows_a_part_of_a_match(pieces, cuts, after, kept_from):
    raw = "".join(word + separator for word, separator in pieces).encode()
    shown = joined(outputs(raw, cuts, KINDS, after, min(kept_from, len(raw))))
    assert not any(part in shown for part in ("111", "ZZ", "com", "QUJD"))


def test_a_gap_is_reported_once():
    assert [(o.data, o.follows_gap) for o in outputs(b"abcdef", [0.5], after=1, kept_from=2)] == [
        (b"cd", True),
        (b"ef", False),
    ]


def test_only_the_echo_of_the_line_being_typed_does_not_wait_for_its_word_to_end():
    output_filter = OutputFilter(0, is_masked=True)
    assert output_filter.feed(Chunk(0, b"$ ca", (24, 80), None), KINDS, "cat").data == b"$ ca"
    assert output_filter.feed(Chunk(4, b"\r\nann@ex", (24, 80), None), KINDS, "cat").data == b"\r\n"
