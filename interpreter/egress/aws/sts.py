"""The call to STS that gives one session short-lived credentials for a secret's role."""

import asyncio
import json
import time
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from hashlib import sha256
from urllib.parse import urlencode
from xml.etree import ElementTree

import h11

from interpreter.common import limits
from interpreter.egress.aws.credentials import LIFETIME_S, Credentials
from interpreter.egress.aws.environment import DEFAULT_REGION
from interpreter.egress.aws.hiding import hide_credentials, hide_signature
from interpreter.egress.aws.signing import Signer
from interpreter.egress.http1 import HttpConnection
from interpreter.egress.reply_filter import ReplyFilter
from interpreter.egress.request_record import EgressContext, EgressError, RequestRecord
from interpreter.egress.scrubbing import HIDDEN
from interpreter.egress.service import EgressService, is_protected
from interpreter.policy.addresses import Address
from interpreter.policy.aws_calls import is_aws_host
from interpreter.policy.destinations import Destination, UrlPattern
from interpreter.policy.egress_rules import EgressRules, Rule
from interpreter.policy.secrets import AwsSecret

TIMEOUT_S = 15
_MAX_REPLY_BYTES = 64 * limits.KIB
_MAX_QUOTED_CHARS = 400


def endpoint(secret: AwsSecret, setting: str | None, rules: EgressRules) -> tuple[Destination, EgressRules]:
    """Return where a secret's role is assumed, and the rules that vet that call, or raise `EgressError`.

    The operator's endpoint and AWS's own need no rule of the project. One that the secret names does.
    """
    if secret.access.sts_endpoint_url:
        return Destination.from_url("POST", secret.access.sts_endpoint_url), rules
    if not (setting or any(is_aws_host(pattern.host) for pattern in secret.patterns)):
        raise EgressError(
            f"the secret {secret.name} has a role, but its hosts are not AWS's. Give it an sts_endpoint_url"
        )
    region = secret.access.region or DEFAULT_REGION
    url = setting or f"https://sts.{region}.amazonaws.com{'.cn' * region.startswith('cn-')}"
    to = Destination.from_url("POST", url)
    rule = Rule("of STS", UrlPattern.parse(to.origin), may_be_private=bool(setting))
    return to, EgressRules([*rules.rules, rule])


def _form(secret: AwsSecret, session_name: str) -> bytes:
    access = secret.access
    fields = {
        "Action": "AssumeRole",
        "Version": "2011-06-15",
        "RoleArn": access.role_arn,
        "RoleSessionName": session_name,
        "DurationSeconds": LIFETIME_S,
        "Policy": access.session_policy and json.dumps(access.session_policy, separators=(",", ":")),
        "ExternalId": access.external_id,
    }
    return urlencode({name: value for name, value in fields.items() if value}).encode()


async def assume_role(
    service: EgressService, context: EgressContext, secret: AwsSecret, key: Credentials
) -> Credentials:
    """Call AssumeRole, vetted and audited as the session's own requests are, or raise `EgressError`."""
    to, rules = endpoint(secret, service.sts_endpoint_url, context.project.egress)
    name = f"cellblock-{context.session_id}"
    # The form is in the body. The record has the part of it that ties AWS's logs to this session.
    record = RequestRecord("POST", replace(to, target=f"/?Action=AssumeRole&RoleSessionName={name}"))
    record.secrets, form = [secret.name], _form(secret, name)
    try:
        with context.audit(record) as auditor:
            addresses = (await service.route(context, [to], rules)).addresses
            if not is_protected(rules, to, addresses):
                raise EgressError("it is plain HTTP, to an address that no rule names")
            await auditor.record_start(addresses)
            signer = Signer(key, secret.access.region or DEFAULT_REGION, "sts")
            record.status, reply = await _post(service, to, addresses, signer, form)
            record.bytes_sent, record.bytes_received = len(form), len(reply)
            if record.status == 200:
                return _credentials(reply)
            raise _refusal(record.status, reply, key, signer.signature)
    except EgressError as error:
        reason = f"the secret {secret.name} got no credentials from STS at {to.authority}: {error}"
        raise EgressError(reason, error.status) from None


async def _post(
    service: EgressService, to: Destination, addresses: list[Address], signer: Signer, form: bytes
) -> tuple[int, bytes]:
    headers = [
        (b"Host", to.authority.encode()),
        (b"Content-Type", b"application/x-www-form-urlencoded; charset=utf-8"),
        (b"Content-Length", b"%d" % len(form)),
    ]
    headers = signer.sign_head("POST", "/", headers, sha256(form).hexdigest())
    try:
        async with asyncio.timeout(TIMEOUT_S):
            with closing(await service.connect(to, addresses)) as socket:
                server, status, body = HttpConnection(h11.CLIENT, socket), 0, b""
                head = service.request_head(to, addresses, headers)
                await server.send(head, h11.Data(form), h11.EndOfMessage())
                while not isinstance(event := await server.receive(), h11.EndOfMessage):
                    if isinstance(event, h11.Response):
                        status = event.status_code
                    elif isinstance(event, h11.ConnectionClosed):
                        raise ConnectionResetError
                    elif isinstance(event, h11.Data) and len(body := body + event.data) > _MAX_REPLY_BYTES:
                        raise EgressError(f"its reply has over {_MAX_REPLY_BYTES:,} bytes", 502)
    except TimeoutError:
        raise EgressError(f"it did not answer in {TIMEOUT_S} s", 504) from None
    except (OSError, h11.ProtocolError):
        raise EgressError("it broke off, or did not answer in HTTP", 502) from None
    if proxy := service.forwarding_proxy(to, addresses):
        proxy.require_login_accepted(status)
    return status, body


def _fields(reply: bytes, *names: str) -> list[str]:
    """Return the text of the first XML element of each name, or "" for one that is missing."""
    try:
        root = ElementTree.fromstring(reply)
    except (ElementTree.ParseError, ValueError, LookupError):
        return [""] * len(names)
    return [root.findtext(f".//{{*}}{name}", "").strip() for name in names]


def _credentials(reply: bytes) -> Credentials:
    *values, expiration = _fields(reply, "AccessKeyId", "SecretAccessKey", "SessionToken", "Expiration")
    try:
        lifetime_s = datetime.fromisoformat(expiration).timestamp() - time.time()
    except (ValueError, OverflowError):
        values = []
    if not values or not all(value and value.isascii() and value.isprintable() for value in values):
        raise EgressError("its reply holds no credentials", 502)
    key_id, key, token = values
    return Credentials(key_id, key, token, time.monotonic() + min(lifetime_s, LIFETIME_S))


def _refusal(status: int, reply: bytes, key: Credentials, signature: str) -> EgressError:
    code, message = _fields(reply, "Code", "Message")
    reply_filter = ReplyFilter()
    hide_credentials(reply_filter, key, HIDDEN.decode())
    hide_signature(reply_filter, signature)
    said = reply_filter.scrubber().whole(f"{code}: {message}".encode()).decode(errors="replace")
    said = " ".join(said.split())[:_MAX_QUOTED_CHARS].strip(" :.")
    # A client retries after a 502, which is of no use once STS has said no.
    is_final = 400 <= status < 500 and status != 429 and not code.startswith("Throttling")
    return EgressError(f"it answered {status}" + f" ({said})" * bool(said), 403 if is_final else 502)
