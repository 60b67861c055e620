"""Runs one module of this package, wherever it is mounted: `python3 launch.py supervisor.main`.

The package gets a name that user code is unlikely to want, and its folder is not added to `sys.path`.
"""

import os
import sys
from importlib import import_module
from types import ModuleType

# What an imported image's Python lacks for a kernel. Only the kernel's own process sees these.
_KERNEL_PACKAGES = "/.cellblock/kernel"

if __name__ == "__main__":
    if sys.argv[1] == "hooks.python_kernel" and os.access(_KERNEL_PACKAGES, os.F_OK):
        sys.path.insert(0, _KERNEL_PACKAGES)
    package = ModuleType("_cellblock")
    package.__path__ = [__file__.rpartition("/")[0]]
    sys.modules[package.__name__] = package
    with_deep_stack = import_module(f"{package.__name__}.stack").with_deep_stack
    with_deep_stack(lambda: import_module(f"{package.__name__}.{sys.argv.pop(1)}").main())
