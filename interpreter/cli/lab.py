"""`cellblock lab`, which starts a JupyterLab whose files and kernels are a session's."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from interpreter.cli.shared import Token, Url, connect, print_message
from interpreter.cli.volumes import VolumesOption, parse_mounts
from interpreter.errors import SetupError

_JUPYTER_FLAGS = "jupyter_flags"


class LabCommand(TyperCommand):
    """A command that leaves all that follows `--` to Jupyter, even where no session is named before it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta[_JUPYTER_FLAGS] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])


def lab(
    context: typer.Context,
    session: Annotated[str, typer.Argument(help="A session's id or name, created if it is missing.")] = "lab",
    image: Annotated[str | None, typer.Option(help="The image for a new session.")] = None,
    volumes: VolumesOption = None,
    keep: Annotated[
        str | None,
        typer.Option(metavar="VOLUME", help="Open in this volume, which is created if it is missing."),
    ] = None,
    copy: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="Files for a new session, or for an empty --keep."),
    ] = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Start JupyterLab on a session's files and kernels. Flags after -- go to Jupyter."""
    if find_spec("jupyterlab") is None:
        raise SetupError("JupyterLab needs Cellblock's `lab` extra. In its folder, run: pip install '.[lab]'")
    from interpreter.client.lab.launch import launch
    from interpreter.client.lab.opening import copy_folder, link_volumes, open_session
    from interpreter.client.options import SessionOptions

    options = SessionOptions()
    if image:
        options["image"] = image
    if mounts := parse_mounts([*(volumes or ()), *filter(None, [keep])]):
        options["volumes"] = mounts
    with connect(url, token) as client:
        kept = client.volume(keep).files if keep else None
        opened, is_new = open_session(client, session, options)
        if is_new:
            link_volumes(opened)
        if copy and (not kept.list() if kept else is_new):
            print_message(f"Copied {copy_folder(copy, kept or opened.files)} files from {copy}.")
        elif copy:
            print_message(f"{copy} is not copied, as {keep or session} is in use already.")
    # The extension finds the server as the SDK does. Jupyter's own settings may be shown or logged.
    given = {"CELLBLOCK_URL": url, "CELLBLOCK_TOKEN": token}
    os.environ.update({name: value for name, value in given.items() if value})
    launch(opened.id, keep, context.meta[_JUPYTER_FLAGS])
