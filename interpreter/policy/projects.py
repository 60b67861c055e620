"""Projects, each with its policy made ready for use."""

import math
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Literal
from urllib.parse import urlsplit

from interpreter.common import limits
from interpreter.errors import Conflict, Invalid, NotFound, TooMany
from interpreter.models import admin as admin_models
from interpreter.models.admin import Policy, ProjectRequest
from interpreter.observability import telemetry
from interpreter.policy.egress_rules import EgressRules, Rule
from interpreter.policy.guards import CodeRule, Guards, check_judge
from interpreter.policy.ledger import Ledger
from interpreter.policy.rates import Bucket
from interpreter.policy.roles import DEFAULT_PROJECT, Principal
from interpreter.store import chain
from interpreter.store.registry import Key

RateLimit = Literal["requests_per_minute", "executions_per_minute", "egress_requests_per_minute"]
_KIND = "project"


class _Stored(admin_models.Project):
    format: Literal[1] = 1


@contextmanager
def _rule(label: str) -> Iterator[str]:
    try:
        yield label
    except ValueError as error:
        raise Invalid("invalid_policy", f"The policy was refused. {label}: {error}.") from None


def _compile(policy: Policy, common: Sequence[Rule]) -> tuple[EgressRules, Guards]:
    egress, code = [], []
    for number, rule in enumerate(policy.egress):
        # A mistaken user name or password is not repeated.
        with _rule(f"egress[{number}] ({rule.match.rpartition('@')[2][:100]})") as label:
            egress.append(Rule.parse(label, rule))
    for action in ("deny", "approve"):
        for number, pattern in enumerate(getattr(policy, action)):
            with _rule(f"{action}[{number}] ({pattern[:100]})") as label:
                code.append(CodeRule.parse(label, action, pattern))
    if policy.judge:
        with _rule("judge.url"):
            check_judge(policy.judge)
    return EgressRules([*egress, *common]), Guards(code, policy.judge)


class Project:
    """A change of policy makes a new one, with the same buckets."""

    def __init__(self, stored: _Stored, common: Sequence[Rule], buckets: defaultdict[str, Bucket]) -> None:
        self.stored, self.id, self.policy, self.buckets = stored, stored.id, stored.policy, buckets
        self.egress, self.guards = _compile(stored.policy, common)

    def view(self, *, is_for_operator: bool) -> admin_models.Project:
        """A judge's URL may hold a credential, so others get its host only."""
        view = admin_models.Project.model_validate(self.stored.model_dump())
        if view.policy.judge and not is_for_operator:
            parts = urlsplit(view.policy.judge.url)
            view.policy.judge.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        return view

    def spend(self, limit: RateLimit) -> None:
        if wait_s := self.buckets[limit].take(per_minute := getattr(self.policy, limit)):
            telemetry.RATE_LIMITED.labels(self.id, limit).inc()
            message = (
                f"The project is past its {limit} of {per_minute:,}. Try again in {math.ceil(wait_s)} s."
            )
            raise TooMany("rate_limited", message, retry_after_s=math.ceil(wait_s))

    def require_quota(self, quota: str, wanted: Callable[[], int]) -> None:
        """`wanted` gives what would be in use."""
        if (most := getattr(self.policy, quota)) is not None and wanted() > most:
            message = (
                f"That would take the project past its {quota} of {most:,}. Delete what it no longer needs."
            )
            raise TooMany("quota_exceeded", message, retry_after_s=10)


class Projects:
    def __init__(self, ledger: Ledger, common_rules: Sequence[Rule]) -> None:
        """`common_rules` hold in every project, besides its own."""
        self._ledger, self._common = ledger, common_rules
        self.by_id: dict[str, Project] = {}

    def _prepare(self, stored: _Stored) -> Project:
        earlier = self.by_id.get(stored.id)
        return Project(stored, self._common, earlier.buckets if earlier else defaultdict(Bucket))

    async def load(self) -> None:
        name, beginning = DEFAULT_PROJECT, datetime.fromtimestamp(0, UTC)
        default = _Stored(id=name, org=name, name=name, policy=Policy(), created_at=beginning)
        for stored in [default, *sorted(await self._ledger.load(_KIND, _Stored), key=lambda p: p.created_at)]:
            self.by_id[stored.id] = self._prepare(stored)

    def get(self, project_id: str) -> Project:
        if project := self.by_id.get(project_id):
            return project
        raise NotFound("project_not_found", "The project was deleted.")

    def find(self, principal: Principal, id_or_name: str) -> Project:
        reached = [p for p in self.by_id.values() if principal.is_operator or p.id == principal.project_id]
        found = [p for p in reached if p.id == id_or_name.lower()] or [
            p for p in reached if p.stored.name == id_or_name
        ]
        if len(found) > 1:
            raise Conflict(
                "project_conflict", "Several organisations have a project of that name. Use its id."
            )
        if not found:
            message = f"There is no project {id_or_name[:128]!r}. List them with GET /v1/projects."
            raise NotFound("project_not_found", message)
        return found[0]

    async def _store(self, principal: Principal, act: str, stored: _Stored) -> Project:
        project = self._prepare(stored)
        await self._ledger.change(
            {(_KIND, stored.id): stored},
            chain.entry(act, stored.id, actor=principal.actor, project=project.view(is_for_operator=False)),
            then=lambda: self.by_id.update({stored.id: project}),
        )
        return project

    async def create(self, principal: Principal, request: ProjectRequest) -> Project:
        async with self._ledger.turn:
            if any((p.stored.org, p.stored.name) == (request.org, request.name) for p in self.by_id.values()):
                message = f"The organisation has a project {request.name!r}. Choose another name."
                raise Conflict("project_conflict", message)
            if len(self.by_id) >= limits.MAX_PROJECTS:
                raise TooMany("too_many_projects", f"A server may have {limits.MAX_PROJECTS:,}. Delete some.")
            stored = _Stored(id=str(uuid.uuid4()), created_at=datetime.now(UTC), **dict(request))
            return await self._store(principal, "project_created", stored)

    async def set_policy(self, principal: Principal, project_id: str, policy: Policy) -> Project:
        async with self._ledger.turn:
            stored = self.get(project_id).stored.model_copy(update={"policy": policy})
            return await self._store(principal, "policy_set", stored)

    def key_of(self, project_id: str) -> Key:
        return _KIND, project_id
