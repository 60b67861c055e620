"""Takes the repeats out of a job's outputs as they come, before any limit on size can cost an answer."""

from interpreter.sessions.messages import Json
from interpreter.sessions.results.outputs import Outputs, stream_output
from interpreter.sessions.results.repeated_warnings import WarningFilter
from interpreter.sessions.results.runs import RunFolder
from interpreter.sessions.results.tracebacks import without_own_frames


class Folder:
    """Outputs in, and outputs without repeats out.

    What it has given out never changes, so an offset into a result's `text` also holds for a second reading
    of the event log.
    """

    def __init__(self) -> None:
        self._warnings, self._runs = WarningFilter(), RunFolder()
        self._last_read = self._last_shown = "stdout"

    def feed(self, output: Json) -> list[Json]:
        """Take an output, and return those that are now settled."""
        name, settled = output["name"] if output["output_type"] == "stream" else None, []
        if name != self._last_read:
            settled += self._show(self._last_read, self._warnings.release(self._last_read))
        if name is None:
            return [*settled, *self._end_stretch(), output]
        self._last_read = name
        return settled + self._show(name, self._warnings.feed(name, output["text"]))

    def unsettled(self) -> list[Json]:
        """Return the outputs that would follow if the job ended here."""
        last_line = self._warnings.unfinished_line(self._last_read)
        return _as_outputs(self._last_shown, self._runs.unsettled()) + _as_outputs(self._last_read, last_line)

    def summary(self) -> list[str]:
        """Return remarks that count the warnings left out."""
        return self._warnings.summary()

    def _show(self, name: str, text: str) -> list[Json]:
        if not text:
            return []
        settled = self._end_stretch() if name != self._last_shown else []
        self._last_shown = name
        return settled + _as_outputs(name, self._runs.feed(text))

    def _end_stretch(self) -> list[Json]:
        runs, self._runs = self._runs, RunFolder()
        return _as_outputs(self._last_shown, runs.unsettled())


def _as_outputs(name: str, text: str) -> list[Json]:
    # Exception groups, threads and `traceback.print_exc` write their tracebacks to stderr.
    return [stream_output(name, without_own_frames(text) if name == "stderr" else text)] if text else []


class FoldedOutputs(Outputs):
    """A job's outputs without their repeats, from which its `text` is made."""

    def _clear(self) -> None:
        super()._clear()
        self._folder = Folder()

    def _keep(self, output: Json, size: int, display_id: str | None) -> None:
        for settled in self._folder.feed(output):
            super()._keep(settled, size, display_id)

    def sections(self) -> tuple[list[Json], list[Json]]:
        before, after = super().sections()
        (after if self.omitted_chars else before).extend(self._folder.unsettled())
        return before, after

    def remarks(self) -> list[str]:
        return self._folder.summary()
