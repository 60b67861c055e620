"""Reading of settings from their sources. A flag beats the environment, which beats the TOML file."""

import difflib
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource

from interpreter.common import limits
from interpreter.errors import SetupError

ENV_PREFIX = "CELLBLOCK_"
Model = TypeVar("Model", bound=BaseSettings)


def load_settings(
    model: type[Model], config: Path | None, flags: Mapping[str, object], *, skip_unknown_keys: bool = False
) -> Model:
    """Fill `model` from the sources, or raise a `SetupError` that names the source of each bad value.

    `config` defaults to the file that CELLBLOCK_CONFIG names. A flag that is None counts as not given.
    `skip_unknown_keys` is for a model that has only some of the settings that the file may hold.
    """
    if config is None and (named := os.environ.get(f"{ENV_PREFIX}CONFIG")):
        config = Path(named)
    from_file = _read_toml(config, model.model_fields, skip_unknown_keys) if config else {}
    from_environment = EnvSettingsSource(model)()
    from_flags = {name: value for name, value in flags.items() if value is not None}
    sources = {
        **{name: f"{config}, key {name}" for name in from_file},
        **{name: f"{ENV_PREFIX}{name.upper()}" for name in from_environment},
        **{name: f"--{name.replace('_', '-')}" for name in from_flags},
    }
    values: dict[str, Any] = from_file | from_environment | from_flags
    try:
        return model(**values)
    except ValidationError as error:
        raise SetupError(
            "\n".join(_describe_problem(problem, sources) for problem in error.errors())
        ) from None


def _describe_problem(problem: Mapping[str, Any], sources: Mapping[str, str]) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    names = problem["loc"][:1] or [name for name in sources if name in message]
    inner = "".join(f", {part}" for part in problem["loc"][1:] if isinstance(part, str))
    return f"{' and '.join(sources.get(name, name) for name in names)}{inner}: {message}."


def _read_toml(path: Path, known: Collection[str], skip_unknown_keys: bool) -> dict[str, Any]:
    """Return a TOML file's settings by name. A relative path starts from the file's folder."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limits.MIB + 1)
        if len(text) > limits.MIB:
            raise SetupError(f"{path} is over 1 MiB, too large for a configuration file.")
        document = tomllib.loads(text)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}{_key_on_line(text, str(error))}.") from None
    values: dict[str, Any] = {}
    for key, value in document.items():
        name = key.lower().replace("-", "_")
        if name not in known:
            if skip_unknown_keys:
                continue
            similar = difflib.get_close_matches(name, known, n=1)
            hint = (
                f"Did you mean {similar[0]}?" if similar else "docs/reference/settings.md lists the settings."
            )
            raise SetupError(f"{path}, key {key}: there is no such setting. {hint}")
        if name in values:
            raise SetupError(f"{path}, key {key}: {name} is set twice.")
        is_relative_path = name.endswith(("_dir", "_path")) and name != "base_path" and isinstance(value, str)
        values[name] = path.parent / Path(value).expanduser() if is_relative_path else value
    return values


def _key_on_line(text: str, error: str) -> str:
    """Return ", key NAME" for the line that a TOML error points to, or "" if it has no key."""
    lines = text.split("\n")
    number = int(found[1]) if (found := re.search(r"line (\d+)", error)) else len(lines)
    key = re.match(r"\s*([\w-]+)\s*[=:]", lines[min(number, len(lines)) - 1])
    return f", key {key[1]}" if key else ""
