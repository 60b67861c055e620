"""A host folder's file operations. The volume and all that lies outside it are in the test's own folder."""

import asyncio
import errno
import itertools
import os
import stat
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from interpreter.common import file_errors
from interpreter.common.archives import items
from interpreter.errors import RequestError
from interpreter.kernels.files import removal
from interpreter.volumes import folder as folder_module
from interpreter.volumes import uploads
from interpreter.volumes.folder import Folder
from interpreter.volumes.paths import resolve
from tests.support import archives, trees

SECRET = b"not the volume's"
OWNER = (1234, 4321) if os.getuid() == 0 else (os.getuid(), os.getgid())
_numbers = itertools.count()


def make_root(base):
    """Make an empty volume with a neighbour, deep enough that no test's ".." gets out of `base`."""
    (root := base / "1/2/3/volume").mkdir(parents=True)
    (root.parent / "outside").mkdir()
    (root.parent / "outside/secret").write_bytes(SECRET)
    return root


@pytest.fixture
def root(tmp_path):
    return make_root(tmp_path)


@pytest.fixture
def folder(root, tmp_path):
    yield Folder(root, OWNER, name="data", max_upload_mb=1)
    held = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    assert [path for path in held if path.startswith(str(tmp_path))] == []


@pytest.fixture(params=["unnamed", "named"])
def scratch_kind(request, monkeypatch):
    """With "named", the file system has no O_TMPFILE, like NFS."""
    real_open = os.open

    def open_as_nfs(path, flags, *rest, **options):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return real_open(path, flags, *rest, **options)

    if request.param == "named":
        monkeypatch.setattr(os, "open", open_as_nfs)


async def stream(*chunks):
    for chunk in chunks:
        if isinstance(chunk, BaseException):
            raise chunk
        yield chunk


async def write(folder, path, data=b"new"):
    return await folder.write(path, len(data), stream(data))


async def read(folder, path):
    async with folder.read(path) as (_, chunks):
        return b"".join([chunk async for chunk in chunks])


async def zipped(folder, path=""):
    async with folder.archive(path) as archive:
        return b"".join([chunk async for chunk in archive.chunks])


async def names(folder, path=""):
    return [entry.name for entry in (await folder.list(path, "", 1000)).items]


async def refusal(work):
    with pytest.raises(RequestError) as raised:
        await work
    return raised.value


async def test_files_are_written_listed_read_and_deleted_for_their_owner(root, folder, scratch_kind):
    old_umask = os.umask(0o077)
    try:
        entry = await folder.write("a/b/春.csv", None, stream(b"1,", b"2"))
    finally:
        os.umask(old_umask)
    assert (entry.name, entry.path, entry.size, entry.type) == ("春.csv", "a/b/春.csv", 3, "file")
    for path, mode in {"a": 0o755, "a/b": 0o755, "a/b/春.csv": 0o644}.items():
        status = (root / path).stat()
        assert (stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid) == (mode, *OWNER)
    assert await read(folder, "./a//b/../b/春.csv") == b"1,2"
    assert (await folder.describe("a/")).type == (await folder.describe("")).type == "directory"
    assert [entry.path for entry in (await folder.list("a/", "", 10)).items] == ["a/b"]

    (root / "a/b/春.csv").chmod(0o4750)
    assert (await write(folder, "a/b/春.csv")).mode == 0o750
    assert (await refusal(folder.delete("a"))).code == "directory_not_empty"
    assert (await folder.delete("a/b/春.csv"), await folder.delete("a", recursive=True)) == (1, 2)
    assert list(root.iterdir()) == []


async def test_odd_names_are_paged_and_work_as_they_are_shown(root, folder):
    for name in ("a", "b\udcff", "c\n"):
        (root / name).write_bytes(os.fsencode(name))
    first = await folder.list("/", "", 2)
    second = await folder.list("", first.next, 2)
    assert [entry.name for entry in first.items + second.items] == ["a", r"b\udcff", "c\n"]
    assert await read(folder, r"b\udcff") == b"b\xff"


async def test_bad_paths_get_a_sessions_codes_and_show_no_path_of_the_host(root, folder, tmp_path):
    await write(folder, "d/f")
    os.mkfifo(root / "fifo")
    (root / "loop").symlink_to("loop")
    (root / "absolute").symlink_to(root / "d/f")
    invalid = ["fifo", "loop", "absolute", "../outside/secret", "d/../../volume/d/f", "/d/f", "x\0", "\ud800"]
    codes = dict.fromkeys([*invalid, "new/" + "x" * 256, "d/" * 300 + "f", "x" * 5000], "invalid_path")
    codes |= {"d": "is_a_directory", "": "is_a_directory", "d/f/g": "not_a_directory"}
    for path, code in codes.items():
        for work in (read, write):
            error = await refusal(work(folder, path))
            assert (error.code, tmp_path.name in error.message) == (code, False), path
    assert (await refusal(read(folder, "missing"))).code == "file_not_found"
    assert (await refusal(write(folder, "missing/"))).code == "is_a_directory"
    assert (await refusal(names(folder, "fifo"))).code == "not_a_directory"
    for path in ("", ".", "/", "d/..", "d/."):
        assert (await refusal(folder.delete(path, recursive=True))).code == "invalid_path"
    assert (await names(folder), await read(folder, "d/f")) == (["absolute", "d", "fifo", "loop"], b"new")
    assert tmp_path.name not in (await refusal(names(Folder(tmp_path / "gone", None)))).message


async def test_a_link_leads_no_further_than_the_code_that_planted_it_could_reach(root, folder):
    await write(folder, "ann/runs/3/out", b"ann's")
    await write(folder, "bob/private", b"bob's")
    (root / "ann/latest").symlink_to("runs/../runs/3")
    (root / "ann/out").symlink_to("latest/out")
    (root / "ann/stolen").symlink_to("../bob/private")
    assert await read(folder, "ann/latest/out") == await read(folder, "ann/out") == b"ann's"
    assert (await write(folder, "ann/out")).path == "ann/runs/3/out"
    assert (await folder.describe("ann/out", follow_links=False)).link_target == "latest/out"
    for work in (read, write):
        assert "leads out of its own folder" in (await refusal(work(folder, "ann/stolen"))).message
    assert await read(Folder(root, None, trust_links=True), "ann/stolen") == b"bob's"
    assert await folder.delete("ann/latest/", recursive=True) == 1
    assert await read(folder, "ann/runs/3/out") == b"new"


def reach(root, subpath, *, create):
    """Return where a subpath to mount leads on the host."""
    with resolve(root, f"{subpath}/", "none", make_folders=create, owner=OWNER) as place:
        return Path(f"/proc/self/fd/{place.folder}").readlink()


async def test_a_folder_to_mount_is_reached_through_no_link(root, folder):
    with pytest.raises(FileNotFoundError):
        reach(root, "a/b", create=False)
    for subpath in ("a/b", ""):
        assert reach(root, subpath, create=True) == root / subpath
    assert (root / "a/b").stat().st_uid == OWNER[0]
    (root / "link").symlink_to("a")
    for subpath in ("link", "link/b", "link/new", ".."):
        with pytest.raises(OSError, match=r"may have none|leads out"):
            reach(root, subpath, create=True)
    assert await names(folder, "a") == ["b"]


async def test_a_failed_upload_changes_nothing(root, folder, scratch_kind, monkeypatch):
    await write(folder, "file", b"old")
    for path in ("file", "new/file"):
        with pytest.raises(ConnectionResetError):
            await folder.write(path, None, stream(b"new", ConnectionResetError()))
    assert (await refusal(folder.write("file", 9, stream(b"short")))).code == "invalid_request"
    assert (
        await refusal(folder.write("file", None, stream(bytes(1 << 20), b"1")))
    ).code == "upload_too_large"
    assert (await refusal(Folder(root, None).write("file", 1 << 60, stream()))).code == "volume_full"

    has_begun = asyncio.Event()

    async def stalled():
        yield b"new"
        has_begun.set()
        await asyncio.Event().wait()

    writing = asyncio.create_task(folder.write("file", None, stalled()))
    await has_begun.wait()
    assert await names(folder) == ["file"]
    writing.cancel()
    await asyncio.wait([writing])

    for call, number in (("write", errno.ENOSPC), ("fsync", errno.EDQUOT)):

        def fail(*_, number=number):
            raise OSError(number, os.strerror(number), str(root))

        with monkeypatch.context() as while_full:
            while_full.setattr(os, call, fail)
            error = await refusal(write(folder, "file"))
        assert (error.status, error.code, str(root) in error.message) == (413, "volume_full", False)
    assert {path.name: path.read_bytes() for path in root.iterdir()} == {"file": b"old"}


@pytest.mark.slow
def test_a_server_that_dies_in_an_upload_leaves_nothing(root):
    script = """
import asyncio, os, pathlib, sys
from interpreter.volumes.folder import Folder
async def chunks():
    yield b"half"
    os._exit(9)
asyncio.run(Folder(pathlib.Path(sys.argv[1]), None).write("a/b", None, chunks()))
"""
    assert subprocess.run([sys.executable, "-c", script, root]).returncode == 9
    assert list(root.iterdir()) == []


async def test_a_dead_servers_scratch_file_goes_and_a_live_ones_stays(root, folder):
    dead, live = (root / f".cellblock-upload-{digit * 16}" for digit in "01")
    dead.touch()
    live.touch()
    os.utime(dead, (0, live.stat().st_mtime - uploads.LEFTOVER_AFTER_S - 1))
    await write(folder, "a")
    assert (dead.exists(), live.exists()) == (False, True)
    assert (await refusal(write(folder, dead.name))).code == "invalid_path"


async def test_a_download_has_the_size_that_it_announced_or_fails(root, folder):
    await write(folder, "f", b"1234")
    async with folder.read("f") as (entry, chunks):
        os.truncate(root / "f", 1 << 30)
        assert (entry.size, [chunk async for chunk in chunks]) == (4, [b"1234"])
    async with folder.read("f") as (_, chunks):
        os.truncate(root / "f", 0)
        assert "shrank" in (await refusal(anext(chunks))).message


def make_deep(path, levels):
    descriptor = os.open(path, os.O_RDONLY)
    for _ in range(levels):
        os.mkdir("deep", dir_fd=descriptor)
        inner = os.open("deep", os.O_RDONLY, dir_fd=descriptor)
        os.close(descriptor)
        descriptor = inner
    os.close(descriptor)


async def test_a_deep_tree_is_too_much_for_an_archive_but_is_deleted(root, folder):
    make_deep(root, 3000)
    (root / "deep/out").symlink_to(root.parent / "outside")
    assert "100 levels" in (await refusal(zipped(folder))).message
    assert await folder.delete("deep", recursive=True) == 3001
    assert (list(root.iterdir()), (root.parent / "outside/secret").read_bytes()) == ([], SECRET)


async def test_a_deletion_that_stops_says_where_and_how_much_is_gone(root, folder, monkeypatch):
    await write(folder, "top/sub/file")
    real_rmdir, counts = os.rmdir, []

    def rmdir(name, dir_fd):
        if name == "sub" and not (root / "top/sub/file").exists():
            raise OSError(errno.EPERM, "Operation not permitted")
        real_rmdir(name, dir_fd=dir_fd)

    with monkeypatch.context() as patched:
        patched.setattr(os, "rmdir", rmdir)
        error = await refusal(folder.delete("top", recursive=True, on_end=counts.append))
    assert error.message == "'top': Operation not permitted, at 'sub' in it. Entries already deleted: 1."
    assert (error.code, counts) == ("permission_denied", [1])

    monkeypatch.setattr(file_errors, "MAX_DELETE_S", 0)
    monkeypatch.setattr(folder_module, "_SLICE_S", 0)
    assert "send the request again" in (await refusal(folder.delete("top", recursive=True))).message


async def test_an_archive_unpacks_as_the_folder_was(root, folder, tmp_path):
    await write(folder, "out/春/é.sh", b"echo")
    await write(folder, "out/noise", os.urandom(600_000))
    await write(folder, "out/nothing", b"")
    (root / "out/empty").mkdir(0o700)
    (root / "out/春/link").symlink_to("../noise")
    (root / "out/春/é.sh").chmod(0o751)
    os.utime(root / "out/春/é.sh", (0, 86_401))
    data = await zipped(folder, "out")
    (tmp_path / "out.zip").write_bytes(data)
    unzip = ["unzip", "-q", "out.zip", "-d", "unpacked"]
    subprocess.run(unzip, cwd=tmp_path, env={**os.environ, "LC_ALL": "C.UTF-8"}, check=True)
    before, after = trees.describe(str(root / "out")), trees.describe(str(tmp_path / "unpacked"))
    # unzip sets no link's time, and making a link then changes its folder's.
    for tree in (before, after):
        tree["春/link"][1] = tree["春"][1] = 0
    assert before == after


async def test_an_archive_reports_all_that_it_lacks(root, folder):
    for name in ("a", "b", "c", "d", "e/f"):
        await write(folder, name, bytes(1 << 20))
    os.mkfifo(root / "fifo")
    (root / "out").symlink_to("../outside")
    async with folder.archive("") as archive:
        assert (archive.name, archive.totals.entries, archive.totals.size) == ("data.zip", 8, 5 << 20)
        data = await anext(archive.chunks)
        os.truncate(root / "a", 300_000)
        (root / "b").unlink()
        (root / "c").unlink()
        os.mkfifo(root / "c")
        data += b"".join([chunk async for chunk in archive.chunks])
    assert [*archives.contents(data)] == ["a", "d", "e/", "e/f", archives.REPORT]
    assert archives.report(data) == [
        "'a': changed while it was read, so this copy may be incomplete",
        "'b': left out, as it was deleted or replaced meanwhile",
        "'c': left out, as it is a FIFO, a socket or a device",
        "'fifo': left out, as it is a FIFO, a socket or a device",
        "'out': left out, as it is a link to '../outside', which may lead out of the folder",
    ]


@pytest.mark.parametrize(
    ("limit", "value"),
    [("MAX_ENTRIES", 3), ("MAX_BYTES", 6), ("MAX_PATH_BYTES", 3), ("MAX_ALL_PATHS_BYTES", 5)],
)
async def test_a_folder_at_a_limit_is_sent_and_one_past_it_is_refused(folder, monkeypatch, limit, value):
    for path in ("a/b", "c"):
        await write(folder, path)
    monkeypatch.setattr(items, limit, value)
    assert len(archives.contents(await zipped(folder))) == 3
    monkeypatch.setattr(items, limit, value - 1)
    error = await refusal(folder.archive("").__aenter__())
    assert (error.status, error.code) == (413, "archive_too_large")


async def test_a_huge_sparse_file_is_refused_unread_and_so_is_one_archive_too_many(root, folder, monkeypatch):
    await write(folder, "d/sparse")
    monkeypatch.setattr(items, "MAX_AT_ONCE", 1)
    async with folder.archive("d") as archive:
        assert (await refusal(zipped(folder))).code == "too_many_requests"
        os.truncate(root / "d/sparse", items.MAX_BYTES + 1)
        assert (await refusal(anext(archive.chunks))).code == "archive_too_large"
    assert (await refusal(zipped(folder))).code == "archive_too_large"


async def try_everything(folder, path):
    """Do each operation that is not refused. Return all that they showed of files."""
    seen = []

    async def mounted():
        with suppress(OSError):
            assert "/1/2/3/volume" in str(reach(folder._root, path, create=True))

    async def unpacked():
        return [*archives.contents(await zipped(folder, path)).values()]

    async def described():
        entry = await folder.describe(path)
        assert (entry.type, entry.size) != ("file", len(SECRET))

    for work in (
        lambda: read(folder, path),
        lambda: names(folder, path),
        described,
        unpacked,
        lambda: write(folder, path),
        mounted,
        lambda: folder.delete(path, recursive=True),
    ):
        with suppress(RequestError):
            seen.append(await work())
    return seen


def paths(*parts, max_size):
    return st.lists(st.sampled_from(parts), min_size=1, max_size=max_size).map("/".join)


targets = paths("a", "b", "x", "y", "..", "..", ".", "outside", "secret", max_size=3)
links = st.dictionaries(st.sampled_from(["x", "y", "a/x", "a/y", "a/b/x"]), targets | st.just(None))
on_real_files = settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])


def planted(base, links):
    """Make a volume with these links. None stands for the absolute path of the folder outside."""
    root = make_root(base)
    (root / "a/b").mkdir(parents=True)
    for path in ("b", "a/a", "a/b/b"):
        (root / path).write_text(path)
    for path, target in links.items():
        (root / path).symlink_to(target or root.parent / "outside")
    return root


@on_real_files
@given(links, paths("a", "b", "x", "y", "x", "y", "..", "", "outside", "secret", max_size=4), st.booleans())
async def test_no_path_leads_out_and_one_that_works_means_what_it_does_to_code(tmp_path, links, path, trust):
    root = planted(base := tmp_path / str(next(_numbers)), links)
    folder = Folder(root, OWNER, trust_links=trust)
    before = trees.describe(str(base))
    with suppress(RequestError):
        data = await read(folder, path)
        assert data == Path(f"{root}/{path}").read_bytes()
    with suppress(RequestError):
        assert await names(folder, path) == sorted(found.name for found in Path(f"{root}/{path}").iterdir())
    seen = await try_everything(folder, path)
    assert ["secret"] not in seen
    assert repr(SECRET) not in str(seen)

    def outside(tree):
        return {path: facts for path, facts in tree.items() if not path.startswith("1/2/3/volume")}

    assert outside(trees.describe(str(base))) == outside(before)


@pytest.mark.parametrize("name", ["file", "folder"])
@pytest.mark.parametrize("becomes", ["link", "fifo"])
async def test_a_name_that_is_swapped_between_a_look_and_its_opening(
    root, folder, monkeypatch, name, becomes
):
    """Hits each time the moment that the race below hits only by luck."""
    real_lstat, place, looks_left = os.lstat, root / name, 0

    def lstat_then_swap(path, **options):
        nonlocal looks_left
        status = real_lstat(path, **options)
        if path == name and (looks_left := looks_left - 1) == 0:
            place.rename(root.parent / f"old-{next(_numbers)}")
            if becomes == "fifo":
                os.mkfifo(place)
            else:
                place.symlink_to("../outside/secret" if name == "file" else "../outside")
        return status

    monkeypatch.setattr(os, "lstat", lstat_then_swap)
    # An archive looks once to measure, and again to read.
    looks_left = 2
    place.touch() if name == "file" else place.mkdir()
    assert archives.report(await zipped(folder)) == [
        f"'{name}': left out, as it was deleted or replaced meanwhile"
    ]
    if name == "file":
        place.unlink()
        place.touch()
        looks_left = 1
        assert (await refusal(read(folder, name))).code == "invalid_path"


@contextmanager
def swapping(root):
    """Keep turning the folder `d`, and then the file `d/secret`, into links to the outside and back."""
    stop, outside = threading.Event(), root.parent / "outside"
    place, aside = root / "d", root / "aside"
    steps = [
        place.mkdir,
        lambda: (place / "sub").mkdir(),
        lambda: (place / "secret").symlink_to(outside / "secret"),
        lambda: (place / "secret").unlink(),
        lambda: place.rename(aside),
        lambda: place.symlink_to(outside),
        place.unlink,
        lambda: place.symlink_to("../outside"),
        place.unlink,
        lambda: aside.rename(place),
    ]

    def swap():
        for step in itertools.islice(itertools.cycle(steps), 2_000_000):
            if stop.is_set():
                return
            # Only this thread makes links, and its own steps below `d` must not go through one.
            if step in steps[1:4] and place.is_symlink():
                continue
            with suppress(OSError):
                step()

    thread = threading.Thread(target=swap)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


async def test_nothing_outside_is_reached_while_a_folder_and_a_link_are_swapped(root, folder, monkeypatch):
    monkeypatch.setattr(removal, "_OPEN_LEVELS", 2)
    before, seen = trees.describe(str(root.parent / "outside")), []
    with swapping(root):
        for path in ["d/secret", "d", "d/new/file", ""] * 40:
            seen += await try_everything(folder, path)
    assert any(seen)
    assert repr(SECRET) not in str(seen)
    assert trees.describe(str(root.parent / "outside")) == before
