"""Turns code in one of LibreChat's languages into a cell, or into a command that runs it as a program."""

from contextlib import suppress
from typing import NamedTuple

from interpreter.common import limits
from interpreter.errors import Invalid
from interpreter.models import CommandRequest, ExecutionRequest
from interpreter.sessions.request_checks import find_kernelspec
from interpreter.sessions.session import Session

_ALIASES = {
    "python": "py",
    "sh": "bash",
    "shell": "bash",
    "javascript": "js",
    "typescript": "ts",
    "c++": "cpp",
    "rust": "rs",
    "fortran": "f90",
}


class _Language(NamedTuple):
    file: str
    ways: tuple[str, ...]
    """Shell commands that run the source `$s`, and may build the program `$p`. The image's first is used."""


def _compiled(*compilers: str) -> tuple[str, ...]:
    return tuple(f'{compiler} && "$p"' for compiler in compilers)


_LANGUAGES = {
    "py": _Language("main.py", ('python3 "$s"',)),
    "bash": _Language("main.sh", ('bash "$s"',)),
    "js": _Language("main.js", ('node "$s"', 'deno run -A "$s"', 'bun "$s"')),
    "ts": _Language("main.ts", ('deno run -A "$s"', 'bun "$s"', 'tsx "$s"')),
    "r": _Language("main.R", ('Rscript "$s"',)),
    "php": _Language("main.php", ('php "$s"',)),
    "java": _Language("Main.java", ('java "$s"',)),
    "go": _Language("main.go", _compiled('go build -o "$p" "$s"')),
    "c": _Language("main.c", _compiled('cc -O2 -o "$p" "$s" -lm')),
    "cpp": _Language("main.cpp", _compiled('c++ -O2 -o "$p" "$s"')),
    "rs": _Language("main.rs", _compiled('rustc -O -o "$p" "$s"')),
    "d": _Language("main.d", _compiled('gdc -O2 -o "$p" "$s"')),
    "f90": _Language("main.f90", _compiled('gfortran -O2 -J "$d" -o "$p" "$s"')),
}


def _launcher(lang: str) -> str:
    """Return a script that runs the source on its stdin. It keeps that out of the workspace."""
    file, ways = _LANGUAGES[lang]
    programs = [way.split()[0] for way in ways]
    missing = f"This sandbox cannot run {lang}: it has no {' or '.join(programs)}. Use Python or bash."
    return "\n".join(
        [
            f'd=$(mktemp -d) && s="$d/{file}" && p="$d/main" && cat >"$s" || exit',
            """trap 'rm -rf "$d"' EXIT""",
            *(
                f'if command -v {program} >/dev/null; then {way} "$@"; exit; fi'
                for program, way in zip(programs, ways, strict=True)
            ),
            f'echo "{missing}" >&2; exit 127',
        ]
    )


def canonical(lang: str) -> str:
    """Return LibreChat's name for a language, or raise if it has none."""
    if (name := _ALIASES.get(lang.lower(), lang.lower())) not in _LANGUAGES:
        raise Invalid(
            "unknown_language", f"There is no language {lang!r}. Use one of {', '.join(_LANGUAGES)}."
        )
    return name


def request_for(
    session: Session, lang: str, code: str, args: list[str], timeout_s: float | None
) -> ExecutionRequest | CommandRequest:
    """Use the image's kernel for a language if it has one, so that variables last. Arguments need a program.

    Bash is always a command: LibreChat reads and edits files through it, and needs its output as it is.
    """
    if lang != "bash" and not args:
        with suppress(Invalid):
            kernelspec = find_kernelspec(session.record.image, lang)
            return ExecutionRequest(code=code, language=kernelspec, timeout_s=timeout_s)
    if lang == "bash" and len(code.encode()) <= limits.MAX_ARGUMENT_CHARS and "\0" not in code:
        return CommandRequest(
            argv=["bash", "-c", code, *(["bash", *args] if args else [])], timeout_s=timeout_s
        )
    return CommandRequest(argv=["sh", "-c", _launcher(lang), lang, *args], stdin=code, timeout_s=timeout_s)
