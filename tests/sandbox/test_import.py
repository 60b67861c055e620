"""Importing archives that are hostile, damaged or just not what was meant."""

import gzip
import io
import os
import stat
import subprocess
import tarfile
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.common import limits
from interpreter.errors import SetupError
from interpreter.sandbox.images.library import ImageLibrary, Source
from interpreter.sandbox.images.rootfs import prepare_rootfs
from interpreter.sandbox.images.unpack import unpack
from tests.support.container_images import ELF, FOLDER, HARD, IPYKERNEL, LINK, USABLE, archive
from tests.support.server import COMMAND, environment


def imported(folder, content, name="mine", python=None, **env):
    library = ImageLibrary(folder / "images")
    library.import_root(name, Source("a test", lambda: nullcontext(io.BytesIO(content)), env), python, print)
    return library


def paths(outside):
    parts = st.sampled_from(["a", "b", "etc", "home", "passwd", "user", "..", "."])
    starts = st.sampled_from(["", "", "/", f"{outside}/", "../outside/"])
    return st.builds(lambda start, rest: start + "/".join(rest), starts, st.lists(parts, max_size=2))


@given(data=st.data())
def test_no_archive_reads_or_changes_anything_outside_its_root(data):
    with tempfile.TemporaryDirectory() as scratch:
        outside, root = Path(scratch, "outside"), Path(scratch, "root")
        outside.mkdir()
        for name in ("a", "passwd"):
            (outside / name).write_text("the host's")

        def inspection():
            return {
                path: (path.stat().st_ctime_ns, path.stat().st_nlink)
                for path in (outside, *outside.iterdir())
            }

        before = inspection()
        names = st.sampled_from(
            ["a", "b", "a/a", "a/b", "b/a", "/a", "etc", "etc/passwd", "home", "../outside/a"]
        )
        entry = st.just(b"theirs") | st.tuples(st.sampled_from([LINK, LINK, HARD, FOLDER]), paths(outside))
        with suppress(SetupError):
            unpack(io.BytesIO(archive(data.draw(st.lists(st.tuples(names, entry), max_size=6)))), root)
            prepare_rootfs(root, print)
        assert inspection() == before
        assert sorted(path.name for path in Path(scratch).iterdir()) == ["outside", "root"]
        files = (Path(folder, name) for folder, _, names in os.walk(root) for name in names)
        assert not any("host's" in path.read_text() for path in files if not path.is_symlink())


def test_devices_and_set_id_bits_are_dropped_and_a_users_own_files_stay_readable(tmp_path):
    entries = {"su": b"", "disk": (tarfile.BLKTYPE, ""), "pipe": (tarfile.FIFOTYPE, "")}
    for uid, mode in ((0, 0o700), (1000, 0o705)):
        unpack(io.BytesIO(archive(entries, mode=0o6700, uid=uid)), root := tmp_path / str(uid))
        assert {path.name: stat.S_IMODE(path.stat().st_mode) for path in root.iterdir()} == {"su": mode}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (archive(USABLE | {"usr/bin/bash": ELF[:18] + bytes(46)}), "is for another processor"),
        (archive(USABLE | {"../x": b""}), "'../x' leads out"),
        (archive(USABLE | {"a": (LINK, "a"), "a/x": b""}), "loop of links"),
        (archive(USABLE | {"a/" * 300 + "x": b""}), "folders deep"),
        (archive(USABLE | {"etc/hosts/x": b""}), "etc/hosts"),
        (archive(USABLE | {"x": (LINK, "y" * 2**21)}), "a header has over"),
        (archive({f"rootfs/{name}": entry for name, entry in USABLE.items()}), "top level has rootfs"),
        (archive({"manifest.json": b"[]"}), "has 0 images"),
        (archive(USABLE).rstrip(b"\0")[: 512 * 5], "not a whole tar archive"),
        (gzip.compress(archive(USABLE))[:150], "not a whole tar archive"),
        (b"PK\3\4" + bytes(range(256)) * 4, "not a whole tar archive"),
        (b"", "not a whole tar archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_import_names_its_cause_and_replaces_nothing(tmp_path, content, cause):
    (names := tmp_path / "images/names").mkdir(parents=True)
    with pytest.raises(SetupError, match=cause):
        imported(tmp_path, content)
    assert list(names.parent.rglob("*")) == [names]


@pytest.mark.parametrize("limit", ["MAX_IMAGE_BYTES", "MAX_IMAGE_ENTRIES"])
def test_an_image_has_a_limit(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 3)
    with pytest.raises(SetupError, match="An image may have"):
        imported(tmp_path, archive(USABLE))


def test_the_python_that_has_ipykernel_is_found_and_an_import_is_never_rebuilt(tmp_path):
    in_conda = {name.replace("usr/local", "opt/env"): entry for name, entry in USABLE.items()}
    entries = USABLE | {IPYKERNEL: None} | in_conda | {"opt/env/bin/python3": (LINK, "python3.12")}
    library = imported(
        tmp_path, archive(entries), "default", PATH="/usr/local/bin:/opt/env/bin", HOME="/root"
    )
    image = library.ensure("default", pytest.fail)
    assert (image.python, image.python_version, list(image.env)) == ("/opt/env/bin/python3", "3.12", ["PATH"])
    assert image.kernelspecs["python3"].argv[0] == image.python


def test_links_among_kernelspecs_are_followed_inside_the_image_only(tmp_path):
    (tmp_path / "secret").write_text("the host's")
    entries = {
        "usr/share/jupyter/kernels/r": (LINK, "/opt/r"),
        "opt/r/kernel.json": b'{"argv": ["{resource_dir}/run"], "display_name": "R", "language": "R"}',
        "opt/r/logo-32x32.png": (LINK, str(tmp_path / "secret")),
        "opt/r/logo-64x64.png": b"picture",
    }
    library = imported(tmp_path, archive(USABLE | entries))
    image = library.find("mine")
    assert image.kernelspecs["r"].argv == ["/usr/share/jupyter/kernels/r/run"]
    assert library.kernel_logos(image, "r") == {"logo-64x64.png": b"picture"}


def test_the_command_takes_a_compressed_file_or_stdin(tmp_path):
    (path := tmp_path / "My-Root.TAR.gz").write_bytes(gzip.compress(archive(USABLE)))

    def command(*arguments, **options):
        argv, env = [*COMMAND, "image", "import", *arguments], environment(assets_dir=tmp_path)
        return subprocess.run(argv, env=env, capture_output=True, check=True, **options).stdout.split()

    name, digest = command(path)
    assert [name, digest] == [b"my-root", command("-", "--name=other", input=archive(USABLE))[1]]
