"""What all of a server's proxied connections share, and the judgement that each request passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import ip_address
from typing import NamedTuple

from interpreter.egress.certificates import CertificateAuthority
from interpreter.egress.index import PackageIndex
from interpreter.egress.placeholders import Swap, placeholder
from interpreter.egress.request_record import EgressContext, Refusal
from interpreter.egress.upstream import Dialer
from interpreter.errors import RequestError
from interpreter.policy.addresses import Address
from interpreter.policy.destinations import Destination
from interpreter.policy.egress_rules import EgressRules, Verdict, strictest
from interpreter.policy.secrets import Secrets

_LOOPBACK = ("localhost", ip_address("127.0.0.1"), ip_address("::1"))


class Clearance(NamedTuple):
    addresses: list[Address]
    verdict: Verdict


def _require_by_name(rules: EgressRules, views: Sequence[Destination]) -> Verdict:
    verdict = strictest(map(rules.by_name, views))
    if verdict.action == "deny":
        raise Refusal(verdict.reason)
    return verdict


def clear(rules: EgressRules, views: Sequence[Destination], addresses: Sequence[Address]) -> Clearance:
    """`views` are the ways that a server might read one request. Keeps the addresses that all may go to."""
    by_name = _require_by_name(rules, views)
    verdicts = {
        address: strictest(rules.by_address(view, address) for view in views) for address in addresses
    }
    if not (kept := [address for address, verdict in verdicts.items() if verdict.action != "deny"]):
        raise Refusal(strictest(verdicts.values()).reason)
    return Clearance(kept, strictest([by_name, *(verdicts[address] for address in kept)]))


@dataclass(frozen=True)
class Gateway:
    certificates: CertificateAuthority
    dialer: Dialer
    index: PackageIndex
    secrets: Secrets

    def environment(self, context: EgressContext) -> dict[str, str]:
        """Beyond the proxy's address. A sandbox's loopback is its own, unless a rule names the host's."""
        rules = context.project.egress.rules
        named = {rule.place.host for rule in rules if rule.may_be_private or rule.place.is_literal}
        direct = ",".join(str(host) for host in _LOOPBACK if context.why_blocked or host not in named)
        return {"NO_PROXY": direct, "no_proxy": direct, **self.index.env}

    def placeholders(self, context: EgressContext) -> dict[str, str]:
        seed = context.placeholder_seeds[0]
        return {secret.name: placeholder(seed, secret.name) for secret in self.secrets.of(context.project.id)}

    def by_name(self, context: EgressContext, views: Sequence[Destination]) -> Verdict:
        if context.why_blocked:
            raise Refusal(context.why_blocked)
        return _require_by_name(context.project.egress, views)

    async def clearance(self, context: EgressContext, views: Sequence[Destination]) -> Clearance:
        """It looks the name up, which tells that name to whoever serves it."""
        self.by_name(context, views)
        addresses = await self.dialer.resolve(views[0].host)
        return clear(context.project.egress, views, addresses)

    def must_look_into(
        self, context: EgressContext, tunnel: Destination, addresses: Sequence[Address]
    ) -> bool:
        project = context.project
        has_secret = any(secret.is_about(tunnel) for secret in self.secrets.of(project.id))
        return has_secret or project.egress.must_look_into(tunnel, addresses)

    def swap_for(self, context: EgressContext, to: Destination, addresses: Sequence[Address]) -> Swap:
        project = context.project
        try:
            own = {s.name: self.secrets.value(s) for s in self.secrets.of(project.id) if s.is_about(to)}
        except RequestError as error:
            raise Refusal(f"its host has a secret. {error.message}".rstrip("."), 502) from None
        is_protected = to.scheme == "https" or all(map(project.egress.names, addresses))
        allowed = {s.name for s in self.secrets.of(project.id) if s.is_for(to)} if is_protected else set()
        return Swap(context.placeholder_seeds, own, allowed)
