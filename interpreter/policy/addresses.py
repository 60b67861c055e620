"""Parsing and classification of host names and IP addresses, however they are spelt."""

import ipaddress
import re
import socket
from ipaddress import IPv4Address, IPv6Address, IPv6Network

Address = IPv4Address | IPv6Address
Host = str | Address

# Where clouds hand out a machine's credentials: the common one, then AWS, Alibaba, Azure, Oracle and Google.
_METADATA = frozenset(
    map(
        ipaddress.ip_address,
        (
            *("169.254.169.254", "169.254.170.2", "169.254.170.23", "fd00:ec2::254", "fd00:ec2::23"),
            *("100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:c1::a9fe:a9fe", "fd20:ce::254"),
        ),
    )
)
_NAT64 = IPv6Network("64:ff9b::/96")
_ENDING_IN_IPV4 = (_NAT64, *map(IPv6Network, ("::/96", "::ffff:0:0:0/96", "64:ff9b:1::/48")))
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAME = re.compile(r"([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
_ENDS_IN_A_NUMBER = re.compile(r"(.*\.)?([0-9]+|0x[0-9a-f]*)")


def parse_address(text: str) -> Address:
    """Parse an IP address, dropping any zone and unwrapping an IPv4-mapped one."""
    address = ipaddress.ip_address(text.partition("%")[0])
    return address.ipv4_mapped or address if isinstance(address, IPv6Address) else address


def parse_host(text: str) -> Host:
    """Parse a host into a lower-case name or an address, or raise `ValueError`.

    0x7f.1, 2130706433 and [::ffff:127.0.0.1] are all 127.0.0.1.
    """
    name = text.lower().removesuffix(".")
    try:
        if re.fullmatch(r"\[[0-9a-f.]*:[0-9a-f:.]+\]", name):
            return parse_address(name[1:-1])
        if len(name) <= 253 and _NAME.fullmatch(name):
            return IPv4Address(socket.inet_aton(name)) if _ENDS_IN_A_NUMBER.fullmatch(name) else name
    except (OSError, ValueError):
        pass
    raise ValueError(f"{text[:100]!r} is no host name or address")


def format_host(host: Host) -> str:
    """Return a host as a URL spells it, with brackets around an IPv6 address."""
    return f"[{host}]" if isinstance(host, IPv6Address) else str(host)


def _embedded_ipv4(address: Address) -> list[Address]:
    """Return the IPv4 addresses that a NAT64, 6to4 or Teredo gateway would take an address to."""
    if isinstance(address, IPv4Address):
        return []
    if any(address in network for network in _ENDING_IN_IPV4):
        return [IPv4Address(address.packed[-4:])]
    return [*filter(None, [address.sixtofour]), *(address.teredo or ())]


def is_metadata(address: Address) -> bool:
    """Return whether an address leads to a cloud's metadata service."""
    return not _METADATA.isdisjoint([address, *_embedded_ipv4(address)])


def is_public(address: Address) -> bool:
    """Return whether an address is an ordinary one on the public internet."""
    if address in _NAT64:
        return all(map(is_public, _embedded_ipv4(address)))
    if isinstance(address, IPv6Address) and (address not in _GLOBAL_UNICAST or _embedded_ipv4(address)):
        return False
    return address.is_global and not address.is_multicast and not is_metadata(address)
