"""Shortens text to a budget by leaving out its middle."""

from interpreter.sessions.results.outputs import omission

# A cut moves this far to fall between two lines: half a number would be read as a whole one.
_NEAR_CHARS = 200


def join_lines(*parts: str) -> str:
    """Join the parts that are not empty, so that each starts a line."""
    text = ""
    for part in filter(None, parts):
        text += part if not text or text.endswith("\n") else f"\n{part}"
    return text


def shorten(line: str, budget: int) -> str:
    """Shorten one line to about `budget` characters, by leaving out its end."""
    return line if len(line) <= budget else f"{line[:budget]}..."


def clip(text: str, budget: int) -> str:
    """Shorten text to `budget` characters by leaving out its middle."""
    half = len(text) // 2
    return text if len(text) <= budget else clip_around(text[:half], 0, text[half:], budget)


def clip_around(head: str, omitted: int, tail: str, budget: int) -> str:
    """Shorten a text to `budget` characters, of which `omitted` are already missing from its middle."""
    total = len(head) + omitted + len(tail)
    room = max(0, budget - len(omission(total)))
    head = head[: max(room // 2, room - len(tail))]
    tail = tail[max(0, len(tail) - (room - len(head))) :]
    near = min(_NEAR_CHARS, room // 8)
    if (end := head.rfind("\n", max(0, len(head) - near))) > 0:
        head = head[:end]
    tail = tail[tail.find("\n", 0, min(near, len(tail) - 1)) + 1 :]
    return head + omission(total - len(head) - len(tail)) + tail
