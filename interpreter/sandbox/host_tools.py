"""The host's own tools, as set-up uses them: commands, locked scratch folders and mmdebstrap."""

import fcntl
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from interpreter.errors import SetupError

_CHUNK_BYTES = 2**20
Progress = Callable[[str], None]

_SCRATCH_PREFIX = ".staging-"
# A parent that died before setpriv asked for the signal sends none.
_RUN_IF_PARENT_IS = '[ "$PPID" = "$0" ] && exec "$@"'
_DEBIAN_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
DEBIAN_SUITE = "trixie"
# The keys that sign that suite, from Debian's package debian-archive-keyring.
SUITE_KEYS = Path(__file__).parents[1] / "images" / f"debian-{DEBIAN_SUITE}.gpg"


def run(
    action: str, argv: Sequence[str | Path], *, env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> str:
    """Run a tool to its end and return its output. An interrupt ends the tool and all that it started."""
    with start(action, argv, env=env, cwd=cwd) as wait:
        return wait()


@contextmanager
def start(
    action: str, argv: Sequence[str | Path], *, env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> Iterator[Callable[[], str]]:
    """Start a tool, and yield a function that waits for its output. An exception ends the tool."""
    # The tool stops when this process dies, however it dies.
    if_alive = ["/bin/sh", "-c", _RUN_IF_PARENT_IS, str(os.getpid())]
    supervised = ["setpriv", "--pdeathsig", "TERM", *if_alive, *map(str, argv)]
    with subprocess.Popen(
        supervised,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=env,
        cwd=cwd,
        umask=0o022,
        process_group=0,
        text=True,
        errors="replace",
    ) as process:

        def wait() -> str:
            output, _ = process.communicate()
            if process.returncode:
                raise _failure(action, argv, output)
            return output

        try:
            yield wait
        except BaseException:
            # If the output has been read to its end, the tool is over.
            if process.stdout and not process.stdout.closed:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)
                process.communicate()
            raise


def stream(action: str, argv: Sequence[str | Path]) -> Generator[bytes, None, None]:
    """Yield a tool's output in chunks, and raise at its end if the tool failed."""
    with _run_with_pipes(action, argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        assert process.stdout
        while chunk := process.stdout.read(_CHUNK_BYTES):
            yield chunk


def feed(action: str, argv: Sequence[str | Path], source: BinaryIO) -> None:
    """Give a tool the contents of `source` as its input, and raise if the tool failed."""
    with _run_with_pipes(action, argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        assert process.stdin
        # A tool that stops reading says why by itself.
        with suppress(BrokenPipeError), process.stdin:
            shutil.copyfileobj(source, process.stdin, _CHUNK_BYTES)


@contextmanager
def _run_with_pipes(
    action: str, argv: Sequence[str | Path], *, stdin: int, stdout: int
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a tool for the duration of the block, and then raise with what it said if it failed."""
    with tempfile.TemporaryFile("w+", errors="replace") as complaints:
        with subprocess.Popen(argv, stdin=stdin, stdout=stdout, stderr=complaints) as process:
            yield process
        if process.returncode:
            complaints.seek(0)
            raise _failure(action, argv, complaints.read())


def _failure(action: str, argv: Sequence[str | Path], output: str) -> SetupError:
    tail = "\n".join(output.splitlines()[-25:])
    return SetupError(f"Could not {action}. {Path(argv[0]).name} said:\n{tail}")


@contextmanager
def locked_scratch(parent: Path, progress: Progress) -> Iterator[Path]:
    """Lock `parent`, waiting for any other process, and yield a scratch folder under it.

    Callers rename what is complete out of the scratch folder.
    """
    parent.mkdir(parents=True, exist_ok=True)
    with (parent / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress(f"Waiting for another process that is building in {parent}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        with _scratch(parent) as folder:
            yield folder


@contextmanager
def try_locked_scratch(parent: Path) -> Iterator[Path | None]:
    """Yield a scratch folder as `locked_scratch` does, or None if another process holds the lock."""
    with (parent / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield None
        else:
            with _scratch(parent) as folder:
                yield folder


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    for abandoned in parent.glob(f"{_SCRATCH_PREFIX}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=parent))
    # A set-group-id bit on the parent would be inherited by every folder of an image.
    folder.chmod(0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def bootstrap_debian(
    action: str, variant: str, packages: Sequence[str], target: Path, progress: Progress
) -> None:
    """Unpack a Debian system with these packages into `target`, with signatures checked."""
    _install_missing_tools(progress)
    archive = target.with_suffix(".tar")
    options = [
        f"--variant={variant}",
        f"--include={','.join(packages)}",
        *(f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "info", "locale", "man")),
        "--dpkgopt=path-include=/usr/share/doc/*/copyright",
        "--dpkgopt=force-unsafe-io",
    ]
    with _keyrings() as keys:
        # As root, the unshare mode keeps the build's mounts off the host, even if it is killed.
        run(action, ["mmdebstrap", "--mode=unshare", f"--keyring={keys}", *options, DEBIAN_SUITE, archive])
    target.mkdir()
    # Every file becomes the server's own, which a sandbox sees as root's; set-uid bits are dropped.
    unpack = ["tar", "--extract", "--no-same-owner", "--no-same-permissions", "--exclude=./dev/*"]
    run(action, [*unpack, "--file", archive, "--directory", target])
    archive.unlink()


@contextmanager
def _keyrings() -> Iterator[str]:
    """Yield a folder with the host's keys for Debian and the suite's own, which Ubuntu 22.04 lacks.

    They are copies, as mmdebstrap reads them as another user, who may not be let into Cellblock's folder.
    Given one file instead, apt would warn of a legacy keyring, and an older mmdebstrap would then fail.
    """
    with tempfile.TemporaryDirectory(prefix="cellblock-keyrings-") as folder:
        Path(folder).chmod(0o755)
        for keyring in (_DEBIAN_KEYRING, SUITE_KEYS):
            shutil.copyfile(keyring, Path(folder, keyring.name)).chmod(0o644)
        yield folder


def _install_missing_tools(progress: Progress) -> None:
    is_root = os.geteuid() == 0
    present = {
        "mmdebstrap": shutil.which("mmdebstrap"),
        "debian-archive-keyring": _DEBIAN_KEYRING.exists(),
        "uidmap": is_root or shutil.which("newuidmap"),
    }
    missing = [package for package, found in present.items() if not found]
    if not missing:
        return
    names = " ".join(missing)
    remedy = f"Building images needs {names}. On Debian or Ubuntu, run: sudo apt-get install {names}"
    if not shutil.which("apt-get") or not (is_root or shutil.which("sudo")):
        raise SetupError(remedy)
    progress(f"Installing {names} with apt-get")
    apt = [
        *([] if is_root else ["sudo"]),
        "env",
        "DEBIAN_FRONTEND=noninteractive",
        "apt-get",
        "-qq",
        "--option=DPkg::Lock::Timeout=300",
    ]
    # sudo may ask for a password, so these keep the terminal. One dead source does not stop the install.
    subprocess.run([*apt, "update"], check=False, stdout=subprocess.DEVNULL)
    install = [*apt, "install", "--yes", "--no-install-recommends", *missing]
    if subprocess.run(install, check=False, stdout=subprocess.DEVNULL).returncode:
        raise SetupError(remedy)
