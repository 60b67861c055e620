"""The module that Python imports as it starts. It then gives way to any other of its name.

An image may have any Python, so this file keeps to what Python 2 can run too.
"""

import os
import sys

if __name__ == "sitecustomize":
    if sys.hexversion >= 0x030B0000:
        __import__("_cellblock_startup").start()
    _folder = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if path != _folder]
    _this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, _this_module)
