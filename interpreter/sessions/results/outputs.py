"""Folds output events into a result of bounded size: its beginning, its end, and pictures in between."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from interpreter.common import limits
from interpreter.sessions.messages import Json


@dataclass
class _Entry:
    output: Json
    size: int
    display_id: str | None = None

    @property
    def is_stream(self) -> bool:
        return bool(self.output["output_type"] == "stream")


def stream_output(name: str, text: str) -> Json:
    return {"output_type": "stream", "name": name, "text": text}


def omission(chars: int) -> str:
    """Return the marker that stands for text that was left out."""
    return f"\n[... {chars:,} characters left out ...]\n"


class Outputs:
    """A job's outputs so far, with the middle of a long stream left out."""

    def __init__(
        self,
        stream_chars: int = limits.RESULT_STREAM_CHARS,
        rich_bytes: int = limits.RESULT_RICH_BYTES,
        count: int = limits.RESULT_OUTPUTS,
    ) -> None:
        self._chars_per_end = stream_chars // 2
        self._rich_limit = rich_bytes
        self._count_per_part = count // 3
        self._clear()

    def _clear(self) -> None:
        self._head: list[_Entry] = []
        self._middle: list[_Entry] = []
        self._tail: deque[_Entry] = deque()
        self._head_is_full = self._clear_is_pending = False
        self._head_chars = self._tail_chars = self._rich_bytes = 0
        self.omitted_chars = self.omitted_outputs = 0

    def clear(self, *, wait: bool) -> None:
        if wait:
            self._clear_is_pending = True
        else:
            self._clear()

    def add(self, output: Json, size: int, display_id: str | None = None) -> None:
        if self._clear_is_pending:
            self._clear()
        self._keep(output, size, display_id)

    def _keep(self, output: Json, size: int, display_id: str | None) -> None:
        if output["output_type"] == "stream":
            self._add_text(output["name"], output["text"])
        else:
            if display_id:
                self.update(output, size, display_id)
            if self._rich_bytes + size > self._rich_limit:
                self.omitted_outputs += 1
                return
            self._rich_bytes += size
            self._head_is_full |= len(self._head) >= self._count_per_part
            (self._tail if self._head_is_full else self._head).append(_Entry(output, size, display_id))
        self._trim_tail()

    def add_text(self, name: str, text: str) -> None:
        self.add(stream_output(name, text), len(text))

    def update(self, output: Json, size: int, display_id: str) -> None:
        """Replace the data of every output that has this display id."""
        for entry in chain(self._head, self._middle, self._tail):
            if entry.display_id != display_id:
                continue
            if self._rich_bytes - entry.size + size > self._rich_limit:
                self.omitted_outputs += 1
                continue
            self._rich_bytes += size - entry.size
            entry.output = {**entry.output, "data": output["data"], "metadata": output["metadata"]}
            entry.size = size

    def _add_text(self, name: str, text: str) -> None:
        if not self._head_is_full:
            has_place = len(self._head) < self._count_per_part or _continues(self._head, name)
            room = self._chars_per_end - self._head_chars if has_place else 0
            _append_text(self._head, name, text[:room])
            self._head_chars += len(text[:room])
            text = text[room:]
            self._head_is_full = bool(text)
        _append_text(self._tail, name, text)
        self._tail_chars += len(text)

    def _trim_tail(self) -> None:
        while (excess := self._tail_chars - self._chars_per_end) > 0 or len(
            self._tail
        ) > self._count_per_part:
            oldest = self._tail.popleft()
            if oldest.is_stream:
                cut = min(excess, oldest.size) if excess > 0 else oldest.size
                self._tail_chars -= cut
                self.omitted_chars += cut
                if cut < oldest.size:
                    rest = stream_output(oldest.output["name"], oldest.output["text"][cut:])
                    self._tail.appendleft(_Entry(rest, oldest.size - cut))
            elif len(self._middle) < self._count_per_part:
                self._middle.append(oldest)
            else:
                self._rich_bytes -= oldest.size
                self.omitted_outputs += 1

    @property
    def is_truncated(self) -> bool:
        return bool(self.omitted_chars or self.omitted_outputs)

    def sections(self) -> tuple[list[Json], list[Json]]:
        """Split the outputs at the text that is left out. If none is, the second list is empty."""
        rest = chain(self._middle, self._tail)
        if self.omitted_chars:
            return list(_merged(iter(self._head))), list(_merged(rest))
        return list(_merged(chain(self._head, rest))), []

    def remarks(self) -> list[str]:
        """Say what is missing, besides the omitted characters and outputs."""
        return []

    def as_list(self) -> list[Json]:
        before, after = self.sections()
        return [
            *before,
            *([stream_output("stderr", omission(self.omitted_chars))] if self.omitted_chars else []),
            *after,
        ]

    def as_text(self) -> str:
        return "".join(output["text"] for output in self.as_list())


def _continues(entries: list[_Entry] | deque[_Entry], name: str) -> bool:
    return bool(entries) and entries[-1].is_stream and entries[-1].output["name"] == name


def _append_text(entries: list[_Entry] | deque[_Entry], name: str, text: str) -> None:
    if text and _continues(entries, name):
        text = entries.pop().output["text"] + text
    if text:
        entries.append(_Entry(stream_output(name, text), len(text)))


def _merged(entries: Iterator[_Entry]) -> Iterator[Json]:
    merged: list[_Entry] = []
    for entry in entries:
        if entry.is_stream:
            _append_text(merged, entry.output["name"], entry.output["text"])
        else:
            merged.append(entry)
    return (entry.output for entry in merged)
