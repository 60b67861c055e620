"""`cellblock login`, `logout` and `whoami`."""

import asyncio
import threading
import webbrowser
from typing import TYPE_CHECKING, Annotated

import typer

from interpreter.cli.shared import Token, Url, connect, print_message, print_table
from interpreter.errors import RequestError, SetupError, Unauthorized

if TYPE_CHECKING:
    from interpreter.models.users import SignedIn

ServerArgument = Annotated[
    str | None, typer.Argument(envvar="CELLBLOCK_URL", show_default="the last one, or the local server")
]


async def _open_browser(url: str) -> None:
    print_message(f"Sign in with your browser. If it does not open, go to:\n\n{url}\n")
    # A browser in a terminal returns only when it is closed.
    threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()


def _ask_for_code(url: str) -> str:
    print_message(f"Open this in a browser, sign in, and copy the code that it shows:\n\n{url}\n")
    return str(typer.prompt("Code", err=True))


async def _sign_in(url: str, org: str | None, has_browser: bool) -> "SignedIn":
    from interpreter.client import sign_in
    from interpreter.client.connection import Connection

    connection = Connection(url, "", 0, None)
    try:
        if has_browser:
            return await sign_in.with_local_browser(connection, org, _open_browser)
        return await sign_in.with_pasted_code(connection, org, _ask_for_code)
    finally:
        await connection.close()


def login(
    url: ServerArgument = None,
    org: Annotated[str | None, typer.Option(help="Your organisation, if it has its own sign-in.")] = None,
    project: Annotated[
        str | None, typer.Option("--project", "-p", help="The project to work in.", show_default="your first")
    ] = None,
    browser: Annotated[bool, typer.Option(help="Use this machine's browser, or paste a code.")] = True,
) -> None:
    """Sign in to a server. The command and the SDK then use it, unless they are told another."""
    from interpreter.client.locate import server_url
    from interpreter.client.logins import Logins

    logins = Logins.load()
    url = server_url(url or logins.latest_url)
    signed_in = asyncio.run(_sign_in(url, org, browser))
    logins.store(url, signed_in.token)
    with connect(url, signed_in.token) as client:
        identity = client.identity(project=project)
    logins.store(url, f"{signed_in.token}~{identity.project_id}")
    print_message(
        f"You are signed in as {signed_in.user.name}, in {identity.project_name} as {identity.role}."
    )


def logout(url: ServerArgument = None) -> None:
    """Revoke the token that `login` got, and forget it."""
    from interpreter.client.locate import server_url
    from interpreter.client.logins import Logins

    logins = Logins.load()
    if (url := server_url(url or logins.latest_url)) not in logins.tokens:
        raise SetupError(f"You are not signed in to {url}.")
    token = logins.tokens[url]
    logins.store(url, None)
    try:
        with connect(url, token) as client:
            client.sign_out()
    except RequestError as error:
        if not isinstance(error, Unauthorized):
            raise SetupError(f"The token is forgotten, but could not be revoked. {error}") from None


def whoami(url: Url = None, token: Token = None) -> None:
    """Say whose the token is, and which projects a signed-in user has."""
    with connect(url, token) as client:
        identity = client.identity()
    who = identity.user.name if identity.user else identity.name or "A token with no name"
    print_message(f"{who}, in {identity.project_name or identity.project_id} as {identity.role}.")
    if identity.projects:
        rows = (
            (each.project_id, each.org, each.project_name, ", ".join(each.roles))
            for each in identity.projects
        )
        print_table(("Id", "Organisation", "Project", "Roles"), rows)
