"""The `cellblock` command. Each subcommand imports the server's side only if it needs it."""

import io
import signal
import sys

import typer

from interpreter import __version__
from interpreter.cli import (
    audit,
    backup,
    batches,
    cluster,
    doctor,
    image,
    lab,
    login,
    mcp,
    run,
    runsc,
    serve,
    sessions,
    tenants,
    usage,
    users,
    volumes,
)
from interpreter.cli.shared import EXIT_CLI_ERROR, print_message
from interpreter.errors import RequestError, SetupError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(serve.serve)
app.command()(run.run)
app.command()(mcp.mcp)
app.command(cls=lab.LabCommand)(lab.lab)
app.command()(login.login)
app.command()(login.logout)
app.command()(login.whoami)
app.command()(usage.usage)
app.command()(doctor.doctor)
app.command()(backup.backup)
app.command()(backup.restore)
app.add_typer(sessions.app, name="sessions")
app.add_typer(batches.app, name="batch")
app.add_typer(volumes.app, name="volume")
app.add_typer(tenants.projects, name="project")
app.add_typer(users.app, name="user")
app.add_typer(tenants.tokens, name="token")
app.add_typer(audit.app, name="audit")
app.add_typer(image.app, name="image")
app.add_typer(cluster.app, name="cluster")
app.add_typer(runsc.app, name="runsc")


@app.callback(invoke_without_command=True)
def _root(version: bool = typer.Option(False, "--version", help="Show the version.")) -> None:
    """A stateful code interpreter: IPython kernels in gVisor sandboxes."""
    if version:
        print(f"cellblock {__version__}")
        raise typer.Exit


def main() -> None:
    """Run the command, and report an expected error as one line on stderr."""
    # Treat SIGTERM as Ctrl-C, so that an image build that is stopped cleans up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (SetupError, RequestError) as error:
        print_message(f"Error: {error}")
        sys.exit(EXIT_CLI_ERROR)
    except OSError as error:
        print_message(f"Error: {error.strerror or error}{f': {error.filename}' if error.filename else ''}")
        sys.exit(EXIT_CLI_ERROR)
