"""Signs a user in to a server through their browser."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable

from aiohttp import web

from interpreter.client.connection import Connection
from interpreter.client.responses import parse
from interpreter.common.limits import SIGN_IN_TIMEOUT_S
from interpreter.errors import Unauthorized
from interpreter.models.users import PendingSignIn, SignedIn


async def _begin(connection: Connection, **request: object) -> PendingSignIn:
    return parse(PendingSignIn, await connection.send("POST", "/v1/sign-in", request))


async def _finish(connection: Connection, pending: PendingSignIn, code: str) -> SignedIn:
    request = {"state": pending.state, "code": code, "code_verifier": pending.code_verifier}
    return parse(SignedIn, await connection.send("POST", "/v1/sign-in/token", request))


async def with_pasted_code(connection: Connection, org: str | None, ask: Callable[[str], str]) -> SignedIn:
    """Sign in with a browser on any machine. `ask` shows the URL, and returns the code from its last page."""
    pending = await _begin(connection, org=org, return_to="page")
    return await _finish(connection, pending, ask(pending.url).strip())


async def with_local_browser(
    connection: Connection, org: str | None, show: Callable[[str], Awaitable[None]]
) -> SignedIn:
    """Sign in with a browser on this machine, which brings the code to a port on loopback."""
    outcome: asyncio.Future[SignedIn] = asyncio.get_running_loop().create_future()
    state = ""

    async def receive(request: web.BaseRequest) -> web.Response:
        nonlocal state
        if not (state and hmac.compare_digest(request.query.get("state", "").encode(), state.encode())):
            return web.Response(status=400, text="This is not the sign-in that `cellblock login` began.")
        state = ""
        try:
            if "code" not in request.query:
                raise Unauthorized("sign_in_failed", f"The sign-in failed: {request.query.get('error')}.")
            outcome.set_result(await _finish(connection, pending, request.query["code"]))
        except Exception as error:
            outcome.set_exception(error)
            return web.Response(status=400, text=str(error))
        return web.Response(text="You are signed in to Cellblock, and can close this page.")

    runner = web.ServerRunner(web.Server(receive, access_log=None), shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        pending = await _begin(connection, org=org, return_to="loopback", port=runner.addresses[0][1])
        state = pending.state
        await show(pending.url)
        if not (await asyncio.wait([outcome], timeout=SIGN_IN_TIMEOUT_S))[0]:
            raise Unauthorized("sign_in_failed", "No browser came back in time. Try again with --no-browser.")
        return outcome.result()
    finally:
        await runner.cleanup()
