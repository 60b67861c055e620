"""What holds for every connection under a TCP rule: its checks, its limits and its record."""

import asyncio
import socket
import time
from dataclasses import dataclass, replace
from typing import NoReturn, Self

from interpreter.egress.request_record import (
    EgressAuditor,
    EgressContext,
    EgressError,
    RequestRecord,
    check_size_limits,
)
from interpreter.egress.service import EgressService
from interpreter.egress.tcp import dialing
from interpreter.policy.addresses import Address
from interpreter.policy.egress_rules import Verdict
from interpreter.policy.secrets import AwsSecret, Secret
from interpreter.policy.tcp_rules import TcpRoute

IDLE_TIMEOUT_S = 3600
"""Far longer than for HTTP: a pool keeps its connections, and a query can be silent until it ends."""
_CHECK_EVERY_S = 2


@dataclass
class ConnectionRecord(RequestRecord):
    """The facts about one connection under a TCP rule that go into the audit log."""

    @classmethod
    def of(cls, prefix: str, route: TcpRoute | None) -> Self:
        """Start the record of a connection to a rule's port. `route` is None if the rule is gone."""
        if route is None:
            return cls("TCP", facts={"rule": prefix.lower()})
        login = {"user": route.user, "database": route.database} if route.is_postgres else {}
        to = replace(route.to, scheme=route.rule.protocol)
        return cls("TCP", to, facts={"rule": route.rule.name, **login})

    def __str__(self) -> str:
        place = f" ({self.destination.authority})" if self.destination else ""
        return f"The connection to {self.facts['rule']}{place}"


def check_addresses(
    route: TcpRoute, context: EgressContext, addresses: list[Address], own_port: int
) -> list[Address]:
    """Return the addresses that a rule may lead to, or raise `EgressError` if there are none."""

    def verdict_on(address: Address) -> Verdict:
        if route.to.port == own_port and dialing.is_own_address(address):
            return Verdict("deny", "it leads to this server's own API, which is never allowed")
        return route.check_address(context.project.egress, address)

    verdicts = {address: verdict_on(address) for address in addresses}
    if allowed := [address for address, verdict in verdicts.items() if verdict.action == "allow"]:
        return allowed
    raise EgressError(next((verdict.reason for verdict in verdicts.values()), "its name has no address"))


class TcpConnection:
    """One connection from a sandbox to a rule's host. Each method raises `EgressError` if it must end."""

    def __init__(
        self,
        service: EgressService,
        context: EgressContext,
        route: TcpRoute,
        record: ConnectionRecord,
        auditor: EgressAuditor,
        own_port: int,
    ) -> None:
        self._service, self._context, self._own_port = service, context, own_port
        self.route, self.record, self.auditor = route, record, auditor
        self.project = context.project
        self.address: Address | None = None
        """The address that it is connected to."""
        self._is_checked = False
        """Whether that address has passed the policy of `project`."""
        self.idle_timeout_s: float = IDLE_TIMEOUT_S
        self._active_at = time.monotonic()
        self._sent = self._received = 0

    def secret(self) -> Secret | None:
        """Return the secret that the rule names, which must be meant for the rule's host."""
        if (name := self.route.rule.secret) is None:
            return None
        secret = next((s for s in self._service.secrets.for_project(self.project.id) if s.name == name), None)
        if secret is None:
            # What does not look like a name may be the password itself, put there by mistake.
            which = f"the secret {name}" if name.isupper() else "a secret"
            raise EgressError(f"its rule takes the password from {which}, which the project lacks")
        if isinstance(secret, AwsSecret):
            raise EgressError(f"the secret {name} is for AWS, and is no password")
        if not secret.may_be_sent_to(self.route.to):
            raise EgressError(f"the `hosts` of the secret {name} do not include {self.route.to.authority}")
        return secret

    async def dial(self, address: Address | None = None) -> socket.socket:
        """Resolve the host unless its `address` is given, check that, record the connection, and make it."""
        self.require_allowed()
        found = (
            [address]
            if address
            else await self._service.resolver.resolve(self.project.id, self.route.to.host)
        )
        addresses = check_addresses(self.route, self._context, found, self._own_port)
        await self.auditor.record_start(addresses)
        connection, self.address = await dialing.dial(addresses, self.route.to.port)
        return connection

    def require_allowed(self) -> None:
        """Check the connection against the policy as it is now."""
        if reason := self._context.blocked_reason:
            raise EgressError(reason)
        project = self._context.project
        if project is self.project and self._is_checked:
            return
        if (current := project.tcp.get(self.route.prefix)) != self.route:
            raise EgressError(
                "its rule has changed. Connect again" if current else "its rule has been removed"
            )
        if (verdict := project.egress.check_restrictions(self.route.to)).action != "allow":
            raise EgressError(verdict.reason)
        if self.address:
            check_addresses(self.route, self._context, [self.address], self._own_port)
        self.project, self._is_checked = project, self.address is not None

    def count(self, sent: int = 0, received: int = 0) -> None:
        """Count bytes that are about to be passed on."""
        self.require_allowed()
        check_size_limits(self.project.policy, self._sent + sent, self._received + received)
        self._sent += sent
        self._received += received
        self.record.bytes_sent += sent
        self.record.bytes_received += received
        self._active_at = time.monotonic()

    def restart_size_limits(self) -> None:
        """Count towards the size limits from zero again, as for a new request."""
        self._sent = self._received = 0

    async def watch(self) -> NoReturn:
        """Wait until the connection has stood still for too long, or its rule or its secret is withdrawn."""
        while True:
            await asyncio.sleep(_CHECK_EVERY_S)
            self.require_allowed()
            self.secret()
            if time.monotonic() - self._active_at >= self.idle_timeout_s:
                raise EgressError(f"it stood still for {self.idle_timeout_s:,} s", 504)
