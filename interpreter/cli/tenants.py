"""`cellblock project` and `cellblock token`."""

import json
import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

from interpreter.cli.shared import Token, Url, connect, print_message, print_table
from interpreter.common.limits import MIB
from interpreter.errors import SetupError

projects = typer.Typer(help="Create and list projects, and set their policies.", no_args_is_help=True)
tokens = typer.Typer(help="Create, list and revoke tokens.", no_args_is_help=True)
ProjectOption = Annotated[str | None, typer.Option("--project", "-p", help="The project's id or name.")]


def _read_policy(path: Path) -> Any:
    if path.stat().st_size > MIB:
        raise SetupError(f"{path} is over 1 MiB, too large for a policy.")
    is_toml = path.suffix.lower() == ".toml"
    try:
        return (tomllib.loads if is_toml else json.loads)(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise SetupError(f"{path} is not {'TOML' if is_toml else 'JSON'} in UTF-8: {error}.") from None


@projects.command("create")
def create_project(
    org: str,
    name: str,
    policy: Annotated[Path | None, typer.Option(help="A .json or .toml file.")] = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Create a project and print its id."""
    with connect(url, token) as client:
        print(client.admin.create_project(org, name, _read_policy(policy) if policy else {}).id)


@projects.command("list")
def list_projects(url: Url = None, token: Token = None) -> None:
    """List projects, oldest first."""
    with connect(url, token) as client:
        print_table(("Id", "Organisation", "Name"), ((p.id, p.org, p.name) for p in client.admin.projects()))


@projects.command("policy")
def show_or_set_policy(
    project: Annotated[str, typer.Argument(help="The project's id or name.")],
    file: Annotated[Path | None, typer.Argument(help="A .json or .toml file, to replace it with.")] = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Print a project's policy, after replacing it if a file is given."""
    with connect(url, token) as client:
        found = (
            client.admin.set_policy(project, _read_policy(file)) if file else client.admin.project(project)
        )
    print(found.policy.model_dump_json(indent=2))


@tokens.command("create")
def create_token(
    role: Annotated[str, typer.Option("--role", "-r", help="admin, approver, runner or viewer.")] = "runner",
    project: ProjectOption = None,
    name: Annotated[str | None, typer.Option(help="Who or what it is for.")] = None,
    ttl: Annotated[float | None, typer.Option(help="In seconds.", show_default="no expiry")] = None,
    session: Annotated[str | None, typer.Option(help="Bind it to this session.")] = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Create a token and print it. It cannot be shown again."""
    with connect(url, token) as client:
        created = client.admin.create_token(
            role, project_id=project, name=name, ttl_s=ttl, session_id=session
        )
    print_message(f"Its id, for revoking it, is {created.id}")
    print(created.token)


@tokens.command("list")
def list_tokens(project: ProjectOption = None, url: Url = None, token: Token = None) -> None:
    """List the tokens that are valid, oldest first."""
    with connect(url, token) as client:
        rows = (
            (
                t.id,
                t.name or "-",
                t.role,
                t.project_id,
                t.session_id or "-",
                t.expires_at.isoformat()[:19] if t.expires_at else "-",
            )
            for t in client.admin.tokens(project)
        )
        print_table(("Id", "Name", "Role", "Project", "Session", "Expires (UTC)"), rows)


@tokens.command("revoke")
def revoke_tokens(ids: list[str], url: Url = None, token: Token = None) -> None:
    """Revoke tokens by their ids, and close their sockets."""
    with connect(url, token) as client:
        for token_id in ids:
            client.admin.revoke_token(token_id)
