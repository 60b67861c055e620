"""The parts that all of a server's proxied connections share, and the checks that each request passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import ip_address
from typing import NamedTuple

from interpreter.egress.certificates import CertificateAuthority
from interpreter.egress.package_index import PackageIndex
from interpreter.egress.placeholders import SecretSubstitution, placeholder
from interpreter.egress.request_record import EgressContext, EgressError
from interpreter.egress.resolver import Resolver
from interpreter.egress.upstream import Dialer
from interpreter.errors import RequestError
from interpreter.policy.addresses import Address
from interpreter.policy.destinations import Destination
from interpreter.policy.egress_rules import EgressRules, Verdict, strictest
from interpreter.policy.secrets import Secrets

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


@dataclass(frozen=True)
class EgressService:
    """The egress proxy's server-wide parts, and its checks of a request against a project's policy."""

    certificates: CertificateAuthority
    resolver: Resolver
    dialer: Dialer
    index: PackageIndex
    secrets: Secrets

    def environment(self, context: EgressContext) -> dict[str, str]:
        """Return the environment variables that a sandbox needs besides the proxy's address.

        Loopback addresses bypass the proxy and so mean the sandbox itself, unless a rule names the host's.
        """
        rules = context.project.egress.rules
        named_hosts = {rule.pattern.host for rule in rules if rule.may_be_private or rule.pattern.is_literal}
        direct = ",".join(
            str(host) for host in _LOOPBACK if context.blocked_reason or host not in named_hosts
        )
        return {"NO_PROXY": direct, "no_proxy": direct, **self.index.env}

    def placeholders(self, context: EgressContext) -> dict[str, str]:
        """Return a session's placeholder for each of its project's secrets, by the secret's name."""
        seed = context.placeholder_seeds[0]
        return {
            secret.name: placeholder(seed, secret.name)
            for secret in self.secrets.for_project(context.project.id)
        }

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
        """Prepare the substitution of secrets for one request.

        A secret is sent only over HTTPS, or to addresses that a rule names literally.
        """
        project = context.project
        try:
            values = {
                s.name: self.secrets.value(s)
                for s in self.secrets.for_project(project.id)
                if s.may_be_known_to(to)
            }
        except RequestError as error:
            raise EgressError(f"its host has a secret. {error.message}".rstrip("."), 502) from None
        is_protected = to.scheme == "https" or all(map(project.egress.names_address, addresses))
        allowed = (
            {s.name for s in self.secrets.for_project(project.id) if s.may_be_sent_to(to)}
            if is_protected
            else set()
        )
        return SecretSubstitution(context.placeholder_seeds, values, allowed)
