"""`cellblock mcp`, which serves MCP on stdio."""

import asyncio
import sys
from typing import Annotated

import typer

from interpreter.cli.shared import Token, Url


def mcp(
    session: Annotated[
        str | None, typer.Option("--session", "-s", help="Use only this session, created if it is missing.")
    ] = None,
    image: Annotated[str | None, typer.Option(help="The image for new sessions.")] = None,
    wait_s: Annotated[
        float | None,
        typer.Option(
            min=0.1,
            help="Answer with the output so far after this many seconds. "
            "The default is 45, but a Python script waits for the end.",
        ),
    ] = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Serve a server's tools over MCP on stdio."""
    from interpreter.client.client import RETRY_S
    from interpreter.client.connection import Connection
    from interpreter.client.locate import locate
    from interpreter.client.mcp_bridge import McpBridge

    connection = Connection(*locate(url, token), RETRY_S, None)
    bridge = McpBridge(connection, sys.stdout.buffer, session, image, wait_s)
    # Not sys.stdin: Python takes its lock at exit, which a reading thread may still hold.
    asyncio.run(bridge.serve(open(0, "rb", closefd=False)))  # noqa: SIM115
