"""Projects, each with its policy compiled for use."""

import math
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import product
from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field

from interpreter.common import limits
from interpreter.errors import Conflict, Invalid, NotFound, TooMany
from interpreter.models import admin as admin_models
from interpreter.models.admin import ProjectRequest
from interpreter.models.policy import AlertRule, AlertType, Judge, Policy
from interpreter.observability import telemetry
from interpreter.policy.alerts import Alert, RaisedAlerts, check_webhook
from interpreter.policy.audited_store import AuditedStore
from interpreter.policy.egress_rules import EgressRules, Rule
from interpreter.policy.guards import CodeRule, Guards, check_judge
from interpreter.policy.rate_limiter import RateLimiter
from interpreter.policy.roles import DEFAULT_PROJECT, Principal
from interpreter.policy.tcp_rules import TcpRoute, assign_local_ports
from interpreter.store import audit_chain
from interpreter.store.registry import DocumentKey, Registry

RateLimit = Literal[
    "requests_per_minute", "executions_per_minute", "egress_requests_per_minute", "statements_per_minute"
]
PROJECT_KIND = "project"


class _StoredProject(admin_models.Project):
    """A project as the database holds it."""

    format: Literal[1] = 1
    local_ports: dict[str, int] = Field(default_factory=dict)
    """The port of each TCP rule inside a sandbox, which stays the same when other rules change."""


def project_in_use() -> Conflict:
    return Conflict("project_conflict", "The project has sessions, snapshots or volumes. Delete those first.")


@contextmanager
def _reporting_invalid_rule(label: str) -> Iterator[str]:
    try:
        yield label
    except ValueError as error:
        raise Invalid("invalid_policy", f"The policy was refused. {label}: {error}.") from None


def _compile(policy: Policy, common_rules: Sequence[Rule]) -> tuple[EgressRules, Guards]:
    egress, code = [], []
    for number, rule in enumerate(policy.egress):
        # A mistaken user name or password is not repeated.
        with _reporting_invalid_rule(f"egress[{number}] ({rule.match.rpartition('@')[2][:100]})") as label:
            egress.append(Rule.parse(label, rule))
    for action in ("deny", "approve"):
        for number, pattern in enumerate(getattr(policy, action)):
            with _reporting_invalid_rule(f"{action}[{number}] ({pattern[:100]})") as label:
                code.append(CodeRule.parse(label, action, pattern))
    if policy.judge:
        with _reporting_invalid_rule("judge.url"):
            check_judge(policy.judge)
    for number, alerts in enumerate(policy.alerts):
        with _reporting_invalid_rule(f"alerts[{number}].url"):
            check_webhook(alerts.url)
    return EgressRules([*egress, *common_rules]), Guards(code, policy.judge)


def _compile_tcp(policy: Policy, local_ports: Mapping[str, int]) -> dict[str, TcpRoute]:
    routes: dict[str, TcpRoute] = {}
    for number, rule in enumerate(policy.tcp):
        with _reporting_invalid_rule(f"tcp[{number}] ({rule.name})"):
            route = TcpRoute.parse(rule, local_ports)
            if routes.setdefault(route.prefix, route) is not route:
                raise ValueError(f"an earlier rule has ${route.prefix}_HOST too. Choose another name")
    return routes


class Project:
    """A project with its compiled policy. A change of policy makes a new one, with the same rate limiters."""

    def __init__(
        self,
        stored: _StoredProject,
        common_rules: Sequence[Rule],
        rate_limiters: defaultdict[str, RateLimiter],
        registry: Registry,
        raised_alerts: RaisedAlerts,
    ) -> None:
        self._registry, self._raised_alerts = registry, raised_alerts
        self.stored, self.id, self.policy, self.rate_limiters = (
            stored,
            stored.id,
            stored.policy,
            rate_limiters,
        )
        self.egress, self.guards = _compile(stored.policy, common_rules)
        self.tcp = _compile_tcp(stored.policy, stored.local_ports)
        """The TCP rules, by the prefix of their variables."""

    def view(self, *, is_for_operator: bool) -> admin_models.Project:
        """Return the project as the API shows it.

        The URL of a judge or a webhook may hold a credential, so all but the operator get its host only.
        """
        view = admin_models.Project.model_validate(self.stored.model_dump())
        with_urls: list[Judge | AlertRule | None] = [view.policy.judge, *view.policy.alerts]
        for rule in () if is_for_operator else filter(None, with_urls):
            parts = urlsplit(rule.url)
            rule.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        return view

    def enforce_rate_limit(self, limit: RateLimit) -> None:
        """Count one use against a rate limit, or raise `TooMany`. Each node has an equal share of it."""
        per_minute = getattr(self.policy, limit)
        if wait_s := self.rate_limiters[limit].take(per_minute / self._registry.sharers):
            telemetry.RATE_LIMITED.labels(self.id, limit).inc()
            message = (
                f"The project is past its {limit} of {per_minute:,}. Try again in {math.ceil(wait_s)} s."
            )
            raise TooMany("rate_limited", message, retry_after_s=math.ceil(wait_s))

    def webhooks(self, alert: AlertType) -> list[str]:
        return list(dict.fromkeys(rule.url for rule in self.policy.alerts if alert in rule.on))

    def alert(self, kind: AlertType, subject: str, /, **fields: object) -> None:
        """Raise an alert, if the policy wants it. One with the same `subject` as a recent one is dropped."""
        if self.webhooks(kind):
            self._raised_alerts.add(Alert(self.id, kind, subject, datetime.now(UTC), fields))

    def note_usage(self, quota: str, used: float) -> None:
        """Raise an alert if this much would nearly spend a quota."""
        if (limit := getattr(self.policy, quota)) and used >= limits.NEARLY_SPENT * limit:
            self.alert(
                "quota_nearly_spent", f"{quota} {limit}", quota=quota, used=math.ceil(used), limit=limit
            )

    def require_quota(self, quota: str, usage: Callable[[], int]) -> None:
        """Raise `TooMany` if a quota would be exceeded. `usage` returns what would then be in use."""
        if (limit := getattr(self.policy, quota)) is None:
            return
        self.note_usage(quota, used := usage())
        if used > limit:
            message = (
                f"That would take the project past its {quota} of {limit:,}. Delete what it no longer needs."
            )
            raise TooMany("quota_exceeded", message, retry_after_s=10)


class Projects:
    """All of a server's projects, held in memory and stored on each change."""

    def __init__(self, store: AuditedStore, common_rules: Sequence[Rule]) -> None:
        """Take the `common_rules` for egress that hold in every project, besides its own."""
        self._store, self._common_rules = store, common_rules
        self.by_id: dict[str, Project] = {}
        self.raised_alerts = RaisedAlerts()
        self.have_alerts = False
        self._ids_by_label: dict[tuple[str | None, str], list[str]] | None = None

    def _build(self, stored: _StoredProject) -> Project:
        previous = self.by_id.get(stored.id)
        rate_limiters = previous.rate_limiters if previous else defaultdict(RateLimiter)
        return Project(stored, self._common_rules, rate_limiters, self._store.registry, self.raised_alerts)

    async def load(self) -> None:
        """Load the stored projects. The default project always exists."""
        name, epoch = DEFAULT_PROJECT, datetime.fromtimestamp(0, UTC)
        default = _StoredProject(id=name, org=name, name=name, policy=Policy(), created_at=epoch)
        self._apply([default], [])
        await self._store.watch(PROJECT_KIND, _StoredProject, self._apply)

    def _apply(self, changed: list[_StoredProject], removed_ids: list[str]) -> None:
        self._ids_by_label = None
        for project_id in removed_ids:
            self.by_id.pop(project_id, None)
        for stored in sorted(changed, key=lambda project: project.created_at):
            self.by_id[stored.id] = self._build(stored)
            self.raised_alerts.forget_repeats(stored.id)
        self.have_alerts = any(project.policy.alerts for project in self.by_id.values())

    def check(self, policy: Policy) -> None:
        """Raise `Invalid` if a policy's rules would be refused."""
        _compile(policy, self._common_rules)
        _compile_tcp(policy, assign_local_ports(policy.tcp, {}))

    def get(self, project_id: str) -> Project:
        """Return a project by its id, with no check of access, or raise `NotFound`."""
        if project := self.by_id.get(project_id):
            return project
        raise NotFound("project_not_found", "The project was deleted.")

    def alert(self, project_id: str, kind: AlertType, subject: str, /, **fields: object) -> None:
        if project := self.by_id.get(project_id):
            project.alert(kind, subject, **fields)

    def labelled(self, label: str, org: str | None = None) -> Project | None:
        """Return the project that a setting names by its id, its name or `org/name`, within `org` if given.

        A name that several organisations use stands for none of their projects.
        """
        if self._ids_by_label is None:
            self._ids_by_label = defaultdict(list)
            for stored in (project.stored for project in self.by_id.values()):
                for key in product(
                    (None, stored.org), {stored.id, stored.name, f"{stored.org}/{stored.name}"}
                ):
                    self._ids_by_label[key].append(stored.id)
        ids = self._ids_by_label.get((org, label), ())
        return self.by_id.get(ids[0]) if len(ids) == 1 else None

    def find(self, principal: Principal, id_or_name: str) -> Project:
        """Return a project that the principal can see, by its id or name."""
        visible = [p for p in self.by_id.values() if principal.is_operator or p.id == principal.project_id]
        found = [p for p in visible if p.id == id_or_name.lower()] or [
            p for p in visible if p.stored.name == id_or_name
        ]
        if len(found) > 1:
            raise Conflict(
                "project_conflict", "Several organisations have a project of that name. Use its id."
            )
        if not found:
            message = f"There is no project {id_or_name[:128]!r}. List them with GET /v1/projects."
            raise NotFound("project_not_found", message)
        return found[0]

    async def _save(self, principal: Principal, audit_type: str, stored: _StoredProject) -> Project:
        local_ports = assign_local_ports(stored.policy.tcp, stored.local_ports)
        stored = stored.model_copy(update={"local_ports": local_ports})
        project = self._build(stored)
        await self._store.commit(
            {(PROJECT_KIND, stored.id): stored},
            audit_chain.entry(
                audit_type, stored.id, actor=principal.actor, project=project.view(is_for_operator=False)
            ),
        )
        return project

    async def create(self, principal: Principal, request: ProjectRequest) -> Project:
        async with self._store.changing():
            if any((p.stored.org, p.stored.name) == (request.org, request.name) for p in self.by_id.values()):
                message = f"The organisation has a project {request.name!r}. Choose another name."
                raise Conflict("project_conflict", message)
            if len(self.by_id) >= limits.MAX_PROJECTS:
                raise TooMany("too_many_projects", f"A server may have {limits.MAX_PROJECTS:,}. Delete some.")
            stored = _StoredProject(id=str(uuid.uuid4()), created_at=datetime.now(UTC), **dict(request))
            return await self._save(principal, "project_created", stored)

    async def set_policy(self, principal: Principal, project_id: str, policy: Policy) -> Project:
        async with self._store.changing():
            stored = self.get(project_id).stored.model_copy(update={"policy": policy})
            return await self._save(principal, "policy_set", stored)

    def key_of(self, project_id: str) -> DocumentKey:
        """Return the key that a project is stored under."""
        return PROJECT_KIND, project_id
