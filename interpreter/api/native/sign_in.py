"""Routes for signing in and out, and the metadata by which MCP hosts find the issuer."""

from typing import TYPE_CHECKING
from urllib.parse import urlencode

from pydantic import Field

from interpreter.api.base_handlers import RESOURCE_METADATA_PATH, Services
from interpreter.api.routing import (
    BytesReply,
    JsonReply,
    LenientModel,
    RedirectReply,
    Routes,
    json_reply,
)
from interpreter.errors import Invalid, NotFound
from interpreter.models import Label
from interpreter.models.users import PendingSignIn, SignedIn, SignInCode, SignInOptions, SignInRequest
from interpreter.policy.roles import Principal
from interpreter.policy.tokens import JWT_ID_PREFIX

if TYPE_CHECKING:
    from interpreter.sign_in.service import SignIn

routes = Routes()
browser_routes = Routes()
"""The routes that follow OAuth's standards, and so are no part of the OpenAPI document."""

_SHOWN_CODE = """Paste this code into the terminal where you ran `cellblock login`:

{code}

If you did not run that yourself just now, close this page. Whoever gets the code is signed in as you.
"""


class CallbackQuery(LenientModel):
    """What an issuer sends a browser back with."""

    state: str = Field("", max_length=2048)
    code: str = Field("", max_length=8192)
    iss: str | None = None
    error: str = "no_code"
    error_description: str = ""


class ResourceQuery(LenientModel):
    """The query of the server's OAuth metadata."""

    org: Label | None = None


def _sign_in(services: Services) -> "SignIn":
    if services.sign_in is None:
        raise NotFound("issuer_not_found", "This server has no sign-in. Its operator can set oidc.")
    return services.sign_in


@routes.add("GET", "/v1/sign-in", "public", {200: SignInOptions})
async def get_sign_in_options(services: Services) -> JsonReply:
    """Say whether one can sign in to this server."""
    none = SignInOptions(has_default=False, has_organisations=False)
    return JsonReply(services.sign_in.options() if services.sign_in else none)


@routes.add("POST", "/v1/sign-in", "public", {200: PendingSignIn})
async def begin_sign_in(services: Services, body: SignInRequest, base_url: str) -> JsonReply:
    """Begin to sign in. Open the `url` in a browser, which comes back with a code."""
    return JsonReply(await _sign_in(services).begin(body, base_url))


@routes.add("POST", "/v1/sign-in/token", "public", {200: SignedIn})
async def finish_sign_in(services: Services, body: SignInCode, base_url: str, client: str) -> JsonReply:
    """Exchange a sign-in's code for a token."""
    services.count_sign_in(client)
    return JsonReply(await _sign_in(services).finish(body, base_url))


@routes.add("DELETE", "/v1/sign-in", "read", {204: None})
async def sign_out(services: Services, principal: Principal) -> None:
    """Revoke the sign-in's token that this is sent with. The user stays signed in at the issuer."""
    if not principal.is_signed_in or principal.token_id.startswith(JWT_ID_PREFIX):
        raise Invalid("invalid_request", "This token is not from a sign-in to this server.")
    await services.access_control.tokens.revoke(principal, principal.token_id)


def _pass_on(
    services: Services, org: str | None, query: CallbackQuery, base_url: str
) -> RedirectReply | BytesReply:
    """Take an issuer's answer to the client that began the sign-in, which alone can use it."""
    state = _sign_in(services).check_callback(org, query.state, query.iss)
    why = (query.error_description or query.error)[:300]
    answer = urlencode({"state": query.state} | ({"code": query.code} if query.code else {"error": why}))
    if state.return_to == "console":
        return RedirectReply(f"{base_url}/#{answer}")
    if state.return_to == "loopback":
        return RedirectReply(f"http://127.0.0.1:{state.port}/?{answer}")
    text = _SHOWN_CODE.format(code=query.code) if query.code else f"The sign-in failed: {why}\n"
    return BytesReply("text/plain; charset=utf-8", text.encode())


@browser_routes.add("GET", "/v1/sign-in/callback", "public", {})
async def callback(services: Services, query: CallbackQuery, base_url: str) -> RedirectReply | BytesReply:
    """Receive the answer of the server's issuer."""
    return _pass_on(services, None, query, base_url)


@browser_routes.add("GET", "/v1/sign-in/callback/{org}", "public", {})
async def org_callback(
    services: Services, org: str, query: CallbackQuery, base_url: str
) -> RedirectReply | BytesReply:
    """Receive the answer of an organisation's issuer."""
    return _pass_on(services, org, query, base_url)


@browser_routes.add("GET", RESOURCE_METADATA_PATH + "/{path}", "public", {})
@browser_routes.add("GET", RESOURCE_METADATA_PATH, "public", {})
async def get_resource_metadata(services: Services, query: ResourceQuery, base_url: str) -> JsonReply:
    """Name the issuer whose tokens this server takes, as RFC 9728 has it."""
    issuer = _sign_in(services).issuer_of(query.org)
    return json_reply(
        {
            "resource": base_url,
            "resource_name": "Cellblock",
            "authorization_servers": [(await issuer.published()).metadata.issuer],
            "scopes_supported": await issuer.scopes(),
            "bearer_methods_supported": ["header"],
        }
    )
