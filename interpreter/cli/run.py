"""`cellblock run`, which runs code on a server and streams its output."""

import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from interpreter.cli.shared import Root, Token, Url, connect, print_message, strip_control_codes
from interpreter.cli.volumes import VolumesOption, parse_mounts
from interpreter.common.limits import MAX_CODE_CHARS
from interpreter.errors import NotFound, SetupError

if TYPE_CHECKING:
    from interpreter.client.options import SandboxOptions
    from interpreter.client.sync import Cell, Client, Session

# As timeout(1) and shells report these.
_EXIT_STATUS = {
    "ok": 0,
    "error": 1,
    "timeout": 124,
    "rejected": 126,
    "interrupted": 130,
    "cancelled": 130,
    "killed": 137,
}
_SCRIPT_NAME = re.compile(r"[\w ./~-]+\.(py|sh|bash)", re.IGNORECASE)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def run(
    source: Annotated[str | None, typer.Argument(help="A file, code, or - for standard input.")] = None,
    code: Annotated[
        str | None, typer.Option("--code", "-c", help="Code, never taken for a file's name.")
    ] = None,
    session: Annotated[
        str | None,
        typer.Option("--session", "-s", help="Keep state in this session, created if it is missing."),
    ] = None,
    language: Annotated[
        str | None, typer.Option("--language", "-l", show_default="by suffix, or python")
    ] = None,
    image: str | None = None,
    root: Root = False,
    volume: VolumesOption = None,
    timeout: Annotated[float | None, typer.Option(help="In seconds.")] = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Run code on a server, streaming its output. Exits 0, 1 (error), 124 (timeout), or 126 and up."""
    if (source is None) == (code is None):
        raise SetupError("Give a file, some code, or - for standard input, and only one of them.")
    if source is not None:
        code, is_shell = _read_source(source)
        language = language or ("bash" if is_shell else None)

    assert code is not None
    options: SandboxOptions = {"image": image}
    if root:
        options["root"] = True
    if volume:
        options["volumes"] = parse_mounts(volume)
    with connect(url, token) as client:
        if session is None:
            cell = client.start(code, language=language, timeout_s=timeout, **options)
        else:
            cell = _find_or_create_session(client, session, options).start(
                code, language=language, timeout_s=timeout
            )
        raise typer.Exit(_EXIT_STATUS.get(_stream_output(cell), 1))


def _read_source(source: str) -> tuple[str, bool]:
    """Return the code that the argument gives or names, and whether it came from a shell script."""
    # Not Path.exists, which raises for code that is too long to be a name.
    if source != "-" and not os.path.exists(source):  # noqa: PTH110
        if _SCRIPT_NAME.fullmatch(source) and not source.startswith("import "):
            raise SetupError(f"There is no file {source}. If that is code, pass it with -c.")
        return source, False
    try:
        with open(0 if source == "-" else source, encoding="utf-8-sig") as file:  # noqa: PTH123
            code = file.read(MAX_CODE_CHARS + 1)
    except UnicodeDecodeError as error:
        raise SetupError(
            f"{source} is not UTF-8 text ({error.reason} at byte {error.start}). Save it as UTF-8."
        ) from None
    return code, Path(source).suffix.lower() in (".sh", ".bash")


def _find_or_create_session(client: "Client", id_or_name: str, options: "SandboxOptions") -> "Session":
    with suppress(NotFound):
        found = client.get_session(id_or_name)
        if found.id == id_or_name or found.info().state == "closed":
            return found
    return client.session(id_or_name, **options)


def _stream_output(cell: "Cell") -> str:
    """Print a cell's output as it comes, and return its final status.

    The first Ctrl-C cancels the cell, and the rest of its output is still shown.
    """

    def cancel(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        cell.cancel()

    signal.signal(signal.SIGINT, cancel)
    for event in cell:
        if event.output and event.text:
            _print_output(event.output, event.text)
        elif event.type == "approval_requested":
            print_message("[Waiting for an approver]")
    result = cell.result()
    for note in result.notes:
        print_message(f"[{note}]")
    return result.status


def _print_output(output: dict[str, Any], text: str) -> None:
    if output["output_type"] == "error":
        _write(sys.stderr, text if sys.stderr.isatty() else _COLOUR.sub("", text))
    else:
        _write(sys.stderr if output.get("name") == "stderr" else sys.stdout, text)


def _write(stream: TextIO, text: str) -> None:
    stream.write(strip_control_codes(text) if stream.isatty() else text)
    stream.flush()
