"""These need no engine."""

import itertools
import shutil
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.errors import SetupError
from interpreter.sandbox.docker.attach import StdioDemultiplexer
from interpreter.sandbox.docker.engine import Engine, enforces_caps
from interpreter.sandbox.ownership import owner_id

ABLE = {"MemoryLimit": True, "CpuCfsQuota": True, "PidsLimit": True, "Runtimes": {"runsc": {}}}


@given(
    packets=st.lists(st.tuples(st.sampled_from([1, 2]), st.binary(max_size=40))),
    cuts=st.lists(st.integers(0, 400)),
)
def test_streams_are_parted_however_the_bytes_arrive(packets, cuts):
    wire = b"".join(struct.pack(">B3xI", stream, len(data)) + data for stream, data in packets)
    edges, streams = [0, *sorted(cuts), None], StdioDemultiplexer()
    stdout = b"".join(streams.extract_stdout(wire[start:end]) for start, end in itertools.pairwise(edges))
    assert [stdout, streams.stderr] == [b"".join(data for to, data in packets if to == n) for n in (1, 2)]


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"PidsLimit": False}, "cannot limit processes"),
        ({"Runtimes": {"runsc": {"runtimeArgs": ["-ignore-cgroups=true"]}}}, "has --ignore-cgroups"),
    ],
)
def test_an_engine_that_would_not_cap_is_refused_unless_that_is_allowed(facts, cause):
    said = []
    with pytest.raises(SetupError, match=cause):
        enforces_caps(ABLE | facts, "runsc", allow_uncapped=False, progress=said.append)
    assert not enforces_caps(ABLE | facts, "runsc", allow_uncapped=True, progress=said.append)
    assert cause in said[0]


def test_an_engine_on_another_host_is_refused():
    with pytest.raises(SetupError, match="must be a socket on this host"):
        Engine("ssh://builder", 1)


def test_a_moved_data_folder_keeps_its_containers_and_a_copy_does_not_get_them(tmp_path):
    (tmp_path / "data").mkdir()
    original = owner_id(tmp_path / "data")
    assert owner_id(shutil.copytree(tmp_path / "data", tmp_path / "copy")) != original
    assert owner_id((tmp_path / "data").rename(tmp_path / "moved")) == original
