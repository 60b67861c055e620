"""The deciding functions. Nothing here makes a connection or looks a name up."""

from ipaddress import IPv4Address, IPv4Network, ip_address
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.egress.package_index import PackageIndex
from interpreter.egress.placeholders import placeholder
from interpreter.egress.request_record import EgressError
from interpreter.egress.service import EgressService, check_addresses
from interpreter.models.policy import EgressRule
from interpreter.policy.addresses import parse_host
from interpreter.policy.destinations import Destination, UrlPattern
from interpreter.policy.egress_rules import EgressRules, Rule

PUBLIC = "93.184.215.14"
METADATA = [
    *(
        "169.254.169.254",
        "2852039166",
        "0xa9fea9fe",
        "0251.0376.0251.0376",
        "169.254.43518",
        "169.254.169.254.",
    ),
    *("[::ffff:169.254.169.254]", "[::ffff:a9fe:a9fe]", "[64:ff9b::a9fe:a9fe]", "[2002:a9fe:a9fe::]"),
    *("[::169.254.169.254]", "[fd00:ec2::254]", "100.100.100.200", "168.63.129.16"),
]
INNER = [
    *("127.0.0.1", "127.1", "2130706433", "0x7F.0.0.1", "0177.0.0.1", "0", "0.0.0.0", "[::]", "[::1]"),
    *(
        "[::ffff:127.0.0.1]",
        "[::127.0.0.1]",
        "[64:ff9b::7f00:1]",
        "[2002:7f00:1::]",
        "[fe80::1]",
        "[fec0::1]",
    ),
    *(
        "[fc00::1]",
        "10.0.0.1",
        "172.16.0.1",
        "192.168.1.1",
        "169.254.0.1",
        "100.64.0.1",
        "224.0.0.1",
        "[ff02::1]",
    ),
    *("255.255.255.255", "198.18.0.1", "[2001:0:4136:e378:8000:63bf:80ff:fffe]"),
]


def rules(*given):
    specs = (EgressRule(match=rule) if isinstance(rule, str) else EgressRule(**rule) for rule in given)
    return EgressRules([Rule.parse("r", spec) for spec in specs])


def decide(policy, url, method="GET", resolved=(PUBLIC,)):
    to = Destination.from_url(method, url)
    try:
        return check_addresses(
            policy, [to], list(map(ip_address, resolved)) if isinstance(to.host, str) else [to.host]
        ).verdict.action
    except EgressError:
        return "deny"


@pytest.mark.parametrize("host", INNER + METADATA)
def test_inner_addresses_are_refused_in_any_spelling_and_behind_any_name(host):
    address = parse_host(host)
    assert decide(rules("*"), f"http://{host}/") == "deny"
    assert decide(rules("a.example"), "http://a.example/", resolved=[address]) == "deny"
    if host in INNER:
        assert decide(rules(host), f"http://{host}/") == "allow"
        assert decide(rules("a.example", host), "http://a.example/", resolved=[address]) == "allow"


@pytest.mark.parametrize("host", METADATA)
def test_nothing_can_allow_the_metadata_address(host):
    with pytest.raises(ValueError, match="metadata"):
        rules(host)
    index = PackageIndex()
    index.allow("https://index.example/simple")
    named_anyway = EgressRules([Rule("r", UrlPattern.parse(host)), *index.rules])
    assert decide(named_anyway, f"http://{host}/") == "deny"
    assert decide(named_anyway, "https://index.example/simple", resolved=[parse_host(host)]) == "deny"


@given(st.sampled_from(["10.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16"]), st.integers(0, 65535), st.data())
def test_every_way_to_write_an_address_is_that_address(network, offset, data):
    address = IPv4Network(network)[offset]
    leading = data.draw(st.integers(0, 3))
    parts = [*address.packed[:leading], int.from_bytes(address.packed[leading:])]
    text = ".".join(data.draw(st.sampled_from(["{:d}", "0{:o}", "0x{:X}"])).format(part) for part in parts)
    assert parse_host(text) == address
    assert decide(rules("*"), f"http://{text}") == "deny"


def test_only_the_vetted_addresses_of_a_name_are_kept():
    to, addresses = (
        Destination.from_url("GET", "http://a.example"),
        [IPv4Address("10.0.0.1"), IPv4Address(PUBLIC)],
    )
    assert check_addresses(rules("a.example"), [to], addresses).addresses == addresses[1:]


API = ["https://a.example/api", {"match": "https://a.example/api/admin", "action": "deny"}]
DELETES = ["*.b.example", {"match": "x.b.example", "methods": ["delete"], "action": "Approve"}]


@pytest.mark.parametrize(
    ("policy", "request_line", "action"),
    [
        ([], "GET https://a.example/", "deny"),
        (["A.Example."], "GET https://a.EXAMPLE.:8443/", "allow"),
        (["a.example:443"], "GET http://a.example/", "deny"),
        (["bücher.example"], "GET http://xn--bcher-kva.example/", "allow"),
        *(
            (["a.example"], f"GET http://{host}/", "deny")
            for host in ("xa.example", "x.a.example", "a.example.x")
        ),
        *(
            (API, f"GET https://a.example{path}", "allow")
            for path in ("/api", "/api/", "/%61pi/x?../y", "/api/admins")
        ),
        *(
            (API, f"GET https://a.example{path}", "deny")
            for path in ("/", "/apix", "/API", "/api%2fx", "/x?/api")
        ),
        *(
            (API, f"GET https://a.example/api/{path}", "deny")
            for path in ("../x", "%2e%2e/x", "..;/x", "%252e%252e/x", "..\\x")
        ),
        *(
            (API, f"GET https://a.example/api/{path}", "deny")
            for path in ("admin/x", "/admin", "ADMIN", "%61dmin", "admin;x", "./admin")
        ),
        *((API, f"GET {origin}/api", "deny") for origin in ("http://a.example", "https://a.example:444")),
        (DELETES, "GET https://x.b.example/", "allow"),
        (DELETES, "GET https://b.example/", "deny"),
        (DELETES, "DELETE https://y.x.b.example/", "allow"),
        *((DELETES, f"{method} https://x.b.example/", "approve") for method in ("DELETE", "delete")),
        (["*", {"match": "http://*", "action": "deny"}], "GET http://a.example/", "deny"),
        (["*", {"match": "http://*", "action": "deny"}], "GET https://a.example/", "allow"),
        (["*", {"match": PUBLIC, "action": "deny"}], "GET https://a.example/", "deny"),
        (["*", "http://10.0.0.1/open"], "GET http://10.0.0.1/closed", "deny"),
        (["*", "10.0.0.1:81"], "GET http://10.0.0.1/", "deny"),
    ],
)
def test_rules_match_as_documented_in_either_order(policy, request_line, action):
    method, url = request_line.split()
    assert decide(rules(*policy), url, method) == decide(rules(*policy[::-1]), url, method) == action


def test_a_tunnel_is_looked_into_only_where_its_requests_could_differ():
    def looks(policy, host):
        return rules(*policy).needs_interception(
            Destination.from_connect(f"{host}:443"), [IPv4Address(PUBLIC)]
        )

    assert [
        looks(API, "a.example"),
        looks(DELETES, "x.b.example"),
        looks([f"https://{PUBLIC}/x"], "a.example"),
    ] == [True] * 3
    assert [looks(["https://a.example/"], "a.example"), looks(DELETES, "y.b.example")] == [False] * 2


@pytest.mark.parametrize(
    ("url", "policy", "is_sent"),
    [("https://a.example", [], True), ("http://a.example", [], False), ("http://a.example", [PUBLIC], True)],
)
def test_a_secret_goes_in_the_clear_only_to_an_address_that_the_operator_named(url, policy, is_sent):
    secret = SimpleNamespace(name="KEY", may_be_known_to=lambda _: True, may_be_sent_to=lambda _: True)
    secrets = SimpleNamespace(for_project=lambda _: [secret], value=lambda _: b"the value")
    context = SimpleNamespace(
        project=SimpleNamespace(id="p", egress=rules("*", *policy)), placeholder_seeds=["seed"]
    )
    swap = EgressService(None, None, None, None, secrets).substitution_for(
        context, Destination.from_url("GET", url), [IPv4Address(PUBLIC)]
    )
    assert (
        (b"Key", b"the value") in swap.apply([(b"Key", placeholder("seed", "KEY").encode())], None)
    ) == is_sent


@given(st.lists(st.sampled_from([*"a1.:/*@[]%?#-é ", "http://", "0x", "::"]), max_size=12).map("".join))
def test_any_text_is_parsed_or_refused_and_a_destination_reads_back_the_same(text):
    try:
        UrlPattern.parse(text)
        to = Destination.from_url("GET", text if "://" in text else f"http://{text}")
    except ValueError as error:
        assert str(error)
    else:
        assert Destination.from_url("GET", to.url) == to
