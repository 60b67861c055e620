"""Prints the path of the runsc that the tests use, obtaining it if need be."""

import sys

from interpreter import settings
from interpreter.sandbox.runsc import binary

if __name__ == "__main__":
    chosen = settings.load()
    print(
        binary.obtain(
            chosen.runsc_path, chosen.assets / "runsc", lambda step: print(step, file=sys.stderr)
        ).path
    )
