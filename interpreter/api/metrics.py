"""The Prometheus endpoint."""

from collections import Counter

from prometheus_client.core import GaugeMetricFamily

from interpreter.api.base_handlers import Services
from interpreter.api.routing import BytesReply, Routes
from interpreter.common.limits import MIB
from interpreter.observability import telemetry
from interpreter.policy.roles import Principal
from interpreter.sessions.manager import SessionManager

routes = Routes()


def _gauge(
    name: str, help_text: str, labels: list[str], counts: Counter[tuple[str, ...]]
) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"cellblock_{name}", help_text, labels=labels)
    for values, count in counts.items():
        gauge.add_metric(values, count)
    return gauge


@routes.add("GET", "/metrics", "read", {200: "text/plain"})
async def get_metrics(services: Services, manager: SessionManager, principal: Principal) -> BytesReply:
    """Get Prometheus metrics: the server's for the operator, and for others their project's."""
    principal.require_unbound("read its project's metrics")
    sessions = manager.directory.loaded_in_reach(principal)
    states: Counter[tuple[str, ...]] = Counter({(principal.project_id, "running"): 0})
    states.update((s.record.project_id, "frozen" if s.is_frozen else s.record.state) for s in sessions)
    for project_id, count in manager.directory.unloaded_counts(principal).items():
        states[project_id, "hibernated"] += count
    jobs: Counter[tuple[str, ...]] = Counter(
        (s.record.project_id, "awaiting_approval" if job.awaited_approval else job.model.status)
        for s in sessions
        for job in s.jobs.unfinished()
    )
    ready: Counter[tuple[str, ...]] = Counter()
    for pool in manager.pool_status(principal):
        ready[pool.image,] += pool.ready
    gauges = [
        _gauge("sessions", "Open sessions.", ["project", "state"], states),
        _gauge(
            "unfinished_executions", "Cells and commands that have not ended.", ["project", "status"], jobs
        ),
        _gauge("pool_ready", "Sandboxes waiting in the pool.", ["image"], ready),
        GaugeMetricFamily(
            "cellblock_memory_limit_bytes", "total_memory_mb.", manager.admission.total_memory_mb * MIB
        ),
        GaugeMetricFamily(
            "cellblock_memory_spare_bytes", "What is left of it.", manager.admission.spare_bytes()
        ),
    ]
    if services.forwarder:
        gauges += services.forwarder.node.gauges()
    only_project = None if principal.is_operator else principal.project_id
    text = telemetry.render_metrics(gauges, only_project, principal.reader)
    return BytesReply("text/plain; version=0.0.4; charset=utf-8", text)
