"""schemathesis, against the server's own OpenAPI document."""

import subprocess
import sys
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from tests.support.client import SMALL
from tests.support.server import TOKEN

CHECKS = "not_a_server_error,response_schema_conformance,content_type_conformance"
# Most paths name things that exist, so that requests get past the 404.
CONFIGURATION = """
[parameters]
"path.session" = "{session}"
"path.execution_id" = "{execution}"
"path.command_id" = "{command}"
"path.project" = "default"
[generation]
database = "none"
"""
# The others need the session. And no code may run under a made-up policy, whose judge would be called.
LAST = "^(delete_session|set_policy)$"
BRIEFLY, AT_LENGTH = ["--phases=fuzzing", "--max-examples=3"], ["--max-examples=60"]


@pytest.mark.timeout(1500)
@pytest.mark.thorough
@pytest.mark.parametrize("effort", [BRIEFLY, AT_LENGTH], ids=["briefly", "at length"])
async def test_no_request_gets_a_5xx_or_an_answer_outside_the_document(own_server, tmp_path, effort):
    # Whatever it makes up runs in small sandboxes, a few at a time, and for seconds.
    caps = {f"max_{name}": value for name, value in SMALL.items()} | {"max_volume_mb": 16}
    api = await own_server(
        **caps, max_cpus=1, max_execution_timeout_s=5, max_open_sessions=12, max_snapshots=3
    )
    document = (await api.request("GET", "/openapi.json")).json
    assert document["paths"]["/v1/projects/{project}/policy"]["put"]["operationId"] in LAST
    box = await api.create()
    things = {"execution": (await box.run("1"))["id"], "command": (await box.command("true"))["id"]}
    (tmp_path / "schemathesis.toml").write_text(CONFIGURATION.format(session=box.id, **things))
    argv = [Path(sys.executable).with_name("schemathesis"), "run", f"{api.server.url}/openapi.json", *effort]
    argv += [f"--header=Authorization: Bearer {TOKEN}", f"--checks={CHECKS}", "--seed=1"]
    # A session may ask for a tenth of a core, and then starts slowly.
    argv += ["--request-timeout=240"]

    subprocess.run([*argv, f"--exclude-operation-id-regex={LAST}"], cwd=tmp_path, check=True)
    assert len((await box.get("/executions"))["items"]) > 1
    subprocess.run([*argv, f"--include-operation-id-regex={LAST}"], cwd=tmp_path, check=True)
    assert api.server.errors() == []


@pytest.mark.in_memory
async def test_lists_that_have_items_are_as_the_document_says(own_server):
    """Checks unfiltered lists, as the brief fuzzing mostly asks with filters that match nothing."""
    api = await own_server()
    box = await api.create()
    await box.run("1")
    await box.post("/snapshots")
    document = (await api.request("GET", "/openapi.json")).json
    for path in ("/v1/audit", "/v1/projects", "/v1/sessions", "/v1/snapshots"):
        schema = document["paths"][path]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
        page = (await api.request("GET", path)).json
        assert page["items"]
        Draft202012Validator({**schema, "components": document["components"]}).validate(page)
