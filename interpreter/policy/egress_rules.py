"""Decides outbound requests. It does no I/O: names are resolved by the caller, and judged here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from interpreter.models.admin import Action, EgressRule
from interpreter.policy.addresses import Address, is_metadata, is_public
from interpreter.policy.destinations import Destination, Place

_STRICTNESS: dict[Action, int] = {"allow": 0, "approve": 1, "deny": 2}


@dataclass(frozen=True)
class Rule:
    label: str
    place: Place
    action: Action = "allow"
    methods: frozenset[str] | None = None
    may_be_private: bool = False
    """For the host's own package index, whose name the operator vouches for."""

    @classmethod
    def parse(cls, label: str, rule: EgressRule) -> Self:
        place = Place.parse(rule.match)
        if rule.action != "deny" and not isinstance(place.host, str) and is_metadata(place.host):
            raise ValueError("a cloud's metadata address can never be allowed")
        return cls(label, place, rule.action, frozenset(rule.methods) if rule.methods else None)

    @property
    def is_narrow(self) -> bool:
        """Whether it tells one request to its host from another."""
        return bool(self.place.path or self.methods or self.action == "approve")

    def grants(self, to: Destination) -> bool:
        has_method = self.methods is None or to.method is None or to.method in self.methods
        return self.action != "deny" and has_method and self.place.surely_holds(to)

    def restricts(self, to: Destination) -> bool:
        if self.action == "allow" or (to.method is None and self.is_narrow):
            return False
        # http://* forbids plain HTTP, and not everything.
        if self.place.scheme == "http" and not self.is_narrow and to.scheme != "http":
            return False
        return (self.methods is None or str(to.method).upper() in self.methods) and self.place.may_hold(to)


class Verdict(NamedTuple):
    action: Action
    reason: str = ""


def strictest(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: _STRICTNESS[verdict.action], default=Verdict("allow"))


class EgressRules:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self._literal = [rule for rule in rules if rule.place.is_literal]

    @property
    def allows_anything(self) -> bool:
        return any(rule.action != "deny" for rule in self.rules)

    def names(self, address: Address) -> bool:
        return any(rule.place.host == address and rule.action != "deny" for rule in self._literal)

    def by_name(self, to: Destination) -> Verdict:
        """Comes before any lookup, since a query for a name could itself carry data out."""
        verdict = _restriction(self.rules, to)
        if verdict.action != "deny" and not any(rule.grants(to) for rule in self.rules):
            why = (
                "no egress rule of the project allows it"
                if self.rules
                else "this project has no network access"
            )
            return Verdict("deny", why)
        return verdict

    def by_address(self, to: Destination, address: Address) -> Verdict:
        """For each address that the destination's host stands for."""
        if is_metadata(address):
            return Verdict("deny", "it leads to a cloud's metadata address, which is never allowed")
        direct = replace(to, host=address)
        is_vouched_for = any(rule.grants(direct) for rule in self._literal) or any(
            rule.may_be_private and rule.grants(to) for rule in self.rules
        )
        if not (is_public(address) or is_vouched_for):
            return Verdict("deny", "it leads to a loopback, private or special address that no rule names")
        return _restriction(self._literal, direct)

    def must_look_into(self, tunnel: Destination, addresses: Iterable[Address]) -> bool:
        """Whether its requests could get different verdicts."""
        views = [tunnel, *(replace(tunnel, host=address) for address in addresses)]
        return any(rule.is_narrow and rule.place.may_hold(view) for rule in self.rules for view in views)


def _restriction(rules: Sequence[Rule], to: Destination) -> Verdict:
    whole_host = replace(to, target=None)
    if any(rule.place.path and rule.place.may_hold(whole_host) for rule in rules) and to.has_dot_segments:
        return Verdict("deny", "its path has . or .. in it, and so cannot be checked against the rules")
    words = {"deny": "forbids it", "approve": "needs an approval for it"}
    return strictest(
        Verdict(rule.action, f"the rule {rule.label} {words[rule.action]}")
        for rule in rules
        if rule.restricts(to)
    )
