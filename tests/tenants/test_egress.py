"""Real clients in a real sandbox, against servers on loopback. tests/policy has the other addresses."""

import ast
import hashlib
import importlib.util
import io
import subprocess
import zipfile
from pathlib import Path

import pytest

from interpreter.egress.certificates import CertificateAuthority
from tests.support.origin import AUTHORITY, BLOCK, origin

RAW = """
import socket, ssl
def proxy():
    return socket.create_connection(("127.0.0.1", 3128))
def ask(head, connection=None):
    connection = connection or proxy()
    connection.sendall(head.encode() + b"\\r\\nConnection: close\\r\\n\\r\\n")
    return connection.makefile("rb").read().decode()
def tunnel(place, name=None):
    connection = proxy()
    connection.sendall(f"CONNECT {place} HTTP/1.1\\r\\nHost: {place}\\r\\n\\r\\n".encode())
    assert connection.recv(4096).startswith(b"HTTP/1.1 200")
    context = ssl._create_unverified_context()
    return context.wrap_socket(connection, server_hostname=name) if name else connection
"""


async def value(box, code):
    result = await box.run(code)
    assert result["status"] == "ok", result["text"]
    return ast.literal_eval(result["outputs"][-1]["data"]["text/plain"])


@pytest.mark.quick
@pytest.mark.every_backend
async def test_nothing_leaves_until_a_rule_allows_it_and_a_refusal_says_why(tenant, plain):
    box = await tenant.box()
    fetch = f"r = requests.get('http://{plain.place}/a', proxies={{'http': os.environ['HTTP_PROXY']}})"
    refused = await box.run(f"import os, requests\n{fetch}\nprint(r.status_code, r.text)")
    said = f"GET {plain.url}/a was refused by the egress proxy: this project has no network access."
    assert refused["text"] == f"403 {said}\n\n[{said}]"

    await tenant.allow("*")
    assert "no rule names" in (await box.run(fetch))["text"]
    assert plain.seen == []

    await tenant.allow(plain.place)
    allowed = await box.run(f"requests.post('{plain.url}/b?c', data=b'12345').json()['size']")
    assert allowed["text"] == "5"
    *refusals, request, response = await tenant.audit("egress_refused", "egress_request", "egress_response")
    assert (len(refusals), refusals[0]["execution_id"]) == (2, refused["id"])
    assert (request["method"], request["url"], request["execution_id"]) == (
        "POST",
        f"{plain.url}/b?c",
        allowed["id"],
    )
    assert (response["request_id"], response["status"], response["bytes_sent"]) == (
        request["request_id"],
        200,
        5,
    )

    no_way_round = f"socket.socket().connect_ex(('127.0.0.1', {plain.port})) != 0"
    assert await value(box, f"import socket; {no_way_round}")


async def test_tls_is_ended_only_where_a_rule_needs_it_and_is_always_verified(tenant, secure):
    box = await tenant.box()
    await box.upload("origin.pem", AUTHORITY.certificate.encode())
    await tenant.allow(secure.place)
    # Only the origin's own certificate passes this check, so the proxy has not stood in.
    assert (
        await value(box, f"import requests; requests.get('{secure.url}', verify='origin.pem').status_code")
        == 200
    )
    assert [record["method"] for record in await tenant.audit("egress_request")] == ["CONNECT"]

    await tenant.allow({"match": f"{secure.url}/api", "methods": ["get"]})
    asks = [
        ("GET", "/api/x"),
        ("GET", "/apix"),
        ("POST", "/api"),
        ("GET", "/api/%2e%2e%2fadmin"),
        ("GET", "/api"),
    ]
    code = f"s = requests.Session(); [s.request(m, '{secure.url}' + p).status_code for m, p in {asks}]"
    assert await value(box, code) == [200, 403, 403, 403, 200]
    overridden = f"s.get('{secure.url}/api', headers={{'X-HTTP-Method-Override': 'DELETE'}}).status_code"
    assert await value(box, overridden) == 403
    assert [seen.path for seen in secure.seen] == ["/", "/api/x", "/api"]

    with origin("https", authority=CertificateAuthority(b"a stranger")) as unknown:
        await tenant.allow(f"{unknown.url}/api")
        result = await box.run(f"requests.get('{unknown.url}/api').status_code")
    assert (result["text"][:3], unknown.seen) == ("502", [])
    assert "certificate is not trusted" in result["text"]


async def test_host_server_name_and_tunnel_must_agree_and_a_name_is_judged_by_its_address(tenant, plain):
    box = await tenant.box()
    await box.text(RAW)
    with origin("https", named="localhost") as named:
        place = f"localhost:{named.port}"
        await tenant.allow("localhost")
        assert "no rule names" in await value(box, f"ask('CONNECT {place} HTTP/1.1\\r\\nHost: {place}')")

        await tenant.allow("localhost", named.place, plain.place)
        assert "200 OK" in await value(
            box, f"ask('GET / HTTP/1.1\\r\\nHost: {place}', tunnel('{place}', 'localhost'))"
        )
        fronted = await box.run(f"tunnel('{place}', 'other.invalid')")
        assert (fronted["status"], "(SNI) differs" in fronted["text"]) == ("error", True)

        await tenant.allow({"match": "localhost", "methods": ["GET"]}, named.place, plain.place)
        inside = f"tunnel('{place}', 'localhost')"
        for head, through, words in (
            (f"GET / HTTP/1.1\\r\\nHost: {place}", inside, "200 OK"),
            ("GET / HTTP/1.1\\r\\nHost: other.invalid", inside, "Host header names another"),
            (f"GET {plain.url}/ HTTP/1.1\\r\\nHost: {plain.place}", inside, "differs from the target"),
            (f"GET {plain.url}/ HTTP/1.1\\r\\nHost: other.invalid", None, "Host header names another"),
            (f"GET /tunnelled HTTP/1.1\\r\\nHost: {plain.place}", f"tunnel('{plain.place}')", "200 OK"),
            (f"GET http://0x7f.1:{plain.port}/old HTTP/1.0", None, "200 OK"),
            ("GET ftp://other.invalid/ HTTP/1.1\\r\\nHost: a", None, "400 Bad Request"),
            ("SSH-2.0-OpenSSH", None, "not HTTP/1.1"),
        ):
            assert words in await value(box, f"ask('{head}', {through})"), head
    assert (len(named.seen), [seen.path for seen in plain.seen]) == (2, ["/tunnelled", "/old"])


async def test_bodies_are_streamed_within_limits_and_a_change_of_policy_ends_a_tunnel(tenant, plain, secure):
    box, server = await tenant.box(), tenant.operator.server
    await tenant.allow(plain.place, secure.place, egress_download_mb=60, egress_upload_mb=1)
    await box.text(
        "import hashlib, requests\n"
        "def digest(url):\n"
        "    total = hashlib.sha256()\n"
        "    for chunk in requests.get(url, stream=True).iter_content(1 << 20): total.update(chunk)\n"
        "    return total.hexdigest()"
    )
    server.reset_peak()
    before_mb = server.resident_mb()
    assert await value(box, f"digest('{plain.url}/big?60')") == hashlib.sha256(BLOCK * 60).hexdigest()
    assert server.peak_mb() - before_mb < 30

    await tenant.allow(plain.place, secure.place, egress_download_mb=1, egress_upload_mb=1)
    cut = await box.run(f"digest('{plain.url}/big?2')")
    assert (cut["status"], "egress_download_mb of 1" in cut["text"]) == ("error", True)
    for data in ("bytes(3 << 20)", "iter([bytes(1 << 20)] * 3)"):
        assert "egress_upload_mb" in await value(box, f"requests.put('{plain.url}', data={data}).text")

    await box.text(f"{RAW}\nkept = tunnel('{secure.place}', '127.0.0.1')")
    await tenant.allow(plain.place, egress_requests_per_minute=1)
    assert "no egress rule" in (await box.run("ask('GET / HTTP/1.1', kept)"))["text"]
    assert secure.seen == []
    statuses = await value(box, f"[requests.get('{plain.url}').status_code for _ in range(5)]")
    assert statuses[1:] == [429] * 4
    assert [record["status"] for record in await tenant.audit("egress_refused")].count(429) == 1


def zipped(*packages):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        for package in packages:
            folder = Path(importlib.util.find_spec(package).origin).parent
            for path in folder.rglob("*.py"):
                file.write(path, path.relative_to(folder.parent))
    return archive.getvalue()


async def test_httpx_curl_and_git_work_as_they_are(tenant, secure, tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    (tmp_path / "read.me").write_text("cloned")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "First"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    secure.git_root = str(tmp_path)
    await tenant.allow({"match": secure.place, "methods": ["GET", "POST", "PUT"]})
    box = await tenant.box()

    script = (
        f"git clone -q {secure.url}/git/.git copy && cat copy/read.me && head -c 2000000 /dev/zero >zeros && "
        f"curl -sST zeros {secure.url}/up | grep -o 'size.*' && curl -s -X DELETE {secure.url}/x"
    )
    done = await box.command("sh", "-c", script)
    assert done["stdout"].startswith('clonedsize": 2000000}\nDELETE '), done
    assert done["notes"] == [done["stdout"].splitlines()[-1]]
    assert {record["execution_id"] for record in await tenant.audit("egress_request")} == {done["id"]}

    await box.upload("httpx.zip", zipped("httpx", "httpcore", "h11", "anyio"))
    assert (
        await value(
            box,
            f"import sys; sys.path.append('httpx.zip'); import httpx; httpx.get('{secure.url}').status_code",
        )
        == 200
    )


async def test_dry_runs_and_closed_sessions_have_no_way_out_and_a_woken_session_has(tenant, plain):
    await tenant.allow(plain.place)
    box = await tenant.box()
    fetch = f"{RAW}\nint(ask('GET {plain.url}/ HTTP/1.0').split()[1])"
    assert "a dry run has no network" in (await box.run(fetch, dry_run=True))["text"]
    assert await box.text(fetch) == "200"
    await box.post("/hibernate")
    assert await box.text(fetch) == "200"
    closed = await tenant.box(name="closed", egress=False)
    assert "egress set to false" in (await closed.run(fetch))["text"]
    assert len(plain.seen) == 2
