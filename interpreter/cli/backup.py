"""`cellblock backup` and `cellblock restore`, which work on the data folder itself."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from interpreter.cli.shared import Config, DataDir, print_message, progress_printer
from interpreter.errors import SetupError

_STANDARD_STREAM = Path("-")
_IF_IN_DATA_FOLDER = "if they are in the data folder"


def backup(
    file: Annotated[Path, typer.Argument(help="A new file, or - for standard output.")],
    keys: Annotated[
        bool | None, typer.Option(help="Include the keys.", show_default=_IF_IN_DATA_FOLDER)
    ] = None,
    assets: Annotated[
        bool | None,
        typer.Option(help="Include the images and runsc that are in use.", show_default=_IF_IN_DATA_FOLDER),
    ] = None,
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Write a consistent backup of the data folder. The server may go on serving."""
    from interpreter import settings
    from interpreter.server.backup.create import Contents, back_up

    server_settings = settings.load(config, data_dir=data_dir)
    contents = Contents.choose(server_settings, keys, assets)
    if file != _STANDARD_STREAM:
        back_up(server_settings, file.absolute(), contents, progress_printer())
        print_message(
            f"Wrote {file} ({file.stat().st_size / 2**20:,.1f} MB). Protect it as you do the server."
        )
    elif sys.stdout.isatty():
        raise SetupError("A backup is not for a terminal. Redirect it, or name a file.")
    else:
        back_up(server_settings, sys.stdout.buffer, contents, progress_printer())
        sys.stdout.buffer.flush()


def restore(
    file: Annotated[Path, typer.Argument(help="A backup, or - for standard input.")],
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Restore a backup into a new or empty data folder."""
    from interpreter import settings
    from interpreter.server.backup import restore as restoring

    server_settings = settings.load(config, data_dir=data_dir)
    with nullcontext(sys.stdin.buffer) if file == _STANDARD_STREAM else file.open("rb") as source:
        manifest = restoring.restore(server_settings, source, progress_printer())
    print_message(
        f"Restored {server_settings.data_dir} as of {manifest.created_at:%Y-%m-%d %H:%M:%S %Z}. "
        "Start the server on it."
    )
