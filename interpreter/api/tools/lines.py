"""Picks a range of lines out of a file as it streams past, holding no more than a result can show."""

import codecs


class LineWindow:
    """Up to `count` lines from line `first`, within `max_bytes`. Lines end in LF, and count from 1."""

    def __init__(self, first: int, count: int | None, max_bytes: int) -> None:
        self._first, self._count, self._max_bytes = first, count, max_bytes
        self._to_skip = first - 1
        self._kept = b""
        self._ends_mid_line = False
        self.bytes_seen = 0
        self.is_binary = False

    def feed(self, chunk: bytes) -> bool:
        """Take the file's next chunk, and return whether that is enough."""
        self.is_binary |= b"\0" in chunk[: max(0, self._max_bytes - self.bytes_seen)]
        self.bytes_seen += len(chunk)
        self._ends_mid_line = not chunk.endswith(b"\n")
        if (line_ends := chunk.count(b"\n")) < self._to_skip:
            self._to_skip -= line_ends
        else:
            self._kept += chunk.split(b"\n", self._to_skip)[-1]
            self._to_skip = 0
        has_all = self._count is not None and self._kept.count(b"\n") >= self._count
        return self.is_binary or has_all or len(self._kept) > self._max_bytes

    def text_and_notice(self, file_size: int) -> tuple[str, str]:
        """Return the lines, and a notice of which they are and how to go on."""
        if not self._kept:
            total = self._first - 1 - self._to_skip + self._ends_mid_line
            return "", f"Nothing to read: the file has {total:,} line{'s' * (total != 1)}"
        start, shown = self.bytes_seen - len(self._kept), self._kept[: self._max_bytes]
        *whole, rest = shown.split(b"\n")
        lines = [line + b"\n" for line in whole] + [rest] * bool(rest and start + len(shown) >= file_size)
        data = b"".join(lines[: self._count]) or shown
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        text = decoder.decode(data, final=bool(lines)).removeprefix("\ufeff" * (start == 0))
        end = start + len(data) - len(decoder.getstate()[0])
        if not lines:
            return text, (
                f"Line {self._first} is cut. For the rest of it, use offset {end}; "
                f"for the next line, start_line {self._first + 1}"
            )
        last = self._first + len(lines[: self._count]) - 1
        which = f"Lines {self._first} to {last}" if last > self._first else f"Line {last}"
        return text, f"{which}. " + (
            f"To go on, use start_line {last + 1}" if end < file_size else "The file ends here"
        )
