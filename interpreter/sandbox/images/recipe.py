"""Recipes: the packages, files and commands that go into an image."""

import hashlib
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import interpreter
from interpreter.errors import SetupError

# Raise this when `prepare_rootfs` changes, so that built-in images are rebuilt.
_LAYOUT_VERSION = 2
RECIPES = Path(interpreter.__file__).parent / "images"
_APT_PACKAGE = re.compile(r"[a-z0-9][a-z0-9+.-]+(=[A-Za-z0-9.+:~-]+)?")
_MAX_LIST_BYTES = 1 << 20


@dataclass(frozen=True)
class Recipe:
    """The inputs of an image's build."""

    name: str
    description: str = ""
    apt: tuple[str, ...] = ()
    pip: tuple[str, ...] = ()
    pins: str = ""
    """Exact versions for `pip` and all that it needs."""
    user_pip: Path | None = None
    """A user's requirements file. It is resolved together with `pip`, preferring `pins`."""
    site_files: dict[str, bytes] = field(default_factory=dict)
    """Files for Python's site-packages, by their paths in it."""
    files: dict[str, bytes] = field(default_factory=dict)
    """Other files, by their paths from the image's root."""
    finish: tuple[str, ...] = ()
    """Shell commands that run in the image after everything is installed."""
    preload: tuple[str, ...] = ()
    """Modules that a template's kernel has imported."""
    warm_up: str = ""
    """Code that a template's kernel then runs, with `render(value)` and `has_plenty_of_memory` defined."""

    @property
    def pip_names(self) -> set[str]:
        """The names in `pip`, without their extras and bounds."""
        return {re.split(r"[^\w.-]", requirement)[0] for requirement in self.pip}

    @property
    def fingerprint(self) -> str:
        """A hash of the inputs. A built-in image is rebuilt when it changes."""
        inputs = (
            _LAYOUT_VERSION,
            self.apt,
            self.pins,
            sorted(self.site_files.items()),
            sorted(self.files.items()),
            self.finish,
            self.preload,
            self.warm_up,
        )
        return hashlib.sha256(repr(inputs).encode()).hexdigest()


def builtin_names() -> list[str]:
    return sorted(path.parent.name for path in RECIPES.glob("*/recipe.toml"))


def builtin(name: str) -> Recipe:
    """Load a recipe from images/, merged with its base."""
    if name not in builtin_names():
        raise SetupError(f"There is no recipe {name!r}. The recipes are: {', '.join(builtin_names())}.")
    folder = RECIPES / name
    fields = tomllib.loads((folder / "recipe.toml").read_text())
    base = builtin(fields["base"]) if "base" in fields else Recipe(name)
    return Recipe(
        name=name,
        description=fields["description"],
        apt=(*base.apt, *fields.get("apt", ())),
        pip=(*base.pip, *fields.get("pip", ())),
        pins=(folder / "requirements.txt").read_text(),
        site_files=base.site_files | _read_tree(folder / "site-packages"),
        files=base.files | _read_tree(folder / "files"),
        finish=(*base.finish, *fields.get("finish", ())),
        preload=(*base.preload, *fields.get("preload", ())),
        warm_up=base.warm_up + fields.get("warm_up", ""),
    )


def _read_tree(folder: Path) -> dict[str, bytes]:
    # Installing Cellblock with pip byte-compiles the scripts here, for the host's Python.
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def from_lists(
    name: str, base: str, pip_list: Path | None, apt_list: Path | None, preload: Sequence[str] = ()
) -> Recipe:
    """Return a recipe that adds a user's package lists and preloaded modules to a built-in one."""
    if name in builtin_names():
        raise SetupError(f"{name!r} is a built-in image. Give yours another name, with --base {name}.")
    modules = [module for words in preload for module in re.findall(r"[^\s,;]+", words)]
    for module in modules:
        if not all(part.isidentifier() for part in module.split(".")):
            raise SetupError(f"--preload: {module!r} is not the name of a module, as `import` takes it.")
    recipe = builtin(base)
    extra_apt = read_apt_list(apt_list) if apt_list else ()
    return replace(
        recipe,
        name=name,
        description=f"{base} with more packages",
        apt=(*recipe.apt, *extra_apt),
        user_pip=pip_list.resolve() if pip_list else None,
        preload=(*recipe.preload, *modules),
    )


def read_apt_list(path: Path) -> tuple[str, ...]:
    """Read package names, separated by white space, commas or semicolons, with `#` comments."""
    try:
        if path.stat().st_size > _MAX_LIST_BYTES:
            raise SetupError(f"{path} is over {_MAX_LIST_BYTES} bytes, too large for a list of packages.")
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"Cannot read {path} as UTF-8 text: {error}") from error
    packages = []
    for number, line in enumerate(lines, 1):
        for word in re.findall(r"[^\s,;]+", line.partition("#")[0]):
            name, equals, version = word.partition("=")
            package = name.lower() + equals + version
            if not _APT_PACKAGE.fullmatch(package):
                raise SetupError(f"{path}, line {number}: {word!r} is not the name of a Debian package.")
            packages.append(package)
    return tuple(packages)
