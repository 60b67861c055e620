"""Runs commands and bash cells in a very small shell.

It knows `;`, `>`, `>>` and `>&2`, and echo, cat, ls, touch, rm, sleep, true, false and exit. `sh` and `bash`
take a script from `-c` or from stdin. `exec` and `trap` do nothing.
"""

import shlex

from tests.fakes.waits import Exit, Wait


def _commands(script):
    commands = []
    for line in script.splitlines():
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        commands.append([])
        for word in words:
            if word == ";":
                commands.append([])
            else:
                commands[-1].append(word)
    return list(filter(None, commands))


class ShellProgram:
    value = None

    def __init__(self, files, job, argv):
        self._files, self._job, self._commands = files, job, [list(argv)]
        self.stdin, self.is_stdin_open = b"", False
        self.exit_code = 0

    def run(self):
        """Run to the end, or raise `Wait`."""
        while self._commands:
            words = self._commands[0]
            way, target = words[-2:] if words[-2:-1] in ([">"], [">>"], [">&"]) else (None, None)
            self.exit_code = 0
            try:
                self._deliver(self._output_of(*(words[:-2] if way else words)), way, target)
            except OSError as error:
                self._fail(1, f"{words[0]}: {error.filename}: {error.strerror}")
            del self._commands[0]

    def resume(self, _):
        """End a sleep."""
        del self._commands[0]

    def _deliver(self, text, way, target):
        if way == ">>" and self._files.exists(target):
            self._files.append(target, text.encode())
        elif way in (">", ">>"):
            self._files.write(target, text.encode())
        else:
            self._job.write("stderr" if way else "stdout", text)

    def _fail(self, exit_code, message):
        self.exit_code = exit_code
        self._job.write("stderr", f"{message}\n")

    def _take_stdin(self):
        data, self.stdin = self.stdin, b""
        return data.decode()

    def _output_of(self, name, *arguments):
        match name, arguments:
            case "echo", _:
                return " ".join(arguments) + "\n"
            case "cat", ():
                if self.is_stdin_open:
                    self._job.write("stdout", self._take_stdin())
                    raise Wait
                return self._take_stdin()
            case "cat", _:
                return b"".join(map(self._files.read, arguments)).decode()
            case "ls", _:
                return "".join(f"{found}\n" for found in self._files.names(*arguments))
            case "touch", (path,):
                self._deliver("", ">>", path)
            case "rm", (path,):
                self._files.delete(path)
            case "sleep", (seconds,):
                raise Wait(seconds=float(seconds))
            case (("true" | "false"), _):
                self.exit_code = int(name == "false")
            case "exit", (code,):
                raise Exit(int(code))
            case (("exec" | "trap"), _):
                pass
            case (("sh" | "bash" | "/bin/bash"), ("-c", script)):
                self._commands[1:1] = _commands(script)
            case (("sh" | "bash"), ()):
                if self.is_stdin_open:
                    raise Wait
                self._commands[1:1] = _commands(self._take_stdin())
            case _:
                self._fail(127, f"{name}: a fake shell has no such command")
        return ""
