"""Laying layers over each other, and reading the archives that carry them."""

import bz2
import errno
import gzip
import io
import lzma
import os
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from interpreter.common import limits
from interpreter.errors import SetupError
from interpreter.sandbox import assets
from interpreter.sandbox.images.archives import read_archive
from interpreter.sandbox.images.layer_store import Incoming
from interpreter.sandbox.images.layers import Layer, compose
from interpreter.sandbox.images.library import ImageLibrary, Source
from interpreter.sandbox.images.tracking import Tracker
from tests.images.helpers import stored, tree
from tests.support.container_images import (
    FOLDER,
    HARD,
    LINK,
    OTHER_ARCHITECTURE,
    USABLE,
    ContainerImage,
    archive,
    blob_name,
    digest,
    docker_save,
    encoded,
    oci_layout,
    old_docker_save,
)


def composed(folder, *layers):
    read = [
        Layer.read(io.BytesIO(archive(entries)), folder / f"layer-{number}", Tracker(), needs_end_mark=True)
        for number, entries in enumerate(layers)
    ]
    compose(read, folder / "root", Tracker())
    return folder / "root"


def imported(folder, content):
    library = ImageLibrary(folder / "images")
    content = content if isinstance(content, bytes) else archive(content)
    library.import_root("mine", Source("a test", lambda: nullcontext(io.BytesIO(content))), None, print)
    return library.find("mine"), folder / "images/names/mine/root"


# A layer as a nested dict: bytes are a file, text is a link, and None is a whiteout.
OPAQUE = ".wh..wh..opq"
LEAVES = st.none() | st.binary(max_size=1) | st.sampled_from(["a", "/b", ".."])


def folders(children):
    return st.fixed_dictionaries({}, optional={"a": children, "b": children, OPAQUE: st.just(b"")})


def overlaid(lower, upper):
    merged = {} if OPAQUE in upper or not isinstance(lower, dict) else dict(lower)
    for name, node in upper.items():
        if node is None or name == OPAQUE:
            merged.pop(name, None)
        else:
            merged[name] = overlaid(merged.get(name), node) if isinstance(node, dict) else node
    return merged


def flat(folder, prefix=""):
    for name, node in folder.items():
        yield prefix + (f".wh.{name}" if node is None else name), node
        if isinstance(node, dict):
            yield from flat(node, f"{prefix}{name}/")


def as_entries(layer, random):
    """Whiteouts may come anywhere, even after what their own layer adds."""
    kinds = {dict: lambda _: (FOLDER, ""), str: lambda target: (LINK, target)}
    entries = [
        (path, kinds.get(type(node), lambda content: content or b"")(node)) for path, node in flat(layer)
    ]
    placed = [entry for entry in entries if ".wh." not in entry[0]]
    for whiteout in (entry for entry in entries if ".wh." in entry[0]):
        placed.insert(random.randint(0, len(placed)), whiteout)
    return placed


@given(
    st.lists(folders(LEAVES | folders(LEAVES | folders(LEAVES))), min_size=2, max_size=3),
    st.randoms(use_true_random=False),
)
def test_layers_make_the_root_that_an_overlay_would(layers, random):
    expected = {}
    for layer in layers:
        expected = overlaid(expected, layer)
    with tempfile.TemporaryDirectory() as scratch:
        root = composed(Path(scratch), *(as_entries(layer, random) for layer in layers))
        assert tree(root) == {path: None if isinstance(node, dict) else node for path, node in flat(expected)}


@given(data=st.data())
def test_no_layer_reads_or_changes_anything_outside_its_root(data):
    with tempfile.TemporaryDirectory() as scratch:
        (outside := Path(scratch, "outside")).mkdir()
        (outside / "a").write_text("the host's")
        before = [path.stat().st_ctime_ns for path in (outside, outside / "a")]
        names = [
            "a",
            "b",
            "a/a",
            "b/a",
            ".wh.a",
            "a/.wh.a",
            f"a/{OPAQUE}",
            "a/.wh.outside",
            ".wh...",
            "a/.wh..",
        ]
        targets = st.sampled_from(
            ["a", "..", "../outside", "../outside/a", "a/a", f"{outside}", f"{outside}/a"]
        )
        entry = st.just(b"theirs") | st.tuples(st.sampled_from([LINK, LINK, HARD, FOLDER]), targets)
        layer = st.lists(st.tuples(st.sampled_from(names), entry), max_size=3)
        with suppress(SetupError):
            composed(Path(scratch), *data.draw(st.lists(layer, min_size=2, max_size=3)))
        assert [path.stat().st_ctime_ns for path in (outside, outside / "a")] == before
        assert b"the host's" not in tree(Path(scratch, "root")).values()


def test_links_reach_into_lower_layers_and_replacing_a_file_spares_its_other_names(tmp_path):
    root = composed(
        tmp_path,
        {"usr/bin/tool": b"old", "bin": (LINK, "/usr/bin"), "link": (LINK, "nowhere")},
        {"bin/alias": (HARD, "bin/tool"), "second": (HARD, "link")},
        {"usr/bin/tool": b"new"},
    )
    found = tree(root)
    assert [found[path] for path in ("usr/bin/tool", "usr/bin/alias", "second")] == [
        b"new",
        b"old",
        "nowhere",
    ]
    assert (tmp_path / "layer-0/files/0").read_bytes() == b"old"


def test_a_file_with_no_links_to_spare_is_copied(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMLINK, os.strerror(errno.EMLINK))

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    assert tree(composed(tmp_path, {"a": b"1"})) == {"a": b"1"}


TWICE = {"again": b"1"}
IMAGE = ContainerImage(
    [USABLE | {"gone": b""}, TWICE, {".wh.gone": b"", ".wh.again": b""}, TWICE],
    env={"MODE": "a=b"},
    workdir="/app",
)
FOREIGN = ContainerImage([USABLE], architecture=OTHER_ARCHITECTURE)


@pytest.mark.parametrize(
    ("entries", "compress"),
    [
        (docker_save(IMAGE), gzip.compress),
        (old_docker_save(IMAGE), zstandard.compress),
        (oci_layout(FOREIGN, IMAGE), lzma.compress),
        ({f"./{name}": entry for name, entry in oci_layout(IMAGE).items()}, bz2.compress),
    ],
    ids=["docker save", "old docker save", "OCI with two platforms", "OCI from tar"],
)
def test_each_kind_of_archive_gives_the_same_image(tmp_path, entries, compress):
    image, root = imported(tmp_path, compress(archive(entries)))
    assert (image.env["MODE"], image.workdir) == ("a=b", "/app")
    assert [(root / name).exists() for name in ("gone", ".wh.gone", "again")] == [False, False, True]


def test_a_root_filesystem_keeps_names_that_mean_something_among_layers(tmp_path):
    _, root = imported(tmp_path, USABLE | {"manifest.json": b"[]", "usr/.wh.bin": b""})
    assert all((root / name).exists() for name in ("manifest.json", "usr/.wh.bin", "usr/bin"))


def test_a_layer_needs_no_end_mark(tmp_path):
    _, root = imported(tmp_path, docker_save(ContainerImage([USABLE, archive({"a": b"1"})[:1024], b""])))
    assert (root / "a").read_text() == "1"


def listing(*configs):
    return {"manifest.json": encoded([{"Config": name, "Layers": []} for name in configs])}


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (docker_save(IMAGE) | {blob_name(IMAGE.blobs[1]): IMAGE.blobs[2]}, "should have the digest"),
        (docker_save(IMAGE) | {blob_name(IMAGE.config): IMAGE.config + b" "}, "should have the digest"),
        (old_docker_save(IMAGE) | {f"{0:064x}/layer.tar": archive(USABLE)}, "configuration says sha256"),
        (docker_save(IMAGE) | {blob_name(IMAGE.blobs[0]): None}, "The archive lacks 'blobs/"),
        (docker_save(IMAGE) | {blob_name(IMAGE.config): (LINK, "/etc/passwd")}, "The archive lacks"),
        (docker_save(IMAGE) | listing(blob_name(IMAGE.config)), "lists 0 layers, and its configuration 4"),
        (listing("a", "b"), "has 2 images"),
        (docker_save(FOREIGN), "is for linux/s390x, and this host is linux/"),
        (oci_layout(FOREIGN), "is for linux/s390x"),
        ({"index.json": b"{"}, "index.json is not valid"),
        ({"index.json": b" " * (limits.MAX_IMAGE_DOCUMENT_BYTES + 1)}, "has over 4 MB"),
        (docker_save(ContainerImage([USABLE], env={"A": "\0"})), "Env: 0: .*NUL"),
        (docker_save(ContainerImage([USABLE], diff_ids=["sha256:../names"])), "diff_ids: 0"),
        (docker_save(ContainerImage([USABLE], diff_ids=[digest(b"")] * 257)), "at most 256"),
        (docker_save(ContainerImage([USABLE, {"usr/.wh...": b""}])), "names no file"),
        (docker_save(ContainerImage([archive(USABLE) + bytes(17 * limits.MIB)])), "belongs to no file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_of_layers_names_its_cause_and_leaves_nothing(tmp_path, entries, cause):
    with pytest.raises(SetupError, match=cause):
        imported(tmp_path, entries)
    assert stored(tmp_path) == []


SMALL = docker_save(ContainerImage([{"a": b"1", "b": (LINK, "a")}], compression=None))
SAMPLES = [compress(archive(SMALL)) for compress in (bytes, gzip.compress, zstandard.compress, bz2.compress)]


@settings(max_examples=80)
@given(st.sampled_from(SAMPLES), st.integers(0, 10**6), st.binary(max_size=3))
def test_a_damaged_archive_is_refused_or_gives_the_same_files(sample, place, damage):
    place %= len(sample)
    content = sample[:place] + damage + sample[place + len(damage) :] * bool(damage)
    with (
        suppress(SetupError),
        tempfile.TemporaryDirectory() as scratch,
        Incoming(Path(scratch), Tracker()) as incoming,
    ):
        found = read_archive(io.BytesIO(content), incoming)
        compose(found.read_layers(), incoming.folder / "root", Tracker())
        assert not found.has_whiteouts or tree(incoming.folder / "root") == {"a": b"1", "b": "a"}


def test_collection_spares_what_a_running_import_uses(tmp_path):
    imported(tmp_path, docker_save(image := ContainerImage([USABLE])))
    library = ImageLibrary(tmp_path / "images")
    library.remove_name("mine")
    (library.folder / ".incoming-abandoned").mkdir()
    with Incoming(library.folder, Tracker()) as incoming:
        assert incoming.has_layer(digest(image.tars[0]))
        for _ in ("mark", "remove"):
            assets.collect(tmp_path, 0)
        assert [path.name for path in stored(tmp_path)] == [incoming.folder.name, digest(image.tars[0])[7:]]
    assets.collect(tmp_path, 0)
    assert stored(tmp_path) == []
