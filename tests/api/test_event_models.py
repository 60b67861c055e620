"""The events that the server emits, against their models and the OpenAPI document."""

import asyncio
import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from pydantic import ValidationError

import interpreter
from interpreter.api.app import ROUTES
from interpreter.api.native import openapi
from interpreter.client.responses import parse
from tests.support.client import SMALL, server_sent
from tests.support.events import assert_fits_its_model
from tests.support.tenants import new_tenant

RELEASES = Path(__file__).parents[1] / "releases"
COMMON = {"seq": 1, "kernel_id": None, "execution_id": None, "time": "2026-01-01T00:00:00Z"}
DISPLAYS = """
import sys, threading
from IPython.display import JSON, clear_output
print('out'); print('err', file=sys.stderr)
display(JSON({'a': [1]}), display_id=True).update('changed')
clear_output(wait=True)
threading.Timer(0.01, print, ['late']).start()
42
"""


@pytest.fixture(scope="module")
def components():
    return openapi.document(ROUTES)["components"]


def check_all(events, components):
    validator = Draft202012Validator({"$ref": "#/components/schemas/Event", "components": components})
    for event in events:
        assert_fits_its_model(json.dumps(event))
        validator.validate(event)
        assert parse(interpreter.Event, json.dumps(event).encode()).type == event["type"]


async def cause_every_event(tenant, box):
    await box.run(DISPLAYS)
    await box.run("open('made', 'w').close(); 1 / 0")
    asking = await box.run("import getpass; input('Who? '); getpass.getpass()", allow_input=True)
    for value in ("me", "secret"):
        await box.request("POST", f"/executions/{asking['id']}/input", {"value": value})
    calling = await box.run("ask(a=1)", functions=[{"name": "ask"}])
    await box.post(
        f"/executions/{calling['id']}/function-results", id=calling["function_calls"][0]["id"], value=1
    )
    approver = await tenant.seen_by("approver", box)
    await approver.post(f"/commands/{(await box.command('echo', 'held'))['id']}/approve")
    await approver.post(f"/executions/{(await box.run('held'))['id']}/reject")
    await box.post("/restart")
    (await box.request("PATCH", "", {"limits": {"execution_timeout_s": 200}})).expect(200)
    await box.post("/hibernate")
    await box.post("/resume")


@pytest.mark.any_runsc
async def test_every_type_of_event_is_emitted_and_fits_its_model(own_server, components):
    api = await own_server(log_quota_mb=2, max_output_mb=1, limits_profiles=json.dumps([SMALL]))
    async with new_tenant(api, approve=["held"]) as tenant:
        box = await tenant.box()
        await cause_every_event(tenant, box)
        events = await box.events()
        # Each passes the limit on output. The second pushes the earlier events out of the log.
        for _ in range(2):
            async with box.stream("POST", "/commands", {"argv": ["yes", "a line"]}) as response:
                events.append([event async for event in server_sent(response)][-2])
        events += await box.events()
        async with box.stream("GET", f"/events?after={events[-1]['seq']}") as response:

            async def rest():
                return [event async for event in server_sent(response)]

            last, _ = await asyncio.gather(rest(), box.request("DELETE"))
    events += last

    check_all(events, components)
    assert {event["type"] for event in events} == {
        *components["schemas"]["Event"]["discriminator"]["mapping"]
    }
    outputs = {event["output"]["output_type"] for event in events if event["type"] == "output"}
    assert outputs == {"stream", "display_data", "execute_result", "error"}
    changes = {event["change"] for event in events if event["type"] == "session"}
    assert changes >= {"started", "kernel_restarted", "updated", "hibernated", "resumed", "closed"}


@pytest.mark.parametrize("kept", sorted(RELEASES.glob("*/expected.json")), ids=lambda path: path.parent.name)
def test_the_events_that_a_release_stored_fit_too(kept, components):
    answers = json.loads(kept.read_text())["answers"]
    events = [event for path, page in answers.items() if path.endswith("/events") for event in page["items"]]
    assert events
    check_all(events, components)


@pytest.mark.parametrize(
    "fields", [{"type": "gap"}, {"type": "gap", "missing": "1"}, {"type": "gap", "missing": 1, "more": 2}]
)
def test_a_missing_mistyped_or_unknown_field_is_noticed(fields):
    assert_fits_its_model(json.dumps(COMMON | {"type": "gap", "missing": 1}))
    with pytest.raises(ValidationError):
        assert_fits_its_model(json.dumps(COMMON | fields))


def test_the_python_sdk_takes_an_event_of_a_later_release():
    event = parse(interpreter.Event, json.dumps(COMMON | {"type": "new", "colour": "red"}).encode())
    assert (event.type, event.colour, event.text) == ("new", "red", "")
