"""Masks a terminal's output, which comes in pieces and is full of control sequences."""

import re
from collections.abc import Collection

from interpreter.models.policy import Mask
from interpreter.policy import masks

# The last letter of a control sequence is no part of the word that follows it.
_CONTROL = re.compile(r"(\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|[ -/]{0,4}[0-Z\\-~]))")
_UNFINISHED_CONTROL = re.compile(r"\x1b(?:\[[0-?]{0,64})?[ -/]{0,4}\Z")


class TerminalMasker:
    """Masks one viewer's stream. A piece may end in mid-word, so that word waits for the next."""

    def __init__(self) -> None:
        self.held = ""

    def feed(self, text: str, kinds: Collection[Mask], typed: str = "", *, is_last: bool = False) -> str:
        """Return as much of the stream as can be shown now.

        `typed` is the line that is being typed. Its echo does not wait, or no one could see what they type.
        """
        text, self.held = self.held + text, ""
        if not kinds:
            return text
        pieces = _CONTROL.split(text)
        if not is_last:
            unfinished = _UNFINISHED_CONTROL.search(last := pieces[-1])
            words = last[: unfinished.start()] if unfinished else last
            cut = masks.partial_match_start(words)
            # Before 3.11.5, Python's possessive patterns take in the space before the word, as of a prompt.
            cut += words.startswith(" ", cut)
            if not unfinished and words[cut:] in typed:
                cut = len(words)
            pieces[-1], self.held = last[:cut], last[cut:]
        pieces[::2] = [masks.mask(piece, kinds) for piece in pieces[::2]]
        return "".join(pieces)
