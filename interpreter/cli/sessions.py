import asyncio
import json
from typing import Annotated, Any
from urllib.parse import quote

import typer

from interpreter.cli.shared import Token, Url, connect, print_table

app = typer.Typer(help="List, create and delete a server's sessions.")


def _call(url: str | None, token: str | None, method: str, path: str, body: Any = None, **query: str) -> Any:
    async def call() -> Any:
        async with connect(url, token) as server:
            return await server.call(method, path, body, **query)

    return asyncio.run(call())


@app.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, url: Url = None, token: Token = None) -> None:
    if context.invoked_subcommand is None:
        list_sessions(url=url, token=token)
    # Given before the subcommand, they hold for it too.
    given = {name: value for name, value in {"url": url, "token": token}.items() if value}
    context.default_map = dict.fromkeys(("list", "create", "delete"), given)


@app.command("list")
def list_sessions(
    closed: Annotated[bool, typer.Option("--closed", help="Those that have ended, and why.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="As the API gives them.")] = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """List sessions, oldest first."""
    sessions, cursor = [], "0"
    while cursor:
        page = _call(url, token, "GET", "/v1/sessions", after=cursor, state="closed" if closed else "open")
        sessions += page["items"]
        cursor = page["next"]
    if as_json:
        print(json.dumps(sessions, indent=2))
        return
    rows = (
        (
            s["id"],
            s["name"] or "-",
            s["close_reason"] or ("busy" if s["busy"] else s["state"]),
            s["image"],
            s["last_activity"][:19],
        )
        for s in sessions
    )
    print_table(("Id", "Name", "State", "Image", "Last activity (UTC)"), rows)


@app.command()
def create(
    name: Annotated[str | None, typer.Argument()] = None,
    image: str | None = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Create a session and print its id."""
    print(_call(url, token, "POST", "/v1/sessions", {"name": name, "image": image})["id"])


@app.command()
def delete(
    sessions: Annotated[list[str], typer.Argument(help="Ids or names.")], url: Url = None, token: Token = None
) -> None:
    """Destroy sessions, with their files and history."""
    for session in sessions:
        _call(url, token, "DELETE", f"/v1/sessions/{quote(session, safe='')}")
