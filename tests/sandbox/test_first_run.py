"""What a first run meets on common hosts: forbidden namespaces, an old keyring, cgroup v2."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from interpreter.common.limits import MIB
from interpreter.sandbox import user_namespaces
from interpreter.sandbox.confinement import HostCaps
from interpreter.sandbox.origin import Origin
from interpreter.sandbox.runsc.cgroups import CONTROLLERS, Cgroup
from interpreter.sandbox.runsc.folder import SandboxMetadata
from interpreter.sandbox.runsc.memory_caps import MemoryCaps
from tests.support.server import COMMAND, environment

# Each user namespace has its own copy of this sysctl, so the host's is untouched.
FORBID = 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"'
WITHOUT_USER_NAMESPACES = ["unshare", "--user", "--map-root-user", "sh", "-c", FORBID, "sh"]
APPARMOR, CLONE = "kernel.apparmor_restrict_unprivileged_userns", "kernel.unprivileged_userns_clone"


@pytest.mark.parametrize("arguments", ["serve --port 0", "doctor", "image build slim"])
def test_forbidden_user_namespaces_are_explained_before_anything_is_built(tmp_path, arguments):
    argv = [*WITHOUT_USER_NAMESPACES, *COMMAND, *arguments.split(), "--data-dir", tmp_path]
    env = environment(assets_dir=tmp_path / "assets")
    refused = subprocess.run(argv, env=env, capture_output=True, text=True, check=False)
    assert refused.returncode == 2
    assert refused.stderr.startswith("Error: This host does not let this user make a user namespace")
    assert "user.max_user_namespaces=65536" in refused.stderr
    assert {path.name for path in tmp_path.glob("assets/*/*")} <= {".lock"}


@pytest.mark.parametrize(
    ("sysctls", "is_root", "said"),
    [
        ({APPARMOR: 1, CLONE: 1}, False, [f"{APPARMOR} is 1. Run Cellblock as root", f" {APPARMOR}=0 |"]),
        ({APPARMOR: 1, CLONE: 0}, False, [f" {CLONE}=1 {APPARMOR}=0 |"]),
        ({"user.max_net_namespaces": 0}, False, ["is 0. Allow", " user.max_net_namespaces=65536 |"]),
        ({APPARMOR: 1}, True, ["No sysctl forbids it", "--privileged"]),
        ({APPARMOR: 0, "user.max_user_namespaces": 9}, False, ["No sysctl forbids it"]),
    ],
)
def test_the_remedy_names_the_sysctls_that_are_in_the_way(tmp_path, sysctls, is_root, said):
    for name, value in sysctls.items():
        path = tmp_path / name.replace(".", "/")
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"{value}\n")
    remedy = user_namespaces.remedy(tmp_path, is_root=is_root)
    assert [words for words in said if words not in remedy] == []


BOOTSTRAP = """
import sys; from pathlib import Path; from interpreter.sandbox import host_tools
host_tools.SUITE_KEYS = Path(sys.argv[2] or host_tools.SUITE_KEYS)
host_tools.bootstrap_debian("try", "extract", ["debian-archive-keyring"], Path(sys.argv[1]), print)"""
OLD_KEYRING = """
mount --bind "$1" /usr/share/keyrings/debian-archive-keyring.gpg
mount -t tmpfs none /etc/apt/trusted.gpg.d
shift; exec "$@"
"""


@pytest.mark.slow
@pytest.mark.first
def test_debian_13_is_verified_on_a_host_whose_keyring_ends_with_debian_11(tmp_path):
    """So does that of Ubuntu 22.04."""
    old = tmp_path / "old.gpg"
    keys = list(Path("/usr/share/keyrings").glob("debian-archive-bullseye-*.gpg"))
    old.write_bytes(b"".join(path.read_bytes() for path in keys))
    as_root = [] if os.geteuid() == 0 else ["--map-auto", "--map-root-user"]

    def bootstrap(target, suite_keys):
        on_old_host = ["unshare", *as_root, "--mount", "sh", "-ec", OLD_KEYRING, "sh", old]
        argv = [*on_old_host, sys.executable, "-c", BOOTSTRAP, tmp_path / target, suite_keys]
        return subprocess.run(argv, capture_output=True, text=True, check=False)

    assert keys
    assert "is not signed" in bootstrap("without", old).stderr
    done = bootstrap("with", "")
    assert done.returncode == 0, done.stderr
    assert list(tmp_path.glob("with/usr/share/keyrings/debian-archive-trixie-*"))


class MockCgroupV2:
    """A sandbox's folder, and plain files in the place of its cgroup. CI's machines have cgroup v1."""

    def __init__(self, tmp_path):
        self.folder, self.staged_mb = tmp_path / "sandbox", 0
        self.folder.mkdir()
        metadata = SandboxMetadata(
            cgroup=Cgroup(2, dict.fromkeys(CONTROLLERS, self.folder)),
            caps=HostCaps(1000 * MIB, 1, 1),
            origin=Origin(runsc="", image="", supervisor="", flags=[], spec={}, cpu=""),
        )
        (self.folder / "sandbox.json").write_text(metadata.model_dump_json())
        (self.folder / "memory.max").write_text(f"{1000 * MIB}\n")
        self.caps = MemoryCaps(tmp_path, lambda _: self.staged_mb * MIB)

    def cap_mb_after(self, step, in_use_mb):
        (self.folder / "memory.current").write_text(f"{in_use_mb * MIB}\n")
        step("sandbox")
        return int((self.folder / "memory.max").read_text()) // MIB


def test_on_cgroup_v2_a_cap_is_never_lowered_below_use_and_comes_down_later(tmp_path):
    mock = MockCgroupV2(tmp_path)
    caps = mock.caps
    assert mock.cap_mb_after(caps.begin_checkpoint, in_use_mb=999) == 2000
    mock.staged_mb = 800
    assert mock.cap_mb_after(caps.end_checkpoint, in_use_mb=1600) == 1800
    # Discarded, but a restore still has it open.
    mock.staged_mb = 0
    assert mock.cap_mb_after(caps.lower, in_use_mb=1600) == 1800
    assert mock.cap_mb_after(caps.retry, in_use_mb=990) == 1800
    assert mock.cap_mb_after(caps.retry, in_use_mb=800) == 1000


def test_a_discarded_checkpoint_does_not_take_away_the_room_for_one_that_is_being_written(tmp_path):
    mock = MockCgroupV2(tmp_path)
    mock.staged_mb = 300
    assert mock.cap_mb_after(mock.caps.begin_checkpoint, in_use_mb=600) == 2300
    mock.staged_mb = 0
    assert mock.cap_mb_after(mock.caps.lower, in_use_mb=300) == 2000
