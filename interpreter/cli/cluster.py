"""`cellblock cluster`, which lists and drains nodes, and takes a single server in."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from interpreter import settings
from interpreter.cli.shared import Config, Token, Url, connect, print_message, print_table, progress_printer
from interpreter.cluster import require_cluster_extra

app = typer.Typer(help="List and drain a cluster's nodes, and import a single server.", no_args_is_help=True)


@app.command()
def nodes(url: Url = None, token: Token = None) -> None:
    """List the nodes."""
    with connect(url, token) as client:
        rows = [
            (n.name, n.state, n.sessions, n.awake_sessions, f"{n.load:.0%}", n.version, n.url or "-")
            for n in client.admin.nodes()
        ]
    print_table(("Name", "State", "Sessions", "Awake", "Load", "Release", "URL"), rows)


@app.command()
def drain(
    name: Annotated[str, typer.Argument(help="The node's name.")],
    undo: Annotated[bool, typer.Option("--undo", help="Have it take sessions again.")] = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Move a node's sessions to the others, and have it take no more."""
    with connect(url, token) as client:
        node = client.admin.drain(name, undo=undo)
    print_message(f"{node.name} is {node.state}, and holds {node.sessions:,} sessions.")


@app.command("import")
def import_folder(
    folder: Annotated[
        Path, typer.Argument(help="The data folder of a single server, which must be stopped.")
    ],
    keys_dir: Annotated[
        Path | None, typer.Option(help="That server's keys.", show_default="in its data folder")
    ] = None,
    assets_dir: Annotated[
        Path | None, typer.Option(help="That server's runsc and images.", show_default="its data folder")
    ] = None,
    volumes_dir: Annotated[
        Path | None, typer.Option(help="That server's volumes.", show_default="in its data folder")
    ] = None,
    config: Config = None,
) -> None:
    """Copy a server's sessions, snapshots, volumes, tenants, images and audit log into the cluster."""
    require_cluster_extra()
    from interpreter.cluster import importing

    folder = folder.absolute()
    source = importing.Source(
        folder,
        keys_dir or folder / "keys",
        (assets_dir or folder).absolute(),
        (volumes_dir or folder / "volumes").absolute(),
    )
    print_message(asyncio.run(importing.import_folder(settings.load(config), source, progress_printer())))
