"""Renders a result's `text` for a model: short, plain, and with all that it cannot see put in words."""

from interpreter.models import Command, Execution, ExecutionError
from interpreter.sessions import notes
from interpreter.sessions.messages import Json
from interpreter.sessions.results import changed_files, tracebacks
from interpreter.sessions.results.clipping import clip, clip_around, join_lines
from interpreter.sessions.results.displays import Describer, image_type
from interpreter.sessions.results.folding import FoldedOutputs, Folder
from interpreter.sessions.results.html_text import without_base64
from interpreter.sessions.results.outputs import Outputs
from interpreter.sessions.results.terminal import Terminal, strip_codes

_CHARS_PER_DISPLAY = 100_000
_CHARS_OF_DISPLAYS = 1_000_000
_NO_OUTPUT = "[No output]"
_BACKGROUND_START = "[From background work of earlier cells:]"
_BACKGROUND_END = "[End of background output]\n"


def render(execution: Execution, outputs: Outputs, budget: int) -> str:
    """Render a cell's outputs, error and notes in at most `budget` characters."""
    error = without_base64(tracebacks.describe(execution.error, budget // 3)) if execution.error else ""
    background = _render_background(execution.background_outputs, budget // 4)
    own = _render(outputs, execution.error, error, _remarks(execution), budget - len(background))
    return background + own or _NO_OUTPUT


def render_command(command: Command, budget: int, outputs: Outputs | None = None) -> str:
    """Render a command's streams, exit code and notes in at most `budget` characters.

    `outputs` stands in for the streams, if it has what those lack.
    """
    if outputs is None:
        outputs = FoldedOutputs()
        outputs.add_text("stdout", command.stdout)
        outputs.add_text("stderr", command.stderr)
    remarks = [f"Exit code {command.exit_code}"] * bool(command.exit_code)
    remarks += [changed_files.describe(command.files)] if command.files else []
    return _render(outputs, None, "", remarks + command.notes, budget) or _NO_OUTPUT


def without_background(text: str) -> str:
    """Return the part of a cell's text that is the cell's own."""
    return text.partition(_BACKGROUND_END)[2] if text.startswith(_BACKGROUND_START) else text


class FullText:
    """Renders a job's outputs as `render` does, but with nothing cut and every frame of a progress bar."""

    def __init__(self) -> None:
        self._folder, self._describer = Folder(), Describer()
        self._is_mid_line = False

    def add(self, output: Json) -> str:
        """Take the next output, and return the text that is now settled."""
        return "".join(map(self._text, self._folder.feed(output)))

    def end(self) -> str:
        """Return the rest of the text."""
        rest = "".join(map(self._text, self._folder.unsettled()))
        return rest + "".join(self._lines(f"[{remark}]") for remark in self._folder.summary())

    def _text(self, output: Json) -> str:
        if output["output_type"] == "stream":
            text = without_base64(strip_codes(output["text"]))
            self._is_mid_line = not text.endswith("\n") if text else self._is_mid_line
            return text
        if output["output_type"] == "error":
            return self._lines(tracebacks.describe(ExecutionError.model_validate(output), _CHARS_PER_DISPLAY))
        return self._lines(self._describer.describe(output))

    def _lines(self, text: str) -> str:
        if not text:
            return ""
        start, self._is_mid_line = "\n" * self._is_mid_line, False
        return f"{start}{without_base64(strip_codes(text))}\n"


def _render(
    outputs: Outputs, final_error: ExecutionError | None, error: str, remarks: list[str], budget: int
) -> str:
    before, after = outputs.sections()
    images = sum(image_type(output.get("data", {})) is not None for output in before + after)
    if not outputs.is_truncated:
        # What `outputs` leaves out was all repeats, and those are counted here.
        remarks = [remark for remark in remarks if not remark.startswith(notes.LEAVES_OUT)]
    closing = join_lines(_in_brackets(outputs.remarks(), budget // 8), _in_brackets(remarks, budget // 3))
    describer = Describer()
    head, tail = (_render_outputs(section, final_error, describer, budget) for section in (before, after))
    # IPython prints some errors, and then reports them with no traceback.
    if final_error and not final_error.traceback and error in (tail or head)[-budget // 8 :]:
        error = ""
    room = budget - len(closing) - len(error) - 2
    if images and (outputs.omitted_chars or len(head) > room):
        count = f"[Images in the outputs: {images}]"
        closing, room = join_lines(count, closing), room - len(count) - 1
    body = clip_around(head, outputs.omitted_chars, tail, room) if outputs.omitted_chars else clip(head, room)
    return join_lines(body, error, closing)


def _render_background(outputs: list[Json], budget: int) -> str:
    """Render the output of earlier cells' background work, between two lines that say what it is."""
    if not outputs:
        return ""
    folded = FoldedOutputs()
    for output in outputs:
        folded.add(output, 0)
    body = _render(folded, None, "", [], budget - len(_BACKGROUND_START) - len(_BACKGROUND_END) - 2)
    return join_lines(_BACKGROUND_START, body, _BACKGROUND_END) if body else ""


def _render_outputs(
    outputs: list[Json], final_error: ExecutionError | None, describer: Describer, budget: int
) -> str:
    terminal = Terminal()
    allowance = _CHARS_OF_DISPLAYS
    for output in outputs:
        if output["output_type"] == "stream":
            terminal.write(output["name"], output["text"])
        elif output["output_type"] != "error":
            # Megabytes of text would take long to read, only to be cut.
            if description := clip(describer.describe(output), max(200, min(_CHARS_PER_DISPLAY, allowance))):
                allowance -= len(description)
                terminal.show(description)
        elif final_error is None or output["traceback"] != final_error.traceback:
            error = ExecutionError.model_validate(output)
            if allowance < sum(map(len, error.traceback)):
                error.traceback = error.traceback[-1:]
            allowance -= sum(map(len, error.traceback))
            terminal.show(tracebacks.describe(error, budget // 3 if allowance > 0 else 200))
    return without_base64(terminal.text())


def _remarks(execution: Execution) -> list[str]:
    remarks = []
    if execution.files:
        remarks.append(changed_files.describe(execution.files, is_dry_run=execution.dry_run))
    remarks += execution.notes
    if execution.input_request:
        remarks.append(f"Waiting for input. The prompt is: {execution.input_request.prompt[:500]!r}")
    elif execution.approval and execution.status == "awaiting_approval":
        remarks.append(notes.awaiting_approval(execution.approval))
    elif execution.status in ("queued", "running"):
        remarks.append(f"Still {execution.status}.")
    return remarks


def _in_brackets(remarks: list[str], budget: int) -> str:
    return clip("\n".join(f"[{strip_codes(remark)}]" for remark in remarks).replace("\r", ""), budget)
