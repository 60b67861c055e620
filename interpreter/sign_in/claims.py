"""Checks a JWT's signature and claims, and reads what it says of its user. No I/O."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, NamedTuple

from joserfc import jws, jwt
from joserfc.errors import ExpiredTokenError, InvalidClaimError, JoseError
from joserfc.jwk import KeySet
from pydantic import BaseModel, Field, ValidationError

from interpreter.common import limits
from interpreter.errors import Unauthorized

# With a shared secret or none at all, a client could sign for the issuer.
ALGORITHMS = (
    "RS256",
    "RS384",
    "RS512",
    "PS256",
    "PS384",
    "PS512",
    "ES256",
    "ES384",
    "ES512",
    "EdDSA",
    "Ed25519",
)
_CLOCK_SKEW_S = 60
_NAME_CLAIMS = ("email", "preferred_username", "upn", "name")
_MAX_NAME_CHARS = 256
_Time = Annotated[float, Field(ge=0, le=10**11)]


class _Registry(jws.JWSRegistry):
    # Room for a chain of certificates.
    max_header_length = limits.MAX_JWT_CHARS


# Providers add headers of their own.
_REGISTRY = _Registry(algorithms=ALGORITHMS, strict_check_header=False)


def refused(why: str) -> Unauthorized:
    return Unauthorized("token_invalid", f"The JWT was refused: {why}.")


class Unverified(NamedTuple):
    """What a JWT says of where it is from, which only picks the keys to check it with."""

    issuer: str
    key_id: str | None


class _Header(BaseModel, strict=True):
    alg: str
    kid: str | None = None


class _Required(BaseModel, strict=True):
    iss: str
    sub: str = Field(min_length=1, max_length=255)
    aud: str | list[str]
    exp: _Time
    iat: _Time


def read_unverified(token: str) -> Unverified:
    """Check a JWT's form and algorithm, and return the issuer and the key that it names."""
    if len(token) > limits.MAX_JWT_CHARS:
        raise refused(f"it has over {limits.MAX_JWT_CHARS:,} characters")
    try:
        parts = jws.extract_compact(token.encode(), registry=_REGISTRY)
        header, claims = _Header.model_validate(parts.headers()), _Required.model_validate_json(parts.payload)
    except ValidationError as error:
        name = "".join(map(str, error.errors()[0]["loc"][:1]))
        raise refused(f"its {name} is missing or malformed" if name else "it is malformed") from None
    except (JoseError, ValueError, TypeError, RecursionError):
        raise refused("it is malformed") from None
    if header.alg not in ALGORITHMS:
        raise refused(f"its algorithm {header.alg[:20]!r} is not one of {', '.join(ALGORITHMS)}")
    return Unverified(claims.iss, header.kid)


def has_key(keys: KeySet, key_id: str | None) -> bool:
    return any(key_id in (None, key.kid) for key in keys)


def verify(token: str, keys: KeySet, issuer: str, audience: str) -> dict[str, Any]:
    """Return the claims of a JWT that `read_unverified` has passed, or raise `Unauthorized`."""
    try:
        claims = jwt.decode(token, keys, registry=_REGISTRY).claims
    except (JoseError, ValueError, TypeError):
        raise refused("its signature is not that of one of the issuer's present keys") from None
    try:
        jwt.JWTClaimsRegistry(leeway=_CLOCK_SKEW_S, iss={"value": issuer}, aud={"value": audience}).validate(
            claims
        )
    except ExpiredTokenError:
        raise refused("it has expired") from None
    except InvalidClaimError as error:
        wrong = {"aud": f"its audience is not {audience!r}", "iss": f"its issuer is not {issuer!r}"}
        raise refused(wrong.get(error.claim, "it is not valid yet. Check this server's clock")) from None
    except JoseError:
        raise refused("it is malformed") from None
    if claims["exp"] <= time.time():
        raise refused("it has expired")
    if "events" in claims:
        raise refused("it is a notice of an event, such as a logout, and not a token")
    return claims


def issued_at(claims: Mapping[str, Any]) -> datetime:
    return datetime.fromtimestamp(claims["iat"], UTC)


def groups_in(claims: Mapping[str, Any], claim: str) -> frozenset[str] | None:
    """Return the groups in a claim, whose name may be a path with dots. None if there is no such claim."""
    value: object = claims
    for step in [claim] if claim in claims else claim.split("."):
        value = value.get(step) if isinstance(value, Mapping) else None
    if value is None:
        return None
    return frozenset(
        group for group in (value if isinstance(value, list) else [value]) if isinstance(group, str)
    )


def name_in(claims: Mapping[str, Any]) -> str | None:
    """Return the name to show for a user. An address that the issuer has not verified could be anyone's."""
    is_unverified = claims.get("email_verified") in (False, "false")
    names = (claims.get(claim) for claim in _NAME_CLAIMS[is_unverified:])
    usable = (name.strip() for name in names if isinstance(name, str) and name.isprintable())
    return next(filter(None, usable), "")[:_MAX_NAME_CHARS] or None
