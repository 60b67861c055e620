"""What the chart makes of its values, and which values it refuses. No pod runs."""

import json

import pytest
import yaml

from interpreter import settings
from interpreter.sandbox.ownership import SANDBOX
from tests.kubernetes.chart import CHART, alert_rules
from tests.support import kubernetes

pytestmark = pytest.mark.kubernetes
LEAST = {"image": {"repository": "cellblock"}, "objectStore": {"url": "s3://bucket/prefix"}}
CONTROLLER = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "ingress"}}}
INGRESS = {"enabled": True, "host": "cellblock.example.com", "portsDomain": "apps.example.net"}
REACHABLE = {"networkPolicy": {"clients": [CONTROLLER]}}
PODS = {"runtime_class": "gvisor", "kubernetes_images": {"default": "team/kernel:1"}}
EVERYTHING = {
    "backend": "kubernetes",
    "settings": {**PODS, "base_path": "/code"},
    "imagePullSecrets": [{"name": "registry"}],
    "objectStore": {"url": "gs://bucket", "secretName": "store"},
    "autoscaling": {"enabled": True},
    "podDisruptionBudget": {"maxUnavailable": "25%"},
    "ingress": {**INGRESS, "className": "nginx", "tlsSecretName": "tls", "portsTlsSecretName": "wildcard"},
    "networkPolicy": {"clients": [CONTROLLER], "egress": [{"ports": [{"port": 5432}]}]},
    "monitoring": {"dashboard": True},
    "serviceAccount": {"annotations": {"role": "cellblock"}},
    "podLabels": {"team": "data"},
    "podAnnotations": {"note": "hello"},
    "nodeSelector": {"pool": "sandboxes"},
    "tolerations": [{"key": "sandboxes", "operator": "Exists"}],
    "extraEnv": [{"name": "AWS_REGION", "value": "eu-west-1"}],
}


def template(values, namespace="default"):
    arguments = ["template", "cellblock", CHART, f"--namespace={namespace}", "--values=-"]
    return kubernetes.attempt("helm", *arguments, input=json.dumps(LEAST | values))


def render(values):
    done = template(values)
    assert done.returncode == 0, done.stderr
    return {
        (each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(done.stdout) if each
    }


def settings_of(objects, folder):
    (folder / "cellblock.toml").write_text(objects["ConfigMap", "cellblock"]["data"]["cellblock.toml"])
    return settings.load(folder / "cellblock.toml", cluster_database_url="postgresql://database/cellblock")


def test_it_passes_lint():
    said = kubernetes.run("helm", "lint", "--strict", CHART, "--values=-", input=json.dumps(LEAST))
    assert "0 chart(s) failed" in said


def test_kubernetes_accepts_every_option_and_the_kubernetes_backends_nodes_as_restricted_pods(namespace):
    namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/warn=restricted")
    manifests = template(EVERYTHING, namespace.name).stdout
    options = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "--output=name"]
    made = namespace.kubectl("create", *options, "--filename=-", input=manifests)
    kinds = {name.partition("/")[0].partition(".")[0] for name in made.split()}
    assert kinds == {
        *("configmap", "deployment", "horizontalpodautoscaler", "ingress", "networkpolicy", "service"),
        *(
            "poddisruptionbudget",
            "serviceaccount",
            "role",
            "rolebinding",
            "clusterrole",
            "clusterrolebinding",
        ),
    }


def test_by_default_nodes_have_no_rights_in_kubernetes_and_no_secret_is_made():
    objects = render({})
    kinds = {"ConfigMap", "Deployment", "NetworkPolicy", "PodDisruptionBudget", "Service", "ServiceAccount"}
    assert {kind for kind, _ in objects} == kinds
    assert objects["ServiceAccount", "cellblock"]["automountServiceAccountToken"] is False
    assert objects["Deployment", "cellblock"]["spec"]["replicas"] == 2


def test_an_autoscaled_deployment_keeps_its_size_through_an_upgrade():
    objects = render({"autoscaling": {"enabled": True, "targetMemoryUtilization": 0}})
    assert "replicas" not in objects["Deployment", "cellblock"]["spec"]
    metrics = objects["HorizontalPodAutoscaler", "cellblock"]["spec"]["metrics"]
    assert [metric["resource"]["name"] for metric in metrics] == ["cpu"]


def test_the_server_reads_the_settings_with_their_types_and_a_change_rolls_the_pods(tmp_path):
    chosen = {"max_saved_mb": 10**7, "use_templates": False, "limits_profiles": [{"memory_mb": 512}]}
    changed = render({"settings": chosen})
    read = settings_of(changed, tmp_path)
    assert (read.max_saved_mb, read.use_templates, read.limits_profiles[0].memory_mb) == (10**7, False, 512)
    assert read.object_store_url == "s3://bucket/prefix"
    before, after = (each["Deployment", "cellblock"]["spec"]["template"] for each in (render({}), changed))
    assert before != after


def test_the_ingress_and_the_server_agree_on_the_url_and_the_ports_domain(tmp_path):
    objects = render(EVERYTHING)
    read, ingress = settings_of(objects, tmp_path), objects["Ingress", "cellblock"]["spec"]
    assert (read.public_url, read.ports_domain) == ("https://cellblock.example.com/code", "apps.example.net")
    routes = {rule["host"]: rule["http"]["paths"][0]["path"] for rule in ingress["rules"]}
    assert routes == {"cellblock.example.com": "/code", "*.apps.example.net": "/"}
    assert [host for entry in ingress["tls"] for host in entry["hosts"]] == list(routes)
    assert read.kubernetes_pull_secrets == ["registry"]


@pytest.mark.parametrize("elsewhere", [{}, {"kubernetes_namespace": "sessions"}])
def test_sessions_pods_have_no_network_even_with_the_nodes_policy_off(elsewhere):
    objects = render(
        {"backend": "kubernetes", "settings": PODS | elsewhere, "networkPolicy": {"enabled": False}}
    )
    [policy] = [each for (kind, _), each in objects.items() if kind == "NetworkPolicy"]
    assert policy["spec"] == {
        "podSelector": {"matchExpressions": [{"key": SANDBOX, "operator": "Exists"}]},
        "policyTypes": ["Ingress", "Egress"],
    }
    role = objects["Role", policy["metadata"]["name"]]
    wanted = elsewhere.get("kubernetes_namespace", "default")
    assert policy["metadata"]["namespace"] == role["metadata"]["namespace"] == wanted


def test_prometheus_is_given_the_token_by_reference_and_rules_for_this_release_alone():
    objects = render(
        {"monitoring": {"serviceMonitor": True, "prometheusRule": True}, "fullnameOverride": "code"}
    )
    monitor, service = objects["ServiceMonitor", "code"]["spec"], objects["Service", "code"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    [endpoint] = monitor["endpoints"]
    assert endpoint["port"] == service["spec"]["ports"][0]["name"]
    assert endpoint["authorization"] == {"credentials": {"name": "cellblock", "key": "operator-token"}}
    [group] = objects["PrometheusRule", "code"]["spec"]["groups"]
    assert len(group["rules"]) == len(alert_rules())
    for rule in group["rules"]:
        assert rule["expr"].count("{") == rule["expr"].count('{job="code", namespace="default"') > 0


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"image": {}}, "image.repository is needed"),
        ({"objectStore": {}}, "objectStore.url is needed"),
        ({"objectStore": {"url": "https://bucket.example.com"}}, "/objectStore/url"),
        ({"replicas": 3}, "'replicas' not allowed"),
        ({"replicaCount": "many"}, "/replicaCount"),
        ({"backend": "docker"}, "/backend"),
        ({"operatorToken": {"value": "hunter22"}}, "'value' not allowed"),
        ({"settings": {"operator_token": "hunter22"}}, "/settings/operator_token"),
        ({"settings": {"cluster_database_url": "postgresql://a:b@c/d"}}, "/settings/cluster_database_url"),
        ({"settings": {"Operator-Token": "hunter22"}}, "Operator-Token"),
        ({"terminationGracePeriodSeconds": 5}, "/terminationGracePeriodSeconds"),
        ({"backend": "kubernetes"}, "needs settings.runtime_class"),
        (
            {"backend": "kubernetes", "settings": {"runtime_class": "kata"}},
            "needs settings.kubernetes_images",
        ),
        ({"autoscaling": {"enabled": True, "minReplicas": 11}}, "minReplicas (11) is above"),
        ({"ingress": INGRESS}, "networkPolicy.clients is empty"),
        ({"service": {"type": "LoadBalancer"}}, "networkPolicy.clients is empty"),
        ({"ingress": {"enabled": True}, **REACHABLE}, "ingress.host is needed"),
        ({"ingress": {**INGRESS, "tlsSecretName": "tls"}, **REACHABLE}, "portsTlsSecretName"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_values_are_refused_by_name(values, named):
    refused = template(values)
    assert refused.returncode == 1
    assert named in refused.stderr
