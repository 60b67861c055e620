"""`cellblock image`, which builds, imports and lists images."""

import asyncio
import re
from pathlib import Path
from typing import Annotated

import typer

from interpreter import settings
from interpreter.cli.shared import Config, DataDir, print_table, progress_printer
from interpreter.cluster import require_cluster_extra
from interpreter.common.limits import MIB
from interpreter.errors import SetupError

app = typer.Typer(no_args_is_help=True, help="Build, import and list the images that sessions run in.")


@app.command()
def build(
    name: Annotated[
        str, typer.Argument(help="A built-in recipe, such as slim or full, or a name for your own image.")
    ],
    pip: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A requirements file.")
    ] = None,
    apt: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A list of Debian packages.")
    ] = None,
    preload: Annotated[
        list[str] | None, typer.Option(help="A module for new sessions to have imported already. Repeatable.")
    ] = None,
    base: Annotated[str, typer.Option(help="The recipe that your packages are added to.")] = "default",
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Build an image. A running server can use it at once; open sessions keep the image they have."""
    from interpreter.sandbox.images import recipe
    from interpreter.sandbox.provision import image_library

    is_custom = pip or apt or preload
    image_recipe = (
        recipe.from_lists(name, base, pip, apt, preload or ()) if is_custom else recipe.builtin(name)
    )
    server_settings = settings.load(config, data_dir=data_dir)
    digest = image_library(server_settings).build(image_recipe, progress_printer())
    if server_settings.is_in_cluster:
        _push(server_settings, name)
    print(f"{name} sha256:{digest}")


@app.command("import")
def import_image(
    source: Annotated[
        str, typer.Argument(help="A Docker image, a tar archive of a root filesystem, or - for one on stdin.")
    ],
    name: Annotated[
        str | None,
        typer.Option(help="The name to give the image.", show_default="that of the file or the repository"),
    ] = None,
    python: Annotated[
        str | None, typer.Option(help="The path of its Python.", show_default="the first that has ipykernel")
    ] = None,
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Make an image from one that was built elsewhere. It needs Python, ipykernel and bash."""
    from interpreter.sandbox.image_transfer import find_source
    from interpreter.sandbox.provision import image_library

    if name is None and source == "-":
        raise SetupError("An image from standard input needs --name.")
    name = name or re.sub(r"[:@].*|\.t(ar.*|gz|bz2|xz)$", "", Path(source).name.lower())
    server_settings = settings.load(config, data_dir=data_dir)
    digest = image_library(server_settings).import_root(
        name, find_source(server_settings, source), python, progress_printer()
    )
    if server_settings.is_in_cluster:
        _push(server_settings, name)
    print(f"{name} sha256:{digest}")


def _push(server_settings: settings.Settings, name: str) -> None:
    require_cluster_extra()
    from interpreter.cluster.commands import push_image

    asyncio.run(push_image(server_settings, name, progress_printer()))


@app.command()
def push(
    name: Annotated[str, typer.Argument(help="An image of this data folder.")],
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Upload an image for all nodes of the cluster. With a cluster's settings, build and import do so."""
    _push(settings.load(config, data_dir=data_dir), name)


@app.command()
def load(
    name: Annotated[str, typer.Argument(help="An image of this data folder, or a built-in recipe.")],
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Load an image into Docker, and print its name there. The docker backend does so itself when it must."""
    from interpreter.sandbox.image_transfer import load_into_docker

    print(load_into_docker(settings.load(config, data_dir=data_dir), name, progress_printer()))


@app.command("list")
def list_images(data_dir: DataDir = None, config: Config = None) -> None:
    """List the images that have been built or imported."""
    from interpreter.sandbox.provision import image_library

    library = image_library(settings.load(config, data_dir=data_dir))
    rows = []
    for image in filter(None, map(library.find, library.names())):
        manifest = library.manifest(image.digest)
        size, built = f"{manifest.size_bytes // MIB} MB", f"{manifest.created_at:%Y-%m-%d}"
        rows.append((image.name, image.digest[:12], size, built, manifest.description))
    print_table(("Name", "Digest", "Size", "Built", "Description"), rows)
