"""The egress rules' verdict on an outbound request. It does no I/O: the caller resolves names."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from interpreter.models.policy import Action, EgressRule
from interpreter.policy.addresses import Address, is_metadata, is_public
from interpreter.policy.destinations import Destination, UrlPattern

_STRICTNESS: dict[Action, int] = {"allow": 0, "approve": 1, "deny": 2}


@dataclass(frozen=True)
class Rule:
    """An egress rule, parsed and ready to match."""

    label: str
    pattern: UrlPattern
    action: Action = "allow"
    methods: frozenset[str] | None = None
    may_be_private: bool = False
    """Whether the host may have a private address. Set for the package index, which the operator trusts."""

    @classmethod
    def parse(cls, label: str, rule: EgressRule) -> Self:
        """Parse a policy's rule, or raise `ValueError`. `label` names it in messages."""
        pattern = UrlPattern.parse(rule.match)
        if rule.action != "deny" and not isinstance(pattern.host, str) and is_metadata(pattern.host):
            raise ValueError("a cloud's metadata address can never be allowed")
        return cls(label, pattern, rule.action, frozenset(rule.methods) if rule.methods else None)

    @property
    def is_request_specific(self) -> bool:
        """Whether the rule can treat two requests to the same host differently."""
        return bool(self.pattern.path or self.methods or self.action == "approve")

    def grants(self, to: Destination) -> bool:
        """Return whether the rule lets a request through, at once or after an approval."""
        has_method = self.methods is None or to.method is None or to.method in self.methods
        return self.action != "deny" and has_method and self.pattern.matches_strictly(to)

    def restricts(self, to: Destination) -> bool:
        """Return whether the rule denies a request, or holds it for an approval."""
        if self.action == "allow" or (to.method is None and self.is_request_specific):
            return False
        # http://* forbids plain HTTP, and not everything.
        if self.pattern.scheme == "http" and not self.is_request_specific and to.scheme != "http":
            return False
        return (
            self.methods is None or str(to.method).upper() in self.methods
        ) and self.pattern.matches_loosely(to)


class Verdict(NamedTuple):
    """A decision to allow, deny or ask for approval, with its reason."""

    action: Action
    reason: str = ""


METADATA_DENIED = Verdict("deny", "it leads to a cloud's metadata address, which is never allowed")


def strictest(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the strictest of the verdicts: deny, then approve, then allow, which is also the default."""
    return max(verdicts, key=lambda verdict: _STRICTNESS[verdict.action], default=Verdict("allow"))


class EgressRules:
    """All the egress rules that apply to a project. What none allows is denied."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self._literal = [rule for rule in rules if rule.pattern.is_literal]

    @property
    def allows_anything(self) -> bool:
        return any(rule.action != "deny" for rule in self.rules)

    def names_address(self, address: Address) -> bool:
        """Return whether a rule that does not deny names this address literally."""
        return any(rule.pattern.host == address and rule.action != "deny" for rule in self._literal)

    def names_destination(self, direct: Destination) -> bool:
        """Return whether a rule names a destination's address literally, and lets a request to it through."""
        return any(rule.grants(direct) for rule in self._literal)

    def check_restrictions(self, to: Destination) -> Verdict:
        """Return the verdict of the rules that restrict, whether or not any rule allows the destination."""
        return _strictest_restriction(self.rules, to)

    def check_name(self, to: Destination) -> Verdict:
        """Return the verdict on a request by its URL and method.

        This comes before any DNS lookup, since a query for a name could itself carry data out.
        """
        verdict = self.check_restrictions(to)
        if verdict.action != "deny" and not any(rule.grants(to) for rule in self.rules):
            reason = (
                "no egress rule of the project allows it"
                if self.rules
                else "this project has no network access"
            )
            return Verdict("deny", reason)
        return verdict

    def check_address(self, to: Destination, address: Address) -> Verdict:
        """Return the verdict on sending a request to one of the addresses that its host resolves to."""
        if is_metadata(address):
            return METADATA_DENIED
        direct = replace(to, host=address)
        is_trusted = self.names_destination(direct) or any(
            rule.may_be_private and rule.grants(to) for rule in self.rules
        )
        if not (is_public(address) or is_trusted):
            return Verdict("deny", "it leads to a loopback, private or special address that no rule names")
        return _strictest_restriction(self._literal, direct)

    def needs_interception(self, tunnel: Destination, addresses: Iterable[Address]) -> bool:
        """Return whether the requests inside a tunnel could get different verdicts."""
        targets = [tunnel, *(replace(tunnel, host=address) for address in addresses)]
        return any(
            rule.is_request_specific and rule.pattern.matches_loosely(target)
            for rule in self.rules
            for target in targets
        )


def _strictest_restriction(rules: Sequence[Rule], to: Destination) -> Verdict:
    whole_host = replace(to, target=None)
    if (
        any(rule.pattern.path and rule.pattern.matches_loosely(whole_host) for rule in rules)
        and to.has_dot_segments
    ):
        return Verdict("deny", "its path has . or .. in it, and so cannot be checked against the rules")
    words = {"deny": "forbids it", "approve": "needs an approval for it"}
    return strictest(
        Verdict(rule.action, f"the rule {rule.label} {words[rule.action]}")
        for rule in rules
        if rule.restricts(to)
    )
