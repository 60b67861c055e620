"""A session's side of the egress proxy: accepts its sandbox's connections, and grants its environment."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from interpreter.common import limits
from interpreter.egress.postgres.proxy import PostgresProxy
from interpreter.egress.proxy import ProxyConnection
from interpreter.egress.request_record import EgressAuditor, RequestRecord
from interpreter.egress.service import EgressService
from interpreter.egress.tcp.proxy import TcpProxy
from interpreter.errors import Unavailable
from interpreter.policy.projects import Project, Projects
from interpreter.sandbox.supervisor import LinkLost, Refused, Supervisor
from interpreter.sandbox.tunnel import Tunnel
from interpreter.sessions.enforcement.approvals import Approvals
from interpreter.sessions.enforcement.egress_audit import EgressLog
from interpreter.sessions.enforcement.tcp_ports import TcpPorts
from interpreter.sessions.jobs.active import ActiveJobs, DryRunJobs
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.state.context import SessionContext

logger = logging.getLogger(__name__)
_RETRY_S = 1


class SessionEgress:
    """The proxy's `EgressContext` for one sandbox."""

    def __init__(
        self,
        context: SessionContext,
        jobs: ActiveJobs,
        approvals: Approvals,
        projects: Projects,
        egress_service: EgressService,
    ) -> None:
        self._record, self._background = context.record, context.background
        self._approvals, self._projects, self._egress_service = approvals, projects, egress_service
        self._egress_log = EgressLog(context, jobs, approvals, projects)
        self._tcp_ports = TcpPorts(jobs, context.background)
        self._tcp_proxy = TcpProxy(egress_service, self, context.settings.port)
        self._postgres_proxy = PostgresProxy(self._tcp_proxy)
        self._granted_for: object = None
        self._coordinator = context.coordinator
        self.open_connections = 0
        self._always_blocked = (
            None if self._record.has_egress else "this session was made with egress set to false"
        )

    @property
    def blocked_reason(self) -> str | None:
        return self._always_blocked or ("its node has lost its lease" if self._coordinator.refusal else None)

    def for_dry_run(self, job: Job[Any]) -> "SessionEgress":
        """Return the egress of a job's throwaway copy, which refuses everything."""
        egress = SessionEgress(
            job.context, DryRunJobs(job), self._approvals, self._projects, self._egress_service
        )
        egress._always_blocked = "a dry run has no network"
        return egress

    @property
    def project(self) -> Project:
        return self._projects.get(self._record.project_id)

    @property
    def session_id(self) -> str:
        return self._record.id

    @property
    def placeholder_seeds(self) -> Sequence[str]:
        return self._record.placeholder_seeds

    def audit(self, request: RequestRecord) -> AbstractContextManager[EgressAuditor]:
        return self._egress_log.audit(request)

    def update_granted_env(self) -> None:
        """Work out the variables that the project's policy and secrets give to the session's code.

        A session's own `env` wins over these, but not over a secret. The ports that they name are opened.
        """
        record, egress_service = self._record, self._egress_service
        self._tcp_ports.open(self.project.tcp)
        basis = (self.project, egress_service.secrets.for_project(record.project_id))
        if basis == self._granted_for:
            return
        own: dict[str, str] = {}
        # While its key is missing, a sandbox that is already running goes on, and this is tried each time.
        with suppress(Unavailable):
            own, self._granted_for = record.env, basis
        placeholders = egress_service.placeholders(self)
        variables = egress_service.environment(self) | self._tcp_ports.variables(own, placeholders)
        offered = {name: value for name, value in variables.items() if name not in own}
        # In place, as a preview's copy of the record shares this dictionary.
        record.granted_env.clear()
        record.granted_env.update(offered | placeholders)

    async def serve(self, supervisor: Supervisor) -> None:
        """Proxy a sandbox's connections until cancelled, or until the link is lost.

        Connections past the limit wait inside the sandbox.
        """
        slots = asyncio.Semaphore(limits.MAX_EGRESS_CONNECTIONS)
        connections: set[asyncio.Task[None]] = set()
        self._tcp_ports.attach(supervisor, self.project.tcp)
        try:
            while await slots.acquire() and (accepted := await self._accept(supervisor)):
                serving = self._background.spawn(self._serve_one(*accepted))
                connections.add(serving)
                serving.add_done_callback(connections.discard)
                serving.add_done_callback(lambda _: slots.release())
        finally:
            self._tcp_ports.detach(supervisor)
            for serving in connections:
                serving.cancel()

    async def _accept(self, supervisor: Supervisor) -> tuple[Tunnel, str | None] | None:
        """Wait for the sandbox's next connection. Return None if there will be no more."""
        while True:
            try:
                return await supervisor.accept()
            except (LinkLost, Refused):
                return None
            except Exception:
                logger.exception("cannot accept a sandbox's connection", extra={"session": self._record.id})
                await asyncio.sleep(_RETRY_S)

    async def _serve_one(self, tunnel: Tunnel, rule: str | None) -> None:
        """Serve a connection to the HTTP proxy's port, or to that of a TCP rule."""
        self.open_connections += 1
        try:
            # An error that passes through the tunnel resets the connection.
            with suppress(ConnectionError):
                async with tunnel:
                    await self._pass_on(tunnel, rule)
        finally:
            self.open_connections -= 1

    async def _pass_on(self, tunnel: Tunnel, rule: str | None) -> None:
        if rule is None:
            await ProxyConnection(self._egress_service, self).serve(tunnel)
        elif (route := self.project.tcp.get(rule)) and route.is_postgres:
            await self._postgres_proxy.serve(route, tunnel)
        else:
            await self._tcp_proxy.serve(rule, tunnel)
