r"""File names as text. A name is any bytes, and the link and the APIs carry only valid Unicode.

A byte that is not UTF-8 is spelled as Python shows it, such as `\udcff`, so that the name also works in a
string literal. A backslash that would read as such an escape is itself spelled `\u005c`.
"""

import re

_NEEDS_ESCAPE = re.compile(r"[\udc80-\udcff]|\\(?=udc[89a-f][0-9a-f]|u005c)")
_ESCAPE = re.compile(r"\\u(dc[89a-f][0-9a-f]|005c)")


def escape(path: str) -> str:
    """Return the text that stands for a path as `os` gives it."""
    return _NEEDS_ESCAPE.sub(lambda match: f"\\u{ord(match[0]):04x}", path)


def unescape(text: str) -> str:
    """Return the path, as `os` takes it, that a text stands for."""
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)
