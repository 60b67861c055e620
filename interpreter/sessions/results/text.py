"""Renders a result's `text` for a model: short, plain, and with all that it cannot see put in words."""

import html
import re

from pydantic_core import to_json

from interpreter.common.limits import RESULT_RICH_BYTES
from interpreter.models import Command, Execution, ExecutionError, FileChange
from interpreter.sessions import notes
from interpreter.sessions.messages import Json
from interpreter.sessions.results.outputs import Outputs, omission
from interpreter.sessions.results.terminal import Terminal, strip_codes

_PLOTLY = "application/vnd.plotly.v1+json"
_WIDGET = "application/vnd.jupyter.widget-view+json"
_PLACEHOLDER = re.compile(r"<[\w.]+ object( at 0x\w+)?>")
_DATA_URI = re.compile(r"data:([\w.+-]{1,40}/[\w.+-]{1,80});base64,[A-Za-z0-9+/=]{64,}")
_TAG = re.compile(r"<[^<>]*>")
_UNSEEN_ELEMENT = re.compile(r"<(script|style)\b.*?(</\1>|\Z)", re.DOTALL | re.IGNORECASE)
_LISTED_FILES = 20
_CHARS_PER_DISPLAY = 100_000
_CHARS_OF_DISPLAYS = 1_000_000


def render(execution: Execution, outputs: Outputs, budget: int) -> str:
    """Render a cell's outputs, error and notes in at most `budget` characters."""
    before, after = outputs.sections()
    images = sum(_image_type(output) is not None for output in before + after)
    closing = _in_brackets(_remarks(execution), budget)
    error = clip(_describe_error(execution.error), budget // 3) if execution.error else ""
    head, tail = (_render_outputs(section, execution.error) for section in (before, after))
    room = budget - len(closing) - len(error) - 2
    if images and (outputs.omitted_chars or len(head) > room):
        count = f"[Images in the outputs: {images}]"
        closing, room = _join(count, closing), room - len(count) - 1
    body = (
        _clip_around(head, outputs.omitted_chars, tail, room) if outputs.omitted_chars else clip(head, room)
    )
    return _join(body, error, closing) or "[No output]"


def render_command(command: Command, budget: int) -> str:
    """Render a command's streams, exit code and notes in at most `budget` characters."""
    terminal = Terminal()
    terminal.write("stdout", command.stdout)
    terminal.write("stderr", command.stderr)
    remarks = [f"Exit code {command.exit_code}"] * bool(command.exit_code)
    remarks += [_describe_files(command.files, False)] if command.files else []
    closing = _in_brackets(remarks + command.notes, budget)
    return _join(clip(terminal.text(), budget - len(closing) - 1), closing) or "[No output]"


def in_full(output: Json) -> str:
    """Render one output as `render` does, but with nothing cut and every frame of a progress bar."""
    if output["output_type"] == "stream":
        return strip_codes(output["text"])
    if output["output_type"] == "error":
        return _describe_error(ExecutionError.model_validate(output)) + "\n"
    return strip_codes(_describe(output, RESULT_RICH_BYTES)) + "\n"


def _join(*parts: str) -> str:
    text = ""
    for part in filter(None, parts):
        text += part if not text or text.endswith("\n") else f"\n{part}"
    return text


def clip(text: str, budget: int) -> str:
    """Shorten text to `budget` characters by leaving out its middle."""
    half = len(text) // 2
    return text if len(text) <= budget else _clip_around(text[:half], 0, text[half:], budget)


def _clip_around(head: str, omitted: int, tail: str, budget: int) -> str:
    total = len(head) + omitted + len(tail)
    room = max(0, budget - len(omission(total)))
    head = head[: max(room // 2, room - len(tail))]
    tail = tail[max(0, len(tail) - (room - len(head))) :]
    return head + omission(total - len(head) - len(tail)) + tail


def _render_outputs(outputs: list[Json], final_error: ExecutionError | None) -> str:
    terminal = Terminal()
    allowance = _CHARS_OF_DISPLAYS
    for output in outputs:
        if output["output_type"] == "stream":
            terminal.write(output["name"], output["text"])
        elif output["output_type"] != "error":
            # Megabytes of markup would take long to read, only to be cut.
            description = _describe(output, max(200, min(_CHARS_PER_DISPLAY, allowance)))
            allowance -= len(description)
            terminal.show(description)
        elif final_error is None or output["traceback"] != final_error.traceback:
            terminal.show(_describe_error(ExecutionError.model_validate(output)))
    return _without_base64(terminal.text())


def _without_base64(text: str) -> str:
    return _DATA_URI.sub(r"[\1 data]", text)


def _describe_error(error: ExecutionError) -> str:
    traceback = strip_codes(clip("\n".join(error.traceback), _CHARS_OF_DISPLAYS))
    # IPython opens with a rule, which tells a model nothing.
    traceback = traceback.lstrip("-\n").replace("\r", "").replace("\b", "").rstrip()
    summary = strip_codes(clip(f"{error.ename}: {error.evalue}", _CHARS_PER_DISPLAY))
    names_error = error.ename in traceback or (error.evalue and error.evalue in traceback)
    return _without_base64(traceback if names_error else _join(traceback, summary))


def _image_type(output: Json) -> str | None:
    return next((kind for kind in output.get("data", ()) if kind.startswith("image/")), None)


def _describe(output: Json, budget: int) -> str:
    data = output["data"]
    plain: str = data.get("text/plain", "")
    if _PLACEHOLDER.fullmatch(plain):
        plain = ""
    if _PLOTLY in data:
        return _describe_plotly(data[_PLOTLY])
    if _WIDGET in data:
        return "[Interactive widget, shown only in a notebook]"
    # SymPy and the like add a picture of what their text already says.
    if (image := _image_type(output)) and "text/latex" not in data:
        return f"[Image ({image[:60]}){': ' + clip(plain, 200) if plain else ''}]"
    if words := plain or data.get("text/markdown") or data.get("text/latex"):
        return clip(words, budget)
    if markup := data.get("text/html"):
        visible = _TAG.sub(" ", _UNSEEN_ELEMENT.sub("", markup[:_CHARS_OF_DISPLAYS]))
        return f"[HTML] {clip(' '.join(html.unescape(visible).split()), budget)}".strip()
    if "application/json" in data:
        return clip(to_json(data["application/json"]).decode(), budget)
    kinds = [kind[:60] for kind in data if kind != "text/plain"]
    return f"[Output of type {', '.join(kinds[:5])}]" if kinds else data.get("text/plain", "")


def _describe_plotly(figure: object) -> str:
    def field(value: object, name: str) -> object:
        return value.get(name) if isinstance(value, dict) else None

    traces = found if isinstance(found := field(figure, "data"), list) else []
    kinds = sorted({str(field(trace, "type") or "scatter")[:30] for trace in traces[:100]})[:5]
    title = field(field(field(figure, "layout"), "title"), "text")
    titled = f" {title[:200]!r}" if isinstance(title, str) else ""
    return f"[Plotly figure{titled} with {len(traces)} trace{'s' * (len(traces) != 1)}: {', '.join(kinds)}]"


def _remarks(execution: Execution) -> list[str]:
    remarks = []
    if execution.files:
        remarks.append(_describe_files(execution.files, execution.dry_run))
    remarks += execution.notes
    if execution.input_request:
        remarks.append(f"Waiting for input. The prompt is: {execution.input_request.prompt[:500]!r}")
    elif execution.approval and execution.status == "awaiting_approval":
        remarks.append(notes.awaiting_approval(execution.approval))
    elif execution.status in ("queued", "running"):
        remarks.append(f"Still {execution.status}.")
    return remarks


def _in_brackets(remarks: list[str], budget: int) -> str:
    return clip("\n".join(f"[{strip_codes(remark)}]" for remark in remarks), budget // 3)


def _describe_files(files: list[FileChange], is_dry_run: bool) -> str:
    def describe(file: FileChange) -> str:
        path = clip(file.path if file.path.isprintable() else repr(file.path), 200).replace("\n", "")
        return f"{file.change} {path}" + ("" if file.change == "deleted" else f" ({file.size:,} bytes)")

    more = f"; and {len(files) - _LISTED_FILES} more" if len(files) > _LISTED_FILES else ""
    return (
        f"Files{' that would change' * is_dry_run}: {'; '.join(map(describe, files[:_LISTED_FILES]))}{more}"
    )
