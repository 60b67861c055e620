"""Reading of the signature that code made: whose key it names, and for which service. It is never verified.

The placeholder and the connection already say which session asks.
"""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import unquote

from interpreter.egress import http1
from interpreter.egress.http1 import Headers
from interpreter.egress.request_record import EgressError

_IN_HEADER = re.compile(r"(AWS4-[\w-]+) +.*?Credential=([^,\s]*).*|(AWS) +([^:\s]*):.*")
_SIGNED_HEADERS = re.compile(r"SignedHeaders=([^,\s]*)")
_SCOPE = re.compile(r"[0-9]{8}/([\w-]{0,64})/([a-z0-9.-]{1,64})/aws4_request", re.ASCII)
_VERSION_4 = "AWS4-HMAC-SHA256"
_PRESIGNING = frozenset(
    (
        *("X-Amz-Algorithm", "X-Amz-Credential", "X-Amz-Date", "X-Amz-Expires", "X-Amz-SignedHeaders"),
        *("X-Amz-Signature", "X-Amz-Security-Token", "AWSAccessKeyId", "Signature", "Expires"),
    )
)
_PRESIGNED_VERSION_2 = "presigned, version 2"


@dataclass(frozen=True)
class ClientSignature:
    """What a request's own signature says, in its Authorization header or in a presigned URL."""

    algorithm: str
    key_id: str
    scope: str
    signed_headers: frozenset[str]
    target: str
    """The request's path and query, without any signature."""
    is_presigned: bool = False
    expires_at: float | None = None

    def region_and_service(self) -> tuple[str | None, str]:
        """Return the scope to sign for, or raise `EgressError` if the proxy cannot sign in this one's place.

        The region is None where the client named none.
        """
        if self.expires_at is not None and self.expires_at < datetime.now(UTC).timestamp():
            raise EgressError("its presigned URL has expired")
        if self.algorithm == _PRESIGNED_VERSION_2:
            return None, "s3"
        if self.algorithm != _VERSION_4:
            kind = "SigV4a" if "ECDSA" in self.algorithm else "another algorithm"
            raise EgressError(
                f"it is signed with {kind}, and the proxy signs only with Signature Version 4. "
                "Use a regional endpoint, and signature_version s3v4 or v4",
                400,
            )
        if not (scope := _SCOPE.fullmatch(self.scope)):
            raise EgressError("its signature's scope is not date/region/service/aws4_request", 400)
        return scope[1] or None, scope[2]


def _expiry(fields: dict[str, str]) -> float | None:
    try:
        if "X-Amz-Date" not in fields:
            return float(int(fields["Expires"]))
        start = datetime.strptime(fields["X-Amz-Date"], "%Y%m%dT%H%M%SZ").replace(tzinfo=UTC)
        return start.timestamp() + int(fields["X-Amz-Expires"])
    except (KeyError, ValueError, OverflowError):
        return None


def find_signature(target: str, headers: Headers) -> ClientSignature | None:
    """Return a request's signature, or None if it has none of AWS's kinds."""
    for value in http1.header_values(headers, b"authorization")[:1]:
        if found := _IN_HEADER.fullmatch(text := value.decode("latin-1")):
            key_id, _, scope = (found[2] or found[4] or "").partition("/")
            names = listed[1].lower().split(";") if (listed := _SIGNED_HEADERS.search(text)) else []
            return ClientSignature(found[1] or found[3], key_id, scope, frozenset(names), target)
    path, _, query = target.partition("?")
    pairs = [(unquote(pair.partition("=")[0]), pair) for pair in query.split("&")]
    fields = {name: unquote(pair.partition("=")[2]) for name, pair in pairs if name in _PRESIGNING}
    if not (credential := fields.get("X-Amz-Credential") or fields.get("AWSAccessKeyId")):
        return None
    key_id, _, scope = credential.partition("/")
    rest = "&".join(pair for name, pair in pairs if name not in _PRESIGNING)
    return ClientSignature(
        fields.get("X-Amz-Algorithm", _PRESIGNED_VERSION_2),
        key_id,
        scope,
        frozenset(fields.get("X-Amz-SignedHeaders", "").lower().split(";")),
        f"{path}?{rest}" if rest else path,
        is_presigned=True,
        expires_at=_expiry(fields),
    )
