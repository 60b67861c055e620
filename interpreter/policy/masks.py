"""Masking of e-mail addresses, card numbers and keys in text, by their shape.

It is never given a real secret: code could then test guesses against one.
"""

import re
from collections.abc import Collection

from interpreter.models.policy import Mask

_MIN_MATCH_CHARS = len("a@b.cd")
_MAX_PARTIAL_CHARS = 512
"""The length of the longest partial match that matters."""

# Each starts only at the start of a word and has bounded parts, so the time is linear.
# In a string's repr, a word also starts after \n or \t.
_EMAIL = re.compile(r"(?<![\w.+%-])[\w.+%-]{1,64}+@(?:[\w-]{1,63}+\.){1,6}[^\W\d_]{2,24}+(?![\w-])")
_CARD = re.compile(
    r"[2-6](?:(?<![\w.-].)|(?<=\\[nt].))"
    r"[0-9]{3}(?:[0-9]{9,15}|([ -])(?:[0-9]{4}\1[0-9]{4}\1[0-9]{4}|[0-9]{6}\1[0-9]{4,5}))"
    r"(?!\w|[.-][0-9])"
)
_KEY = re.compile(
    r"(?=[Asrgxehnc])(?:(?<![\w-])|(?<=\\[nt]))(?:"
    r"A[KS]IA[0-9A-Z]{16}|AIza[\w-]{35}|sk-[\w-]{20,}+|[sr]k_(?:live|test)_\w{16,}+|gh[pousr]_\w{30,}+"
    r"|github_pat_\w{30,}+|glpat-[\w-]{20,}+|xox[abeprs]-[\w-]{10,}+|(?:hf|npm|cb|e2b)_[0-9A-Za-z]{30,}+"
    r"|eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]{8,}+)",
    re.ASCII,
)
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[A-Za-z0-9+/=\s\\]*+(?:-----END [A-Z ]{0,20}PRIVATE KEY-----)?"
)
_COLOUR = re.compile(r"(\x1b\[[0-9;]{0,40}m)")
# Matched against the reversed end of a text: a word, and the groups of digits before it.
_PARTIAL_MATCH = re.compile(r"(?:[\w.+%@\\-]| (?=[0-9]{4}))*+")
_PARTIAL_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]{0,31}+(?:-{1,5}+[A-Za-z0-9+/=\s\\]*+(?:-+(?:E[A-Z ]*-*)?)?)?\Z"
)
_MAX_PRIVATE_KEY_CHARS = 8192


def _mask_card(found: re.Match[str]) -> str:
    digits = [int(digit) for digit in reversed(found[0]) if digit.isdigit()]
    luhn = sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])
    return found[0] if luhn % 10 else "[card number]"


def _mask_plain(text: str, kinds: Collection[Mask]) -> str:
    if "key" in kinds:
        text = _KEY.sub("[key]", _PRIVATE_KEY.sub("[key]", text))
    if "email" in kinds and "@" in text:
        text = _EMAIL.sub("[e-mail]", text)
    return _CARD.sub(_mask_card, text) if "card" in kinds else text


def mask(text: str, kinds: Collection[Mask]) -> str:
    """Replace each match of the given kinds with a label such as `[e-mail]`. Colour codes are kept."""
    if len(text) < _MIN_MATCH_CHARS:
        return text
    pieces = _COLOUR.split(text)
    pieces[::2] = [_mask_plain(piece, kinds) for piece in pieces[::2]]
    return "".join(pieces)


def partial_match_start(text: str) -> int:
    """Return the index from which the end of a text could become a match, if more text followed."""
    key_start = text.rfind("-----BEGIN ", -_MAX_PRIVATE_KEY_CHARS)
    if key_start >= 0 and _PARTIAL_PRIVATE_KEY.match(text, key_start):
        return key_start
    found = _PARTIAL_MATCH.match(text[: -_MAX_PARTIAL_CHARS - 1 : -1])
    start = len(text) - (found.end() if found else 0)
    # Not in the middle of a colour code, whose last letter would then count as a part of the word.
    escape = text.rfind("\x1b", max(0, start - 42), start)
    return escape if escape >= 0 and re.fullmatch(r"\x1b(\[[0-9;]*)?", text[escape:start]) else start
