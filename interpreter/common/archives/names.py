"""The rules that keep an archive's names and links inside its folder, on any system that unpacks it."""

import re

# A backslash separates folders on Windows, and a zip's names must be text.
_UNSAFE = re.compile(r"[\\\udc80-\udcff]")
# Some programs drop spaces or control characters, which could leave "..".
_ALMOST_DOTS = re.compile(r"[. \x00-\x1f\x7f]+")
_DRIVE = re.compile(r"(?<=^.):", re.DOTALL)
_ANY = re.compile(r".", re.DOTALL)


def as_text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def _percent(match: re.Match[str]) -> str:
    return f"%{ord(match[0]) & 0xFF:02X}"


def safe_name(name: str, *, is_at_top: bool) -> str:
    """Return one name as an archive has it: the same, or with what is unsafe written as in a URL."""
    if _ALMOST_DOTS.fullmatch(name):
        return _ANY.sub(_percent, name)
    name = _UNSAFE.sub(_percent, name)
    return _DRIVE.sub(_percent, name) if is_at_top else name


def stays_inside(target: str, depth: int) -> bool:
    """Return whether a link that is `depth` folders below the top is sure to lead to a place inside.

    It may go up and then down, but not up again: a name on its way may be another link.
    """
    if target.startswith("/"):
        return False
    names = [name for name in target.split("/") if name not in ("", ".")]
    ups = next((count for count, name in enumerate(names) if name != ".."), len(names))
    is_plain = all(safe_name(name, is_at_top=not count) == name for count, name in enumerate(names[ups:]))
    return ups <= depth and is_plain and "\0" not in target
