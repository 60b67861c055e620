"""Cellblock: a self-hosted, stateful code interpreter.

The routes, the command, the settings and the names in ``__all__`` are public. The rest is internal.
"""

__all__ = ["__version__"]

__version__ = "0.1.0"
