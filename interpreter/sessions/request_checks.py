"""Checks of what a request asks for, against the server's settings, an image or an existing session."""

from interpreter.errors import Invalid
from interpreter.models import Limits, LimitsRequest, SandboxRequest, VolumeMount
from interpreter.sandbox.contract import Image
from interpreter.settings import Settings

_LANGUAGE_ALIASES = {"py": "python", "sh": "bash", "shell": "bash", "js": "javascript", "ts": "typescript"}


def first_difference(request: SandboxRequest, image: Image, limits: Limits, is_ephemeral: bool) -> str | None:
    """Describe the first field in which a session or a snapshot is not what the request asks for."""
    flags = {"ephemeral": request.ephemeral or None, "root": request.root or None}
    asked = {"image": request.image, **flags, **dict(request.limits)}
    actual = {"image": image.name, "ephemeral": is_ephemeral, "root": image.has_root, **dict(limits)}
    differing = (field for field, value in asked.items() if value is not None and value != actual[field])
    return next((f"{field} {actual[field]!r}, not {asked[field]!r}" for field in differing), None)


def volumes_difference(asked: list[VolumeMount], actual: list[VolumeMount]) -> str | None:
    """Describe the volumes of a session or a snapshot, if a request asks for others."""
    if not asked or {mount.name: mount for mount in asked} == {mount.name: mount for mount in actual}:
        return None
    described = (
        f"{mount.name}{f'/{mount.subpath}' if mount.subpath else ''}"
        + " (read-only)" * mount.read_only
        + " (packages)" * mount.packages
        for mount in actual
    )
    return f"the volumes {', '.join(described)}" if actual else "no volumes"


def _check_maximum(field: str, value: float, setting: str, settings: Settings) -> None:
    if (maximum := getattr(settings, setting)) is not None and value > maximum:
        raise Invalid(
            "limit_exceeded",
            f"{field} is {value}, above this server's {setting} of {maximum:g}. Ask for less.",
        )


def resolve_limits(asked: LimitsRequest, settings: Settings) -> Limits:
    """Fill in the server's defaults, and refuse a limit above its maximum."""
    defaults = Limits(**{name: getattr(settings, f"default_{name}") for name in Limits.model_fields})
    return change_limits(defaults, asked, settings)


def change_limits(limits: Limits, asked: LimitsRequest, settings: Settings) -> Limits:
    """Return limits with those that a request gives in their place. Refuse one above its maximum."""
    chosen = asked.model_dump(exclude_none=True)
    for name, value in chosen.items():
        _check_maximum(f"limits.{name}", value, f"max_{name}", settings)
    return Limits(**dict(limits) | chosen)


def resolve_timeout(asked: float | None, limits: Limits, settings: Settings) -> float:
    """Return a job's time limit: the session's by default, and never above the server's maximum."""
    if asked is None:
        return limits.execution_timeout_s
    _check_maximum("timeout_s", asked, "max_execution_timeout_s", settings)
    return asked


def resolve_user(asked: str | None, image: Image) -> str | None:
    """Return the account that a command is to run as, or None for the session's own."""
    if image.has_root:
        return asked
    if asked not in (None, "user", "1000"):
        message = f"This session runs everything as 'user', and has no {asked!r}. Make one with root: true."
        raise Invalid("not_supported", message)
    return None


def find_kernelspec(image: Image, language: str) -> str:
    """Return the name of the image's kernelspec for a language, an alias of one, or a kernelspec's name."""
    wanted = _LANGUAGE_ALIASES.get(language.lower(), language.lower())
    by_name = [name for name in image.kernelspecs if name.lower() == wanted]
    by_language = [name for name, spec in image.kernelspecs.items() if spec.language.lower() == wanted]
    if wanted == "javascript" and not by_language:
        by_language = [name for name, spec in image.kernelspecs.items() if spec.language == "typescript"]
    if found := by_name or sorted(by_language, key=lambda name: name != "python3"):
        return found[0]
    offered = ", ".join(image.languages)
    if wanted in ("python", "python3") and image.python_problem:
        message = f"The image {image.name!r} has no Python kernel. {image.python_problem} It has: {offered}."
        raise Invalid("unknown_language", message)
    raise Invalid(
        "unknown_language", f"The image {image.name!r} has no language {language!r}. It has: {offered}."
    )
