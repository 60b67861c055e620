"""The zip of a folder, whatever its items say."""

import io
import posixpath
import stat
import struct
import zipfile
from contextlib import closing
from pathlib import PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from interpreter.common.archives import names
from interpreter.common.archives.items import BadItems, Batch, Items
from interpreter.common.archives.streams import file_name, zipped
from interpreter.common.archives.writer import ZipWriter
from tests.support import archives

ITEMS = TypeAdapter(Items)


def item(kind, name, depth=0, **fields):
    known = {"mode": 0o644, "modified_s": 0, "size": 0, "why": "gone"}
    return {"type": kind, "name": name.hex(), "depth": depth, **known, **fields}


def batch(*items, data=b""):
    return Batch(ITEMS.validate_python(items), data)


def zip_of(*items, data=b""):
    with closing(ZipWriter()) as writer:
        return bytes(writer.add(batch(*items, data=data)) + writer.finish())


pieces = st.sampled_from([b"a", b"a", b".", b"..", b"\\", b"C:", b" ", b"\x01", b"\xff", b"%5C", b"\xc3\xa9"])
odd_names = st.lists(pieces, min_size=1, max_size=3).map(b"".join)
odd_targets = st.lists(odd_names | st.sampled_from([b"", b".."]), min_size=1, max_size=4).map(b"/".join)
odd_entries = st.tuples(
    st.sampled_from(["directory", "directory", "file", "symlink"]),
    odd_names.filter(lambda name: name not in (b".", b"..")),
    st.integers(0, 3),
    odd_targets.filter(bool),
    st.integers(),
)


@given(st.lists(odd_entries, max_size=12))
def test_every_entry_unpacks_inside_or_is_reported(entries):
    items, deepest = [], 0
    for kind, name, depth, target, modified_s in entries:
        depth = min(depth, deepest)
        items.append(item(kind, name, depth, target=target.hex(), modified_s=modified_s, mode=0o7777))
        deepest = depth + (kind == "directory")
    data = zip_of(*items)
    found = {name: content for name, content in archives.contents(data).items() if name != archives.REPORT}
    assert len(found) + sum("left out" in line for line in archives.report(data)) == len(items)
    assert len({name.rstrip("/") for name in found}) == len(found)
    for header in zipfile.ZipFile(io.BytesIO(data)).infolist():
        places, mode = [path := header.filename.rstrip("/")], header.external_attr >> 16
        assert "/" not in path or f"{posixpath.dirname(path)}/" in found
        assert all(name.strip(". \x01") for name in path.split("/"))
        assert not mode & 0o7000
        if stat.S_ISLNK(mode):
            places.append(posixpath.join(posixpath.dirname(path), found[path].decode()))
        for place in places:
            assert "\\" not in place
            assert not PureWindowsPath(place).anchor
            assert posixpath.normpath(place).split("/")[0] != ".."


def test_a_link_may_not_go_up_after_a_name_which_may_be_another_link():
    assert names.stays_inside("../../a/./b/", 2)
    assert not any(names.stays_inside(target, 1) for target in ("../..", "a/..", "/a", "a\\b", "C:/a", "a\0"))


@pytest.mark.parametrize(
    "items",
    [
        *([item("file", name)] for name in (b"..", b".", b"../a", b"/a", b"a\0b")),
        [item("file", b"a", 1)],
        [item("symlink", b"a", target=b".".hex()), item("file", b"b", 1)],
        [item("directory", b"a" * 4000), item("file", b"b" * 100, 1)],
        [item("file", b"a", size=1 << 60)],
        [item("file", b"a", size=1), {"type": "data", "size": 2}],
        [item("file", b"a", size=9), {"type": "data", "size": 3}],
        [{"type": "data", "size": 1}],
        [{"type": "changed"}],
    ],
)
def test_items_that_describe_no_folder_are_refused(items):
    with pytest.raises(BadItems):
        zip_of(*items, data=b"12")


def test_a_renamed_file_and_the_report_replace_nothing():
    data = zip_of(*(item("file", name) for name in (b"a%5Cb", b"a\\b", b"\xff", archives.REPORT.encode())))
    found = archives.contents(data)
    assert [*found] == ["a%5Cb", "a%5Cb~2", "%FF", archives.REPORT, "CELLBLOCK-REPORT~3.txt"]
    assert found["CELLBLOCK-REPORT~3.txt"].decode().splitlines()[2:] == [
        r"'a\\b': renamed to 'a%5Cb~2'",
        r"'\udcff': renamed to '%FF'",
    ]
    assert zipfile.ZipFile(io.BytesIO(data)).comment.endswith(b": 2. See CELLBLOCK-REPORT~3.txt in it.")


def test_a_time_before_1970_is_in_the_extended_timestamp():
    [header] = zipfile.ZipFile(io.BytesIO(zip_of(item("file", b"a", modified_s=-5)))).infolist()
    assert (header.date_time[0], struct.unpack("<HHBi", header.extra)) == (1980, (0x5455, 5, 1, -5))


async def test_a_failure_midway_leaves_no_whole_zip():
    async def batches():
        yield batch(item("file", b"a"), item("file", b"b", size=9), {"type": "data", "size": 2}, data=b"12")
        raise TimeoutError

    sent = bytearray()
    with pytest.raises(TimeoutError):
        async for chunk in zipped(batches()):
            sent += chunk
    assert sent.startswith(b"PK")
    assert not zipfile.is_zipfile(io.BytesIO(sent))


def test_the_file_is_named_after_its_folder():
    assert [file_name(path, "top") for path in ("a/b/", "", "./", "/", "a/..")] == ["b.zip", *["top.zip"] * 4]


@pytest.mark.thorough
def test_zip64_holds_a_file_past_4_gb_and_more_than_65535_entries():
    size, piece, output = 4100 << 20, bytes(1 << 20), io.BytesIO()
    with closing(ZipWriter()) as writer:
        output.write(writer.add(batch(item("file", b"big", size=size))))
        for _ in range(4100):
            output.write(writer.add(batch({"type": "data", "size": len(piece)}, data=piece)))
        for number in range(66_000):
            output.write(writer.add(batch(item("file", b"%d" % number))))
        output.write(writer.finish())
    with zipfile.ZipFile(output) as archive:
        assert (archive.getinfo("big").file_size, len(archive.namelist())) == (size, 66_001)
        assert archive.testzip() is None
