"""The parts that all of a server's proxied connections share, and the checks that each request passes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import NamedTuple

import h11

from interpreter.egress.aws import environment as aws_environment
from interpreter.egress.aws.credentials import RoleCredentials
from interpreter.egress.aws.held_bodies import HeldBodies
from interpreter.egress.certificates import CertificateAuthority
from interpreter.egress.http1 import Headers
from interpreter.egress.outbound_proxy import OutboundProxy
from interpreter.egress.package_index import PackageIndex
from interpreter.egress.placeholders import SecretSubstitution, placeholder
from interpreter.egress.request_record import EgressContext, EgressError
from interpreter.egress.resolver import Resolver
from interpreter.egress.upstream import Dialer, UpstreamSocket
from interpreter.errors import RequestError
from interpreter.policy.addresses import Address
from interpreter.policy.destinations import Destination
from interpreter.policy.egress_rules import EgressRules, Verdict, strictest
from interpreter.policy.secrets import AwsSecret, Secrets

_LOOPBACK = ("localhost", ip_address("127.0.0.1"), ip_address("::1"))


class AddressVerdict(NamedTuple):
    """The addresses that a request may be sent to, and the verdict on sending it there."""

    addresses: list[Address]
    verdict: Verdict


def _require_allowed_name(rules: EgressRules, interpretations: Sequence[Destination]) -> Verdict:
    verdict = strictest(map(rules.check_name, interpretations))
    if verdict.action == "deny":
        raise EgressError(verdict.reason)
    return verdict


def check_addresses(
    rules: EgressRules, interpretations: Sequence[Destination], addresses: Sequence[Address]
) -> AddressVerdict:
    """Return the addresses that the rules allow a request to go to, or raise `EgressError` if there are none.

    `interpretations` are the ways that a server might read the request. An address must be allowed for all.
    """
    name_verdict = _require_allowed_name(rules, interpretations)
    verdicts = {
        address: strictest(rules.check_address(to, address) for to in interpretations)
        for address in addresses
    }
    if not (allowed := [address for address, verdict in verdicts.items() if verdict.action != "deny"]):
        raise EgressError(strictest(verdicts.values()).reason)
    return AddressVerdict(allowed, strictest([name_verdict, *(verdicts[address] for address in allowed)]))


def recheck(
    rules: EgressRules, interpretations: Sequence[Destination], addresses: Sequence[Address]
) -> list[Address]:
    """Check what `EgressService.route` gave against newer rules, and return the addresses still allowed."""
    if addresses:
        return check_addresses(rules, interpretations, addresses).addresses
    _require_allowed_name(rules, interpretations)
    return []


def is_protected(rules: EgressRules, to: Destination, addresses: Sequence[Address]) -> bool:
    """Return whether a secret may go this way: over HTTPS, or to addresses that a rule names literally."""
    return to.scheme == "https" or (bool(addresses) and all(map(rules.names_address, addresses)))


@dataclass(frozen=True)
class EgressService:
    """The egress proxy's server-wide parts, and its checks of a request against a project's policy."""

    certificates: CertificateAuthority
    resolver: Resolver
    dialer: Dialer
    index: PackageIndex
    secrets: Secrets
    outbound_proxy: OutboundProxy | None = None
    sts_endpoint_url: str | None = None
    role_credentials: RoleCredentials = field(default_factory=RoleCredentials)
    held_bodies: HeldBodies = field(default_factory=HeldBodies)

    def environment(self, context: EgressContext) -> dict[str, str]:
        """Return the environment variables that a sandbox needs besides the proxy's address.

        Loopback addresses bypass the proxy and so mean the sandbox itself, unless a rule names the host's.
        """
        rules = context.project.egress.rules
        named_hosts = {rule.pattern.host for rule in rules if rule.may_be_private or rule.pattern.is_literal}
        direct = ",".join(
            str(host) for host in _LOOPBACK if context.blocked_reason or host not in named_hosts
        )
        for_aws = aws_environment.variables(context.placeholder_seeds[0], self.aws_secrets(context))
        return {**for_aws, "NO_PROXY": direct, "no_proxy": direct, **self.index.env}

    def aws_secrets(self, context: EgressContext) -> list[AwsSecret]:
        return [s for s in self.secrets.for_project(context.project.id) if isinstance(s, AwsSecret)]

    def placeholders(self, context: EgressContext) -> dict[str, str]:
        """Return a session's placeholder for each of its project's secrets, by the secret's name."""
        seed = context.placeholder_seeds[0]
        return {
            secret.name: placeholder(seed, secret.name)
            for secret in self.secrets.for_project(context.project.id)
        }

    def misused_secrets(self, context: EgressContext, to: Destination, sent: set[str]) -> list[str]:
        """Name the secrets whose placeholders are being sent to a host that is not theirs.

        One that is no secret's in this session, such as another session's, is named `?`.
        """
        secrets, seeds = self.secrets.for_project(context.project.id), context.placeholder_seeds
        stands_for = {placeholder(seed, secret.name): [secret] for secret in secrets for seed in seeds}
        stands_for |= {
            placeholder(seed, aws_environment.ANY_SECRET): [*self.aws_secrets(context)] for seed in seeds
        }
        meant = (stands_for.get(each, []) for each in sent)
        wrong = (found for found in meant if not any(secret.may_be_sent_to(to) for secret in found))
        return sorted({found[0].name if found else "?" for found in wrong})

    def check_name(self, context: EgressContext, interpretations: Sequence[Destination]) -> Verdict:
        """Check a request before any DNS lookup, and raise `EgressError` if it is denied."""
        if context.blocked_reason:
            raise EgressError(context.blocked_reason)
        return _require_allowed_name(context.project.egress, interpretations)

    async def resolve_and_check(
        self, context: EgressContext, interpretations: Sequence[Destination]
    ) -> AddressVerdict:
        """Resolve a request's host and check its addresses. The lookup reveals the name to its DNS server."""
        self.check_name(context, interpretations)
        addresses = await self.resolver.resolve(context.project.id, interpretations[0].host)
        return check_addresses(context.project.egress, interpretations, addresses)

    async def route(
        self, context: EgressContext, interpretations: Sequence[Destination], rules: EgressRules | None = None
    ) -> AddressVerdict:
        """Check an HTTP request or tunnel as `resolve_and_check` does, by the project's rules or by `rules`.

        It gives no addresses for a name that the operator's proxy resolves.
        """
        if context.blocked_reason:
            raise EgressError(context.blocked_reason)
        verdict = _require_allowed_name(rules or context.project.egress, interpretations)
        to, proxy = interpretations[0], self.outbound_proxy
        if proxy and proxy.resolves(to):
            return AddressVerdict([], verdict)
        try:
            addresses = await self.resolver.resolve(context.project.id, to.host)
        except EgressError as error:
            advice = ". If only the outbound proxy can resolve it, list it in egress_proxy_resolves"
            raise EgressError(f"{error}{advice * bool(proxy)}", error.status) from None
        return check_addresses(rules or context.project.egress, interpretations, addresses)

    def forwarding_proxy(self, to: Destination, addresses: Sequence[Address]) -> OutboundProxy | None:
        """Return the operator's proxy, if a request is handed to it as it is and not sent in a tunnel."""
        proxy = self.outbound_proxy
        return proxy if proxy and proxy.forwards(to, addresses) else None

    async def connect(
        self, to: Destination, addresses: Sequence[Address], *, is_relay: bool = False
    ) -> UpstreamSocket:
        """Connect for HTTP, through the operator's proxy if there is one. A relay brings its own TLS."""
        proxy, with_tls = self.outbound_proxy, to.scheme == "https" and not is_relay
        if not (proxy and proxy.carries(to, addresses)):
            return await self.dialer.dial(to, addresses, with_tls=with_tls)
        if proxy.forwards(to, addresses):
            return await proxy.open()
        return await proxy.tunnel(to, addresses, with_tls=with_tls)

    def request_head(self, to: Destination, addresses: Sequence[Address], headers: Headers) -> h11.Request:
        """Return a request's head, as it is sent on the connection that `connect` gives."""
        target = str(to.target)
        if proxy := self.forwarding_proxy(to, addresses):
            target, headers = to.url, [*headers, *proxy.login_headers, (b"Connection", b"close")]
        return h11.Request(method=str(to.method), target=target.encode("latin-1"), headers=headers)

    def needs_interception(
        self, context: EgressContext, tunnel: Destination, addresses: Sequence[Address]
    ) -> bool:
        """Return whether a tunnel's TLS must be terminated, for a secret or for per-request rules."""
        project = context.project
        has_secret = any(secret.may_be_known_to(tunnel) for secret in self.secrets.for_project(project.id))
        return has_secret or project.egress.needs_interception(tunnel, addresses)

    def substitution_for(
        self, context: EgressContext, to: Destination, addresses: Sequence[Address]
    ) -> SecretSubstitution:
        """Prepare the substitution of plain secrets for one request. An AWS secret is never put in."""
        project = context.project
        plain = [s for s in self.secrets.for_project(project.id) if not isinstance(s, AwsSecret)]
        try:
            values = {s.name: self.secrets.value(s) for s in plain if s.may_be_known_to(to)}
        except RequestError as error:
            raise EgressError(f"its host has a secret. {error.message}".rstrip("."), 502) from None
        sendable = plain if is_protected(project.egress, to, addresses) else []
        allowed = {s.name for s in sendable if s.may_be_sent_to(to)}
        return SecretSubstitution(context.placeholder_seeds, values, allowed)
