"""Keeps a port open in a sandbox for each of its project's TCP rules, and gives code their variables."""

from collections.abc import Collection, Mapping

from interpreter.common.tasks import Background
from interpreter.policy.tcp_rules import TcpRoute
from interpreter.sandbox.supervisor import LinkLost, Refused, Supervisor
from interpreter.sessions.jobs.active import ActiveJobs
from interpreter.sessions.results.hints import TcpAdvice

_TOO_OLD = (
    "This session's sandbox was started by an older release, and cannot open the ports of TCP rules. "
    "Create a new session."
)


class TcpPorts:
    """The ports of one sandbox's TCP rules. A project with no such rule costs it no call."""

    def __init__(self, jobs: ActiveJobs, background: Background) -> None:
        self._jobs, self._background = jobs, background
        self._routes: Mapping[str, TcpRoute] = {}
        self._supervisor: Supervisor | None = None
        self._asked_for: dict[str, int] = {}
        """The ports that the supervisor has opened, or is opening."""
        self._advice = TcpAdvice()
        self._hidden: list[str] = []
        """A note for each variable that something else sets."""
        self._pending_notes: list[str] = []

    def attach(self, supervisor: Supervisor, routes: Mapping[str, TcpRoute]) -> None:
        """Take a new link to a sandbox, whose open ports are not known, and open those of the rules."""
        self._supervisor, self._asked_for = supervisor, {}
        self.open(routes)

    def detach(self, supervisor: Supervisor) -> None:
        if self._supervisor is supervisor:
            self._supervisor = None

    def open(self, routes: Mapping[str, TcpRoute]) -> None:
        """Have the rules' ports opened before the next job is sent. One that failed is tried again."""
        if routes is not self._routes:
            self._routes = routes
            self._advice = TcpAdvice(tuple(name for route in routes.values() for name in route.variables))
        if not routes:
            return
        self._advise_jobs()
        ports = {prefix: route.local_port for prefix, route in routes.items()}
        if self._supervisor and ports != self._asked_for:
            self._asked_for = ports
            opening = self._background.spawn(self._listen(self._supervisor, ports))
            self._supervisor.hold_jobs_until(opening)

    async def _listen(self, supervisor: Supervisor, ports: dict[str, int]) -> None:
        is_open, problem = False, ""
        try:
            taken = await supervisor.listen(ports)
            is_open = not taken
            problem = " ".join(
                f"A process in the session has taken ${prefix}_PORT ({port}). End it, and try again."
                for prefix, port in ports.items()
                if port in taken
            )
        except Refused as refusal:
            problem = _TOO_OLD if refusal.code == "unknown_call" else ""
        except (LinkLost, TimeoutError):
            # The next job finds that out too, and reports it.
            pass
        if self._asked_for is ports:
            self._asked_for = ports if is_open else {}
            self._advice = self._advice._replace(problem=problem)
            self._advise_jobs()

    def _advise_jobs(self) -> None:
        if not (jobs := self._jobs.unfinished()):
            return
        for job in jobs:
            job.tcp_advice = self._advice
        while self._pending_notes:
            jobs[-1].note(self._pending_notes.pop())

    def variables(self, own: Collection[str], secrets: Collection[str]) -> dict[str, str]:
        """Return the rules' variables. A result tells of those that a secret or the session's `env` hides."""
        variables: dict[str, str] = {}
        hidden = []
        for route in self._routes.values():
            variables |= route.variables
            for name in route.variables:
                if hider := "a secret" if name in secrets else "the session's env" if name in own else None:
                    note = (
                        f"${name} is set by {hider}, and so does not lead to the TCP rule {route.rule.name}."
                    )
                    hidden.append(note)
        if hidden != self._hidden:
            self._hidden, self._pending_notes = hidden, hidden.copy()
            self._advise_jobs()
        return variables
