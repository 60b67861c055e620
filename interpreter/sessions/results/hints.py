"""Finds the failures that the sandbox itself caused, and gives a line on what to do about each."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from interpreter.models import Command, Execution, Limits
from interpreter.models.volumes import MOUNT_FOLDER
from interpreter.sandbox.confinement import writable_mounts
from interpreter.sessions.results import substitutes, tracebacks
from interpreter.sessions.results.terminal import strip_codes
from interpreter.sessions.results.volume_hints import VolumeHints

_MAX_HINTS = 3
_SCANNED_CHARS = 8000
_MAX_LINE_CHARS = 600
_MAX_LISTED_VARIABLES = 12
_NAME = r"(?P<name>[\w+-][\w.+-]{0,60})"
# The wording of each kind of failure. The method of `_Job` with the same name gives its hint.
_SIGNS = {
    "module": rf"No module named '?{_NAME}|Missing optional dependency '(?P<extra>[\w-]{{1,60}})'"
    r"|requires the (?P<export>[Kk]aleido) package",
    "install": rf"No matching distribution found for {_NAME}",
    "program": r": command not found|: not found$|No such file or directory",
    "write": r"Read-only file system|Permission denied|Cannot save file into a non-existent directory"
    r"|^FileNotFoundError: ",
    "disk": r"No space left on device|database or disk is full|Not enough free space to write"
    r"|Disk quota exceeded|requested and \d+ written",
    "network": r"Temporary failure in name resolution|Network is unreachable|Could not resolve host",
    "refused": r"Connection refused|ECONNREFUSED",
    "dropped": r"server closed the connection unexpectedly|Lost connection to MySQL|server has gone away"
    r"|Connection reset by peer",
    "address": r"KeyError: '\w+_(?:HOST|PORT|URL)'",
    "processes": r"can't start new thread|fork: (?:retry: )?Resource temporarily unavailable",
}
_PATTERNS = {kind: re.compile(sign) for kind, sign in _SIGNS.items()}
_ANY_SIGN = re.compile(re.sub(r"\(\?P<\w+>", "(?:", "|".join(_SIGNS.values())), re.MULTILINE)
_MISSING_PROGRAM = re.compile(
    rf"(?:^|: ){_NAME}: (?:command )?not found$|^(?P<started>[\w.+-]{{1,60}}): No such file or directory$"
)
_PYTHON_ERROR = re.compile(r"(?:E +)?[\w.]*(?:Error|error|Exception): |.*\[Errno -?\d+\]|No module named")
_SPEAKER = re.compile(r"(?:\S*/)?([\w.+-]+): ")
_ABSOLUTE_PATH = re.compile(r"(?:^|[\s'\"‘])(/[^\s'\"’:]*)")
_SHELL_NAME = re.compile(r"^\S*sh: (?:line \d+: |\d+: )?")
_WRITABLE = ("/workspace", "/tmp", "/dev", "/run", "/home/user", "/mnt/data", "/var/tmp", "/proc")
_READERS = ("cat: ", "du: ", "find: ", "grep: ", "head: ", "ls: ", "rg: ", "stat: ", "tail: ")
_WRITING_CODE = re.compile(r"save|write|\.to_|['\"][wax]b?['\"]")
_OWN_MODULE = re.compile(
    r"(?:my(?!sql|py)|our_|local_|custom|test_)\w*|(?:\w+_)?(?:utils?|helpers?|module|config|settings)"
    r"|src|app|main|lib|core|common|data|models?|scripts?|solution|constants|tools|\w{1,2}"
)
_NEEDS_ROOT = {"sudo", "su", "apt", "apt-get", "yum", "dnf", "apk", "docker", "systemctl"}


class TcpAdvice(NamedTuple):
    """What a hint needs to know of the project's TCP rules."""

    variables: tuple[str, ...] = ()
    """The names of the variables that they give."""
    problem: str = ""
    """Why the ports of some could not be opened."""


@dataclass(frozen=True)
class Sandbox:
    """What a hint needs to know of the sandbox that a job ran in."""

    image: str
    packages: Callable[[], Iterable[str]]
    limits: Limits
    can_install: bool
    has_egress_note: bool
    """Whether the job's notes already tell of a refused request."""
    volumes: VolumeHints = field(default_factory=VolumeHints)
    tcp: TcpAdvice = field(default_factory=TcpAdvice)
    has_root: bool = False


def for_execution(execution: Execution, sandbox: Sandbox) -> list[str]:
    """Return the hints for a cell that has ended."""
    streams = {
        name: "".join(output["text"] for output in execution.outputs if output.get("name") == name)
        for name in ("stdout", "stderr")
    }
    error = tracebacks.describe(execution.error, _SCANNED_CHARS) if execution.error else ""
    # An exception is all the evidence. Only a program that failed leaves its reasons in stdout.
    has_failed = execution.error is not None and execution.error.ename in ("ExitStatus", "CalledProcessError")
    job = _Job(execution.code, [file.path for file in execution.files], "._execute_child" in error, sandbox)
    return job.hints(f"{_ends(streams['stderr'])}\n{error}", _ends(streams["stdout"]), has_failed)


def for_command(command: Command, sandbox: Sandbox) -> list[str]:
    """Return the hints for a command that has ended."""
    was_not_started = command.exit_code == 127
    job = _Job(" ".join(command.argv), [file.path for file in command.files], was_not_started, sandbox)
    return job.hints(_ends(command.stderr), _ends(command.stdout), bool(command.exit_code))


def _ends(text: str) -> str:
    half = _SCANNED_CHARS // 2
    return text if len(text) <= _SCANNED_CHARS else f"{text[:half]}\n{text[-half:]}"


def _listed(names: list[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


@dataclass(frozen=True)
class _Job:
    code: str
    paths: list[str]
    failed_to_start_program: bool
    sandbox: Sandbox

    def hints(self, errors: str, printed: str, has_failed: bool) -> list[str]:
        found = dict.fromkeys([*self._find(errors, True), *self._find(printed, has_failed)])
        return list(found)[:_MAX_HINTS]

    def _find(self, text: str, is_evidence: bool) -> Iterator[str]:
        if not _ANY_SIGN.search(text):
            return
        lines = (line.rstrip() for line in dict.fromkeys(strip_codes(text).splitlines()))
        # Indented lines are source code.
        signs = [line for line in lines if _ANY_SIGN.search(line) and not line.startswith("  ")]
        for line in signs[:10] + signs[10:][-10:]:
            for kind, pattern in _PATTERNS.items():
                if (sign := pattern.search(line)) is None:
                    continue
                is_real = sign[0] not in self.code and (is_evidence or self._is_said_by_code(line))
                if is_real and (hint := getattr(self, f"_{kind}")(line[-_MAX_LINE_CHARS:], sign)):
                    yield hint

    def _is_said_by_code(self, line: str) -> bool:
        """Whether a line in stdout comes from something that the code ran, and not from a file it showed."""
        if missing := _MISSING_PROGRAM.search(line[-_MAX_LINE_CHARS:]):
            return self._mentions(missing["name"] or missing["started"])
        if line.startswith("ERROR: No matching"):
            return self._mentions("install")
        if _PYTHON_ERROR.match(line[:_MAX_LINE_CHARS]):
            return bool(re.search(r"\b(?:python[\d.]*|pytest|except)\b", self.code))
        if shell := _SHELL_NAME.match(line):
            return line[shell.end() :].partition(": ")[0] in self.code
        speaker = _SPEAKER.match(line[:_MAX_LINE_CHARS])
        return speaker is not None and self._mentions(speaker[1])

    def _mentions(self, word: str) -> bool:
        return bool(re.search(rf"{re.escape(word)}(?![\w-])", self.code))

    def _module(self, _: str, sign: re.Match[str]) -> str | None:
        name = (sign["name"] or sign["extra"] or sign["export"].lower()).rstrip(".")
        if not substitutes.is_known(name):
            is_written = any(f"{name}.py" in text or f"{name}/" in text for text in [self.code, *self.paths])
            # A dotted name is a missing part of something that is there.
            if "." in name or name.startswith("_") or is_written or _OWN_MODULE.fullmatch(name):
                return None
        if substitutes.is_among(name, self.sandbox.packages()):
            return None  # The image has it, so a virtual environment or the like is the cause.
        if self.sandbox.can_install:
            package = substitutes.package_of(name)
            installing = f"`%pip install {package}` adds it." if package else "`%pip install` works here."
        else:
            installing = "`%pip install` cannot work here, as this session has no package index."
        return self._lacks(f"The package {name}", name, installing)

    def _install(self, _: str, sign: re.Match[str]) -> str | None:
        if self.sandbox.can_install or "--no-index" in self.code or "-url" in self.code:
            return None
        name, advice = sign["name"], "Nothing can be installed here, so do not try again."
        if substitutes.is_among(name, self.sandbox.packages()):
            return f"The image's own Python already has {name}. {advice}"
        return self._lacks(f"The package {name}", name, advice)

    def _program(self, line: str, _: re.Match[str]) -> str | None:
        missing = _MISSING_PROGRAM.search(line)
        name = missing["name"] if missing else None
        if self.failed_to_start_program and not name:
            quoted = re.search(rf"^FileNotFoundError: .*: '{_NAME}'$", line)
            name = quoted["name"] if quoted else missing["started"] if missing else None
        if not name or name.endswith((".sh", ".py")) or not name[0].isalpha() or f"{name}()" in self.code:
            return None
        if self.sandbox.has_root:
            advice = "Code runs as root already." if name == "sudo" else "Root may install it."
            return self._lacks(f"The program {name}", name, advice)
        if name in _NEEDS_ROOT:
            packages = "Only Python packages can be added, with pip." * self.sandbox.can_install
            return f"The sandbox has no root, so system packages cannot be installed. {packages}".rstrip()
        return self._lacks(f"The program {name}", name, "There is no root to install programs with.")

    def _lacks(self, what: str, name: str, installing: str) -> str:
        others = substitutes.for_missing(name, self.sandbox.packages())
        instead = f", but Python has {_listed(others)}" if others else ""
        has_full = substitutes.is_in_full_image(name) and self.sandbox.image != "full"
        return f"{what} is not in this image{instead}. {installing}{' The `full` image has it.' * has_full}"

    def _write(self, line: str, sign: re.Match[str]) -> str | None:
        if MOUNT_FOLDER in line:
            return self.sandbox.volumes.for_path(line)
        if self.sandbox.has_root:
            return None
        paths = _ABSOLUTE_PATH.findall(_SHELL_NAME.sub("", line))
        is_outside = bool(paths) and not f"{paths[-1]}/".startswith(tuple(f"{top}/" for top in _WRITABLE))
        if (not is_outside and not sign[0].startswith("Read-only")) or line.startswith(_READERS):
            return None
        # A folder that is missing there cannot be made either.
        if sign[0].startswith("FileNotFound") and not any(
            paths[-1] in code and _WRITING_CODE.search(code) for code in self.code.splitlines()
        ):
            return None
        writable = [
            "/workspace",
            "/tmp",
            "/dev/shm",
            *(mount.path for mount in self.sandbox.volumes.writable),
        ]
        return f"Only {_listed(writable)} can be written, and there is no root. Use /workspace."

    def _disk(self, line: str, _: re.Match[str]) -> str | None:
        if "/dev/full" in self.code:
            return None
        limits, volumes = self.sandbox.limits, self.sandbox.volumes
        if hint := volumes.for_full_disk(line):
            return hint
        if "/run/" in line:
            size_mb = next(mount.size_mb for mount in writable_mounts(limits) if mount.destination == "/run")
            return f"/run holds only {size_mb} MB. Write to /workspace or /tmp instead."
        more = " If the code wrote to a volume, it may be that: `df -h` shows which." * bool(volumes.writable)
        if "pip" in self.code and not any(mount.packages for mount in volumes.writable):
            more += " Large packages fit in a session that mounts a volume with `packages`."
        disks = ["/workspace", "/tmp", "/dev/shm", *["the changes to the image"] * self.sandbox.has_root]
        return (
            f"The disk is full: {_listed(disks)} hold {limits.disk_mb} MB each (disk_mb). "
            "Delete files, the one that was cut short too, or give the session a larger disk_mb."
        ) + more

    def _network(self, _: str, __: re.Match[str]) -> str | None:
        if self.sandbox.has_egress_note:
            return None
        if self.sandbox.tcp.variables:
            return (
                "The sandbox has no network of its own, and no DNS. HTTP and HTTPS leave through the proxy "
                f"in $HTTPS_PROXY, to hosts that the project allows. {self._tcp_servers()}"
            )
        return (
            "The sandbox has no network of its own, and no DNS. Only HTTP and HTTPS through the proxy in "
            "$HTTPS_PROXY can leave, and only to hosts that the project allows, if there are any."
        )

    def _tcp_servers(self) -> str:
        names = [f"${name}" for name in self.sandbox.tcp.variables[:_MAX_LISTED_VARIABLES]]
        return f"The project's databases and other TCP servers are at {_listed(names)}."

    def _refused(self, line: str, _: re.Match[str]) -> str | None:
        if self.sandbox.has_egress_note or not self.sandbox.tcp.variables:
            return None
        # Any other port may be that of a service which the code has started.
        is_a_databases = re.search(r"\b5432\b|MySQL", line)
        return self.sandbox.tcp.problem or (self._tcp_servers() if is_a_databases else None)

    def _dropped(self, _: str, __: re.Match[str]) -> str | None:
        if self.sandbox.has_egress_note or not self.sandbox.tcp.variables:
            return None
        return (
            "A connection to a database ends when the session is hibernated or copied, the server restarts "
            "or its rule changes. Connect again, or give SQLAlchemy's engine pool_pre_ping=True."
        )

    def _address(self, _: str, __: re.Match[str]) -> str | None:
        return self._tcp_servers() if self.sandbox.tcp.variables else None

    def _processes(self, _: str, __: re.Match[str]) -> str:
        return (
            f"The session may have {self.sandbox.limits.pids} processes and threads (pids). "
            "Use fewer at a time, or give the session a larger pids."
        )
