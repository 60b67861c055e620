"""The languages of /run_code, and the commands that compile and run a script in each."""

import secrets
import shlex
from typing import NamedTuple

from interpreter.errors import Invalid

_ALIASES = {
    "py": "python",
    "python3": "python",
    "sh": "bash",
    "c++": "cpp",
    "javascript": "nodejs",
    "js": "nodejs",
    "node": "nodejs",
}
_SUFFIXES = {"python": ".py", "bash": ".sh", "c": ".c", "cpp": ".cpp", "nodejs": ".js"}
_COMPILERS = {"c": ("gcc", "cc", "clang"), "cpp": ("g++", "c++", "clang++")}
# As SandboxFusion compiles, with no optimisation, so that a program passes or fails as it does there.
_STANDARDS = {"c": "-std=gnu17", "cpp": "-std=c++17"}
# The last flag lets a script use `require`, as under Node.js.
_DENO = ("deno", "run", "--quiet", "--allow-all", "--unstable-detect-cjs")


class Step(NamedTuple):
    """A process to start, as the command lines that could do it. The first whose program is there is used."""

    choices: list[list[str]]
    may_be_missing: bool = True
    address_space_mb: int = 0

    def argv(self, if_missing: str, stdin_path: str | None) -> list[str]:
        """Return the command to run. If the image has no such program, it prints `if_missing` to stderr."""
        if not (self.may_be_missing or self.address_space_mb or stdin_path):
            return self.choices[0]
        lines = [f"ulimit -v {self.address_space_mb * 1024}"] * bool(self.address_space_mb)
        lines += [f"exec <{shlex.quote(stdin_path)}"] if stdin_path else []
        lines += [
            f"if command -v {shlex.quote(choice[0])} >/dev/null; then exec {shlex.join(choice)}; fi"
            for choice in self.choices
        ]
        return ["/bin/sh", "-ec", "\n".join([*lines, f"echo {if_missing} >&2; exit 127"])]


class Script:
    """A script's file, and the steps that compile and run it in the folder that holds that."""

    def __init__(self, language: str, code: str) -> None:
        self.language = _ALIASES.get(language.lower(), language.lower())
        if self.language not in _SUFFIXES:
            message = f"/run_code has no {language!r}. It runs {', '.join(_SUFFIXES)}."
            raise Invalid("unknown_language", message)
        self._stem = f"script_{secrets.token_hex(4)}"
        self.name = self._stem + _SUFFIXES[self.language]
        source = code.removeprefix("\ufeff")
        self.source = source.replace("\r\n", "\n") if self.language == "bash" else source

    def compile_step(self) -> Step | None:
        if (compilers := _COMPILERS.get(self.language)) is None:
            return None
        libraries = ["-lm", "-pthread", *["-lcrypto"] * ("<openssl/" in self.source)]
        arguments = [_STANDARDS[self.language], self.name, "-o", self._stem, *libraries]
        return Step([[compiler, *arguments] for compiler in compilers])

    def run_step(self, python: str, memory_mb: int) -> Step:
        """Return the step that runs it. `python` is the image's, and a `memory_mb` of 0 is no limit."""
        if self.language == "nodejs":
            # V8 reserves far more address space than it uses, so its heap is limited instead.
            heap = [f"--max-old-space-size={memory_mb}"] * bool(memory_mb)
            deno = [*_DENO, *(f"--v8-flags={flag}" for flag in heap)]
            return Step([["node", *heap, self.name], [*deno, self.name]])
        if self.language in _COMPILERS:
            return Step([[f"./{self._stem}"]], False, memory_mb)
        return Step([[python if self.language == "python" else "/bin/bash", self.name]], False, memory_mb)
