"""Installing a recipe into the Debian system that this runs on. Only for images/kernel.Dockerfile."""

import os
import sys
from pathlib import Path

from interpreter.errors import SetupError
from interpreter.sandbox import host_tools
from interpreter.sandbox.images import build, pins
from interpreter.sandbox.images.recipe import builtin


def install(name: str) -> None:
    recipe = builtin(name)
    if (version := "{}.{}".format(*sys.version_info)) != pins.PYTHON_VERSION:
        raise SetupError(
            f"The base has Python {version}. The pins are for {pins.PYTHON_VERSION}, as in Debian 13."
        )
    apt = ["apt-get", "install", "--yes", "--no-install-recommends", *recipe.apt]
    packages = Path("/tmp/packages")
    with pins.installing(recipe, packages):
        host_tools.run(
            "install the Debian packages", apt, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        )
    host_tools.run(
        "finish the image", ["sh", "-ec", build.populate(recipe, packages, Path("/"))], env=build.FINISH_ENV
    )


if __name__ == "__main__":
    try:
        install(sys.argv[1])
    except SetupError as error:
        sys.exit(str(error))
