"""The supervisor's reading of /etc/passwd and /etc/group, which root can fill with anything."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.kernels.supervisor.root.accounts import parse

PASSWD = "root:x:0:0::/root:/bin/sh\n\n# note\nada:x:1001:100:Ada:/home/ada:/bin/sh\r\n7:x:1002:100:::\n"
GROUP = "users:x:100:\nstaff:x:50:bob,ada\nbroken:x:-1:ada\n"


@pytest.mark.parametrize(
    ("wanted", "account"),
    [
        ("ada", ("ada", 1001, 100, "/home/ada", [50])),
        ("1001", ("ada", 1001, 100, "/home/ada", [50])),
        ("ada:staff", ("ada", 1001, 50, "/home/ada", [])),
        ("7", ("7", 1002, 100, "/", [])),
        ("5:6", ("5", 5, 6, "/", [])),
    ],
)
def test_an_account_is_found_as_docker_finds_it(wanted, account):
    assert parse(wanted, PASSWD, GROUP) == account


@pytest.mark.parametrize("wanted", ["bob", "ada:broken", "4294967295"])
def test_an_unknown_user_or_group_is_named(wanted):
    with pytest.raises(LookupError, match=wanted.rpartition(":")[2]):
        parse(wanted, PASSWD, GROUP)


WORDS = st.sampled_from(["", "a", "b", "a,b", "0", "1", "-1", "²", "9" * 11, "4294967295"])
FILES = st.lists(st.lists(WORDS, min_size=3, max_size=8).map(":".join), max_size=6).map("\n".join)


@given(st.lists(WORDS, min_size=1, max_size=2).map(":".join), FILES, FILES)
def test_any_files_give_usable_ids_or_a_lookup_error(wanted, passwd, group):
    with suppress(LookupError):
        account = parse(wanted, passwd, group)
        assert all(0 <= number < 2**32 - 1 for number in (account.uid, account.gid, *account.groups))
