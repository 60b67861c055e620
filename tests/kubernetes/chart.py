"""The chart, and the files for monitoring that it carries."""

import json
import re

import yaml

from tests.support import kubernetes

CHART = kubernetes.ROOT / "deploy/helm/cellblock"
ALERTS, DASHBOARD = CHART / "monitoring/alerts.yml", CHART / "monitoring/dashboard.json"


def alert_rules():
    return [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]


def dashboard_queries():
    panels = json.loads(DASHBOARD.read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel.get("targets", ())]


def watched_series():
    """Yield each series that an alert or a panel reads: its name, and the labels that it must have."""
    for query in [*dashboard_queries(), *(rule["expr"] for rule in alert_rules())]:
        for name, matchers in re.findall(r"\b((?:cellblock|process)_\w+)(\{.*?\})?", query):
            labels = dict(re.findall(r'(\w+)="(.*?)"', matchers))
            labels.pop("job", None)
            yield name, labels
