"""Scrubbing secrets from replies, masking outputs, and rates."""

import base64
import gzip
import html
import json
import zlib
from itertools import pairwise
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.egress.request_record import EgressError
from interpreter.egress.scrubbing import Decompressor, Scrubber, encoded_forms
from interpreter.policy.masks import mask
from interpreter.policy.rate_limiter import RateLimiter
from interpreter.sandbox import journal
from interpreter.sessions.enforcement.masking import Masker
from interpreter.sessions.messages import Message

SECRET = b'k3y/"<+>&-0123456789'
KINDS = ["email", "card", "key"]
PRIVATE_KEY = "-----BEGIN RSA PRIVATE KEY-----\nMIIB+/ab\ncd==\n-----END RSA PRIVATE KEY-----"
cuts = st.lists(st.integers(0, 400), max_size=40)


def in_pieces(whole, places):
    return [whole[start:end] for start, end in pairwise([0, *sorted(places), None])]


def scrubber():
    return Scrubber(dict.fromkeys(encoded_forms(SECRET), b"#"))


@given(st.lists(st.sampled_from([SECRET, SECRET[:-1], SECRET[1:], b" ", b"x" * 70]), max_size=12), cuts)
def test_a_secret_is_scrubbed_wherever_the_reply_is_cut(parts, places):
    reply, scrubbing = b"".join(parts), scrubber()
    assert b"".join([*map(scrubbing.feed, in_pieces(reply, places)), scrubbing.finish()]) == reply.replace(
        SECRET, b"#"
    )


@given(st.integers(0, len(SECRET) - 2), st.integers(0, 200), cuts)
def test_buffering_does_not_depend_on_how_near_a_guess_is(right, padding, places):
    def sizes(guess):
        return list(map(len, map(scrubber().feed, in_pieces(bytes(padding) + guess, places))))

    assert sizes(SECRET[:right]) == sizes(b"?" * right)


@given(st.binary(max_size=5), st.binary(max_size=5))
def test_a_secret_is_scrubbed_in_the_usual_encodings(before, after):
    text = SECRET.decode()
    for encoded in (json.dumps(text)[1:-1], html.escape(text), quote(text)):
        assert scrubber().whole(encoded.encode()) == b"#"
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        assert b"#" in scrubber().whole(encode(before + SECRET + after))


@given(st.lists(st.sampled_from([b"", b"text", bytes(600_000)]), min_size=1, max_size=3), cuts, st.booleans())
def test_a_compressed_reply_comes_whole_in_bounded_pieces(members, places, is_gzip):
    decompressor = Decompressor([b"gzip" if is_gzip else b"deflate"])
    packed = b"".join(map(gzip.compress if is_gzip else zlib.compress, members))
    pieces = [piece for data in in_pieces(packed, places) for piece in decompressor.feed(data)]
    decompressor.finish()
    assert (b"".join(pieces), max(map(len, pieces)) <= 256 * 1024) == (b"".join(members), True)
    list(decompressor.feed(packed[:5]))
    with pytest.raises(EgressError, match="cut short"):
        decompressor.finish()


SAMPLES = {
    "ann.o+x@mail.example.co.uk": "[e-mail]",
    "\x1b[31mann@example.com\x1b[0m": "\x1b[31m[e-mail]\x1b[0m",
    "4111-1111-1111-1111": "[card number]",
    "3782 822463 10005": "[card number]",
    "5555555555554444": "[card number]",
    "AKIAIOSFODNN7EXAMPLE": "[key]",
    r"'a\n5555555555554444\tAKIAIOSFODNN7EXAMPLE'": r"'a\n[card number]\t[key]'",
    f"ghp_{'a1' * 18}": "[key]",
    f"sk-proj-{'Ab_' * 10}": "[key]",
    PRIVATE_KEY: "[key]",
    **{
        harmless: harmless
        for harmless in ("4111111111111112", "0.4111111111111111", "a @ b", "task-" + "a" * 30)
    },
}


@given(st.lists(st.sampled_from(list(SAMPLES)), max_size=6), st.sampled_from(["\n", ", "]), cuts)
def test_masking_is_the_same_wherever_a_stream_is_cut(samples, between, places):
    masker = Masker([], KINDS)
    entries = [
        journal.CommandOutput(type="command_output", job="j", stream="stdout", text=text)
        for text in in_pieces(between.join(samples) + "\n", places)
    ]
    shown = "".join(masked.text for entry in entries for masked in masker.apply(entry))
    assert shown == between.join(map(SAMPLES.get, samples)) + "\n"


@pytest.mark.parametrize(
    "unit", ["a", "a@", "a@b.", "4", "4111 ", "sk-", "eyJaaaaaaaa.", "-----BEGIN ", "\x1b["]
)
def test_no_output_makes_masking_backtrack(unit):
    """Quadratic time would take this past the limit of a test."""
    assert mask(unit * (10**6 // len(unit)), KINDS)


@given(st.integers(1, 20), st.lists(st.floats(0, 10), max_size=80))
def test_a_bucket_lets_through_a_minutes_worth_and_then_its_rate(per_minute, pauses):
    clock = [0.0]
    bucket = RateLimiter(lambda: clock[0])
    for taken, pause in enumerate(pauses, 1):
        clock[0] += pause
        if wait_s := bucket.take(per_minute):
            assert taken > per_minute
            clock[0] += wait_s + 1e-6
            assert bucket.take(per_minute) == 0
        assert taken <= per_minute * (1 + clock[0] / 60) + 1e-6


def test_what_is_too_large_to_mask_is_left_out():
    data = {
        "text/plain": "ann@example.com",
        "text/html": "ann@example.com " * 200_000,
        "image/png": "A" * 3 * 10**6,
    }
    parts = Message({"msg_type": "display_data"}, {}, {}, {"data": data}).encode()
    entry = journal.KernelMessage(type="message", kernel="k", channel="iopub", dropped_bytes=0, parts=parts)
    [masked] = Masker([], KINDS).apply(entry)
    changes = {"text/plain": "[e-mail]", "text/html": "[too large to be masked]"}
    assert Message.decode(masked.parts).content["data"] == data | changes
