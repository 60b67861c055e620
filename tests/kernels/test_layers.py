"""The workspace's index, and its chains of layers. tests/sandbox/test_layers.py has what needs gVisor."""

import asyncio
import io
import itertools
import os
import shutil
import subprocess
import tarfile
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from interpreter.kernels.files.names import escape
from interpreter.kernels.supervisor import archive, labels, slices, tar_format, workspace_index
from interpreter.kernels.supervisor.file_changes import MAX_REPORTED, ChangeRecorder
from interpreter.sandbox.supervisor import Refused
from tests.kernels.workspaces import pack, served, unpack
from tests.support import trees
from tests.support.client import eventually

BIG = 3 << 20
_numbers = itertools.count()


@pytest.fixture(autouse=True)
def own_rights(monkeypatch):
    monkeypatch.setattr(slices, "as_user", nullcontext)


@pytest.fixture
async def source(tmp_path):
    async with served(tmp_path / "source") as supervisor:
        yield supervisor


@pytest.fixture
async def target(tmp_path):
    async with served(tmp_path / "target") as supervisor:
        yield supervisor


def write(supervisor, **files):
    for name, data in files.items():
        path = supervisor.root / name.replace("_", "/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def assert_same(first, second):
    assert trees.describe(str(first.root)) == trees.describe(str(second.root))


# Shrinking would take minutes, since the timing of a pack differs from run to run.
on_real_files = settings(
    max_examples=60, phases=[Phase.generate], suppress_health_check=[HealthCheck.function_scoped_fixture]
)
choices = st.integers(0, 1000)
changes = st.tuples(st.sampled_from(sorted(trees.OPERATIONS)), choices, choices, choices)
batches = st.lists(changes, max_size=8)
rounds = st.tuples(
    batches, batches, st.sampled_from(["stored", "stored", "not stored", "indexed", "compacted"])
)


@on_real_files
@given(st.lists(rounds, min_size=2, max_size=8))
async def test_a_chain_gives_back_the_tree_whatever_was_done_to_it(tmp_path, history):
    folder = tmp_path / str(next(_numbers))
    folder.mkdir()
    async with served(folder / "source") as source, served(folder / "target") as target:

        async def change(batch):
            for step in batch:
                trees.apply(str(source.root), *step)
                await asyncio.sleep(0)

        chain, since = [], None
        for number, (before, meanwhile, fate) in enumerate(history + [([], [], "stored")] * 2):
            await change(before)
            least = 1 << 40 if fate == "compacted" else 0
            work = pack(source, f"{number}", since, min_kept_bytes=least)
            layer, _ = await asyncio.gather(
                source.inside.index.refresh() if fate == "indexed" else work, change(meanwhile)
            )
            work.close()
            if fate in ("stored", "compacted") and not layer.packed.is_empty:
                assert layer.packed.is_whole == (since is None or fate == "compacted")
                chain, since = [layer] if layer.packed.is_whole else [*chain, layer], f"{number}"
        assert layer.packed.left_out == 0
        assert (await pack(source, "", since)).packed.is_empty
        await unpack(target, *chain, label="restored")
        assert_same(source, target)
        assert (await pack(target, "", "restored")).packed.is_empty


@on_real_files
@given(batches, batches)
async def test_a_job_is_told_of_exactly_the_files_that_differ(tmp_path, before, during):
    async with served(tmp_path / str(next(_numbers))) as source:

        def files():
            found = {name: (source.root / name).lstat() for name in trees.describe(str(source.root))}
            return {n: (s.st_size, s.st_mtime_ns, s.st_ino) for n, s in found.items() if s.st_mode >> 12 != 4}

        for step in before:
            trees.apply(str(source.root), *step)
        recorder, old = await ChangeRecorder.start(source.inside.index, source.inside.digests), files()
        for step in during:
            if step[0] != "passing link":
                trees.apply(str(source.root), *step)
            if step[3] % 2:
                await source.inside.index.refresh()
        (reported, is_complete), new = await recorder.finish(), files()
        assert is_complete
        assert {change["path"]: change["change"] for change in reported} == {
            escape(name): "created" if name not in old else "deleted" if name not in new else "modified"
            for name in {*old, *new}
            if old.get(name) != new.get(name)
        }


async def test_caches_are_saved_but_not_reported_and_a_long_report_is_cut(source):
    recorder = await ChangeRecorder.start(source.inside.index, source.inside.digests)
    for name in (".local/lib/x", "pkg/__pycache__/x.pyc", "pkg/.local/x", ".cellblock-upload-1"):
        (source.root / name).parent.mkdir(parents=True, exist_ok=True)
        (source.root / name).touch()
    assert await recorder.finish() == ([{"path": "pkg/.local/x", "size": 0, "change": "created"}], True)
    names = (await pack(source)).names
    assert {".local/lib/x", "pkg/__pycache__/x.pyc"} < {*names}
    assert ".cellblock-upload-1" not in names
    recorder = await ChangeRecorder.start(source.inside.index, source.inside.digests)
    write(source, **{f"{number:04}": b"" for number in range(MAX_REPORTED + 1)})
    reported, is_complete = await recorder.finish()
    assert (len(reported), reported[-1]["path"], is_complete) == (MAX_REPORTED, "0999", False)


async def test_an_increment_holds_only_what_changed(source):
    write(source, kept=bytes(5000), changed=b"1", gone_x=b"1")
    assert (await pack(source, "1")).packed == (True, False, 0)
    write(source, changed=b"2")
    shutil.rmtree(source.root / "gone")
    layer = await pack(source, "2", "1")
    assert (layer.packed, layer.names) == ((False, False, 0), ["changed"])
    with tarfile.open(fileobj=io.BytesIO(layer.data)) as read:
        assert sorted(read.extractfile(read.next()).read().split(b"\0")) == [b"", b"changed", b"gone"]
    assert not (await pack(source, "3", "1", min_kept_bytes=512 + 5120)).packed.is_whole
    assert (await pack(source, "4", "1", min_kept_bytes=512 + 5121)).packed.is_whole


async def test_a_label_lasts_until_a_newer_one_is_named(source):
    assert (await pack(source, "first", "unknown")).packed.is_whole
    for number in range(labels.MAX_LABELS + 5):
        assert (await pack(source, f"{number}", "first")).packed.is_empty
    assert (await pack(source, "", f"{number}")).packed.is_empty
    assert (await pack(source, "", "first")).packed.is_whole


async def test_an_abandoned_pack_stops_and_its_label_is_never_known(source):
    await pack(source, "1")
    write(source, big=os.urandom(BIG))
    descriptors = len([*Path("/proc/self/fd").iterdir()])

    async def give_up(_):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        await pack(source, "2", "1", on_part=give_up)
    await eventually(source.inside.tasks[-1].cancelled)
    assert len([*Path("/proc/self/fd").iterdir()]) == descriptors
    assert (await pack(source, "3", "1")).names == ["big"]
    assert (await pack(source, "4", "2")).packed.is_whole


async def test_files_that_change_or_move_during_a_pack_are_not_lost(source, target):
    write(
        source, big=bytes(BIG), data_moved=b"moved", data_sub_renamed=b"renamed", logs_now=b"old", logs_x=b"1"
    )

    async def meddle(count):
        if count == 1:
            with (source.root / "big").open("r+b") as file:
                file.write(b"changed")
            (source.root / "data").rename(source.root / "elsewhere")
            (source.root / "elsewhere/sub/renamed").rename(source.root / "top")
            (source.root / "logs/now").rename(source.root / "logs/then")
            write(source, logs_now=b"", logs_y=b"2")
            (source.root / "logs/y").rename(source.root / "logs/x")

    await unpack(target, await pack(source, "1", on_part=meddle))
    saved = [
        (target.root / name).read_bytes() for name in ("data/moved", "data/sub/renamed", "logs/now", "logs/x")
    ]
    assert saved == [b"moved", b"renamed", b"old", b"2"]
    await unpack(target, await pack(source, "2", "1"))
    assert_same(source, target)


async def test_a_file_that_was_left_out_is_counted_and_tried_again(source, target):
    write(source, kept=bytes(50_000), grows=b"old")
    chain = [await pack(source, "1", max_bytes=100_000)]
    write(source, grows=bytes(60_000))
    chain.append(await pack(source, "2", "1", max_bytes=100_000))
    assert chain[-1].packed == (False, False, 1)
    assert (await pack(source, "3", "2", max_bytes=100_000)).packed == (False, True, 1)
    await unpack(target, *chain)
    assert [path.name for path in target.root.iterdir()] == ["kept"]
    (source.root / "kept").unlink()
    await unpack(target, layer := await pack(source, "4", "2", max_bytes=100_000))
    assert layer.packed == (False, False, 0)
    assert_same(source, target)


async def test_a_full_queue_of_events_loses_no_change(source, target):
    write(source, a=b"", b=b"", late=b"1")
    whole = await pack(source, "1")
    for _ in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) // 2 + 1):
        os.utime(source.root / "a")
        os.utime(source.root / "b")
    write(source, late=b"2", new_file=b"3")
    await unpack(target, whole, await pack(source, "2", "1"))
    assert_same(source, target)


async def test_past_the_limit_saves_are_whole_and_the_index_returns_with_room(source, target, monkeypatch):
    monkeypatch.setattr(workspace_index, "MAX_ENTRIES", 20)
    monkeypatch.setattr(workspace_index, "RECOUNT_INTERVAL_S", 0)
    index = source.inside.index
    await pack(source, "1")
    recorder = await ChangeRecorder.start(index, source.inside.digests)
    write(source, top=b"x", **{f"many_{number}": b"%d" % number for number in range(30)})
    os.link(source.root / "top", source.root / "many/link")
    assert await recorder.finish() == ([], False)
    assert (await pack(source, "2", "1")).packed.is_whole
    await unpack(target, layer := await pack(source, "3", "2"))
    assert layer.packed == (True, False, 0)
    assert_same(source, target)
    shutil.rmtree(source.root / "many")

    async def is_back():
        await index.refresh()
        return index.is_complete

    await eventually(is_back)
    assert (await pack(source, "4", "3")).names == ["top"]
    assert (await pack(source, "5", "4")).packed.is_empty


async def test_what_else_changed_in_a_restored_workspace_is_in_its_next_increment(source, target):
    write(source, first=b"1", second=b"1")
    write(target, stray=b"1")
    await unpack(target, await pack(source, "1"))
    write(source, second=b"2")
    write(target, first=b"by running code")
    await unpack(target, await pack(source, "2", "1"), label="2")
    assert (await pack(target, "3", "2")).names == ["first", "stray"]


async def test_a_background_pack_gives_way_to_a_job_but_finishes(source, monkeypatch):
    write(source, big=bytes(BIG))
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(archive.asyncio, "sleep", lambda delay, *rest: waits.append(delay) or sleep(0, *rest))
    await pack(source, in_background=True)
    source.inside._jobs["endless"] = object()
    await pack(source)
    assert not any(waits)
    assert (await pack(source, in_background=True)).names == ["big"]
    assert sum(map(bool, waits)) >= BIG // archive.CHUNK - 1


async def test_gnu_tar_reads_a_whole_layer_and_sparse_files_stay_sparse(source, target, tmp_path):
    for number, operation in enumerate(["fill", "write", "link", "symlink", "write", "touch"] * 6):
        trees.apply(str(source.root), operation, number * 7, number * 3, number)
    write(source, sparse=b"")
    os.truncate(source.root / "sparse", BIG)
    layer = await pack(source)
    (tmp_path / "gnu").mkdir()
    command = ["tar", "-xp", "--delay-directory-restore", "-C", tmp_path / "gnu"]
    subprocess.run(command, input=layer.data, check=True, capture_output=True)
    assert trees.describe(str(tmp_path / "gnu")) == trees.describe(str(source.root))
    await unpack(target, layer)
    assert (target.root / "sparse").stat().st_blocks < 64


async def test_an_archive_of_the_first_release_is_unpacked(source, target):
    for number, operation in enumerate(["fill", "write", "link", "symlink", "chmod", "touch"] * 6):
        trees.apply(str(source.root), operation, number * 7, number * 3, number)

    def in_whole_seconds(member):
        member.mtime = int(member.mtime // 1)
        return member

    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", format=tarfile.PAX_FORMAT) as written:
        for path in source.root.iterdir():
            written.add(path, path.name, filter=in_whole_seconds)
    await unpack(target, data.getvalue())
    assert_same(source, target)


def member(path, kind=tar_format.FILE, data=b"", link=""):
    return tar_format.header(path, kind, 0o644, len(data), 0, link) + data + bytes(-len(data) % 512)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (member("../outside"), "no path inside"),
        (member("/cellblock/increment/2"), "no path inside"),
        (member(tar_format.INCREMENT, data=b"../kept\0"), "no path inside"),
        (member("up", tar_format.SYMLINK, link="..") + member("up/outside"), "not a folder"),
        (member("x", tar_format.HARD_LINK, link="../kept"), "no path inside"),
        (member("fifo", b"6"), "unknown type"),
        (member("x", data=bytes(5000))[:1000], "cut short"),
        (b"y" + member("x")[1:], "checksum"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_layer_is_refused_with_its_cause(target, tmp_path, layer, cause):
    (tmp_path / "kept").touch()
    with pytest.raises(Refused, match=cause):
        await unpack(target, layer + tar_format.END)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kept", "target"]


names = st.binary(min_size=1, max_size=300).map(lambda name: os.fsdecode(name.replace(b"\0", b"0") + b"x"))


@given(names, names, st.integers(0, 0o7777), st.integers(0, 1 << 40), st.integers(-(1 << 40), 1 << 40))
def test_headers_say_the_same_to_tarfile_and_to_our_parser(path, link, mode, size, modified_s):
    header = tar_format.header(path, tar_format.SYMLINK, mode, size, modified_s, link)
    with tarfile.open(fileobj=io.BytesIO(header + tar_format.END), mode="r:") as read:
        found = read.firstmember
    assert (found.name, found.linkname, found.mode, found.size, found.mtime) == (
        path,
        link,
        mode,
        size,
        modified_s,
    )
    records = tar_format.parse_pax(header[512:-512].rstrip(b"\0"))
    assert tar_format.parse_header(header[-512:], records) == (path, b"2", mode, size, modified_s, link)
