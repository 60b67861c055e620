"""Compares the text of two files, by lines and then by words."""

import os
import re
from difflib import SequenceMatcher
from typing import Any

from ..files.names import escape
from . import Refusal, documents

Json = dict[str, Any]
_MAX_CHARS, _MAX_LINES = 2_000_000, 50_000
_MAX_CHARS_BY_WORD = 4096
_WORDS = re.compile(r"\w+|\s+|.")
_DOCUMENT_NOTICE = "Only the text is compared, without formatting or pictures."


def _load(path: str) -> tuple[Json, list[str]]:
    """Return a file's description and its lines."""
    name, notices = escape(os.path.basename(path)), [_DOCUMENT_NOTICE]
    if (text := documents.text_of(path)) is None:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            text, notices = file.read(_MAX_CHARS + 1), []
        if re.search("[\0\udc80-\udcff]", text):
            raise Refusal("ENOTSUP", f"{name} is not UTF-8 text")
    elif not text.strip():
        raise Refusal("ENOTSUP", f"{name} has no text")
    if len(text) > _MAX_CHARS or len(lines := text.splitlines()) > _MAX_LINES:
        raise Refusal("ENOTSUP", f"{name} has over {_MAX_CHARS:,} characters or {_MAX_LINES:,} lines")
    return {"path": escape(path), "name": name, "notices": notices}, lines


def _line(kind: str, old_number: int | None, new_number: int | None, text: str) -> Json:
    segments = [{"text": text, "changed": False}]
    return {
        "type": kind,
        "oldNumber": old_number,
        "newNumber": new_number,
        "content": text,
        "segments": segments,
    }


def _mark_words(removed: Json, added: Json) -> None:
    """Split a line and its replacement into the runs of words that differ, and those that do not."""
    if max(len(removed["content"]), len(added["content"])) > _MAX_CHARS_BY_WORD:
        return
    old, new = _WORDS.findall(removed["content"]), _WORDS.findall(added["content"])
    removed["segments"], added["segments"] = [], []
    for step, old_start, old_end, new_start, new_end in SequenceMatcher(None, old, new, False).get_opcodes():
        for line, words in ((removed, old[old_start:old_end]), (added, new[new_start:new_end])):
            if words:
                line["segments"].append({"text": "".join(words), "changed": step != "equal"})


def _span(start: int, end: int) -> str:
    """Write a range of lines as a unified diff does."""
    return f"{start + (end > start)},{end - start}"


def compare(path: str, other: str, ignore_whitespace: bool) -> Json:
    """Return the hunks that turn one file into another."""
    (original, old), (revised, new) = _load(path), _load(other)
    old_keys, new_keys = (
        ["".join(line.split()) for line in lines] if ignore_whitespace else lines for lines in (old, new)
    )
    hunks: list[Json] = []
    for steps in SequenceMatcher(None, old_keys, new_keys, False).get_grouped_opcodes():
        lines: list[Json] = []
        for step, old_start, old_end, new_start, new_end in steps:
            before, after = range(old_start, old_end), range(new_start, new_end)
            if step == "equal":
                pairs = zip(before, after, strict=True)
                lines += [
                    _line("context", a + 1, b + 1, old[a]) | {"revisedContent": new[b]} for a, b in pairs
                ]
                continue
            removed = [_line("removed", at + 1, None, old[at]) for at in before]
            added = [_line("added", None, at + 1, new[at]) for at in after]
            for pair in zip(removed, added, strict=False):
                _mark_words(*pair)
            lines += removed + added
        header = f"@@ -{_span(steps[0][1], steps[-1][2])} +{_span(steps[0][3], steps[-1][4])} @@"
        hunks.append({"header": header, "lines": lines})
    kinds = [line["type"] for hunk in hunks for line in hunk["lines"]]
    counts = {"additions": kinds.count("added"), "deletions": kinds.count("removed")}
    return {"original": original, "revised": revised, **counts, "hunks": hunks}
