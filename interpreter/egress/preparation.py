"""The changes to an allowed request before it leaves: its secrets, its signature, and its reply's filter."""

from collections.abc import Sequence
from contextlib import AsyncExitStack

from interpreter.egress import http1
from interpreter.egress.aws.resigning import AwsRequest
from interpreter.egress.exchange import OutboundRequest
from interpreter.egress.reply_filter import RANGE_HEADERS
from interpreter.egress.request_record import EgressAuditor, EgressContext, EgressError
from interpreter.egress.scrubbing import HIDDEN, encoded_forms
from interpreter.egress.service import EgressService
from interpreter.policy.addresses import Address

_WITHHELD_NOTE = "went out with a placeholder in it: a secret is sent only to its own hosts, over HTTPS."


async def prepare(
    service: EgressService,
    context: EgressContext,
    request: OutboundRequest,
    addresses: Sequence[Address],
    auditor: EgressAuditor,
    stack: AsyncExitStack,
) -> list[str]:
    """Make a request ready to send, and return the names of the secrets that it uses.

    `stack` must stay open until the request has been sent.
    """
    to, reply_filter = request.to, request.reply_filter
    has_aws_secret = any(secret.may_be_known_to(to) for secret in service.aws_secrets(context))
    aws = AwsRequest(service, context, request, addresses) if has_aws_secret else None
    signs_with = {aws.secret.name} if aws and aws.secret else set()

    substitution = service.substitution_for(context, to, addresses)
    request.headers = substitution.apply(request.headers, service.index.credentials_for(to))
    substitution.hide_in(reply_filter)
    if substitution.was_withheld:
        auditor.add_note(f"A request to {to.origin} {_WITHHELD_NOTE}")
    # A plain secret's placeholder is put into replies, which changes their length.
    reply_filter.keeps_length = bool(signs_with) or not reply_filter
    if not reply_filter.keeps_length:
        request.headers = http1.without_headers(request.headers, *RANGE_HEADERS)

    if (proxy := service.forwarding_proxy(to, addresses)) and proxy.login:
        if str(to.method).upper() == "TRACE":
            raise EgressError("its reply would show the login of the server's outbound proxy")
        # A proxy's error pages may quote the request.
        reply_filter.hide(encoded_forms(proxy.login), HIDDEN)

    if reply_filter or aws:
        headers = http1.without_headers(request.headers, b"accept-encoding")
        request.headers = [*headers, (b"Accept-Encoding", b"identity")]
    if aws:
        await aws.prepare(stack)
    return sorted(substitution.used | signs_with)
