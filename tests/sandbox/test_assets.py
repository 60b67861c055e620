import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from interpreter.errors import SetupError
from interpreter.sandbox import assets, host_tools
from interpreter.sandbox.contract import SandboxError
from interpreter.sandbox.runsc import binary
from interpreter.sandbox.runsc.staging import Staging

NAMED, OURS, THEIRS, UNUSED = (letter * 64 for letter in "abcd")


def digests(folder):
    return {path.name for path in folder.glob("*/*") if len(path.name) == 64 and path.parent.name != "claims"}


def test_an_asset_goes_when_no_name_and_no_data_folder_has_claimed_it_for_a_while(tmp_path):
    shared, ours, theirs = (tmp_path / name for name in ("assets", "ours", "theirs"))
    for path in (
        f"images/{NAMED}",
        f"images/{UNUSED}",
        f"runsc/{OURS}",
        f"supervisors/{THEIRS}",
        "images/names",
    ):
        (shared / path).mkdir(parents=True)
    (shared / "images/names/default").symlink_to(f"../{NAMED}")
    for owner, digest in ((ours, OURS), (theirs, THEIRS)):
        owner.mkdir()
        assets.claim(shared, owner, [digest])

    for after_s in (0, 1000):
        assets.collect(shared, after_s)
    with host_tools.locked_scratch(shared / "images", print):
        assets.collect(shared, 0)
    assert digests(shared) == {NAMED, OURS, THEIRS, UNUSED}
    assets.collect(shared, 0)
    assert digests(shared) == {NAMED, OURS, THEIRS}

    theirs.rmdir()
    for _ in range(2):
        assets.collect(shared, 0)
    assert digests(shared) == {NAMED, OURS}


def test_a_claim_that_another_server_has_just_dropped_is_passed_over(tmp_path):
    (tmp_path / "images" / UNUSED).mkdir(parents=True)
    (tmp_path / "claims").mkdir()
    # It is listed, and is not there to be read.
    (tmp_path / "claims" / THEIRS).symlink_to("gone")
    for _ in range(2):
        assets.collect(tmp_path, 0)
    assert digests(tmp_path) == set()


def test_runsc_is_kept_with_its_helpers_under_a_digest_of_both(tmp_path):
    (tmp_path / "gvisor-bin").mkdir()
    (tmp_path / "runsc").write_text("binary")
    kept = []
    for version in ("one", "two"):
        (tmp_path / "gvisor-bin/helper").write_text(version)
        kept.append(
            binary.copy_to_assets(binary.Runsc(tmp_path / "runsc", version), tmp_path / "kept", print).path
        )
    assert [(path.parent / "gvisor-bin/helper").read_text() for path in kept] == ["one", "two"]


def test_checkpoints_are_staged_only_on_a_tmpfs_in_a_folder_of_our_own(tmp_path):
    with pytest.raises(SetupError, match="staging_dir: /proc is on proc"):
        Staging(Path("/proc"), tmp_path, print)
    staging = Staging(Path("/dev/shm"), tmp_path, print)
    staging.folder.symlink_to(tmp_path)
    try:
        with pytest.raises(SandboxError, match="not this user's alone"):
            staging.create("origin")
    finally:
        staging.folder.unlink()


def test_a_checkpoint_that_is_discarded_while_they_are_counted_counts_as_nothing(tmp_path):
    staging = Staging(Path("/dev/shm"), tmp_path, print)

    def come_and_go():
        for _ in range(2000):
            shutil.rmtree(staging.create("origin", "writer").path)

    (staging.create("origin", "writer").path / "pages").write_bytes(b"0" * 1000)
    try:
        with ThreadPoolExecutor() as threads:
            churn, sizes = threads.submit(come_and_go), set()
            while not churn.done():
                sizes.add(staging.written_by("writer"))
    finally:
        shutil.rmtree(staging.folder)
    assert sizes and sizes <= {1006, 1012}
