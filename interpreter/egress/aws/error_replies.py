"""The proxy's refusals in the forms that AWS's libraries parse, so that their exceptions give the reason."""

import json
from xml.sax.saxutils import escape

import h11

from interpreter.egress import http1
from interpreter.egress.aws.client_signature import find_signature
from interpreter.egress.placeholders import is_placeholder


def error_reply(request: h11.Request, status: int, message: str) -> tuple[str, str] | None:
    """Return the content type and body of a refusal, or None unless a placeholder signed the request."""
    headers = request.headers.raw_items()
    signature = find_signature(request.target.decode("latin-1"), headers)
    if not (signature and is_placeholder(signature.key_id)):
        return None
    code = "EgressFailed" if status >= 500 else "EgressRefused"
    error = f"<Error><Code>{code}</Code><Message>{escape(message)}</Message></Error>"
    if not signature.scope or "/s3/" in signature.scope:
        return "application/xml", error
    if b"form-urlencoded" in b"".join(http1.header_tokens(headers, b"content-type")):
        return "text/xml", f"<ErrorResponse>{error}</ErrorResponse>"
    return "application/json", json.dumps({"__type": code, "code": code, "message": message})
