"""The way out through an operator's own proxy, which is a real tinyproxy."""

import asyncio
import base64
import socket
from ipaddress import ip_address

import pytest

from interpreter import settings
from interpreter.egress.outbound_proxy import OutboundProxy
from interpreter.egress.service import is_protected
from interpreter.errors import SetupError
from interpreter.policy.destinations import Destination
from tests.policy.test_egress_rules import PUBLIC, rules
from tests.support.aws import ROLE, aws_secret
from tests.support.origin import AUTHORITY, origin
from tests.support.stores import free_port
from tests.support.tenants import new_tenant
from tests.support.tinyproxy import PASSWORD, USER, tinyproxy
from tests.tenants.test_egress import value

LOGIN = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


@pytest.fixture
def proxy(tmp_path):
    with tinyproxy(tmp_path) as running:
        yield running


async def test_all_of_a_sandboxs_requests_go_through_it(
    own_server, proxy, plain, secure, s3, tmp_path, monkeypatch
):
    (tmp_path / "origins.pem").write_text(AUTHORITY.certificate)
    monkeypatch.setenv("PIP_INDEX_URL", f"http://reader:index-password@{plain.place}/simple")
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    monkeypatch.delenv("PIP_EXTRA_INDEX_URL", raising=False)
    api = await own_server(
        egress_proxy_url=proxy.url,
        egress_ca_path=tmp_path / "origins.pem",
        allow_package_index=True,
        aws_sts_endpoint_url=s3.url,
        log_level="debug",
    )
    async with new_tenant(api, egress=[{"match": secure.place}, {"match": s3.place}]) as tenant:
        secret = aws_secret(s3, endpoint_url=s3.url, role_arn=ROLE)
        (await api.request("PUT", f"{tenant.path}/secrets/AWS", secret)).expect(200)
        box = await tenant.box()
        await box.upload("origin.pem", AUTHORITY.certificate.encode())
        statuses = await value(
            box,
            "import boto3, os, requests; print(os.environ)\n"
            "[requests.get(os.environ['PIP_INDEX_URL']).status_code,"
            f" requests.get('{secure.url}', verify='origin.pem').status_code,"
            " boto3.client('s3').list_buckets()['ResponseMetadata']['HTTPStatusCode']]",
        )
        seen = str([await box.events(), await tenant.audit(), plain.seen, api.server.log_path.read_text()])
    assert (statuses, PASSWORD in seen, LOGIN in seen) == ([200] * 3, False, False)
    assert proxy.requests() == [
        f"GET {plain.url}/simple",
        f"CONNECT {secure.place}",
        *[f"CONNECT {s3.place}"] * 2,
    ]


@pytest.mark.slow
def test_it_is_asked_for_the_address_that_was_checked_unless_it_resolves_the_name(gateway, proxy, plain):
    gateway.go_through(proxy.url)
    with origin("https", named="localhost") as named:
        urls = [f"http://localhost:{plain.port}/", named.url]
        gateway.allow({"match": "localhost", "methods": ["GET"]})
        assert "list it in egress_proxy_resolves" in gateway.request("GET", urls[0]).text
        gateway.names["localhost"] = "127.0.0.1"
        assert ("no rule names" in gateway.request("GET", urls[0]).text, proxy.requests()) == (True, [])

        gateway.allow({"match": "localhost", "methods": ["GET"]}, "127.0.0.1")
        hosts = [gateway.request("GET", url).json()["headers"]["Host"] for url in urls]
        assert hosts == [f"localhost:{plain.port}", f"localhost:{named.port}"]
        assert proxy.requests() == [f"CONNECT {plain.place}", f"CONNECT {named.place}"]

        gateway.names.clear()
        gateway.go_through(proxy.url, resolves=["localhost"])
        gateway.allow("localhost")
        assert [gateway.request("GET", url).status_code for url in urls] == [200, 200]
        assert proxy.requests()[2:] == [f"GET {urls[0]}", f"CONNECT localhost:{named.port}"]
        gateway.allow("127.0.0.1")
        assert gateway.request("GET", urls[0]).status_code == 403

    gateway.go_through(proxy.url, bypass=["127.0.0.0/8"])
    assert (gateway.request("GET", plain.url).status_code, len(proxy.requests())) == (200, 4)


@pytest.mark.slow
def test_a_failure_names_its_cause_and_never_the_login(gateway, proxy, plain, secure, tmp_path):
    gateway.allow({"match": "127.0.0.1", "methods": ["GET", "TRACE"]})
    nobody = f"127.0.0.1:{free_port()}"
    with tinyproxy(tmp_path, "ConnectPort 1") as strict, origin("https", named="other.test") as impostor:
        for through, url, words in (
            (f"http://{USER}:{PASSWORD}@{nobody}", secure.url, "outbound proxy is not available"),
            (
                f"http://{proxy.place}",
                secure.url,
                "wants a login, and there is none in egress_proxy_url (407)",
            ),
            (f"http://{proxy.place}", plain.url, "wants a login"),
            (f"http://{USER}:{PASSWORD}x@{proxy.place}", secure.url, "refused the login in egress_proxy_url"),
            (strict.url, secure.url, "outbound proxy refused a tunnel to it (403)"),
            (proxy.url, f"https://{nobody}", "outbound proxy could not reach it"),
            (proxy.url, f"https://{impostor.place}", "certificate is not trusted"),
        ):
            gateway.go_through(through)
            reply = gateway.request("GET", url)
            assert (reply.status_code, words in reply.text, PASSWORD in reply.text) == (502, True, False), (
                words
            )
    assert "would show the login" in gateway.request("TRACE", plain.url).text
    assert plain.seen == secure.seen == []


def test_a_proxy_may_speak_tls_and_its_pages_do_not_show_its_login(gateway, secure):
    def refuse(request):
        request.reply(str(request.headers).encode(), 403)

    # This origin plays the proxy, and connects to nothing.
    secure.pages[url := f"http://127.0.0.1:{free_port()}/"] = refuse
    gateway.go_through(f"https://{USER}:{PASSWORD.replace('-', '%2D')}@{secure.place}")
    reply = gateway.request("GET", url)
    assert secure.seen[0].headers["Proxy-Authorization"] == f"Basic {LOGIN}"
    assert (reply.status_code, "Basic cellblock_hidden" in reply.text, LOGIN[:20] in reply.text) == (
        403,
        True,
        False,
    )
    assert gateway.notes == [f"{url[:-1]} got a 403, from its host or from the server's outbound proxy."]


@pytest.mark.slow
def test_tls_to_a_host_runs_inside_tls_to_the_proxy(gateway, proxy, secure):
    async def end_tls(reader, writer):
        async def copy(source, target):
            while data := await source.read(65536):
                target.write(data)
            target.close()

        inner = await asyncio.open_connection(sock=socket.create_connection(("127.0.0.1", proxy.port)))
        await asyncio.gather(copy(reader, inner[1]), copy(inner[0], writer), return_exceptions=True)

    context = AUTHORITY.context_for(ip_address("127.0.0.1"))
    front = gateway.run(asyncio.start_server(end_tls, "127.0.0.1", 0, ssl=context))
    gateway.go_through(f"https://{USER}:{PASSWORD}@127.0.0.1:{front.sockets[0].getsockname()[1]}")
    gateway.allow({"match": "127.0.0.1", "methods": ["GET"]})
    assert len(gateway.request("GET", f"{secure.url}/big?2").content) == 2 * 10**6
    assert proxy.requests() == [f"CONNECT {secure.place}"]


def test_which_hosts_bypass_it_and_which_it_resolves():
    bypass = [".Corp.example", "b.example:8443", "10.0.0.0/8", "::1"]
    proxy = OutboundProxy("http://proxy.example:3128", bypass, ["*", "wiki.internal"], None)

    def to(place):
        return Destination.from_url("GET", f"https://{place}")

    def carries(place, address=PUBLIC):
        return proxy.carries(to(place), [ip_address(address)])

    assert all(map(carries, ["a.example", "b.example", "notcorp.example"]))
    assert not any(map(carries, ["corp.example", "a.corp.example", "b.example:8443"]))
    assert not any(carries("a.example", address) for address in ("10.1.2.3", "127.0.0.1"))
    names = ["a.example", "wiki.internal", "corp.example", "localhost", "metadata.google.internal", PUBLIC]
    assert [proxy.resolves(to(name)) for name in names] == [True, True, False, False, False, False]
    assert not is_protected(rules("*"), Destination.from_url("GET", "http://a.example"), [])
    with pytest.raises(SetupError, match="egress_proxy_bypass: 'http://a'"):
        OutboundProxy("http://proxy.example", ["http://a"], [], None)


def test_its_settings_are_read_as_people_type_them_and_an_error_quotes_no_password(monkeypatch):
    for listed in ("a.example, [::1]:80", '["a.example", "[::1]:80"]'):
        monkeypatch.setenv("CELLBLOCK_EGRESS_PROXY_BYPASS", listed)
        assert settings.load().egress_proxy_bypass == ["a.example", "[::1]:80"]
    for typed in (" HTTP://me:p@ss@proxy:3128/\n", "me:p@ss@proxy:3128"):
        loaded = settings.load(egress_proxy_url=typed)
        assert loaded.egress_proxy_url.get_secret_value() == "http://me:p@ss@proxy:3128"
        assert "p@ss" not in repr(loaded)
    for typed in ("socks5://me:hunter2@proxy", "http://me:hunter2@proxy/path", "http://me:hunter2"):
        with pytest.raises(SetupError, match="it looks like") as refusal:
            settings.load(egress_proxy_url=typed)
        assert "hunter2" not in str(refusal.value)
    with pytest.raises(SetupError, match="egress_proxy_url is not"):
        settings.load(egress_proxy_resolves="*")
