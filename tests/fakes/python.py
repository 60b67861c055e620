"""Runs a cell's Python in the test's own process, a top-level statement at a time.

Between statements a cell can wait, be stopped and be copied. So `time.sleep`, prompts and function calls
may not be in a loop or a branch, and there is no `while`, `def`, `lambda` or `class`. `open` and `os` see the
fake files, and only the modules in `_MODULES` can be imported. Code that runs here does the same on a real
kernel. It is for tests' own code, and confines nothing.
"""

import ast
import builtins
import signal
from functools import partial
from types import SimpleNamespace

from tests.fakes.waits import Exit, Wait

_UNSUPPORTED = (ast.While, ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class StdinNotImplementedError(RuntimeError):
    pass


class _File:
    def __init__(self, files, path, mode):
        self._files, self._path, self._is_text = files, path, "b" not in mode
        if "w" in mode or ("a" in mode and not files.exists(path)):
            files.write(path, b"")
        files.read(path)

    def read(self):
        data = self._files.read(self._path)
        return data.decode() if self._is_text else data

    def write(self, data):
        self._files.append(self._path, data.encode() if self._is_text else data)
        return len(data)

    def close(self):
        pass


class _Library:
    """The functions that reach outside the cell. As bound methods, they follow a deep copy to its kernel."""

    def __init__(self, state, kernel):
        self._state, self._kernel = state, kernel

    def print(self, *values, sep=" ", end="\n", file="stdout", flush=False):
        self._kernel.cell.write(file, sep.join(map(str, values)) + end)

    def open(self, path, mode="r"):
        return _File(self._state.files, path, mode)

    def sleep(self, seconds):
        self._kernel.cell.program.wait(Wait(seconds=seconds))

    def input(self, prompt="", password=False):
        if not self._kernel.cell.allows_input:
            raise StdinNotImplementedError("this frontend does not support input requests.")
        return self._kernel.cell.program.wait(Wait(prompt={"prompt": prompt, "password": password}))

    def getpass(self, prompt="Password: "):
        return self.input(prompt, password=True)

    def call_function(self, name, /, **arguments):
        reply = self._kernel.cell.program.wait(Wait(call={"name": name, "arguments": arguments}))
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["value"]

    def exit(self, code):
        raise Exit(code)

    def signal(self, number, handler):
        self._kernel.ignores_interrupts = (number, handler) == (signal.SIGINT, signal.SIG_IGN)

    def import_module(self, name, *_):
        if name not in _MODULES:
            raise ModuleNotFoundError(f"A fake kernel has no module {name!r}")
        return SimpleNamespace(**_MODULES[name](self, self._state))


_MODULES = {
    "time": lambda library, state: {"sleep": library.sleep},
    "getpass": lambda library, state: {"getpass": library.getpass},
    "sys": lambda library, state: {"stdout": "stdout", "stderr": "stderr"},
    "signal": lambda library, state: {
        "signal": library.signal,
        "SIGINT": signal.SIGINT,
        "SIG_IGN": signal.SIG_IGN,
    },
    "os": lambda library, state: {
        "environ": state.env,
        "listdir": state.files.names,
        "remove": state.files.delete,
        "rename": state.files.move,
        "makedirs": state.files.make_folder,
        "path": SimpleNamespace(exists=state.files.exists),
        "_exit": library.exit,
    },
}


class PythonProgram:
    def __init__(self, state, kernel, code, functions=()):
        self._functions = functions
        self._kernel, self._code, self._library = kernel, code, _Library(state, kernel)
        self._statements = None
        self._results, self._waits_passed = [], 0
        self.value = None
        """That of its last statement, if that is an expression."""

    def run(self):
        """Run to the end, or raise `Wait`. After a wait, its statement runs again from the start."""
        if self._statements is None:
            tree = ast.parse(self._code)
            if any(isinstance(node, _UNSUPPORTED) for node in ast.walk(tree)):
                raise NotImplementedError("A fake kernel has no while, def, lambda or class")
            self._statements = tree.body
        library, variables = self._library, self._kernel.variables
        own = {name: getattr(library, name) for name in ("print", "open", "input")}
        own |= {name: partial(library.call_function, name) for name in self._functions}
        variables["__builtins__"] = {**vars(builtins), **own, "__import__": library.import_module}
        try:
            while self._statements:
                self._run_statement(self._statements[0], variables)
                self._statements, self._results = self._statements[1:], []
        finally:
            del variables["__builtins__"]
        if self._code.rstrip().endswith(";"):
            self.value = None

    def _run_statement(self, statement, variables):
        self._waits_passed, self.value = 0, None
        if isinstance(statement, ast.Expr):
            self.value = eval(compile(ast.Expression(statement.value), "<cell>", "eval"), variables)
        else:
            exec(compile(ast.Module([statement], []), "<cell>", "exec"), variables)

    def wait(self, wait):
        if hasattr(self._statements[0], "body"):
            raise NotImplementedError("A fake kernel cannot wait inside a loop or a branch")
        if self._waits_passed == len(self._results):
            raise wait
        self._waits_passed += 1
        return self._results[self._waits_passed - 1]

    def resume(self, result):
        self._results.append(result)
