"""Prometheus metrics and OpenTelemetry spans. Neither holds code, outputs, names or a URL's path."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)

from interpreter import __version__

tracer = trace.get_tracer("cellblock", __version__)

_PROPAGATOR = TraceContextTextMapPropagator()

_REGISTRY = CollectorRegistry()
ProcessCollector(registry=_REGISTRY)
_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10, 60, 300)


def _counter(name: str, description: str, *labels: str) -> Counter:
    return Counter(f"cellblock_{name}", description, labels, registry=_REGISTRY)


def _histogram(name: str, description: str, *labels: str) -> Histogram:
    return Histogram(f"cellblock_{name}_seconds", description, labels, registry=_REGISTRY, buckets=_BUCKETS_S)


REQUESTS = _counter("http_requests", "Requests to the API.", "route", "status")
REQUEST_TIME = _histogram("http_request", "How long requests to the API took.", "route")
JOBS = _counter("executions", "Cells and commands that have ended.", "project", "kind", "status")
JOB_TIME = _histogram("execution", "How long cells and commands ran.", "project", "kind")
EGRESS = _counter("egress_requests", "Outbound requests, tunnels and TCP connections.", "project", "outcome")
EGRESS_BYTES = _counter("egress_bytes", "What they carried.", "project", "direction")
STATEMENTS = _counter("sql_statements", "Statements that were sent to PostgreSQL.", "project")
APPROVALS = _counter("approvals", "Approvals that have been settled.", "project", "status")
RATE_LIMITED = _counter("rate_limited", "Refusals by a project's rate limits.", "project", "limit")
ALERTS = _counter("alerts", "Attempts to deliver alerts, and alerts that were dropped.", "project", "outcome")
TRACE_EVENTS = _counter("trace_events", "What gVisor's traces have reported.", "project", "outcome")
USED_CPU = _counter("usage_cpu_seconds", "Sandboxes' CPU time.", "project", "user")
USED_MEMORY = _counter("usage_memory_mb_seconds", "Sandboxes' memory over time.", "project", "user")
USED_EXECUTIONS = _counter("usage_executions", "Cells and commands that were started.", "project", "user")
USED_EGRESS = _counter("usage_egress_bytes", "Bytes through the proxy.", "project", "user")
SAVED_BYTES = Gauge(
    "cellblock_usage_saved_bytes", "Saved sessions and snapshots.", ("project", "user"), registry=_REGISTRY
)
MOVES = _counter("session_moves", "Sessions that have left this node.", "reason")
TAKEOVERS = _counter("session_takeovers", "Sessions that were taken from a dead node.", "state")
FORWARDED = _counter("forwarded_requests", "Requests that were passed to another node.", "outcome")
CLUSTER_CALL_TIME = _histogram("cluster_call", "How long calls to the cluster's stores took.", "store")


def start_cluster_counters() -> None:
    """Serve a node's counters from zero. Prometheus sees no increase in a series' first sample."""
    for counter, values in (
        (MOVES, ("drain", "idle", "cannot_restore", "requested")),
        (TAKEOVERS, ("awake", "hibernated")),
        (FORWARDED, ("ok", "failed")),
    ):
        for value in values:
            counter.labels(value)


class _ProjectCollector:
    """A Prometheus collector of one project's samples, or of all if `project_id` is None."""

    def __init__(self, metrics: Iterable[Metric], project_id: str | None, user_id: str | None) -> None:
        self._metrics, self._project_id, self._user_id = metrics, project_id, user_id

    def collect(self) -> Iterator[Metric]:
        for metric in self._metrics:
            visible = (s for s in metric.samples if self._project_id in (None, s.labels.get("project")))
            own = (s for s in visible if self._user_id in (None, s.labels.get("user", self._user_id)))
            metric.samples = [sample for sample in own if not sample.name.endswith("_created")]
            if metric.samples:
                yield metric


def render_metrics(gauges: Iterable[Metric], project_id: str | None, user_id: str | None = None) -> bytes:
    """Render the metrics as Prometheus text: one project's or all, with one user's usage or everyone's."""
    return generate_latest(_ProjectCollector([*gauges, *_REGISTRY.collect()], project_id, user_id))


def request_span(
    method: str, route: str, parent: str | None, state: str | None
) -> AbstractContextManager[object]:
    """Open the span of an HTTP request. `parent` and `state` are its `traceparent` and `tracestate`.

    Exceptions are not recorded in the span, as their messages may quote a request.
    """
    context = (
        _PROPAGATOR.extract({"traceparent": parent, "tracestate": state or ""}, Context())
        if parent
        else Context()
    )
    attributes = {"http.request.method": method, "http.route": route}
    return tracer.start_as_current_span(
        f"{method} {route}",
        context,
        trace.SpanKind.SERVER,
        attributes,
        record_exception=False,
        set_status_on_exception=False,
    )


def record_response_status(status: int) -> None:
    """Record a response's status on the current span."""
    (span := trace.get_current_span()).set_attribute("http.response.status_code", status)
    if status >= 500:
        span.set_status(trace.StatusCode.ERROR)


def trace_id(span: trace.Span) -> str | None:
    """Return a span's trace id in hex, or None if it is part of no trace."""
    context = span.get_span_context()
    return trace.format_trace_id(context.trace_id) if context.is_valid else None


@contextmanager
def export_spans(endpoint: str | None) -> Iterator[None]:
    """Export spans to an OTLP endpoint for the length of a `with` block.

    Without an endpoint, spans only carry the caller's trace id to the audit log.
    """
    if endpoint is None:
        yield
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    defaults = Resource.create({"service.name": "cellblock", "service.version": __version__})
    provider = TracerProvider(
        resource=defaults.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
    )
    exporter = OTLPSpanExporter(endpoint.removesuffix("/v1/traces") + "/v1/traces")
    provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()
