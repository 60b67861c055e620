"""Takes the issuers' JWTs as tokens. Each is verified once, and then remembered until it expires."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from joserfc.jwk import KeySet

from interpreter.errors import Forbidden
from interpreter.policy.access_control import AccessControl
from interpreter.policy.roles import Principal
from interpreter.policy.roster import Statement
from interpreter.policy.stored_token import digest
from interpreter.policy.tokens import JWT_ID_PREFIX
from interpreter.sign_in import claims as jwt_claims
from interpreter.sign_in.issuer import Issuer

_REMEMBERED = 10_000


class _Verified(NamedTuple):
    issuer: Issuer
    keys: KeySet
    """The keys that it was checked with. Once they have been fetched again, so is it."""
    user_id: str
    groups: frozenset[str]
    expires_at: float


async def verify(issuer: Issuer, token: str, audience: str) -> dict[str, Any]:
    """Return a JWT's claims. The keys are fetched again if it names a new one, as after a rotation."""
    key_id, published = jwt_claims.read_unverified(token).key_id, issuer.cached()
    if published is None or not jwt_claims.has_key(published.keys, key_id):
        published = await issuer.fetch()
    return jwt_claims.verify(token, published.keys, published.metadata.issuer, audience)


class Jwts:
    """Turns JWTs into principals."""

    def __init__(self, issuers: Mapping[str, Issuer], access_control: AccessControl) -> None:
        self._issuers, self._users, self._roster = issuers, access_control.users, access_control.roster
        self._verified: dict[str, _Verified] = {}

    async def authenticate(self, token: str, project: str | None) -> Principal:
        """Return a JWT's user in the project that they choose, or raise."""
        verified = self._verified.get(key := digest(token))
        published = verified and verified.issuer.cached()
        if not (
            verified and published and published.keys is verified.keys and time.time() < verified.expires_at
        ):
            self._verified.pop(key, None)
            verified = self._verified[key] = await self._verify(token)
            if len(self._verified) > _REMEMBERED:
                del self._verified[next(iter(self._verified))]
        user = self._users.active(verified.user_id)
        # A JWT gives no more than it says, nor more than a later one has said.
        if not user.groups <= verified.groups:
            user = user.model_copy(update={"groups": user.groups & verified.groups})
        expires_at = datetime.fromtimestamp(verified.expires_at, UTC)
        return self._users.principal(user, JWT_ID_PREFIX + user.id, project, expires_at)

    async def _verify(self, token: str) -> _Verified:
        named = jwt_claims.read_unverified(token).issuer
        if (issuer := self._issuers.get(named.rstrip("/"))) is None:
            raise jwt_claims.refused(f"its issuer {named[:200]!r} is not one that this server trusts")
        settings = issuer.settings
        claims = await verify(issuer, token, settings.audience or settings.client_id)
        keys = (await issuer.published()).keys
        # A token of a narrower scope may leave the claim out, so that says nothing of the user.
        if (groups := jwt_claims.groups_in(claims, settings.groups_claim)) is None:
            message = f"The JWT has no claim {settings.groups_claim!r}, which names its user's groups."
            raise Forbidden("no_grant", message)
        statement = Statement(
            settings, claims["sub"], jwt_claims.name_in(claims), groups, jwt_claims.issued_at(claims)
        )
        user = await self._roster.accept(statement)
        return _Verified(issuer, keys, user.id, self._users.granted_groups(settings, groups), claims["exp"])
