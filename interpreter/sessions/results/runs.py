"""Replaces a line or a block of lines that comes many times in a row with one copy and a count."""

import copy
from collections.abc import Iterator

# Fewer or shorter repeats may be the answer itself, such as the rows of a matrix.
_MIN_TIMES = 10
_MIN_CHARS = 200
_MAX_BLOCK_CHARS = 4096
_PROBE_CHARS = 64
_WINDOW_CHARS = 64 * 1024
# In a flood, short runs are not worth the search.
_FLOOD_STRIDE_CHARS = 1024


class RunFolder:
    """Folds the runs in one stretch of a stream. The result does not depend on how the text is split."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._waiting_chars = 0
        self._rest = ""
        """The end of the last window: a part of a line, or of the block."""
        self._block, self._times = "", 0
        """The run that the last window ended in. Its one copy has been given out, and its count has not."""

    def feed(self, text: str) -> str:
        """Take more text, and return what is now settled."""
        self._pieces.append(text)
        self._waiting_chars += len(text)
        if self._waiting_chars < _WINDOW_CHARS:
            return ""
        text = "".join(self._pieces)
        end = len(text) - len(text) % _WINDOW_CHARS
        self._pieces, self._waiting_chars = [text[end:]], len(text) - end
        windows = (text[start : start + _WINDOW_CHARS] for start in range(0, end, _WINDOW_CHARS))
        return "".join(piece for window in windows for piece in self._fold(window, _FLOOD_STRIDE_CHARS))

    def unsettled(self) -> str:
        """Return what would follow if the text ended here."""
        text = "".join(self._pieces)
        if not self._block and len(self._rest) + len(text) < _MIN_CHARS:
            return self._rest + text
        ending = copy.copy(self)
        return "".join(ending._fold(text, 0)) + ending._end_run() + ending._rest

    def _fold(self, window: str, stride: int) -> Iterator[str]:
        text, done = self._rest + window, 0
        while True:
            if self._block:
                times = _times_at(text, done, self._block)
                self._times += times
                done += times * len(self._block)
                if len(text) - done < len(self._block) and self._block.startswith(text[done:]):
                    self._rest = text[done:]
                    return
                yield self._end_run()
            if (run := _find_run(text, done, stride)) is None:
                break
            start, self._block = run
            yield text[done:start] + self._block
            done = start
        end = max(done, text.rfind("\n") + 1)
        end = end if len(text) - end <= _MAX_BLOCK_CHARS else len(text)
        self._rest = text[end:]
        yield text[done:end]

    def _end_run(self) -> str:
        block, times, self._block, self._times = self._block, self._times, "", 0
        if not block:
            return ""
        lines = block.count("\n")
        return f"[The {f'{lines} lines' if lines > 1 else 'line'} above came {times:,} times in a row]\n"


def _times_at(text: str, start: int, block: str) -> int:
    """Count how often a block comes in a row from `start`."""
    times, step = 0, 1
    while step:
        if text.startswith(block * step, start + times * len(block)):
            times, step = times + step, step * 2
        else:
            step //= 2
    return times


def _find_run(text: str, floor: int, stride: int) -> tuple[int, str] | None:
    """Return the start and the block of the first run from `floor`, which starts a line.

    It looks at a few lines at a time, and for where they next come, so that no work is done for each line.
    Between two looks, it passes over `stride` characters.
    """
    start = floor
    while end := text.find("\n", start + _PROBE_CHARS) + 1:
        again = text.find(f"\n{text[start:end]}", start, end + _MAX_BLOCK_CHARS) + 1
        if again and text.startswith(text[start:again] * 3, start):
            first, period = start, again - start
            while first > floor:
                line = max(floor, text.rfind("\n", floor, first - 1) + 1)
                if not text.startswith(f"\n{text[line:first]}", line + period - 1):
                    break
                first = line
            times = _times_at(text, first, block := text[first : first + period])
            if times >= _MIN_TIMES and times * period >= _MIN_CHARS:
                return first, block
        start = text.find("\n", end - 1 + stride) + 1 or len(text)
    return None
