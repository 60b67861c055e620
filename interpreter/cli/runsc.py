"""`cellblock runsc`, which installs gVisor's releases."""

from typing import Annotated

import typer

from interpreter import settings
from interpreter.cli.shared import Config, DataDir, print_message, progress_printer

app = typer.Typer(no_args_is_help=True, help="Manage gVisor's runsc.")


@app.command()
def update(
    release: Annotated[str, typer.Option(help="The date of a release, such as 20260914.")] = "latest",
    mirror: Annotated[
        str | None,
        typer.Option(help="The URL of a copy of gVisor's folder of releases.", show_default="gVisor's own"),
    ] = None,
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Install gVisor's current release, for the server's next start. Saved sessions keep their runsc."""
    from interpreter.sandbox.provision import update_runsc

    server_settings = settings.load(config, data_dir=data_dir)
    installed, next_steps = update_runsc(server_settings, mirror, release, progress_printer())
    print(f"runsc {installed.version} {installed.path}")
    print_message(next_steps)
