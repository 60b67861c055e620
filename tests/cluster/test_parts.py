"""The parts that need no store."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter import settings
from interpreter.cluster import assets
from interpreter.cluster.bundles import Segment, segments_to_keep
from interpreter.cluster.lease import Lease
from interpreter.errors import SetupError
from interpreter.policy.rate_limiter import RateLimiter
from interpreter.server.main import serve
from interpreter.store.blobs import Blobs
from interpreter.store.keys import Keyring

STEPS = st.lists(
    st.tuples(st.sampled_from(["send", "arrive", "answer", "recover"]), st.floats(0, 12)), max_size=40
)


@given(STEPS)
def test_however_late_renewals_are_a_node_stops_before_its_sessions_can_be_taken(steps):
    now, paused_at, stored_until = 0.0, -1.0, -1.0
    sent, arrived, could_be_taken = [], [], True

    def pause_at(deadline):
        nonlocal paused_at
        paused_at = deadline

    lease = Lease(10, pause_at, lambda: now)
    for step, wait_s in steps:
        now += wait_s
        could_be_taken |= now >= stored_until
        if step == "send":
            sent.append(now)
        elif step == "arrive" and sent:
            arrived.append(sent.pop(0))
            stored_until = now + lease.stored_s
        elif step == "answer" and arrived:
            lease.note_renewal(arrived.pop(0))
        elif step == "recover" and (at := lease.renewed_at) is not None and lease.put_off_pause(at):
            # Here a node finds out which sessions it has lost.
            lease.regain(at)
            could_be_taken = False
        assert not (lease.is_held and could_be_taken)
        assert now + lease.left_s <= paused_at <= stored_until


def test_an_outage_shorter_than_a_lease_does_not_end_it():
    now = 0.0
    lease = Lease(10, lambda _: None, lambda: now)
    lease.regain(0)
    # It begins just before a renewal, and the first one after it is a beat late.
    now = lease.beat_s + 9.99 + lease.beat_s
    assert lease.is_held


@given(st.lists(st.integers(0, 10**5), max_size=200))
def test_a_history_has_few_segments_and_all_its_events(saves):
    history = []
    for count in saves:
        kept = segments_to_keep(history, count)
        assert kept == history[: len(kept)]
        events = count + sum(segment.events for segment in history[len(kept) :])
        history = [*kept, Segment(blob="", last_seq=0, events=events)]
    assert sum(segment.events for segment in history) == sum(saves)
    assert len(history) <= 1 + sum(saves).bit_length()


def test_a_share_of_less_than_one_a_minute_still_lets_some_through():
    now = 0
    limiter = RateLimiter(lambda: now)
    assert (limiter.take(0.5), limiter.take(0.5)) == (0, 120)
    now = 120
    assert limiter.take(0.5) == 0


def test_an_asset_arrives_with_the_times_modes_and_links_that_a_restore_compares(tmp_path):
    asset, blobs = assets.Asset("images", "d" * 64), Blobs(tmp_path / "blobs", Keyring(tmp_path / "keys"), 10)
    (root := asset.path(tmp_path / "here") / "root").mkdir(parents=True)
    (root / "program").write_bytes(b"code")
    (root / "program").chmod(0o755)
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)
    (root / "link").symlink_to("/workspace")
    assets.pack(asset, tmp_path / "here", blobs)
    with blobs.open(asset.blob) as archive:
        assets.unpack(assets.Asset.of_blob(asset.blob), tmp_path / "there", archive)
    here, there = (
        subprocess.run(
            ["find", ".", "-printf", "%p %y %m %T@ %l\n"],
            cwd=asset.path(tmp_path / side),
            capture_output=True,
            check=True,
        )
        for side in ("here", "there")
    )
    assert sorted(here.stdout.splitlines()) == sorted(there.stdout.splitlines())


STORES = {"cluster_database_url": "postgresql://u:hunter2@127.0.0.1/d", "object_store_url": "s3://b"}


@pytest.mark.parametrize(
    ("given_settings", "cause"),
    [
        ({"object_store_url": "s3://b"}, "needs both"),
        ({**STORES, "cluster_database_url": "mysql://u:hunter2@h/d"}, "looks like postgresql://"),
        ({**STORES, "object_store_url": "bucket"}, "looks like s3://"),
        ({**STORES, "node_url": "http://h:1/path"}, "with no path"),
        ({**STORES, "node_name": "a b"}, "a node's name"),
        ({**STORES, "lease_s": 0.5}, "greater than or equal to 2"),
        ({**STORES, "operator_token": None}, "Set operator_token"),
        ({**STORES, "host": "0.0.0.0"}, "Set node_url"),
        (STORES, "There is no key in"),
    ],
)
def test_bad_settings_are_refused_at_the_start_with_the_cause(tmp_path, given_settings, cause):
    own = {"data_dir": tmp_path, "assets_dir": tmp_path, "port": 0, "operator_token": "a-long-token"}
    with pytest.raises(SetupError, match=cause) as raised:
        serve(settings.load(**own | given_settings), print, print)
    assert "hunter2" not in str(raised.value)


def test_urls_are_taken_as_people_type_them():
    loaded = settings.load(
        cluster_database_url=" Postgres://u@h/d\n",
        object_store_url="S3://b/Prefix/",
        node_name="Node-A",
        node_url="HTTP://H:1/",
    )
    assert loaded.cluster_database_url.get_secret_value() == "postgresql://u@h/d"
    assert (loaded.object_store_url, loaded.node_name, loaded.node_url) == (
        "s3://b/Prefix",
        "node-a",
        "http://h:1",
    )
