"""The `cellblock runsc` commands."""

import typer

app = typer.Typer(no_args_is_help=True, help="Manage gVisor's runsc.")
