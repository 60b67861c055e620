"""The steps by which a request that code signed with a placeholder gets a real signature."""

import asyncio
import importlib
import re
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from hashlib import sha256

from interpreter.common import limits
from interpreter.egress import http1
from interpreter.egress.aws import environment, held_bodies, hiding
from interpreter.egress.aws.chunks import ChunkResigner
from interpreter.egress.aws.client_signature import find_signature
from interpreter.egress.aws.credentials import Credentials
from interpreter.egress.exchange import OutboundRequest
from interpreter.egress.placeholders import placeholder
from interpreter.egress.request_record import EgressContext, EgressError
from interpreter.egress.service import EgressService, is_protected
from interpreter.errors import RequestError
from interpreter.policy import aws_calls
from interpreter.policy.addresses import Address
from interpreter.policy.aws_secrets import EXTRA_MISSING
from interpreter.policy.secrets import AwsSecret

_PASSED_ON = re.compile(r"[0-9a-f]{64}|UNSIGNED-PAYLOAD|STREAMING-UNSIGNED-PAYLOAD-TRAILER")
_SIGNED_CHUNKS = ("STREAMING-AWS4-HMAC-SHA256-PAYLOAD", "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER")
_PIECE_BYTES = 256 * limits.KIB


class AwsRequest:
    """One request to a host that has AWS secrets. It is signed only if it names one of them."""

    def __init__(
        self,
        service: EgressService,
        context: EgressContext,
        request: OutboundRequest,
        addresses: Sequence[Address],
    ) -> None:
        self._service, self._context, self._request, self._addresses = service, context, request, addresses
        self._signature = find_signature(str(request.to.target), request.headers)
        self.secret = self._find_secret()
        """The secret to sign with, if the request names one that is for its host."""
        if self.secret:
            request.headers = http1.without_headers(request.headers, b"authorization")

    def _find_secret(self) -> AwsSecret | None:
        if (signature := self._signature) is None:
            return None
        context, to = self._context, self._request.to

        def is_named(name: str) -> bool:
            return any(signature.key_id == placeholder(seed, name) for seed in context.placeholder_seeds)

        for_host = [secret for secret in self._service.aws_secrets(context) if secret.may_be_sent_to(to)]
        if not (for_host and is_named(environment.ANY_SECRET)):
            secret = next((secret for secret in for_host if is_named(secret.name)), None)
        elif (secret := environment.main_secret(for_host)) is None:
            choices = " or ".join(sorted(f"${secret.name}_ACCESS_KEY_ID" for secret in for_host)[:8])
            raise EgressError(f"several AWS secrets are for its host. Choose one, by signing with {choices}")
        if secret and not is_protected(context.project.egress, to, self._addresses):
            raise EgressError("it is signed only over HTTPS, or for an address that an egress rule names")
        return secret

    @property
    def _targets(self) -> list[bytes]:
        return http1.header_values(self._request.headers, b"x-amz-target")

    def _key(self, secret: AwsSecret) -> Credentials:
        try:
            return Credentials(secret.access.access_key_id, self._service.secrets.aws_key(secret))
        except RequestError as error:
            raise EgressError(f"its host has a secret. {error.message}".rstrip("."), 502) from None

    def _hide(self, secret: AwsSecret, *credentials: Credentials | None) -> None:
        shown = placeholder(self._context.placeholder_seeds[0], secret.name)
        for each in filter(None, credentials):
            hiding.hide_credentials(self._request.reply_filter, each, shown)

    async def prepare(self, stack: AsyncExitStack) -> None:
        """Set up the reply's filter, and sign the request if it names a secret, or raise `EgressError`.

        This comes after all other changes to the headers. A body that is held counts until `stack` closes.
        """
        request, seed = self._request, self._context.placeholder_seeds[0]
        for secret in self._service.aws_secrets(self._context):
            if secret.may_be_known_to(request.to):
                self._hide(secret, self._key(secret), self._service.role_credentials.cached(seed, secret))
        if request.to.method not in ("GET", "HEAD"):
            request.reply_filter.forbidden = hiding.CREDENTIAL_FIELDS
        if self.secret:
            await self._sign(self.secret, stack)
        else:
            _refuse(aws_calls.refusal_if_unsigned(request.to, self._targets))
            request.widen_range()

    async def _sign(self, secret: AwsSecret, stack: AsyncExitStack) -> None:
        request, signature = self._request, self._signature
        assert signature is not None
        region, service = signature.region_and_service()
        await _import_botocore()
        from interpreter.egress.aws import signing, sts

        request.to = replace(request.to, target=signing.canonical_target(signature.target, service))
        services = secret.access.services or aws_calls.DATA_SERVICES
        _refuse(aws_calls.refusal_by_address(service, request.to, services))
        payload_hash = await self._check_body(service, stack, is_presigned=signature.is_presigned)
        # Code decides how long its body takes.
        if self._find_secret() != secret:
            raise EgressError(f"the secret {secret.name} was changed meanwhile. Try again", 503)
        credentials = key = self._key(secret)
        if secret.access.role_arn:
            credentials = await self._service.role_credentials.get(
                self._context.placeholder_seeds[0],
                secret,
                lambda: sts.assume_role(self._service, self._context, secret, key),
            )
            self._hide(secret, credentials)
        if service != "s3":
            request.reply_filter.forbidden = hiding.CREDENTIAL_FIELDS
        request.widen_range()
        region = region or secret.access.region or environment.DEFAULT_REGION
        signer, to = signing.Signer(credentials, region, service), request.to
        request.headers = signer.sign_head(
            str(to.method), str(to.target), request.headers, payload_hash, signature.signed_headers
        )
        hiding.hide_signature(request.reply_filter, signer.signature)
        if payload_hash in _SIGNED_CHUNKS:
            request.body = _resigned(request.body, ChunkResigner(signer.sign_next))

    async def _check_body(self, service: str, stack: AsyncExitStack, *, is_presigned: bool) -> str:
        """Check the request's action, and return the hash to sign. Only an object's data is left unread."""
        request, targets = self._request, self._targets
        stated = b",".join(http1.header_values(request.headers, b"x-amz-content-sha256")).decode("latin-1")
        is_streamable = _PASSED_ON.fullmatch(stated) or stated in _SIGNED_CHUNKS
        if (
            service == "s3"
            and request.to.method in ("GET", "HEAD", "PUT")
            and (is_streamable or is_presigned)
        ):
            _refuse(aws_calls.refusal_by_action(service, request.to, targets, b""))
            return stated if is_streamable else "UNSIGNED-PAYLOAD"
        if stated.startswith("STREAMING-"):
            raise EgressError("its body is a signed stream, which the proxy signs only for S3's uploads", 400)
        held_bodies.check_size(http1.declared_length(request.headers) or 0)
        body = await stack.enter_async_context(
            self._service.held_bodies.hold(self._context.project.id, request.body)
        )
        request.body = _in_pieces(body)

        def check_and_hash() -> str:
            is_object = service == "s3" and request.to.method == "PUT"
            _refuse(aws_calls.refusal_by_action(service, request.to, targets, b"" if is_object else body))
            return sha256(body).hexdigest()

        return await asyncio.to_thread(check_and_hash) if len(body) > _PIECE_BYTES else check_and_hash()


def _refuse(reason: str | None) -> None:
    if reason:
        raise EgressError(reason)


async def _import_botocore() -> None:
    """Import the modules that use botocore in a thread, as that takes too long for the event loop."""
    name = "interpreter.egress.aws.sts"
    if not hasattr(sys.modules.get(name), "assume_role"):
        try:
            await asyncio.to_thread(importlib.import_module, name)
        except ImportError:
            raise EgressError(EXTRA_MISSING, 501) from None


async def _in_pieces(body: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(body), _PIECE_BYTES):
        yield body[start : start + _PIECE_BYTES]


async def _resigned(body: AsyncIterator[bytes], resigner: ChunkResigner) -> AsyncIterator[bytes]:
    async for piece in body:
        if signed := resigner.feed(piece):
            yield signed
    yield resigner.finish()
