import asyncio
import sys
from typing import Annotated

import typer

from interpreter.cli.shared import Token, Url


def mcp(
    session: Annotated[
        str | None, typer.Option("--session", "-s", help="Keep to this session, made if need be.")
    ] = None,
    image: Annotated[str | None, typer.Option(help="For new sessions.")] = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Serve a server's tools over MCP on stdio."""
    from interpreter.client.client import RETRY_S
    from interpreter.client.connection import Connection
    from interpreter.client.locate import locate
    from interpreter.client.mcp_bridge import Bridge

    bridge = Bridge(Connection(*locate(url, token), RETRY_S, None), sys.stdout.buffer, session, image)
    # Not sys.stdin, whose lock Python wants at exit, when a thread may be waiting in it.
    asyncio.run(bridge.serve(open(0, "rb", closefd=False)))  # noqa: SIM115
