"""Alerts, as a webhook on loopback receives them."""

import json
import time

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from interpreter.alerts.webhook import without_metadata
from interpreter.common import limits
from interpreter.policy.alerts import check_webhook
from tests.support.client import SMALL, eventually
from tests.support.origin import origin
from tests.support.webhooks import Hook

in_memory = pytest.mark.in_memory


@pytest.fixture
def hook():
    with origin() as server:
        yield Hook(server)


@in_memory
async def test_an_alert_is_signed_and_not_repeated_even_after_a_restart(tenant, hook, clock):
    await tenant.set_policy(deny=["forbidden"], approve=["held"], alerts=[hook.rule("execution_denied")])
    box, operator = await tenant.box(), tenant.operator
    key = (await operator.request("GET", f"{tenant.path}/alert-key")).expect(200)["key"]
    first = await box.run("forbidden")
    [alert] = await hook.has(1)
    assert (alert["project_id"], alert["session_id"], alert["execution_id"]) == (
        tenant.id,
        box.id,
        first["id"],
    )
    [sent] = hook.server.seen
    assert Webhook(key).verify(sent.body, sent.headers) == alert
    with pytest.raises(WebhookVerificationError):
        Webhook(key).verify(sent.body.replace(b"denied", b"passed"), sent.headers)
    assert key not in str(operator.server.query("SELECT document FROM registry"))

    await box.run("forbidden")
    await operator.server.restart()
    await box.run("forbidden")
    other = await box.run("forbidden too")
    assert [a["execution_id"] for a in await hook.has(2)] == [first["id"], other["id"]]

    new_key = (await operator.request("POST", f"{tenant.path}/alert-key")).expect(200)["key"]
    clock.leap(limits.ALERT_QUIET_S + 1)
    await box.run("forbidden")
    await box.run("'held'")
    assert {alert["type"] for alert in await hook.has(3)} == {"execution_denied"}
    assert new_key != key and Webhook(new_key).verify(hook.server.seen[-1].body, hook.server.seen[-1].headers)
    assert (await (await tenant.client("admin")).request("GET", f"{tenant.path}/alert-key")).status == 403


@in_memory
async def test_an_alert_is_retried_under_one_id_through_a_crash_and_at_last_given_up(tenant, hook, clock):
    await tenant.set_policy(approve=["held"], alerts=[hook.rule("approval_waiting")])
    box, server, hook.status = await tenant.box(), tenant.operator.server, 503
    cell = await box.run("'held'")
    await hook.has(1)
    await server.crash()
    hook.status = 204
    clock.leap(60)
    await server.start()
    await eventually(lambda: server.query("SELECT due_at FROM alerts") == [(None,)])
    assert len(hook.alerts) > 1 and {alert["id"] for alert in hook.alerts} == {hook.alerts[0]["id"]}
    assert hook.alerts[0]["approval_id"] == cell["approval"]["id"]

    # A redirect is a failure too: where it leads was never checked.
    hook.status, before = 307, len(hook.alerts)
    await (await tenant.box()).run("'held'")
    await hook.has(before + 1)
    # Between two attempts, or the leap would time one out.
    between = "SELECT 1 FROM alerts WHERE attempts > 0 AND due_at < ?"
    await eventually(lambda: server.query(between, time.time() + 1))
    clock.leap(limits.ALERT_RETRIED_FOR_S)
    [record] = await eventually(lambda: tenant.audit("alert_given_up"))
    assert record["reason"] == "it answered HTTP 307"
    assert {seen.path for seen in hook.server.seen} == {Hook.PATH}


@in_memory
async def test_a_quota_alerts_once_when_it_is_nearly_spent(tenant, hook):
    await tenant.set_policy(max_sessions=5, alerts=[hook.rule("Quota_Nearly_Spent")])
    for _ in range(5):
        await tenant.box()
    [alert] = await hook.has(1)
    assert (alert["quota"], alert["used"], alert["limit"]) == ("max_sessions", 4, 5)
    assert tenant.operator.server.query("SELECT count(*) FROM alerts") == [(1,)]


@in_memory
async def test_a_flood_of_one_type_is_bounded_and_hides_no_other(tenant, hook):
    rule = hook.rule("execution_denied", "approval_waiting")
    await tenant.set_policy(deny=["forbidden"], approve=["held"], alerts=[rule])
    box = await tenant.box()
    for number in range(2 * limits.ALERTS_PER_MINUTE):
        await box.run(f"forbidden {number}")
    await box.run("'held'")
    await eventually(lambda: "approval_waiting" in [alert["type"] for alert in hook.alerts])
    assert len(hook.alerts) < 2 * limits.ALERTS_PER_MINUTE
    metrics = (await tenant.operator.request("GET", "/metrics")).body.decode()
    assert f'cellblock_alerts_total{{outcome="dropped",project="{tenant.id}"}}' in metrics


async def test_what_code_does_in_a_real_sandbox_raises_its_alert(tenant, hook, plain):
    rule = hook.rule("egress_refused", "placeholder_misused", "process_burst", "out_of_memory")
    await tenant.allow(plain.place, alerts=[rule])
    await tenant.set_secret("API_KEY", "the-real-value", "api.example.com")
    box = await (await tenant.client()).create(limits=SMALL | {"memory_mb": 256})
    burst = f"for n in $(seq {limits.PROCESS_BURST * 6}); do (:); done"
    jobs = {
        # The webhook is a server of the test's own that the policy does not let code reach.
        "egress_refused": await box.command("curl", "-s", hook.server.url, hook.server.url),
        "placeholder_misused": await box.command("sh", "-c", f'curl -s {plain.url} -H "Key: $API_KEY"'),
        "process_burst": await box.command("sh", "-c", burst),
        "out_of_memory": await box.run("kept = [bytearray(b'x' * 2**24) for _ in range(64)]"),
    }
    alerts = {alert["type"]: alert for alert in await hook.has(4)}
    assert {kind: alert["execution_id"] for kind, alert in alerts.items()} == {
        kind: job["id"] for kind, job in jobs.items()
    }
    assert alerts["placeholder_misused"]["secrets"] == ["API_KEY"]
    assert "the-real-value" not in json.dumps(alerts)
    assert await tenant.audit("process_started") == []


def test_a_webhook_may_not_be_a_metadata_service_by_address_or_by_name():
    for host in ("169.254.169.254", "[fd00:ec2::254]", "[::ffff:169.254.169.254]", "2852039166"):
        with pytest.raises(ValueError):
            check_webhook(f"http://{host}/")
    with pytest.raises(OSError, match="metadata"):
        without_metadata([{"host": "10.0.0.1"}, {"host": "169.254.169.254"}])
    assert without_metadata([{"host": "10.0.0.1"}]) == [{"host": "10.0.0.1"}]


@in_memory
async def test_a_bad_rule_names_its_place(tenant):
    for rule, place in (({"url": "hooks.example"}, "alerts[0].url"), ({"on": ["oom"]}, "alerts.0.on")):
        policy = {"alerts": [{"on": ["out_of_memory"], "url": "https://hooks.example", **rule}]}
        refused = await tenant.operator.request("PUT", f"{tenant.path}/policy", policy)
        assert (refused.status, place in refused.message) == (400, True), refused.message
