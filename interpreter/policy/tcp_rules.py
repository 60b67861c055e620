"""A policy's TCP rules: where each leads, its port and variables in a sandbox, and the addresses it may use.

It does no I/O: the caller resolves names.
"""

import ipaddress
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from ipaddress import IPv4Network, IPv6Network
from typing import Self
from urllib.parse import quote

from interpreter.models.policy import TcpRule
from interpreter.policy.addresses import Address, Host, is_metadata, is_public, parse_host
from interpreter.policy.destinations import Destination
from interpreter.policy.egress_rules import METADATA_DENIED, EgressRules, Verdict

LOCAL_HOST = "127.0.0.1"
# Above the ports that servers usually take, and below those that gVisor gives to outgoing connections.
LOCAL_PORTS = range(12_500, 15_500)
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
_SECRET_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
# These programs read any variable that starts so as one of their options.
_RESERVED_PREFIX = re.compile(r"(PIP|UV|NPM_CONFIG)(_.*)?")


def _prefix_of(rule: TcpRule) -> str:
    return rule.name.upper().replace("-", "_")


def assign_local_ports(rules: Sequence[TcpRule], earlier: Mapping[str, int]) -> dict[str, int]:
    """Return each rule's port inside a sandbox. A name keeps its `earlier` one, as code may hold that.

    A new name's port comes from a hash, so that a rule which is removed and put back has the same again.
    """
    prefixes = list(map(_prefix_of, rules))
    ports = {prefix: earlier[prefix] for prefix in prefixes if prefix in earlier}
    for prefix in prefixes:
        index = zlib.crc32(prefix.encode(errors="replace"))
        while prefix not in ports:
            port, index = LOCAL_PORTS[index % len(LOCAL_PORTS)], index + 1
            if port not in ports.values() and port not in earlier.values():
                ports[prefix] = port
    return ports


def _parse_host(text: str) -> Host:
    """Parse a rule's host. No message repeats a URL, which may hold a password."""
    if re.search(r"[/@*]", text) or text.count(":") == 1:
        raise ValueError("its host is one name or address, with no scheme, login, port, path or *")
    if ":" in text and not text.startswith("["):
        text = f"[{text}]"
    host = parse_host(text if text.isascii() else text.encode("idna").decode())
    if not isinstance(host, str) and is_metadata(host):
        raise ValueError("a cloud's metadata address can never be allowed")
    return host


def _parse_network(text: str) -> IPv4Network | IPv6Network:
    try:
        return ipaddress.ip_network(text, strict=False)
    except ValueError:
        raise ValueError(f"{text[:100]!r} is no address, or network such as 10.0.0.0/16") from None


def _check_login(rule: TcpRule) -> None:
    if rule.protocol == "tcp" and (rule.user or rule.database or rule.secret or rule.tls != "auto"):
        raise ValueError('user, database, secret and tls need protocol = "postgres"')
    if rule.protocol == "postgres" and not rule.user:
        raise ValueError('protocol = "postgres" needs the user to log in as')
    if rule.secret and not _SECRET_NAME.fullmatch(rule.secret):
        raise ValueError("its secret is the name of one of the project's secrets, and not the password")


@dataclass(frozen=True)
class TcpRoute:
    """A TCP rule, parsed, with its port inside a sandbox."""

    rule: TcpRule
    prefix: str
    """What its variables' names start with, which also identifies it."""
    to: Destination
    networks: tuple[IPv4Network | IPv6Network, ...]
    local_port: int

    @classmethod
    def parse(cls, rule: TcpRule, local_ports: Mapping[str, int]) -> Self:
        """Parse a policy's rule, or raise `ValueError`."""
        if not _NAME.fullmatch(rule.name):
            raise ValueError("its name starts with a letter, and has only letters, digits, _ and -")
        if _RESERVED_PREFIX.fullmatch(prefix := _prefix_of(rule)):
            raise ValueError(
                f"a package installer would read ${prefix}_HOST as an option. Choose another name"
            )
        _check_login(rule)
        networks = tuple(map(_parse_network, rule.addresses or ()))
        route = cls(
            rule, prefix, Destination(_parse_host(rule.host), rule.port), networks, local_ports[prefix]
        )
        if rule.secret in route.variables:
            raise ValueError(f"it sets ${rule.secret} itself. Give its secret another name")
        return route

    @property
    def is_postgres(self) -> bool:
        return self.rule.protocol == "postgres"

    @property
    def user(self) -> str:
        return self.rule.user or ""

    @property
    def database(self) -> str:
        return self.rule.database or self.user

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables by which code finds the local port."""
        variables = {f"{self.prefix}_HOST": LOCAL_HOST, f"{self.prefix}_PORT": str(self.local_port)}
        if self.is_postgres:
            user, database = quote(self.user, safe=""), quote(self.database, safe="")
            variables[f"{self.prefix}_URL"] = f"postgresql://{user}@{LOCAL_HOST}:{self.local_port}/{database}"
        return variables

    def names_address(self, egress: EgressRules, address: Address) -> bool:
        """Return whether this rule or an egress rule names an address literally, and not just its network."""
        is_listed = any(address in network and network.num_addresses == 1 for network in self.networks)
        return (
            is_listed or address == self.to.host or egress.names_destination(replace(self.to, host=address))
        )

    def check_address(self, egress: EgressRules, address: Address) -> Verdict:
        """Return the verdict on connecting to one of the addresses that the rule's host resolves to."""
        if is_metadata(address):
            return METADATA_DENIED
        if self.networks:
            if not any(address in network for network in self.networks):
                return Verdict("deny", "it leads to an address that is not among its rule's `addresses`")
        elif not (is_public(address) or self.names_address(egress, address)):
            reason = "it leads to a loopback, private or special address that no rule names"
            return Verdict("deny", f"{reason}. The operator can list that in its rule's `addresses`")
        return egress.check_restrictions(replace(self.to, host=address))
