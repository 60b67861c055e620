"""`cellblock project`, with its secrets, and `cellblock token`."""

import json
import sys
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from interpreter.cli.shared import Token, Url, connect, print_message, print_table
from interpreter.common.limits import MAX_SECRET_CHARS, MIB
from interpreter.errors import SetupError

if TYPE_CHECKING:
    from interpreter.client.options import TokenOptions

projects = typer.Typer(
    help="Create and list projects, and set their policies and secrets.", no_args_is_help=True
)
tokens = typer.Typer(help="Create, list and revoke tokens.", no_args_is_help=True)
secrets = typer.Typer(help="Set, list and delete a project's secrets.", no_args_is_help=True)
projects.add_typer(secrets, name="secret")
ProjectArgument = Annotated[str, typer.Argument(help="The project's id or name.")]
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
    project: ProjectArgument,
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


@projects.command("alert-key")
def show_alert_key(
    project: ProjectArgument,
    replace: Annotated[bool, typer.Option("--replace", help="Make a new one first.")] = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Print the key that signs a project's alerts."""
    with connect(url, token) as client:
        print(client.admin.alert_key(project, replace=replace))


def _read_value() -> str:
    """Read a secret's value from stdin. As an argument, it would show in the list of processes."""
    if sys.stdin.isatty():
        return str(typer.prompt("Value", hide_input=True, err=True))
    if not (value := sys.stdin.buffer.read(4 * MAX_SECRET_CHARS).decode(errors="replace").strip()):
        raise SetupError("The secret's value is read from stdin, which was empty.")
    return value


def _for_aws(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="For an AWS key")


@secrets.command("set")
def set_secret(
    project: ProjectArgument,
    name: Annotated[str, typer.Argument(help="The variable that holds its placeholder.")],
    hosts: Annotated[list[str], typer.Option("--host", help="A host that it is for. May be repeated.")],
    kind: Annotated[
        str | None, typer.Option(help="plain or aws.", show_default="aws with --access-key-id")
    ] = None,
    access_key_id: Annotated[str | None, _for_aws("The value is then the secret access key.")] = None,
    region: Annotated[str | None, _for_aws("The region that code gets.")] = None,
    endpoint_url: Annotated[str | None, _for_aws("The URL of a server that is not AWS's.")] = None,
    services: Annotated[
        list[str] | None, _for_aws("A service to allow. May be repeated.", "--service")
    ] = None,
    role_arn: Annotated[str | None, _for_aws("A role that each session assumes.")] = None,
    session_policy: Annotated[Path | None, _for_aws("A .json file that narrows the role.")] = None,
    external_id: Annotated[str | None, _for_aws("The external id that the role asks for.")] = None,
    sts_endpoint_url: Annotated[str | None, _for_aws("Where the role is assumed.")] = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Create or replace a secret. Its value is read from stdin, or asked for."""
    policy = _read_policy(session_policy) if session_policy else None
    with connect(url, token) as client:
        client.admin.set_secret(
            project,
            name,
            _read_value(),
            hosts,
            kind=kind or ("aws" if access_key_id else "plain"),
            access_key_id=access_key_id,
            region=region,
            endpoint_url=endpoint_url,
            services=services or None,
            role_arn=role_arn,
            session_policy=policy,
            external_id=external_id,
            sts_endpoint_url=sts_endpoint_url,
        )


@secrets.command("list")
def list_secrets(project: ProjectArgument, url: Url = None, token: Token = None) -> None:
    """List a project's secrets, without their values."""
    with connect(url, token) as client:
        rows = (
            (s.name, s.kind, ", ".join(s.hosts), s.role_arn or "-", s.updated_at.isoformat()[:19])
            for s in client.admin.secrets(project)
        )
        print_table(("Name", "Kind", "Hosts", "Role", "Set (UTC)"), rows)


@secrets.command("delete")
def delete_secret(project: ProjectArgument, name: str, url: Url = None, token: Token = None) -> None:
    """Delete a secret. Its placeholders then stand for nothing."""
    with connect(url, token) as client:
        client.admin.delete_secret(project, name)


@tokens.command("create")
def create_token(
    role: Annotated[str, typer.Option("--role", "-r", help="admin, approver, runner or viewer.")] = "runner",
    project: ProjectOption = None,
    name: Annotated[str | None, typer.Option(help="Who or what it is for.")] = None,
    ttl: Annotated[float | None, typer.Option(help="In seconds.", show_default="no expiry")] = None,
    session: Annotated[str | None, typer.Option(help="Bind it to this session.")] = None,
    personal: Annotated[
        bool, typer.Option(help="Whether a signed-in user's token ends when they leave.")
    ] = True,
    url: Url = None,
    token: Token = None,
) -> None:
    """Create a token and print it. It cannot be shown again."""
    with connect(url, token) as client:
        options: TokenOptions = {"project_id": project, "name": name, "ttl_s": ttl, "session_id": session}
        # An earlier release's server would refuse the field.
        if not personal:
            options["personal"] = False
        created = client.admin.create_token(role, **options)
    print_message(f"Its id, for revoking it, is {created.id}")
    print(created.token)


@tokens.command("list")
def list_tokens(project: ProjectOption = None, url: Url = None, token: Token = None) -> None:
    """List the tokens that are valid, oldest first."""
    with connect(url, token) as client:
        rows = (
            (
                t.id,
                t.name or ("(sign-in)" if t.is_sign_in else "-"),
                t.role,
                t.project_id,
                t.session_id or "-",
                t.expires_at.isoformat()[:19] if t.expires_at else "-",
                t.user.name if t.user else "-",
            )
            for t in client.admin.tokens(project)
        )
        print_table(("Id", "Name", "Role", "Project", "Session", "Expires (UTC)", "User"), rows)


@tokens.command("revoke")
def revoke_tokens(ids: list[str], url: Url = None, token: Token = None) -> None:
    """Revoke tokens by their ids, and close their sockets."""
    with connect(url, token) as client:
        for token_id in ids:
            client.admin.revoke_token(token_id)
