"""Finds which node holds a session, and remembers that for the next request."""

import time
from collections.abc import Collection
from typing import NamedTuple

from interpreter.cluster import entries
from interpreter.cluster.holdings import Holdings
from interpreter.cluster.membership import Membership
from interpreter.cluster.peers import Peers, hops
from interpreter.cluster.publisher import Publisher
from interpreter.errors import ClusterUnavailable
from interpreter.sessions.state.coordinator import Elsewhere, Search
from interpreter.store.cluster import directory
from interpreter.store.cluster.database import ClusterDatabase
from interpreter.store.cluster.directory import Location
from interpreter.store.rows import Alias

_MAX_ROUTES = 50_000
_ASKING_S = 2
_RouteKey = tuple[str | None, tuple[Alias, ...]]


class _Route(NamedTuple):
    session_id: str
    project_id: str
    node_id: str


def no_node_serves() -> ClusterUnavailable:
    message = "This node is draining, and no other is serving. Try again."
    return ClusterUnavailable("node_draining", message, retry_after_s=2)


class Locator:
    """Answers a `Search` from the directory or, while that is away, by asking the other nodes."""

    def __init__(
        self,
        database: ClusterDatabase,
        membership: Membership,
        peers: Peers,
        holdings: Holdings,
        publisher: Publisher,
    ) -> None:
        self._database, self._membership, self._peers = database, membership, peers
        self._holdings, self._publisher = holdings, publisher
        self._routes: dict[_RouteKey, _Route] = {}

    def follow_known_route(self, search: Search) -> None:
        """Raise `Elsewhere` for a remembered route. A forwarded request follows none, or it might circle."""
        if hops.get() or (route := self._routes.get((search.project_id, search.aliases))) is None:
            return
        node = self._membership.nodes.get(route.node_id)
        if (
            node
            and node.is_live
            and route.session_id not in self._holdings
            and _may_reach(search, route.project_id, route.session_id)
        ):
            raise Elsewhere(route.node_id, route.session_id, search)

    def forget(self, elsewhere: Elsewhere) -> None:
        """Drop the route that led to a node which did not have the session."""
        if elsewhere.search:
            self._routes.pop((elsewhere.search.project_id, elsewhere.search.aliases), None)

    async def locate(self, search: Search) -> str | None:
        """Return the id of a session that this node holds or may claim. Raise `Elsewhere` for another's."""
        if refusal := self._membership.lease.refusal:
            raise refusal
        held = next(
            (value for kind, value in search.aliases if kind == "id" and value in self._holdings), None
        )
        if held:
            self._holdings[held].used_at = time.monotonic()
            return held
        found = await self._find(search)
        if found is None or not _may_reach(search, found.project_id, found.id):
            return None
        if holding := self._holdings.get(found.id):
            # It may have closed, and freed its name.
            await self._publisher.write_entry(holding)
            holding.used_at = time.monotonic()
        elif found.node and found.node.is_live and found.node.id != self._membership.id:
            self._membership.note(found.node)
            if not found.is_closed:
                self._remember(search, _Route(found.id, found.project_id, found.node.id))
            raise Elsewhere(found.node.id, found.id, search)
        else:
            self.place(must_stay=False)
        return found.id

    async def _find(self, search: Search) -> Location | None:
        project_id, aliases = search.project_id, search.aliases
        try:
            return await self._database.read(
                lambda c: directory.locate(c, project_id, aliases, or_closed=search.or_closed)
            )
        except ClusterUnavailable:
            question = {"project_id": project_id, "aliases": aliases}
            answers = await self._peers.call_each(
                dict.fromkeys(self._membership.others(), question), "find_held", _ASKING_S
            )
            for node, answer in answers.items():
                if answer:
                    return Location(answer[0], answer[1], False, node)
            raise

    def find_held(self, project_id: str | None, aliases: Collection[Alias]) -> tuple[str, str] | None:
        """Return the id and the project of an open session of this node's that has one of these aliases."""
        for record in (
            holding.record for holding in self._holdings.values() if holding.record.state != "closed"
        ):
            if Alias("id", record.id) in aliases or (
                project_id in (None, record.project_id) and entries.aliases(record) & {*aliases}
            ):
                return record.id, record.project_id
        return None

    def _remember(self, search: Search, route: _Route) -> None:
        self._routes[search.project_id, search.aliases] = route
        if len(self._routes) > _MAX_ROUTES:
            del self._routes[next(iter(self._routes))]

    def place(self, *, must_stay: bool) -> None:
        """Raise `Elsewhere` if a new session, or one that no node holds, had better be another node's."""
        membership = self._membership
        if membership.is_draining:
            if must_stay or (other := membership.roomy_other()) is None:
                raise no_node_serves()
            raise Elsewhere(other.id)
        if not (must_stay or hops.get()) and (other := membership.roomier_other()):
            raise Elsewhere(other.id, is_optional=True)


def _may_reach(search: Search, project_id: str, session_id: str) -> bool:
    return search.principal is None or search.principal.can_access(project_id, session_id)
