import io
import os
import random
import stat
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.errors import SetupError, StorageFull
from interpreter.store import delta, encryption
from interpreter.store.blobs import Blobs
from interpreter.store.encryption import CHUNK, Damaged, Decryptor, Encryptor, NewerFormat
from interpreter.store.keys import Key, KeyMissing, Keyring

KEY = Key(bytes(range(32)))
PAGE = delta.PAGE
HEADER = 58
# Written by the first release. It must stay readable.
FORMAT_1 = bytes.fromhex(
    "43454c4c424c4f420001c6cf7b65752db7d52d808a7d3763f856e9e545c563a876671fb2af0be3c713258eaba8df6cb7238a"
    "bacd0fa367f9c8eb349cd392155cee848a286817bc40ecf7ca9ad70d318542e4ae5b980e2eabfdbba470462e5e062d6f1f21"
    "b65e335cddb9722c158e93e70fe87473ac"
)


def sealed(content, name="a"):
    pieces = []
    sealer = Encryptor(pieces.append, KEY, name)
    sealer.write(content[: len(content) // 3])
    sealer.write(content[len(content) // 3 :])
    sealer.finish()
    return b"".join(pieces)


def record(data, name="a"):
    return b"".join(iter(Decryptor(io.BytesIO(data), lambda _: KEY, name).read, b""))


SIZES = st.sampled_from([0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK])


@given(SIZES, st.data())
def test_any_change_or_cut_is_found(size, data):
    content = random.Random(size).randbytes(size)
    whole = sealed(content)
    assert record(whole) == content
    edges = [min(HEADER + n * (CHUNK + 16), len(whole) - 1) for n in range(3)]
    at = data.draw(st.integers(0, HEADER) | st.sampled_from(edges) | st.integers(0, len(whole) - 1))
    for spoilt in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], whole + b"x"):
        with pytest.raises(Damaged):
            record(spoilt)


def test_chunks_cannot_trade_places_nor_blobs_names():
    whole, step = sealed(os.urandom(2 * CHUNK)), CHUNK + 16
    header, first, second, last = whole[:HEADER], *(whole[HEADER + n * step :][:step] for n in range(3))
    with pytest.raises(Damaged):
        record(header + second + first + last)
    with pytest.raises(Damaged):
        record(whole, name="b")


def test_a_newer_format_is_not_taken_for_damage(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(encryption, "FORMAT", 2)
        newer = sealed(b"")
    with pytest.raises(NewerFormat):
        record(newer)


def pages(numbers, tail):
    return b"".join(random.Random(number).randbytes(PAGE) for number in numbers) + tail


FILES = st.builds(pages, st.lists(st.integers(0, 9), max_size=12), st.binary(max_size=3))


@given(FILES, FILES, st.integers(1, 5))
def test_a_difference_restores_the_file_and_holds_only_new_pages(base, content, batch_pages):
    pieces, restored = [], io.BytesIO()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delta, "_BATCH", batch_pages * PAGE)
        delta.encode(io.BytesIO(content), base, delta.index_of(base), pieces.append)
    delta.decode(io.BytesIO(b"".join(pieces)), base, restored)
    assert restored.getvalue() == content
    new = sum(content[at : at + PAGE] not in base for at in range(0, len(content), PAGE))
    assert len(b"".join(pieces)) < new * PAGE + 200


def test_known_pages_are_found_again_after_a_long_stretch_of_new_ones():
    base, new = pages(range(100), b""), random.Random(100).randbytes(2000 * PAGE)
    pieces, restored, content = [], io.BytesIO(), new + base + new[::-1] + base
    delta.encode(io.BytesIO(content), base, delta.index_of(base), pieces.append)
    delta.decode(io.BytesIO(b"".join(pieces)), base, restored)
    assert restored.getvalue() == content
    assert len(b"".join(pieces)) < 2 * len(new) + PAGE


@pytest.fixture
def blobs(tmp_path):
    (tmp_path / "9.key").write_text(KEY.secret.hex())
    return Blobs(tmp_path / "saved", Keyring(tmp_path), limit_mb=1)


def store(blobs, name, content):
    with closing(blobs.create(name)) as writer:
        writer.write(content)
        writer.finish()


def test_a_large_blob_changes_its_compression_midway_and_reads_back_whole(blobs, monkeypatch):
    monkeypatch.setattr("interpreter.store.blobs._LARGE_BYTES", 100_000)
    monkeypatch.setattr("interpreter.store.blobs._WRITE_BACK_BYTES", 1)
    pieces = [random.Random(number).randbytes(70_000) for number in range(9)]
    with closing(blobs.create("large")) as writer:
        for piece in pieces:
            writer.write(piece)
        writer.finish()
    with blobs.open("large") as source:
        assert b"".join(iter(lambda: source.read(CHUNK), b"")) == b"".join(pieces)


def test_format_1_stays_readable(blobs):
    (blobs.folder / "old").write_bytes(FORMAT_1)
    restored = io.BytesIO()
    with blobs.open("old") as source:
        delta.decode(source, b"a" * PAGE + b"b" * PAGE, restored)
    assert restored.getvalue() == b"b" * PAGE + b"new"


def test_a_blob_appears_whole_or_not_at_all_within_the_limit(blobs):
    store(blobs, "first", os.urandom(600_000))
    with pytest.raises(StorageFull, match="max_saved_mb"):
        store(blobs, "second", os.urandom(600_000))
    assert [path.name for path in blobs.folder.iterdir()] == ["first"]
    blobs.delete("first")
    store(blobs, "second", os.urandom(600_000))
    assert stat.S_IMODE((blobs.folder / "second").stat().st_mode) == 0o600


def test_the_last_key_encrypts_and_older_ones_still_decrypt(blobs, tmp_path):
    store(blobs, "old", b"old")
    (tmp_path / "10.KEY").write_text("ab" * 32)
    rotated = Blobs(blobs.folder, Keyring(tmp_path), limit_mb=1)
    store(rotated, "new", b"new")
    with rotated.open("old") as source:
        assert source.read() == b"old"
    (tmp_path / "10.KEY").unlink()
    with pytest.raises(KeyMissing, match=Key(b"\xab" * 32).id.hex()), blobs.open("new"):
        pass


def test_a_first_key_is_private_and_a_bad_one_is_named(tmp_path):
    assert Keyring(tmp_path / "keys").current == Keyring(tmp_path / "keys").current
    assert stat.S_IMODE((tmp_path / "keys/1.key").stat().st_mode) == 0o600
    (tmp_path / "keys/2.key").write_text("hunter2")
    with pytest.raises(SetupError, match=r"2\.key is no key"):
        Keyring(tmp_path / "keys")
