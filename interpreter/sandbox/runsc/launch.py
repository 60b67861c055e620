"""The runsc command lines, and the processes that run them. All of it blocks."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from interpreter.sandbox.runsc import binary
from interpreter.sandbox.runsc.cgroups import Cgroup
from interpreter.sandbox.runsc.folder import SandboxFolder

# The cgroups are ours rather than runsc's, which could not manage them for a plain user.
FLAGS = [
    "--platform=systrap",
    "--network=none",
    "--ignore-cgroups",
    "--overlay2=none",
    "--file-access-mounts=exclusive",
]
# Writes its own pid and joins the cgroups before runsc starts, so that no process is ever outside them.
_LAUNCH = 'echo $$ > "$1"; shift; while [ "$1" != -- ]; do echo 0 > "$1"; shift; done; shift; exec "$@"'
# Linux lets runsc mount its own /proc only while one with nothing mounted over its files is in sight.
_COVER_MEMINFO = 'mount -n --rbind /proc "$1"; mount -n --bind "$2" /proc/meminfo; shift 2; exec "$@"'


def runsc_command(
    runsc: Path, state: Path, flags: Sequence[str], wrapper: Sequence[str | Path] = ()
) -> list[str | Path]:
    """Return a command line up to its subcommand. A plain user becomes root in a user namespace."""
    as_root = [] if os.geteuid() == 0 else ["unshare", "--user", "--map-root-user", "--mount"]
    # By default, current releases share one network namespace between gofers, and keep it with a mount on
    # the host that outlives every process. Older ones always make a new one. No checkpoint depends on this.
    has_choice = binary.has_flag(runsc, "gofer-network-namespace")
    own_namespace = ["--gofer-network-namespace=new"] * has_choice
    return [*as_root, *wrapper, runsc, f"--root={state}", *flags, *own_namespace]


def showing_memory(folder: SandboxFolder, memory_mb: int | None) -> list[str | Path]:
    """Prepare and return a wrapper for runsc, under which a sandbox sees this much memory in all.

    runsc has no flag for that. It passes on the total in /proc/meminfo, so it gets its own copy of that file,
    in a mount namespace of its own.
    """
    if memory_mb is None:
        return []
    (proc := folder.path / "proc").mkdir()
    (meminfo := folder.path / "meminfo").write_text(f"MemTotal: {memory_mb * 1024} kB\n")
    in_own_namespace = ["unshare", "--mount", "--propagation=slave"]
    return [*in_own_namespace, "/bin/sh", "-ec", _COVER_MEMINFO, "sh", proc, meminfo]


def make_fifos(folder: SandboxFolder, closing: ExitStack) -> list[int]:
    """Make a sandbox's stdin, stdout and stderr, and return its ends of them.

    They are open both ways, so that it sees no end of file and no error while there is no server.
    """
    descriptors = []
    for path in (folder.stdin, folder.stdout, folder.stderr):
        os.mkfifo(path, 0o600)
        descriptors.append(os.open(path, os.O_RDWR))
        closing.callback(os.close, descriptors[-1])
    return descriptors


def in_cgroup(pid_file: Path, cgroup: Cgroup | None, command: list[str | Path]) -> list[str | Path]:
    """Return a command line that writes its pid, joins a sandbox's cgroup, and then becomes `command`."""
    return [
        "/bin/sh",
        "-ec",
        _LAUNCH,
        "sh",
        pid_file,
        *(cgroup.join_files() if cgroup else []),
        "--",
        *command,
    ]


def launch(
    folder: SandboxFolder, cgroup: Cgroup | None, runsc: list[str | Path], stdio: list[int], cwd: Path
) -> subprocess.Popen[bytes]:
    """Start `runsc run` or `runsc restore` in the sandbox's cgroup."""
    command = [*runsc, f"--bundle={folder.path}", f"--pid-file={folder.sentry_pid}", folder.id]
    return subprocess.Popen(
        in_cgroup(folder.launcher_pid, cgroup, command),
        stdin=stdio[0],
        stdout=stdio[1],
        stderr=stdio[2],
        env={"PATH": os.defpath},
        cwd=cwd,
        start_new_session=True,
    )
