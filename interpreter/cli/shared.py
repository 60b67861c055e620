"""Options and output that several subcommands have in common."""

import re
import sys
import time
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from interpreter import settings
from interpreter.errors import SetupError
from interpreter.policy import tokens

if TYPE_CHECKING:
    from interpreter.client.connection import Connection
    from interpreter.sandbox.host import Progress

FAILED_TO_ASK = 2

DataDir = Annotated[
    Path | None, typer.Option(help="The server's data folder.", show_default="~/.local/share/cellblock")
]
Config = Annotated[Path | None, typer.Option(help="A TOML file of settings.")]
Backend = Annotated[str | None, typer.Option(help="runsc or docker.", show_default="runsc")]
AllowUncapped = Annotated[
    bool, typer.Option("--allow-uncapped", help="Go on where the host cannot cap memory, CPU and processes.")
]
Url = Annotated[str | None, typer.Option(envvar="CELLBLOCK_URL", show_default="the local server")]
Token = Annotated[str | None, typer.Option(envvar="CELLBLOCK_TOKEN", show_default="the local server's")]

# All but colours, tabs and line ends: other codes could rewrite the screen or set the clipboard.
_UNSAFE_FOR_TERMINAL = re.compile(
    r"(\x1b\[[0-9;]*m)|\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)


def defuse(text: str) -> str:
    return _UNSAFE_FOR_TERMINAL.sub(lambda found: found[1] or "", text)


def say(message: str) -> None:
    print(defuse(message), file=sys.stderr, flush=True)


def progress_lines() -> "Progress":
    started = time.monotonic()
    return lambda step: say(f"[{time.monotonic() - started:4.0f} s] {step}")


def print_table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(defuse(str(cell))) for cell in row))
    # Piped output is never cut to a terminal's width.
    Console(width=None if sys.stdout.isatty() else 1000).print(table)


def connect(url: str | None, token: str | None) -> AbstractAsyncContextManager["Connection"]:
    from interpreter.client import connection

    if url is None or token is None:
        local = settings.load()
        origin = "https://localhost" if local.tls_cert_path else "http://127.0.0.1"
        url = url or f"{origin}:{local.port}"
    url = url.strip() if "://" in url else f"http://{url.strip()}"
    # The local server's token is never sent to another machine.
    if token is None and urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1"):
        token = tokens.stored_token(local)
    if not token:
        raise SetupError("No token. Set CELLBLOCK_TOKEN to the one that `cellblock serve` printed.")
    return connection.connect(url, token.strip())
