"""`cellblock volume`, which manages volumes and copies files in and out of them."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from interpreter.cli.shared import Token, Url, connect, print_table
from interpreter.cli.tenants import ProjectOption
from interpreter.errors import Invalid, SetupError

if TYPE_CHECKING:
    from interpreter.client.options import MountOptions

app = typer.Typer(help="Create, list and delete volumes, and copy their files.", no_args_is_help=True)
VolumeArgument = Annotated[str, typer.Argument(help="The volume's id or name.")]
VolumesOption = Annotated[
    list[str] | None,
    typer.Option("--volume", "-v", metavar="NAME[/SUBPATH][:ro]", help="Mount it at /mnt/volumes/NAME."),
]


def parse_mounts(options: list[str] | None) -> "list[MountOptions]":
    """Return the mounts that `--volume` options ask for."""
    mounts: list[MountOptions] = []
    for option in options or ():
        is_read_only = option.lower().endswith(":ro")
        name, _, subpath = (option[:-3] if is_read_only else option).partition("/")
        mounts.append({"name": name, "subpath": subpath or None})
        if is_read_only:
            mounts[-1]["read_only"] = True
    return mounts


@app.command()
def create(
    name: str,
    size_mb: Annotated[int | None, typer.Option(show_default="the server's")] = None,
    project: ProjectOption = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Create a volume, unless it exists, and print its id."""
    with connect(url, token) as client:
        print(client.volume(name, size_mb=size_mb, project=project).id)


@app.command("list")
def list_volumes(project: ProjectOption = None, url: Url = None, token: Token = None) -> None:
    """List a project's volumes and shared folders."""
    with connect(url, token) as client:
        rows = (
            (v.name, "shared folder" if v.read_only else v.id, v.size_mb or "-")
            for v in client.volumes(project=project)
        )
        print_table(("Name", "Id", "Size (MB)"), rows)


@app.command()
def delete(
    volume: VolumeArgument, project: ProjectOption = None, url: Url = None, token: Token = None
) -> None:
    """Delete a volume with all its files."""
    with connect(url, token) as client:
        client.get_volume(volume, project=project).delete()


@app.command()
def upload(
    volume: VolumeArgument,
    source: Annotated[Path, typer.Argument(help="A local file or folder.", exists=True)],
    path: Annotated[
        str | None, typer.Argument(help="Its path in the volume.", show_default="its name")
    ] = None,
    project: ProjectOption = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Copy a file, or the files in a folder, into a volume."""
    target = Path(source.resolve().name if path is None else path)
    entries = sorted(source.rglob("*")) if source.is_dir() else [source]
    if odd := next((e for e in entries if not e.is_file() and (e.is_symlink() or not e.is_dir())), None):
        raise SetupError(f"Nothing was copied: {odd} is neither a file nor a real folder.")
    with connect(url, token) as client:
        files = client.get_volume(volume, project=project).files
        for file in filter(Path.is_file, entries):
            print(files.upload(file, (target / file.relative_to(source)).as_posix()).path)


@app.command()
def download(
    volume: VolumeArgument,
    path: Annotated[str, typer.Argument(help="A file, or a folder to get as a zip. The top is `.`.")],
    target: Annotated[Path, typer.Argument(help="A local file or folder.")] = Path(),
    project: ProjectOption = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Copy a file out of a volume, or a folder as a zip."""
    with connect(url, token) as client:
        files = client.get_volume(volume, project=project).files
        download = files.download if Path(path).name else files.download_folder
        try:
            print(download(path, target))
        except Invalid as error:
            if error.code != "is_a_directory":
                raise
            print(files.download_folder(path, target))
