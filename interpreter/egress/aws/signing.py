"""Signature Version 4, by botocore."""

from collections.abc import Collection
from string import punctuation
from urllib.parse import quote, unquote_to_bytes

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.compat import HTTPHeaders
from botocore.credentials import ReadOnlyCredentials

from interpreter.egress import http1
from interpreter.egress.aws.credentials import Credentials
from interpreter.egress.http1 import Headers
from interpreter.egress.request_record import EgressError

_REPLACED = (b"authorization", b"date", b"x-amz-date", b"x-amz-security-token", b"x-amz-content-sha256")
_ADDED = ("X-Amz-Date", "X-Amz-Security-Token", "Authorization")
_ALWAYS_SIGNED = ("host", "content-type", "content-md5", "range", "x-amz-")


def _encode(text: str, safe: str = "") -> str:
    return quote(unquote_to_bytes(text.encode("latin-1")), safe=safe)


def canonical_target(target: str, service: str) -> str:
    """Return a path and query in the one spelling that is both signed and sent."""
    path, _, query = target.partition("?")
    # S3 signs the key that the path decodes to, and other services the path as it is spelt.
    path = _encode(path, "/") if service == "s3" else quote(path.encode("latin-1"), safe=punctuation)
    pairs = (pair.replace("+", " ").partition("=") for pair in query.split("&") if pair)
    query = "&".join(_encode(name) + equals + _encode(value) for name, equals, value in pairs)
    return f"{path}?{query}" if query else path


class _Auth(SigV4Auth):  # type: ignore[misc]
    """botocore's signer, for a request whose body it is not given."""

    def payload(self, request: AWSRequest) -> str:
        return str(request.context["payload_hash"])

    def _normalize_url_path(self, path: str) -> str:
        return path if self._service_name == "s3" else str(super()._normalize_url_path(path))


class Signer:
    """The signer of one request, and then of its body's chunks."""

    def __init__(self, credentials: Credentials, region: str, service: str) -> None:
        self._auth = _Auth(ReadOnlyCredentials(*credentials.values), service, region)
        self._service, self._request = service, AWSRequest()
        self.signature = ""
        """The latest signature, to which the next chunk's is chained."""

    def sign_head(
        self, method: str, target: str, headers: Headers, payload_hash: str, also_signed: Collection[str] = ()
    ) -> Headers:
        """Return the headers, which include Host, with a new signature. `target` must be canonical."""
        has_hash = self._service == "s3" or http1.header_values(headers, b"x-amz-content-sha256")
        headers = http1.without_headers(headers, *_REPLACED)
        if has_hash:
            headers.append((b"X-Amz-Content-SHA256", payload_hash.encode()))
        request = self._request = AWSRequest(method, f"https://host{target}")
        request.headers, request.context["payload_hash"] = HTTPHeaders(), payload_hash
        for raw_name, value in headers:
            name = raw_name.decode().lower()
            # Proxies and load balancers rewrite Accept-Encoding.
            if name.startswith(_ALWAYS_SIGNED) or (name in also_signed and name != "accept-encoding"):
                try:
                    request.headers[name] = value.decode()
                except UnicodeDecodeError:
                    raise EgressError(
                        f"its header {name[:64]} is not UTF-8, so cannot be signed", 400
                    ) from None
        self._auth.add_auth(request)
        self.signature = request.headers["Authorization"].rpartition("=")[2]
        added = [
            (name.encode(), request.headers[name].encode()) for name in _ADDED if name in request.headers
        ]
        return [*headers, *added]

    def sign_next(self, kind: str, *digests: str) -> str:
        """Return the signature of the next part of an aws-chunked body. `kind` is PAYLOAD or TRAILER."""
        request = self._request
        scope = request.context["timestamp"], self._auth.credential_scope(request)
        text = "\n".join([f"AWS4-HMAC-SHA256-{kind}", *scope, self.signature, *digests])
        self.signature = str(self._auth.signature(text, request))
        return self.signature
