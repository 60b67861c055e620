"""`cellblock user`, which lists, removes and restores the users who have signed in."""

from typing import Annotated

import typer

from interpreter.cli.shared import Token, Url, connect, print_table
from interpreter.cli.tenants import ProjectOption

app = typer.Typer(help="List, remove and restore the users who have signed in.", no_args_is_help=True)
Users = Annotated[list[str], typer.Argument(help="Ids or names.")]


@app.command("list")
def list_users(project: ProjectOption = None, url: Url = None, token: Token = None) -> None:
    """List users, oldest first."""
    with connect(url, token) as client:
        users = client.admin.users(project)
    rows = (
        (
            user.id,
            user.name,
            ", ".join(
                ["operator"] * user.is_operator
                + [f"{m.project_name}: {'+'.join(m.roles)}" for m in user.projects]
            )
            or "-",
            "removed" if user.removed_at else user.confirmed_at.isoformat()[:19],
        )
        for user in users
    )
    print_table(("Id", "Name", "Roles", "Confirmed (UTC)"), rows)


@app.command()
def remove(users: Users, url: Url = None, token: Token = None) -> None:
    """Shut users out, whatever their issuer says, and revoke their own tokens."""
    with connect(url, token) as client:
        for user in users:
            client.admin.remove_user(user)


@app.command()
def restore(users: Users, url: Url = None, token: Token = None) -> None:
    """Let removed users sign in again."""
    with connect(url, token) as client:
        for user in users:
            client.admin.restore_user(user)
