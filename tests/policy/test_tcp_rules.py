"""What TCP rules mean, and the addresses that they may lead to. Nothing here connects or looks a name up."""

from ipaddress import ip_address
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.egress.request_record import EgressError
from interpreter.egress.tcp.connection import check_addresses
from interpreter.models.policy import TcpRule
from interpreter.policy.addresses import parse_host
from interpreter.policy.tcp_rules import LOCAL_PORTS, TcpRoute, assign_local_ports
from tests.policy.test_egress_rules import INNER, METADATA, PUBLIC, rules

RULE = {"name": "db", "host": "db.example", "port": 5432}
OWN_PORT = 8888


def route(**changes):
    rule = TcpRule(**RULE | changes)
    return TcpRoute.parse(rule, assign_local_ports([rule], {}))


def allowed(found, *egress, **changes):
    context = SimpleNamespace(project=SimpleNamespace(egress=rules(*egress)))
    return list(map(str, check_addresses(route(**changes), context, list(map(parse_host, found)), OWN_PORT)))


@pytest.mark.parametrize("address", INNER)
def test_a_name_leads_to_an_inner_address_only_if_a_rule_names_that(address):
    with pytest.raises(EgressError, match="no rule names"):
        allowed([address], {"match": "*"}, {"match": "db.example"})
    assert allowed([address, PUBLIC]) == [PUBLIC]
    plain = [str(parse_host(address))]
    assert allowed([address], host=address) == plain
    assert allowed([address], addresses=plain) == plain
    assert allowed([address], {"match": f"{address}:5432"}) == plain


@pytest.mark.parametrize("address", METADATA)
def test_nothing_leads_to_a_metadata_address(address):
    with pytest.raises(ValueError, match="metadata"):
        route(host=address)
    with pytest.raises(EgressError, match="metadata"):
        allowed([address], addresses=["0.0.0.0/0", "::/0", str(parse_host(address))])


def test_addresses_narrow_a_rule_and_denials_and_the_servers_own_port_override_it():
    assert allowed([PUBLIC, "10.1.0.1", "10.0.3.4"], addresses=["10.0.0.0/16"]) == ["10.0.3.4"]
    with pytest.raises(EgressError, match="no rule names"):
        allowed(["10.0.0.5"], {"match": "10.0.0.5:443"})
    with pytest.raises(EgressError, match="forbids it"):
        allowed(["10.0.0.5"], {"match": "10.0.0.5", "action": "deny"}, host="10.0.0.5")
    for own in ("127.0.0.1", "127.0.0.2", "0.0.0.0", "[::1]"):
        with pytest.raises(EgressError, match="own API"):
            allowed([own], host=own, port=OWN_PORT)
    assert allowed([PUBLIC], port=OWN_PORT) == [PUBLIC]


def test_a_network_does_not_name_its_addresses_for_a_password_in_the_clear():
    address = ip_address("10.0.0.5")
    assert route(addresses=["10.0.0.5"]).names_address(rules(), address)
    assert not route(addresses=["10.0.0.0/8"]).names_address(rules(), address)


def test_a_rule_is_read_as_people_type_it():
    typed = route(
        name=" Sales-eu\n", host=" DB.Example. ", protocol="PostgreSQL ", user="a@b", database="x/é"
    )
    port = typed.local_port
    assert typed.to.host == "db.example"
    assert typed.variables == {
        "SALES_EU_HOST": "127.0.0.1",
        "SALES_EU_PORT": str(port),
        "SALES_EU_URL": f"postgresql://a%40b@127.0.0.1:{port}/x%2F%C3%A9",
    }
    assert route(host="::1").to == route(host="[::1]").to


@given(st.lists(st.sets(st.integers(0, 3000), max_size=64), max_size=4))
def test_a_name_keeps_its_port_and_no_port_passes_straight_to_another_name(policies):
    earlier = {}
    for numbers in policies:
        ports = assign_local_ports([TcpRule(**RULE | {"name": f"db{n}"}) for n in numbers], earlier)
        assert len({*ports.values()}) == len(numbers) and all(port in LOCAL_PORTS for port in ports.values())
        for name, port in ports.items():
            assert port == earlier[name] if name in earlier else port not in earlier.values()
        earlier = ports


@pytest.mark.in_memory
async def test_a_bad_rule_is_refused_with_its_cause_and_ports_outlast_a_restart(tenant):
    postgres = {"protocol": "postgres", "user": "u"}
    for changes, words in (
        ({"name": "1st"}, "starts with a letter"),
        ({"name": "pip_index"}, "$PIP_INDEX_HOST"),
        ({"name": "FIRST_db"}, "an earlier rule has $FIRST_DB_HOST"),
        ({"host": "postgresql://u:hunter2@db.example/x"}, "no scheme, login"),
        ({"host": "db.example:5432"}, "no scheme, login, port"),
        ({"host": "*.example"}, "one name or address"),
        ({"host": "a b"}, "no host name"),
        ({"port": 0}, "port"),
        ({"addresses": ["10.0.0.0/40"]}, "no address, or network"),
        ({"protocol": "mysql"}, "'tcp' or 'postgres'"),
        ({"secret": "PASSWORD"}, 'need protocol = "postgres"'),
        ({"protocol": "postgres"}, "needs the user"),
        ({**postgres, "user": "u\0database"}, "NUL"),
        ({**postgres, "secret": "hunter2!"}, "not the password"),
        ({**postgres, "secret": "DB_URL"}, "sets $DB_URL itself"),
    ):
        policy = {"tcp": [RULE | {"name": "first-db"}, RULE | changes]}
        error = (await tenant.operator.request("PUT", f"{tenant.path}/policy", policy)).json["error"]
        assert words in error["message"] and "hunter2" not in str(error), error
    admin = await tenant.client("admin")
    (await admin.request("PUT", f"{tenant.path}/policy", {"tcp": [RULE]})).expect(403)

    # Two names that want one port: the later keeps its second choice when the earlier has gone.
    wanted = {}
    names = (f"db{number}" for number in range(len(LOCAL_PORTS) + 1))
    late = next(name for name in names if wanted.setdefault(route(name=name).local_port, name) != name)
    early = wanted[route(name=late).local_port]
    await tenant.set_policy(tcp=[RULE | {"name": early}, RULE | {"name": late}])
    box, code = await tenant.box(), f"import os; os.environ['{late.upper()}_PORT']"
    port = await box.text(code)
    await tenant.set_policy(tcp=[RULE | {"name": late}])
    await tenant.operator.server.restart()
    assert await (await tenant.box()).text(code) == port != repr(str(route(name=late).local_port))
