"""The collector's parts, with whatever a gVisor that has been taken over might send."""

import json
import struct

from hypothesis import given
from hypothesis import strategies as st

from interpreter.sandbox.runsc.trace import points
from interpreter.sandbox.runsc.trace.collector import Batches
from interpreter.sandbox.runsc.trace.events import EventMaker
from interpreter.sandbox.runsc.trace.image_paths import ImagePaths, Place
from interpreter.sandbox.trace import TraceBatch

NAMES = st.binary(max_size=30) | st.sampled_from([b"/tmp/a", b"\xff" * 5000, b"\2\0\0P\1\2\3\4", b"\1\0\0x"])
IDS = st.integers(1, 4) | st.integers(-(2**31), 2**31 - 1)
CONTEXT = st.fixed_dictionaries(
    {"time_ns": st.integers(-(2**63), 2**63 - 1), "tid": IDS, "pid": IDS, "cwd": NAMES}
)
FIELDS = {
    "context": CONTEXT,
    "exit": st.none() | st.fixed_dictionaries({"errno": st.integers(0, 1)}),
    "sysno": st.sampled_from([0, *points.OPEN_NUMBERS, *points.EXEC_NUMBERS]),
    "child_pid": IDS,
    "fd": st.sampled_from([-100, 3]),
    "flags": st.integers(0, 2**32 - 1),
    "argv": st.lists(NAMES, max_size=4),
}


@st.composite
def packets(draw):
    number, name = draw(st.sampled_from(sorted(points.MESSAGE_TYPES.items())))
    message = points.CLASSES[name]
    fields = {field.name: draw(FIELDS.get(field.name, NAMES)) for field in message.DESCRIPTOR.fields}
    return struct.pack("<HHI", 8, number, 0) + message(**fields).SerializeToString()


@given(st.lists(packets() | st.binary(max_size=40), max_size=12))
def test_any_packets_give_a_batch_that_the_server_can_read_and_store(sent):
    batches = Batches()
    maker = EventMaker(ImagePaths("/nowhere", ["/tmp"], "/own").locate, batches.add)
    for point in filter(None, map(points.decode, sent)):
        maker.take(point)
    maker.settle(float("inf"))
    batch = TraceBatch.model_validate_json(batches.after(None))
    assert len(batch.model_dump_json().encode()) < 20_000 * len(sent) + 200


@given(st.lists(st.tuples(st.integers(0, 3) | st.just(1100), st.booleans()), max_size=6))
def test_each_event_is_stored_or_counted_once_however_often_a_batch_is_lost(rounds):
    batches, cursor, sent, stored, dropped = Batches(), None, 0, [], 0
    for count, is_lost in [*rounds, (0, False), (0, False)]:
        for pid in range(sent, sent := sent + count):
            batches.add({"type": "process_started", "time": 0, "pid": pid})
        batch = json.loads(batches.after(cursor))
        if not is_lost:
            cursor, dropped = batch["cursor"], dropped + sum(batch["dropped"].values())
            stored += [event["pid"] for event in batch["events"]]
    assert stored == sorted(set(stored)) and len(stored) + dropped == sent


def test_a_path_is_followed_through_the_images_links_and_never_out_of_its_root(tmp_path):
    (tmp_path / "image/usr/bin").mkdir(parents=True)
    (tmp_path / "hosts-file").touch()
    for name, target in (("bin", "usr/bin"), ("scratch", "/tmp"), ("up", "../.."), ("loop", "loop")):
        (tmp_path / "image" / name).symlink_to(target)
    locate = ImagePaths(str(tmp_path / "image"), ["/tmp", "/home/user", "/own"], "/own").locate
    assert locate("/bin/../bin/.") == Place("image", "/usr/bin")
    assert locate("/scratch/a") == locate("/usr/../tmp/a") == Place("outside", "/tmp/a")
    assert locate("/home/user/a").kind == locate("/own/../tmp/a").kind == "outside"
    assert locate("/up/hosts-file") == locate("/../hosts-file") == Place("missing", "/hosts-file")
    assert locate("/loop").kind == locate("/a\0b").kind == "missing"
