"""The formats of a save: its description, and the pages that its memory takes from its files."""

import io
import random
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.sessions.state.saved import SavedState
from interpreter.store import delta, file_pages
from interpreter.store.encryption import Damaged
from interpreter.store.file_pages import PAGE

IMPRINT = {"session": "s", "journal_position": 3, "template": "template-1"}
FORMAT_1 = {"format": 1, "files": "files-1", "files_left_out": 2, "stored_bytes": 30, "memory_bytes": 900}


def test_format_1_is_read_with_and_without_memory():
    saved = SavedState.model_validate(FORMAT_1 | {"memory": "memory-1", "origin": "o", "imprint": IMPRINT})
    assert saved.blobs == ("files-1", "memory-1", "template-1")
    assert (saved.stored_bytes, saved.memory_bytes, saved.files_left_out, saved.origin) == (30, 900, 2, "o")
    assert SavedState.model_validate_json(saved.model_dump_json()) == saved
    backup = SavedState.model_validate(FORMAT_1 | {"memory": None, "origin": None, "imprint": None})
    assert (backup.blobs, backup.is_backup) == (("files-1", None), True)


def noise(seed, size=PAGE):
    return random.Random(seed).randbytes(size)


def archive_of(contents):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for number, content in enumerate(contents):
            member = tarfile.TarInfo("é" * 60 * number + "name")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def pages_of(archive):
    return file_pages.pages_of(io.BytesIO(archive))


contents = st.builds(noise, st.integers(0, 3), st.sampled_from([0, 1, 512, PAGE, PAGE + 1, 70 * PAGE - 7]))


@given(st.lists(contents, max_size=4), st.lists(st.integers(0, 6), max_size=6), st.binary(max_size=3))
def test_memory_comes_back_whole_and_holds_no_page_of_the_files(files, order, tail):
    """Memory here is any mix of the files, each at the start of a page, the template's page and new ones."""
    template, archive = noise("template"), archive_of(files)
    choices = [*(file + bytes(-len(file) % PAGE) for file in files), template, noise("new")]
    pieces = [choices[number % len(choices)] for number in order]
    memory, encoded = b"".join(pieces) + tail, []
    index = file_pages.index_of(pages_of(archive))
    delta.encode(io.BytesIO(memory), template, delta.index_of(template), encoded.append, index)
    assert len(b"".join(encoded)) < pieces.count(choices[-1]) * PAGE + 500

    restored, holes = io.BytesIO(), delta.Holes()
    delta.decode(io.BytesIO(b"".join(encoded)), template, restored, holes)
    holes.fill(pages_of(archive))
    assert restored.getvalue() == memory


def test_memory_whose_files_are_cut_short_is_damaged():
    content, encoded, holes = noise(1, 3 * PAGE), [], delta.Holes()
    delta.encode(
        io.BytesIO(content), b"", {}, encoded.append, file_pages.index_of(pages_of(archive_of([content])))
    )
    delta.decode(io.BytesIO(b"".join(encoded)), b"", io.BytesIO(), holes)
    with pytest.raises(Damaged):
        holes.fill(pages_of(archive_of([content[:PAGE]])))


@given(st.binary(max_size=12), st.integers(0, 3000))
def test_any_archive_gives_whole_pages_and_no_more_than_it_holds(size_field, length):
    archive = (bytes(124) + size_field).ljust(512, b"\0") + noise(1, length)
    assert [len(page) for page in pages_of(archive)] in ([], [PAGE])
