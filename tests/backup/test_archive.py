"""What a backup holds, and what a restore refuses. These need no server."""

import io
import json
import os
import shutil
import sqlite3
import stat
import subprocess
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
import zstandard
from hypothesis import HealthCheck, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from interpreter.errors import SetupError
from interpreter.server.backup import archive
from interpreter.server.backup.create import Contents, back_up
from interpreter.server.backup.restore import restore
from interpreter.settings import Settings
from interpreter.store import blobs, lock
from interpreter.store.database import Database
from interpreter.store.keys import Keyring
from tests.support.server import COMMAND, environment

RELEASE = Path(__file__).parents[1] / "releases/0.1.0/data"
# What that release's session and snapshot need.
IMAGE = "4d8a9a27f635f8eae1601a6272b3021b517a8242786ee51af0c5e0e9783b35ca"
RUNSC = "39098b7a8e068774c98df9d75dd4d0265f49bb1b0ed6593904b8932788c0a170"
NAMED, UNUSED = "a" * 64, "b" * 64
TIME_NS = 1_700_000_000_123_456_789


def settings_of(data_dir, **others):
    return Settings(data_dir=data_dir, **{"assets_dir": None, "keys_dir": None, **others})


@pytest.fixture
def original(tmp_path):
    """A data folder of release 0.1.0, with small stand-ins for its assets."""
    folder = shutil.copytree(RELEASE, tmp_path / "original")
    (folder / "operator-token").write_text("cb_0123456789\n")
    for digest in (IMAGE, NAMED, UNUSED):
        (binaries := folder / "images" / digest / "root/bin").mkdir(parents=True)
        (binaries / "pythön \n3").write_bytes(b"program")
        (binaries / "pythön \n3").chmod(0o4755)
        (binaries / "python").symlink_to("/bin//python3")
        for path in (*binaries.iterdir(), binaries):
            os.utime(path, ns=(TIME_NS, TIME_NS), follow_symlinks=False)
    (folder / "images/names").mkdir()
    (folder / "images/names/default").symlink_to(f"../{NAMED}")
    (folder / "runsc" / RUNSC).mkdir(parents=True)
    (folder / "runsc" / RUNSC / "runsc").write_bytes(b"runsc")
    (folder / "runsc/current").symlink_to(RUNSC)
    (folder / "sandboxes/0123").mkdir(parents=True)
    (folder / "docker-owner").write_text("0123")
    return folder


def backup_of(data_dir, keys=None, assets=None, notes=None, **others):
    settings, target = settings_of(data_dir, **others), io.BytesIO()
    back_up(
        settings, target, Contents.choose(settings, keys, assets), ([] if notes is None else notes).append
    )
    return target.getvalue()


def restored(backup, data_dir, **others):
    notes = []
    restore(settings_of(data_dir, **others), io.BytesIO(backup), notes.append)
    return [note for note in notes if note.startswith("NOTE")]


def dump(data_dir):
    with closing(sqlite3.connect(data_dir / "cellblock.db")) as database:
        return list(database.iterdump())


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def entries(backup):
    plain = zstandard.ZstdDecompressor().stream_reader(backup).read()
    with tarfile.open(fileobj=io.BytesIO(plain)) as tar:
        return [(member, tar.extractfile(member).read() if member.isreg() else b"") for member in tar]


def packed(members):
    with tarfile.open(fileobj=(plain := io.BytesIO()), mode="w") as tar:
        for member, content in members:
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return zstandard.compress(plain.getvalue())


def entry(name, kind=tarfile.REGTYPE, link=""):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, link
    return member, b""


def assert_refused(backup, folder, words):
    with pytest.raises(SetupError, match=words):
        restored(backup, folder)
    assert os.listdir(folder) == ["server.lock"]  # noqa: PTH208


def test_an_old_data_folder_comes_back_unmigrated_with_the_assets_that_it_needs(original, tmp_path):
    new = tmp_path / "new"
    assert restored(backup_of(original), new) == []
    assert dump(new) == dump(original)
    for path in (*original.glob("saved/*"), original / "keys/1.key", original / "operator-token"):
        copy = new / path.relative_to(original)
        assert (copy.read_bytes(), mode(copy), mode(copy.parent)) == (path.read_bytes(), 0o600, 0o700)
    assert mode(new / "cellblock.db") == 0o600
    assert {path.name for path in (new / "images").iterdir()} == {IMAGE, NAMED, "names"}
    assert (new / "images/names/default").readlink() == Path("..", NAMED)
    assert (new / "runsc/current/runsc").read_bytes() == b"runsc"
    binaries = new / "images" / IMAGE / "root/bin"
    assert {path.lstat().st_mtime_ns for path in (binaries, *binaries.iterdir())} == {TIME_NS}
    assert (mode(binaries / "pythön \n3"), os.readlink(binaries / "python")) == (0o755, "/bin//python3")  # noqa: PTH115
    assert not (new / "docker-owner").exists()
    assert list((new / "sandboxes").iterdir()) == []


def test_only_the_blobs_that_the_database_names_are_taken_and_missing_ones_are_told(original):
    Database(original / "cellblock.db", Keyring(original / "keys")).close()
    (original / "saved/files-of-a-deleted-session").write_bytes(b"private")
    backup = backup_of(original, notes=(notes := []))
    names = [member.name for member, _ in entries(backup)]
    assert {name for name in names if name.startswith("saved/")} == {
        f"saved/{path.name}" for path in RELEASE.glob("saved/*")
    }
    # The release's folder was kept without its two memory blobs.
    assert sum("itself lacks" in note for note in notes) == 2


def test_keys_and_assets_that_are_kept_elsewhere_are_left_out_unless_asked_for(original, tmp_path):
    (tmp_path / "assets").mkdir()
    for kind in ("images", "runsc"):
        (original / kind).rename(tmp_path / "assets" / kind)
    apart = {"keys_dir": (original / "keys").rename(tmp_path / "keys"), "assets_dir": tmp_path / "assets"}
    without = backup_of(original, notes=(notes := []), **apart)
    assert sum("are left out" in note for note in notes) == 2
    assert not [member for member, _ in entries(without) if member.name.startswith(("keys", "assets"))]
    [no_keys, no_assets] = restored(without, tmp_path / "bare")
    assert "lacks 1 of the server's keys" in no_keys
    assert "lacks 3 of the server's images" in no_assets
    assert restored(without, tmp_path / "beside", **apart) == []

    whole = backup_of(original, keys=True, assets=True, **apart)
    elsewhere = {"keys_dir": tmp_path / "other/keys", "assets_dir": tmp_path / "other/assets"}
    assert restored(whole, tmp_path / "new", **elsewhere) == []
    assert restored(whole, tmp_path / "again", **elsewhere) == []
    assert not (tmp_path / "new/keys").exists()


def test_another_key_of_the_same_name_is_not_replaced(original, tmp_path):
    other = Keyring(tmp_path / "keys").current
    with pytest.raises(SetupError, match="is not the backup's key"):
        restored(backup_of(original), tmp_path / "new", keys_dir=tmp_path / "keys")
    assert Keyring(tmp_path / "keys").current == other
    assert not (tmp_path / "new/cellblock.db").exists()


def test_a_folder_that_is_in_use_or_not_empty_is_left_alone(original, tmp_path):
    backup, before = backup_of(original), dump(original)
    with pytest.raises(SetupError, match="is not empty"):
        restored(backup, original)
    assert dump(original) == before
    with lock.exclusive(tmp_path / "new"), pytest.raises(SetupError, match="Another server"):
        restored(backup, tmp_path / "new")
    (tmp_path / "new/.unfinished-restore/saved").mkdir(parents=True)
    assert restored(backup, tmp_path / "new") == []


def test_a_failed_backup_leaves_no_file_and_none_is_replaced(original, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("the disk failed")

    (target := tmp_path / "backups/one").parent.mkdir()
    arguments = (settings_of(original), target, Contents(True, True), print)
    with monkeypatch.context() as patched, pytest.raises(OSError, match="the disk failed"):
        patched.setattr(archive.ArchiveWriter, "add_tree", fail)
        back_up(*arguments)
    assert list(target.parent.iterdir()) == []
    back_up(*arguments)
    assert (list(target.parent.iterdir()), mode(target)) == ([target], 0o600)
    with pytest.raises(SetupError, match="replaces nothing"):
        back_up(*arguments)


def test_no_blob_is_deleted_while_a_backup_reads_them(original):
    store = blobs.Blobs(original / "saved", Keyring(original / "keys"), 100)
    [name, _] = store.names()
    with blobs.keeping_all(store.folder, print):
        store.delete(name)
    assert store.exists(name)
    store.delete(name)
    assert not store.exists(name)


@hypothesis_settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_a_backup_that_is_cut_or_altered_anywhere_restores_nothing(original, tmp_path, data):
    if not (path := tmp_path / "backup").exists():
        path.write_bytes(backup_of(original))
    backup = bytearray(path.read_bytes())
    # The frame's header only says how much memory to use, and some changes to it are harmless.
    distance = data.draw(st.integers(6, 2000))
    place = data.draw(st.sampled_from([distance, len(backup) + 5 - distance, len(backup) // 2 + distance]))
    if data.draw(st.booleans()):
        del backup[place:]
    else:
        backup[place] ^= 0xFF
    assert_refused(backup, tmp_path / "new", "damaged")


@pytest.mark.parametrize("foreign", [b"", b"text" * 500, zstandard.compress(b"text"), packed([entry("a")])])
def test_a_foreign_file_is_refused(foreign, tmp_path):
    assert_refused(foreign, tmp_path / "new", "not a backup that")


def test_a_newer_format_or_database_and_a_missing_end_are_refused(original, tmp_path):
    (manifest, text), (database, content), *rest = entries(backup_of(original))
    newer = json.dumps({"format": 2, "release": "9.0"}).encode()
    assert_refused(
        packed([(manifest, newer), (database, content), *rest]), tmp_path / "new", "format 2.*Upgrade"
    )
    assert_refused(packed([(manifest, text), (database, content), *rest[:-1]]), tmp_path / "new", "cut short")
    assert_refused(packed([(manifest, text), (database, b"x" * 999), *rest]), tmp_path / "new", "is damaged")
    with closing(sqlite3.connect(original / "cellblock.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    content = (original / "cellblock.db").read_bytes()
    assert_refused(packed([(manifest, text), (database, content), *rest]), tmp_path / "new", "newer release")


ROOT = f"assets/images/{IMAGE}/root"


@pytest.mark.parametrize(
    "unsafe",
    [
        lambda outside: [entry("../outside/file")],
        lambda outside: [entry(f"{outside}/file")],
        lambda outside: [entry("saved/..")],
        lambda outside: [entry(f"{ROOT}/../../../../../outside/file")],
        lambda outside: [entry(f"{ROOT}/way", tarfile.SYMTYPE, str(outside)), entry(f"{ROOT}/way/file")],
        lambda outside: [entry(f"{ROOT}/way", tarfile.SYMTYPE, f"{outside}/file"), entry(f"{ROOT}/way")],
        lambda outside: [entry(f"{ROOT}/hard", tarfile.LNKTYPE, "cellblock.db")],
        lambda outside: [entry(f"{ROOT}/fifo", tarfile.FIFOTYPE)],
        lambda outside: [entry(f"assets/images/{UNUSED}", tarfile.SYMTYPE, str(outside))],
        lambda outside: [entry("saved/link", tarfile.SYMTYPE, str(outside))],
        lambda outside: [entry("sandboxes/0123/sentry.pid")],
        lambda outside: [entry("cellblock.db")],
    ],
)
def test_an_entry_that_leads_outside_or_is_no_plain_part_of_a_backup_is_refused(original, tmp_path, unsafe):
    (outside := tmp_path / "outside").mkdir()
    *members, end = entries(backup_of(original))
    assert_refused(packed([*members, *unsafe(outside), end]), tmp_path / "new", "does not belong|twice")
    assert list(outside.iterdir()) == []


@pytest.mark.parametrize("change", [{"assets": ["../outside"]}, {"links": {"../outside": NAMED}}])
def test_a_manifest_cannot_name_a_path_outside(original, tmp_path, change):
    (manifest, text), *rest = entries(backup_of(original))
    backup = packed([(manifest, json.dumps(json.loads(text) | change).encode()), *rest])
    assert_refused(backup, tmp_path / "new", "its manifest is wrong")


def test_the_commands_work_through_a_pipe(original, tmp_path):
    def cellblock(*arguments, data_dir, **options):
        env = environment(data_dir=data_dir, assets_dir="")
        return subprocess.run([*COMMAND, *arguments], env=env, capture_output=True, check=False, **options)

    made = cellblock("backup", "-", data_dir=original)
    done = cellblock("restore", "-", data_dir=tmp_path / "new", input=made.stdout)
    assert (made.returncode, done.returncode) == (0, 0), (made.stderr, done.stderr)
    assert b"The audit log is intact" in done.stderr
    assert dump(tmp_path / "new") == dump(original)
    refused = cellblock("backup", "-", data_dir=tmp_path / "none")
    assert (refused.returncode, refused.stdout, b"no database" in refused.stderr) == (2, b"", True)
