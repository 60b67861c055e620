"""The alert rules and the dashboard's queries, by Prometheus's own tool.

test_chart.py checks that real nodes serve every series that they read.
"""

import json

import pytest

from tests.kubernetes.chart import ALERTS, alert_rules, dashboard_queries
from tests.support import kubernetes

pytestmark = pytest.mark.kubernetes
# An hour of one node's samples, by the minute.
HEALTHY = {
    "up{}": "1x60",
    "cellblock_node_lease_held{}": "1x60",
    "cellblock_node_draining{}": "0x60",
    "cellblock_sessions{}": "3x60",
    'cellblock_cluster_store_up{store="objects"}': "1x60",
    'cellblock_cluster_call_seconds_bucket{store="database",le="0.25"}': "0+60x60",
    'cellblock_cluster_call_seconds_bucket{store="database",le="1.0"}': "0+60x60",
    'cellblock_cluster_call_seconds_bucket{store="database",le="+Inf"}': "0+60x60",
    'cellblock_session_takeovers_total{state="awake"}': "0x60",
    'cellblock_session_moves_total{reason="cannot_restore"}': "0x60",
    'cellblock_forwarded_requests_total{outcome="ok"}': "0+60x60",
    'cellblock_forwarded_requests_total{outcome="failed"}': "0+1x60",
    'cellblock_http_requests_total{status="200"}': "0+60x60",
    'cellblock_http_requests_total{status="503"}': "0+1x60",
    "cellblock_memory_limit_bytes{}": "100x60",
    "cellblock_memory_spare_bytes{}": "50x60",
}
FAULTS = {
    "CellblockDown": {"up{}": "0x60"},
    "CellblockLeaseLost": {"cellblock_node_lease_held{}": "0x60"},
    "CellblockStoreUnreachable": {'cellblock_cluster_store_up{store="objects"}': "0x60"},
    "CellblockStoreSlow": {'cellblock_cluster_call_seconds_bucket{store="database",le="0.25"}': "0+30x60"},
    "CellblockAwakeSessionsLost": {'cellblock_session_takeovers_total{state="awake"}': "0x55 1x4"},
    "CellblockSessionsCannotBeRestored": {'cellblock_session_moves_total{reason="cannot_restore"}': "0+1x60"},
    "CellblockDrainStuck": {"cellblock_node_draining{}": "1x60"},
    "CellblockForwardingFails": {'cellblock_forwarded_requests_total{outcome="failed"}': "0+10x60"},
    "CellblockRequestsFail": {'cellblock_http_requests_total{status="503"}': "0+10x60"},
    "CellblockMemoryShort": {"cellblock_memory_spare_bytes{}": "5x60"},
}


def scenario(changes, firing):
    series = [
        {"series": name.replace("{", '{job="cellblock",instance="node",'), "values": values}
        for name, values in (HEALTHY | changes).items()
    ]
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "60m",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing],
    }
    return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}


def test_each_alert_fires_for_its_own_fault_and_none_for_a_healthy_node(tmp_path):
    assert [rule["alert"] for rule in alert_rules()] == list(FAULTS)
    tests = [scenario({}, []), *(scenario(changes, [name]) for name, changes in FAULTS.items())]
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    assert "SUCCESS" in kubernetes.run("promtool", "test", "rules", tmp_path / "tests.yml")


def test_the_dashboards_queries_are_valid(tmp_path):
    queries = [query.replace("$__rate_interval", "1m") for query in dashboard_queries()]
    rules = [{"record": f"query_{at}", "expr": query} for at, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert queries
    assert f"{len(queries)} rules found" in kubernetes.run(
        "promtool", "check", "rules", tmp_path / "rules.yml"
    )
