"""`cellblock sessions`, which lists, creates, resizes, shares and deletes sessions."""

import json
from typing import TYPE_CHECKING, Annotated, cast

import typer

from interpreter.cli.shared import Root, Token, Url, connect, print_table
from interpreter.cli.volumes import VolumesOption, parse_mounts
from interpreter.errors import SetupError

if TYPE_CHECKING:
    from interpreter.client.options import LimitOptions

app = typer.Typer(help="List, create, resize, share and delete a server's sessions.")


@app.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, url: Url = None, token: Token = None) -> None:
    if context.invoked_subcommand is None:
        list_sessions(url=url, token=token)
    # --url and --token apply to the subcommand even if they are given before it.
    given = {name: value for name, value in {"url": url, "token": token}.items() if value}
    context.default_map = dict.fromkeys(("list", "create", "resize", "share", "delete"), given)


@app.command("list")
def list_sessions(
    closed: Annotated[
        bool, typer.Option("--closed", help="List closed sessions, and why they closed.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the API's JSON.")] = False,
    metadata: Annotated[
        list[str] | None,
        typer.Option("--metadata", "-m", help="KEY=VALUE that it must have. May be repeated."),
    ] = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """List sessions, oldest first."""
    if not all("=" in pair[1:] for pair in metadata or ()):
        raise SetupError("--metadata looks like team=data.")
    wanted = dict(pair.split("=", 1) for pair in metadata or ())
    with connect(url, token) as client:
        sessions = client.sessions(closed=closed, metadata=wanted)
    if as_json:
        print(json.dumps([session.model_dump(mode="json") for session in sessions], indent=2))
        return
    rows = (
        (
            s.id,
            s.name or "-",
            s.close_reason or ("busy" if s.busy else s.state),
            s.image,
            s.last_activity.isoformat()[:19],
        )
        for s in sessions
    )
    print_table(("Id", "Name", "State", "Image", "Last activity (UTC)"), rows)


@app.command()
def create(
    name: Annotated[str | None, typer.Argument()] = None,
    image: str | None = None,
    root: Root = False,
    volume: VolumesOption = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Create a session and print its id."""
    with connect(url, token) as client:
        print(client.session(name, image=image, root=root, volumes=parse_mounts(volume)).id)


@app.command()
def share(
    session: Annotated[str, typer.Argument(help="An id or a name.")],
    users: Annotated[list[str] | None, typer.Argument(help="Names or ids. With none, it is private.")] = None,
    project: Annotated[bool, typer.Option("--project", help="Share it with the whole project.")] = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Share a private session with these users, and with no others. Print its id, by which they reach it."""
    with connect(url, token) as client:
        print(client.get_session(session).share(*users or (), project=project).id)


@app.command()
def resize(
    session: Annotated[str, typer.Argument(help="An id or a name.")],
    memory_mb: int | None = None,
    cpus: float | None = None,
    disk_mb: int | None = None,
    pids: int | None = None,
    execution_timeout_s: float | None = None,
    ttl_s: float | None = None,
    allow_loss: Annotated[
        bool, typer.Option("--allow-loss", help="Go ahead even if it costs the variables.")
    ] = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Change a session's limits, and print them all."""
    asked = {
        "memory_mb": memory_mb,
        "cpus": cpus,
        "disk_mb": disk_mb,
        "pids": pids,
        "execution_timeout_s": execution_timeout_s,
        "ttl_s": ttl_s,
    }
    limits = cast("LimitOptions", {name: value for name, value in asked.items() if value is not None})
    with connect(url, token) as client:
        updated = client.get_session(session).update(limits=limits, allow_loss=allow_loss)
    print(updated.limits.model_dump_json(indent=2))


@app.command()
def delete(
    sessions: Annotated[list[str], typer.Argument(help="Ids or names.")], url: Url = None, token: Token = None
) -> None:
    """Destroy sessions, with their files and history."""
    with connect(url, token) as client:
        for session in sessions:
            client.get_session(session).delete()
