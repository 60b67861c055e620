"""Runs one module of this package, wherever it is mounted: `python3 launch.py supervisor.main`.

The package gets a name that user code is unlikely to want, and nothing is added to `sys.path`.
"""

import sys
from importlib import import_module
from types import ModuleType

if __name__ == "__main__":
    package = ModuleType("_cellblock")
    package.__path__ = [__file__.rpartition("/")[0]]
    sys.modules[package.__name__] = package
    with_deep_stack = import_module(f"{package.__name__}.stack").with_deep_stack
    with_deep_stack(lambda: import_module(f"{package.__name__}.{sys.argv.pop(1)}").main())
