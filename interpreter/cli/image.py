"""`cellblock image`, which builds, imports, pulls, lists and deletes images."""

import asyncio
import getpass
import re
import sys
from pathlib import Path
from typing import Annotated

import typer
from pydantic import SecretStr, ValidationError

from interpreter import settings
from interpreter.cli.shared import Config, DataDir, print_table, progress_printer
from interpreter.cluster import require_cluster_extra
from interpreter.common.limits import MIB
from interpreter.errors import SetupError
from interpreter.models import RegistryCredentials

app = typer.Typer(
    no_args_is_help=True, help="Build, import, pull, list and delete the images that sessions run in."
)
Name = Annotated[
    str | None,
    typer.Option(help="The name to give the image.", show_default="that of the file or the repository"),
]
Python = Annotated[str | None, typer.Option(help="The path of its Python.", show_default="looked for")]


def _default_name(source: str) -> str:
    return re.sub(r"[:@].*|\.t(ar.*|gz|bz2|xz|zst)$", "", Path(source).name.lower())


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
        str,
        typer.Argument(
            help="A Docker image, an archive (docker save, OCI or a root filesystem), or - for one on stdin."
        ),
    ],
    name: Name = None,
    python: Python = None,
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Make an image from one that was built elsewhere."""
    from interpreter.sandbox.image_transfer import find_source
    from interpreter.sandbox.provision import image_library

    if name is None and source == "-":
        raise SetupError("An image from standard input needs --name.")
    name = name or _default_name(source)
    server_settings = settings.load(config, data_dir=data_dir)
    digest = image_library(server_settings).import_root(
        name, find_source(server_settings, source), python, progress_printer()
    )
    if server_settings.is_in_cluster:
        _push(server_settings, name)
    print(f"{name} sha256:{digest}")


@app.command()
def pull(
    source: Annotated[str, typer.Argument(help="A reference, such as registry.example.com/team/task:1.2.")],
    name: Name = None,
    python: Python = None,
    username: Annotated[
        str | None, typer.Option(help="Log in as this user. The password is asked for, or read from stdin.")
    ] = None,
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Pull an image for all projects, from a registry that image_registries allows."""
    from interpreter.sandbox.images.pulling import Pull
    from interpreter.sandbox.images.references import allowed_registries
    from interpreter.sandbox.provision import image_library

    server_settings = settings.load(config, data_dir=data_dir)
    allowed = allowed_registries(server_settings.image_registries)
    checked = Pull.check(source, _read_login(username) if username else None, allowed)
    name = name or _default_name(source)
    digest = image_library(server_settings).pull(name, checked, python, progress_printer())
    if server_settings.is_in_cluster:
        _push(server_settings, name)
    print(f"{name} sha256:{digest}")


def _read_login(username: str) -> RegistryCredentials:
    password = getpass.getpass() if sys.stdin.isatty() else sys.stdin.read().rstrip("\r\n")
    try:
        return RegistryCredentials(username=username, password=SecretStr(password))
    except ValidationError:
        raise SetupError("A login needs a user name with no colon, and a password on stdin.") from None


@app.command()
def delete(
    name: Annotated[str, typer.Argument(help="One of the server's images.")],
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Delete an image's name. Sessions and snapshots that have the image keep it until they end."""
    from interpreter.sandbox.provision import image_library

    server_settings = settings.load(config, data_dir=data_dir)
    if name == server_settings.default_image:
        raise SetupError(f"{name} is the default_image. Replace it, or make another the default first.")
    was_in_cluster = False
    if server_settings.is_in_cluster:
        require_cluster_extra()
        from interpreter.cluster.commands import delete_image

        was_in_cluster = asyncio.run(delete_image(server_settings, name, progress_printer()))
    if not (image_library(server_settings).remove_name(name) or was_in_cluster):
        raise SetupError(f"There is no image {name!r}. List them with `cellblock image list`.")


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
    """Upload an image for all nodes of the cluster. With a cluster's settings, build, import and pull do."""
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
