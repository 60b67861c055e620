"""`cellblock serve`, which runs the server."""

import gc
import shlex
import sys
from typing import Annotated
from urllib.parse import quote

import typer

from interpreter import settings
from interpreter.cli.shared import AllowUncapped, Backend, Config, DataDir, progress_printer
from interpreter.common.shared_settings import token_path


def serve(
    host: Annotated[str | None, typer.Option(show_default="127.0.0.1")] = None,
    port: Annotated[int | None, typer.Option(show_default="8888")] = None,
    data_dir: DataDir = None,
    config: Config = None,
    backend: Backend = None,
    allow_uncapped: AllowUncapped = False,
) -> None:
    """Serve sessions, first obtaining runsc and building the default image if they are missing."""
    # Imports make no garbage, so collecting during them wastes time. The server turns collection back on.
    gc.disable()
    from interpreter.server import main as server

    server_settings = settings.load(
        config,
        host=host,
        port=port,
        data_dir=data_dir,
        backend=backend,
        allow_uncapped=allow_uncapped or None,
    )
    path = token_path(server_settings)
    # Output that is not a terminal probably ends up in a log, so there a token is shown only once.
    show_token = sys.stdout.isatty() or not path.exists()

    def announce(url: str, token: str) -> None:
        link = f"{server_settings.public_url or url}/"
        if server_settings.operator_token is None and show_token:
            # In the fragment, which a browser sends to no server.
            link += f"#token={quote(token, safe='')}"
        lines = [
            "",
            f"Cellblock is serving at {url}",
            "",
            f"  Console: {link}",
            "",
            f"  export CELLBLOCK_URL={url}",
        ]
        if server_settings.operator_token is None:
            lines.append(
                f"  export CELLBLOCK_TOKEN={token if show_token else f'$(cat {shlex.quote(str(path))})'}"
            )
        print(*lines, "", sep="\n", flush=True)

    server.serve(server_settings, progress_printer(), announce)
