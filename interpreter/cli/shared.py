"""Options and output that several subcommands have in common."""

import re
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from interpreter.client.sync import Client
    from interpreter.sandbox.host_tools import Progress

EXIT_CLI_ERROR = 2
"""The exit status when the command itself fails, as opposed to the code that it runs."""

DataDir = Annotated[
    Path | None, typer.Option(help="The server's data folder.", show_default="~/.local/share/cellblock")
]
Config = Annotated[Path | None, typer.Option(help="A TOML file of settings.")]
Backend = Annotated[str | None, typer.Option(help="runsc, docker or kubernetes.", show_default="runsc")]
AllowUncapped = Annotated[
    bool, typer.Option("--allow-uncapped", help="Go on where the host cannot cap memory, CPU and processes.")
]
Root = Annotated[bool, typer.Option("--root", help="Run code as root, and let it change the image's files.")]
Since = Annotated[
    str | None, typer.Option(help="A date or a time, such as 2027-01-01. It is UTC unless it says.")
]
Until = Annotated[str | None, typer.Option(help="The first date or time to leave out.")]
Url = Annotated[str | None, typer.Option(envvar="CELLBLOCK_URL", show_default="the local server")]
Token = Annotated[str | None, typer.Option(envvar="CELLBLOCK_TOKEN", show_default="the local server's")]

# All but colours, tabs and line ends: other codes could rewrite the screen or set the clipboard.
_UNSAFE_FOR_TERMINAL = re.compile(
    r"(\x1b\[[0-9;]*m)|\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)


def strip_control_codes(text: str) -> str:
    """Remove the control codes that are unsafe to print on a terminal. Colours stay."""
    return _UNSAFE_FOR_TERMINAL.sub(lambda found: found[1] or "", text)


def print_message(message: str) -> None:
    """Print a line for the user on stderr, with unsafe control codes removed."""
    print(strip_control_codes(message), file=sys.stderr, flush=True)


def progress_printer() -> "Progress":
    """Return a callback that prints each step with the seconds elapsed."""
    started = time.monotonic()
    return lambda step: print_message(f"[{time.monotonic() - started:4.0f} s] {step}")


def print_table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(
            *(cell if isinstance(cell, Text) else Text(strip_control_codes(str(cell))) for cell in row)
        )
    # Piped output is never cut to a terminal's width.
    Console(width=None if sys.stdout.isatty() else 1000).print(table)


def connect(url: str | None, token: str | None) -> "Client":
    from interpreter.client.sync import Client

    return Client(url, token)
