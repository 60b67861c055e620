"""The runscs that the tests use. As a program, it prints the path of the usual one, or of the `second`."""

import hashlib
import os
import sys
from pathlib import Path

from interpreter import settings
from interpreter.sandbox import host_tools
from interpreter.sandbox.runsc import binary

DEFAULT_SECOND = Path(__file__).parents[3] / "shared/gvisor/gvisor.tar.xz"


def say(step):
    print(step, file=sys.stderr)


def named_second():
    """SECOND_RUNSC names a current runsc, or a tar archive of a release. If it is empty, there is none."""
    if "SECOND_RUNSC" in os.environ:
        return Path(os.environ["SECOND_RUNSC"]).resolve() if os.environ["SECOND_RUNSC"] else None
    return DEFAULT_SECOND if DEFAULT_SECOND.exists() else None


def second():
    """An archive is unpacked once, beside the assets."""
    named = named_second()
    if ".tar" not in named.suffixes:
        return binary.probe(named).path
    with named.open("rb") as file:
        folder = settings.load().assets / "second-runsc" / hashlib.file_digest(file, "sha256").hexdigest()
    with host_tools.locked_scratch(folder.parent, say) as scratch:
        if not folder.exists():
            (scratch / "release").mkdir()
            host_tools.run("unpack the second runsc", ["tar", "-xf", named, "-C", scratch / "release"])
            (scratch / "release").rename(folder)
    return binary.probe(folder / "runsc").path


if __name__ == "__main__":
    if sys.argv[1:] == ["second"]:
        print(second() if named_second() else "")
    else:
        chosen = settings.load()
        print(binary.obtain(chosen.runsc_path, chosen.assets / "runsc", say).path)
