"""The authorization code flow with PKCE, for the console and `cellblock login`, and its later renewals.

The client keeps the verifier, and the server the client secret, so a code is of no use to anyone else. All
else that a later step needs travels in the signed `state`.
"""

import base64
import hmac
import secrets
import time
from typing import Any, Literal, Self

from authlib.oauth2.rfc7636 import create_s256_code_challenge
from authlib.oidc.core import CodeIDToken
from joserfc.errors import JoseError
from pydantic import BaseModel

from interpreter.common import limits
from interpreter.common.clock import now
from interpreter.errors import Unauthorized
from interpreter.models.users import PendingSignIn, SignInCode, SignInRequest
from interpreter.policy.roster import Statement
from interpreter.policy.signatures import Signer
from interpreter.sign_in import claims as jwt_claims
from interpreter.sign_in.issuer import Issuer, Refused
from interpreter.sign_in.jwts import verify

_PURPOSE = "sign-in"
_CLOCK_SKEW_S = 60


def failed(why: str) -> Unauthorized:
    return Unauthorized("sign_in_failed", f"The sign-in failed: {why}. Start it again.")


class State(BaseModel):
    """What a sign-in's later steps know of its first."""

    format: Literal[1] = 1
    org: str | None
    return_to: Literal["console", "loopback", "page"]
    port: int | None
    challenge: str
    expires_at: int

    def encode(self, signer: Signer) -> str:
        text = base64.urlsafe_b64encode(self.model_dump_json().encode()).decode().rstrip("=")
        return f"{text}.{signer.sign(_PURPOSE, text)}"

    @classmethod
    def decode(cls, state: str, signer: Signer) -> Self:
        text, _, signature = state.partition(".")
        if not signer.has_signed(signature, _PURPOSE, text):
            raise failed("its state is not this server's")
        if (
            decoded := cls.model_validate_json(base64.urlsafe_b64decode(f"{text}=="))
        ).expires_at <= time.time():
            raise failed(f"it took over {limits.SIGN_IN_TIMEOUT_S // 60} minutes")
        return decoded

    def nonce(self, signer: Signer) -> str:
        return signer.sign("nonce", self.challenge)


async def begin(issuer: Issuer, signer: Signer, request: SignInRequest, redirect_uri: str) -> PendingSignIn:
    verifier = secrets.token_urlsafe(48)
    state = State(
        org=issuer.settings.org,
        return_to=request.return_to,
        port=request.port,
        challenge=create_s256_code_challenge(verifier),
        expires_at=int(time.time()) + limits.SIGN_IN_TIMEOUT_S,
    )
    encoded = state.encode(signer)
    url = await issuer.authorization_url(redirect_uri, encoded, state.challenge, state.nonce(signer))
    return PendingSignIn(url=url, state=encoded, code_verifier=verifier)


async def finish(
    issuer: Issuer, signer: Signer, state: State, code: SignInCode, redirect_uri: str
) -> Statement:
    """Exchange a code, and return what the issuer says of its user."""
    # Not every provider checks this.
    if not hmac.compare_digest(create_s256_code_challenge(code.code_verifier), state.challenge):
        raise failed("it was begun by another client")
    grant = {"code": code.code.strip(), "code_verifier": code.code_verifier, "redirect_uri": redirect_uri}
    try:
        tokens = await issuer.request_tokens(grant_type="authorization_code", **grant)
    except Refused as refusal:
        raise failed(f"the provider refused the code ({refusal})") from None
    if not isinstance(tokens.get("id_token"), str):
        raise failed("the provider sent no ID token")
    claims = await verify(issuer, tokens["id_token"], issuer.settings.client_id)
    expected = {"nonce": state.nonce(signer), "client_id": issuer.settings.client_id}
    try:
        CodeIDToken(claims, {}, params=expected).validate(leeway=_CLOCK_SKEW_S)
    except (JoseError, ValueError) as error:
        raise failed(f"its ID token is for another sign-in ({error})") from None
    return await _statement(issuer, claims["sub"], claims, tokens)


async def renew(issuer: Issuer, subject: str, refresh_token: str) -> Statement:
    """Ask an issuer about a user again. Raise `Refused` if it no longer vouches for them."""
    tokens = await issuer.request_tokens(grant_type="refresh_token", refresh_token=refresh_token)
    id_token = tokens.get("id_token")
    claims = await verify(issuer, id_token, issuer.settings.client_id) if isinstance(id_token, str) else {}
    return await _statement(issuer, subject, claims, tokens)


async def _statement(
    issuer: Issuer, subject: str, claims: dict[str, Any], tokens: dict[str, Any]
) -> Statement:
    """Read an ID token's claims, and ask for the user's others if those lack the groups or a name."""
    claim, said_at = issuer.settings.groups_claim, jwt_claims.issued_at(claims) if claims else now()
    more = None
    if jwt_claims.groups_in(claims, claim) is None or jwt_claims.name_in(claims) is None:
        more = await issuer.user_info(tokens)
    if any(said.get("sub") != subject for said in (claims, more) if said):
        raise failed("the provider named another user")
    claims = (more or {}) | claims
    refresh_token = tokens.get("refresh_token")
    return Statement(
        issuer.settings,
        subject,
        jwt_claims.name_in(claims),
        # Providers leave the claim out for a user who is in no group.
        jwt_claims.groups_in(claims, claim) or frozenset(),
        said_at,
        refresh_token if isinstance(refresh_token, str) else None,
    )
