"""File names as text, in the spelling that the host shares."""

from ..files.names import escape, unescape

__all__ = ["escape", "unescape"]
