"""What needs a server of its own: the package index, traces, restarts, and the audit log on the disk."""

import hashlib
import io
import json
import os
import sqlite3
import subprocess
import zipfile
from contextlib import closing

import pytest

from tests.support.client import SMALL, eventually
from tests.support.origin import AUTHORITY, origin
from tests.support.server import COMMAND, TOKEN, environment
from tests.support.tenants import new_tenant

SECRET = "an-unmistakable-secret-value"
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def wheel():
    archive, info = io.BytesIO(), "tiny-1.0.dist-info"
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("tiny.py", "answer = 42\ndef main(): print(answer)")
        file.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        file.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        file.writestr(f"{info}/entry_points.txt", "[console_scripts]\ntiny = tiny:main\n")
        file.writestr(f"{info}/RECORD", "")
    return archive.getvalue()


async def test_pip_installs_from_the_hosts_index_without_its_password(own_server, monkeypatch, tmp_path):
    with origin("https", named="localhost") as index:
        index.pages["/team/simple/tiny/"] = b'<a href="../../files/tiny-1.0-py3-none-any.whl">tiny</a>'
        index.pages["/team/files/tiny-1.0-py3-none-any.whl"] = wheel()
        (tmp_path / "ca.pem").write_text(AUTHORITY.certificate)
        for name in [name for name in os.environ if name.startswith("PIP_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_CERT", str(tmp_path / "ca.pem"))
        monkeypatch.setenv("PIP_INDEX_URL", f"https://me:{SECRET}@localhost:{index.port}/team/simple")
        box = await (await own_server(allow_package_index=True)).create()
        installed = await box.run("%pip install -q tiny\nimport tiny; print(tiny.answer)")
        assert (installed["text"].endswith("42\n"), installed["files"]) == (True, []), installed["text"]
        assert all(seen.headers["Authorization"].startswith("Basic ") for seen in index.seen)
        script = (
            f"tiny; env; curl -s {index.url}/team/echo {index.url}/other; curl -sd x {index.url}/team/upload"
        )
        printed = (await box.command("sh", "-c", script))["stdout"]
    assert (printed[:3], printed.count("was refused"), SECRET in printed) == ("42\n", 2, False)
    assert index.seen[-1].headers["Authorization"] not in printed
    assert "`pip install`" in (await box.get("/tools"))["items"][0]["description"]


def cellblock(*arguments, **settings):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, env=environment(**settings), capture_output=True, text=True, check=False)


def spans_sent_to(collector):
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    batches = (
        ExportTraceServiceRequest.FromString(seen.body)
        for seen in collector.seen
        if seen.path == "/v1/traces"
    )
    return [
        span
        for batch in batches
        for of in batch.resource_spans
        for scope in of.scope_spans
        for span in scope.spans
    ]


@pytest.mark.timeout(300)
async def test_tenants_approvals_and_the_audit_chain_outlast_kills_and_a_new_key(
    own_server, plain, tmp_path, monkeypatch
):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "100")
    plain.pages["/v1/traces"] = b""
    api = await own_server(otlp_endpoint=plain.url)
    server = api.server
    async with new_tenant(api) as tenant:
        await tenant.allow(plain.place, approve=["careful"])
        await tenant.set_secret("KEY", SECRET, plain.place)
        box, revoked = await tenant.box(), await tenant.client()
        (await api.request("DELETE", f"/v1/tokens/{revoked.token_id}")).expect(204)
        fetch = {"argv": ["sh", "-c", f'curl -s {plain.url}/private-path -H "Key: $KEY" >fetched']}
        parent = {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}
        traced = (await box.request("POST", "/commands", fetch, headers=parent)).expect(200)

        def trace():
            own = [span for span in spans_sent_to(plain) if span.trace_id.hex() == TRACE]
            return len(own) == 3 and {span.name: span for span in own}

        spans = await eventually(trace)
        request = spans["POST /v1/sessions/{session}/commands"]
        assert request.parent_span_id.hex() == "00f067aa0ba902b7"
        assert (spans["command"].parent_span_id, spans["egress"].parent_span_id) == (
            request.span_id,
            spans["command"].span_id,
        )
        assert "private-path" not in str(spans)
        records = (await api.request("GET", f"/v1/audit?execution_id={traced['id']}")).json["items"]
        assert [r["type"] for r in records] == [
            "execution_requested",
            "egress_request",
            "egress_response",
            "execution_finished",
        ]
        assert (records[0]["trace_id"], records[0]["actor"]["token_id"]) == (TRACE, box.api.token_id)
        assert (records[-1]["status"], records[-1]["files"][0]["path"], records[-1]["usage"]) == (
            "ok",
            "fetched",
            traced["usage"],
        )

        private = "open('private-name', 'w').close()"
        ran = (
            await box.api.request("POST", "/v1/run", {"code": private, "ephemeral": True, "limits": SMALL})
        ).expect(200)
        asked, ended = (await api.request("GET", f"/v1/audit?execution_id={ran['id']}")).json["items"]
        assert (asked["code_sha256"], ended["files_changed"]) == (
            hashlib.sha256(private.encode()).hexdigest(),
            1,
        )

        held = await box.run("print('careful')")
        server.kill()
        (server.data_dir / "keys/2.key").write_text("ab" * 32)
        server.overrides["use_templates"] = False
        server.start()
        assert (await revoked.request("GET", "/v1/sessions")).status == 401
        approver = await tenant.seen_by("approver", box)
        assert (await approver.post(f"/executions/{held['id']}/approve"))["text"] == "careful\n"
        plain.seen.clear()
        await box.post("/commands", **fetch)
        assert [seen.headers["Key"] for seen in plain.seen if seen.method == "GET"] == [SECRET]
        new_key_id = hashlib.sha256(b"cellblock key id" + b"\xab" * 32).hexdigest()[:16]
        assert new_key_id in server.query("SELECT document FROM registry WHERE kind = 'org'")[0][0]
    stored = (
        b"".join(path.read_bytes() for path in server.data_dir.glob("cellblock.db*")) + server.log.encode()
    )
    assert (SECRET.encode() in stored, b"private-name" in stored, server.errors()) == (False, False, [])

    export = tmp_path / "audit.jsonl"
    lines = (await api.request("GET", "/v1/audit/export")).body.decode().splitlines()
    export.write_text("\r\n".join(lines), encoding="utf-8-sig")
    head = f"{len(lines)}:{json.loads(lines[-1])['hash']}"
    assert cellblock("audit", "verify", export).stdout == f"{head}\n"
    assert cellblock("audit", "verify", "--data-dir", server.data_dir, "--head", head).returncode == 0
    with (
        closing(sqlite3.connect(server.data_dir / "cellblock.db")) as database,
        closing(sqlite3.connect(tmp_path / "cellblock.db")) as copy,
    ):
        database.backup(copy)
        with copy:
            copy.execute("UPDATE audit SET document = replace(document, 'careful', 'careles') WHERE seq > 4")
    edited = cellblock("audit", "verify", "--data-dir", tmp_path)
    assert (edited.returncode, "was edited" in edited.stderr) == (1, True)


def test_the_command_makes_projects_and_tokens(server, tmp_path):
    def run(*arguments, token=TOKEN):
        return cellblock(*arguments, url=server.url, token=token)

    (tmp_path / "policy.TOML").write_bytes('[[egress]]\r\nmatch = "A.example"\r\n'.encode("utf-8-sig"))
    project = run("project", "create", "acme", "typed", "--policy", tmp_path / "policy.TOML").stdout.strip()
    made = run("token", "create", "--project", "typed", "--role", "admin", "--name", "ci")
    token, token_id = made.stdout.strip(), made.stderr.split()[-1]
    assert run("token", "list", token=token).stdout.splitlines()[1].split()[:4] == [
        token_id,
        "ci",
        "admin",
        project,
    ]
    assert server.call("GET", "/v1/projects/typed")["policy"]["egress"][0]["match"] == "A.example"
    assert run("token", "revoke", token_id, token=token).returncode == 0
    assert server.call("GET", "/v1/tokens?project_id=typed")["items"] == []
