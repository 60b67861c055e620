"""Masks a sandbox's journal, before anything of it is stored or shown. Nothing here awaits."""

from collections.abc import Collection, Iterator
from typing import Any

from pydantic_core import to_json

from interpreter.common import limits
from interpreter.models.policy import Mask
from interpreter.policy import masks
from interpreter.sandbox import journal
from interpreter.sessions.jupyter.outbound_messages import compose
from interpreter.sessions.messages import parse_object
from interpreter.sessions.state.record import HeldOutput

# The content of these is for people to read. Widgets' and completions' is for programs.
_MASKED_FIELDS = {
    "display_data": ["data"],
    "update_display_data": ["data"],
    "execute_result": ["data"],
    "inspect_reply": ["data"],
    "error": ["evalue", "traceback"],
    "execute_reply": ["evalue", "traceback", "user_expressions", "payload"],
    "input_request": ["prompt"],
}
_BASE64_TYPES = {"image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf"}
_MAX_HELD = 64
_CHARS_PER_ITEM = 20
_TOO_LARGE = "[too large to be masked]"


class _OutputMasker:
    """Masks one output. What is past its allowance would hold up the server, and is left out."""

    def __init__(self, kinds: Collection[Mask]) -> None:
        self._kinds, self._allowance = kinds, limits.MAX_MASKED_CHARS

    def mask(self, value: Any) -> Any:
        # A card number in a DataFrame's data is a number.
        if isinstance(value, int | float) and 10**12 <= value < 10**19:
            digits = str(int(value))
            return value if (masked := masks.mask(digits, self._kinds)) == digits else masked
        if not (self._kinds and isinstance(value, str | list | dict)):
            return value
        cost = len(value) * (1 if isinstance(value, str) else _CHARS_PER_ITEM)
        if cost > self._allowance:
            return _TOO_LARGE
        self._allowance -= cost
        if isinstance(value, str):
            return masks.mask(value, self._kinds)
        if isinstance(value, list):
            return list(map(self.mask, value))
        return {
            self.mask(key): item if key in _BASE64_TYPES else self.mask(item) for key, item in value.items()
        }


class Masker:
    """Masks journal entries. A piece of a stream may end in mid-word, so that word waits for the next."""

    def __init__(self, held: list[HeldOutput], kinds: Collection[Mask]) -> None:
        """Keep unfinished words in `held`, which is stored with the journal's position."""
        self._held, self._kinds = held, kinds

    def apply(self, entry: journal.Entry) -> Iterator[journal.Entry]:
        """Yield the masked entries that stand for one entry."""
        if not (self._kinds or self._held):
            yield entry
        elif isinstance(entry, journal.CommandOutput):
            yield from self._mask_stream(HeldOutput(source=entry.job, stream=entry.stream, text=entry.text))
        elif isinstance(entry, journal.KernelMessage):
            yield from self._apply_message(entry)
        elif isinstance(entry, journal.FunctionCalled):
            yield self._mask_arguments(entry)
        elif isinstance(entry, journal.FunctionReturned):
            yield entry
        else:
            yield from self._release(getattr(entry, "kernel", None) or getattr(entry, "job", ""))
            yield entry

    def _mask_arguments(self, entry: journal.FunctionCalled) -> journal.FunctionCalled:
        call = parse_object(entry.call)
        masked = {
            "name": call.get("name"),
            "arguments": _OutputMasker(self._kinds).mask(call.get("arguments")),
        }
        return entry.model_copy(update={"call": to_json(masked)})

    def _apply_message(self, entry: journal.KernelMessage) -> Iterator[journal.Entry]:
        header, parent, metadata, content, *buffers = entry.parts
        kind = str(parse_object(header).get("msg_type"))
        if kind == "stream" and not entry.dropped_bytes:
            fields = parse_object(content)
            stream = "stderr" if fields.get("name") == "stderr" else "stdout"
            piece = HeldOutput(
                source=entry.kernel,
                stream=stream,
                text=str(fields.get("text", "")),
                parent=parse_object(parent),
            )
            yield from self._mask_stream(piece)
            return
        yield from self._release(entry.kernel)
        if kind in _MASKED_FIELDS:
            fields, masking = parse_object(content), _OutputMasker(self._kinds)
            masked = fields | {
                key: masking.mask(fields[key]) for key in _MASKED_FIELDS[kind] if key in fields
            }
            if masked != fields:
                entry = entry.model_copy(
                    update={"parts": [header, parent, metadata, to_json(masked), *buffers]}
                )
        yield entry

    def _mask_stream(self, piece: HeldOutput) -> Iterator[journal.Entry]:
        place = (piece.source, piece.stream, piece.parent)
        if earlier := next(
            (held for held in self._held if (held.source, held.stream, held.parent) == place), None
        ):
            self._held.remove(earlier)
            piece.text = earlier.text + piece.text
        may_hold = self._kinds and len(self._held) < _MAX_HELD
        cut = masks.partial_match_start(piece.text) if may_hold else len(piece.text)
        if piece.text[cut:]:
            self._held.append(piece.model_copy(update={"text": piece.text[cut:]}))
        if cut:
            yield self._as_entry(piece, piece.text[:cut])

    def _release(self, source: str) -> Iterator[journal.Entry]:
        """Yield all that is held of one kernel's or command's streams."""
        for held in [held for held in self._held if held.source == source]:
            self._held.remove(held)
            yield self._as_entry(held, held.text)

    def _as_entry(self, piece: HeldOutput, text: str) -> journal.Entry:
        text = _OutputMasker(self._kinds).mask(text)
        if piece.parent is None:
            return journal.CommandOutput(
                type="command_output", job=piece.source, stream=piece.stream, text=text
            )
        parts = compose("stream", piece.parent, {"name": piece.stream, "text": text}).encode()
        return journal.KernelMessage(
            type="message", kernel=piece.source, channel="iopub", dropped_bytes=0, parts=parts
        )
