"""Finding runsc and cgroups, on hosts other than this one."""

import os
import stat
import subprocess
from datetime import date
from pathlib import Path

import pytest

from interpreter.errors import SetupError
from interpreter.models import Limits
from interpreter.sandbox.confinement import HostCaps
from interpreter.sandbox.host_tools import try_locked_scratch
from interpreter.sandbox.runsc import binary
from interpreter.sandbox.runsc.cgroups import CapsUnavailable, Cgroup
from tests.support.server import ASSETS, COMMAND, environment

WITHOUT_CGROUPS = [
    "unshare",
    "-Urm",
    "sh",
    "-c",
    'mount -t tmpfs -o ro none /sys/fs/cgroup && exec "$@"',
    "sh",
]


@pytest.fixture
def runsc_from_2022(tmp_path):
    path = tmp_path / "runsc"
    path.write_text(
        "#!/bin/sh\necho 'runsc version 0.0~20221219.0'; echo '-platform ptrace, kvm -ignore-cgroups'\n"
    )
    path.chmod(0o755)
    return path


def test_a_configured_runsc_that_is_too_old_is_an_error(runsc_from_2022, tmp_path):
    with pytest.raises(SetupError, match=r"runsc_path.*20221219.*lacks the systrap platform"):
        binary.obtain(runsc_from_2022, tmp_path, print)


def test_an_installed_runsc_is_used_only_if_it_passes_the_probe(server, runsc_from_2022, monkeypatch):
    monkeypatch.setenv("PATH", f"{runsc_from_2022.parent}:{os.environ['PATH']}")
    said = []
    debians = binary.obtain(None, ASSETS / "runsc", said.append)
    assert debians.path.parent == ASSETS / "runsc"
    assert "Passing over" in said[0]

    runsc_from_2022.unlink()
    runsc_from_2022.symlink_to(debians.path)
    assert binary.obtain(None, ASSETS / "runsc", print).path == runsc_from_2022


def test_an_old_runsc_is_warned_of():
    assert "`cellblock runsc update`" in binary.Runsc(Path(), "0.0~20240729.0").age_warning(date(2026, 1, 1))
    assert binary.Runsc(Path(), "release-20251006.0").age_warning(date(2026, 1, 1)) is None


async def test_the_caps_of_a_live_sandbox_are_in_its_cgroup(server, shared):
    sandbox = server.sandbox_of(shared.id)
    cgroup = sandbox.read_metadata().cgroup
    assert cgroup.memory_ceiling() == HostCaps.from_limits(Limits()).memory_bytes > (2048 + 3 * 512) << 20
    for folder in cgroup.folders.values():
        assert sandbox.sentry_pid.read_text() in (folder / "cgroup.procs").read_text().split()


def proc_with(tmp_path, cgroup, *mounts):
    (tmp_path / "cgroup").write_text(cgroup)
    (tmp_path / "mountinfo").write_text("".join(f"1 1 0:1 {mount}\n" for mount in mounts))
    return tmp_path


@pytest.mark.parametrize("own", ["/user.slice/a.scope", "/user.slice/a.scope/cellblock-server"])
def test_cgroup_v2_is_found(tmp_path, own):
    found = Cgroup.of_this_process(
        proc_with(tmp_path, f"0::{own}\n", "/ /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw")
    )
    assert (found.version, set(found.folders.values())) == (2, {Path("/sys/fs/cgroup/user.slice/a.scope")})


def test_cgroup_v1_is_found_inside_a_container(tmp_path):
    names = ("memory", "cpu,cpuacct", "pids")
    mounts = (f"/docker/c /sys/fs/cgroup/{name} rw - cgroup cgroup rw,{name}" for name in names)
    found = Cgroup.of_this_process(
        proc_with(tmp_path, "".join(f"1:{name}:/docker/c/x\n" for name in names), *mounts)
    )
    assert (found.version, found.folders["cpu"]) == (1, Path("/sys/fs/cgroup/cpu,cpuacct/x"))


def test_a_cap_that_does_not_read_back_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "read_text", lambda _: "max\n")
    forgetful = Cgroup(2, dict.fromkeys(("memory", "cpu", "pids"), tmp_path / "child"))
    with pytest.raises(CapsUnavailable, match=r"memory\.max reads max after it was set to \d+"):
        forgetful.create(HostCaps.from_limits(Limits()))


async def test_without_cgroups_serve_refuses_unless_told_to_go_on(own_server, tmp_path):
    argv = [*WITHOUT_CGROUPS, *COMMAND, "serve", "--port", "0", "--data-dir", tmp_path / "data"]
    refused = subprocess.run(argv, env=environment(), capture_output=True, text=True, check=False)
    assert refused.returncode == 2
    assert "Run the server as root" in refused.stderr
    assert "--allow-uncapped" in refused.stderr

    api = await own_server(wrapper=WITHOUT_CGROUPS, allow_uncapped=True)
    assert "without host caps" in api.server.log
    assert await (await api.create()).text("1 + 1") == "2"


def test_what_is_built_under_a_set_group_id_folder_does_not_inherit_the_bit(tmp_path):
    tmp_path.chmod(0o2755)
    with try_locked_scratch(tmp_path) as scratch:
        (scratch / "usr").mkdir()
        assert not (scratch / "usr").stat().st_mode & stat.S_ISGID
