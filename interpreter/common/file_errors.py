"""The errors of the files API, which are the same for a session and for a volume."""

from collections.abc import Mapping

from interpreter import errors
from interpreter.common.limits import MAX_PATH_CHARS, MIB

Refusals = Mapping[str, tuple[type[errors.RequestError], str, str]]
"""An error's class, its code and the advice, by the name of an errno."""

REFUSALS: Refusals = {
    "ENOENT": (errors.NotFound, "file_not_found", "List the folder to see what is there."),
    "EACCES": (errors.Forbidden, "permission_denied", ""),
    "EPERM": (errors.Forbidden, "permission_denied", ""),
    "EROFS": (errors.Forbidden, "permission_denied", ""),
    "EISDIR": (errors.Invalid, "is_a_directory", "Name a file, or list the folder with ?path=."),
    "ENOTDIR": (errors.Invalid, "not_a_directory", "A part of the path is a file."),
    "EEXIST": (errors.Conflict, "file_exists", "Choose another name, or delete that file first."),
    "ENOTEMPTY": (
        errors.Conflict,
        "directory_not_empty",
        "To delete all that is in it, add ?recursive=true.",
    ),
}
ARCHIVE_REFUSALS: Refusals = {
    "EFBIG": (errors.TooLarge, "archive_too_large", "Download the folders in it one at a time."),
}
VOLUME_FULL = (
    errors.TooLarge,
    "volume_full",
    "The volume is full. Any old file is intact. Delete files from it.",
)
MAX_DELETE_S = 600
"""How long one recursive deletion may take."""


def refusal_error(
    refusals: Refusals, name: str, path: str, cause: str, note: str = ""
) -> errors.RequestError:
    """Return the client's error for a failure at a path. `name` is the errno's, such as ENOENT."""
    kind, code, advice = refusals.get(name, (errors.Invalid, "invalid_path", ""))
    return kind(code, " ".join(filter(None, [f"{path[:200]!r}: {cause}.", advice, note])))


def partly_deleted(cause: str, deleted: int) -> str:
    """Add to the cause of a failed deletion how much is gone all the same."""
    return f"{cause}. Entries already deleted: {deleted:,}" if deleted else cause


def slow_deletion_error(path: str, deleted: int) -> errors.RequestError:
    cause = partly_deleted(f"It was not all deleted in {MAX_DELETE_S} s", deleted)
    advice = "Stop any code that writes there, and send the request again."
    return errors.Conflict("directory_not_empty", f"{path[:200]!r}: {cause}. {advice}")


def check_path(path: str) -> None:
    if "\0" in path or len(path) > MAX_PATH_CHARS:
        raise errors.Invalid("invalid_path", f"A path has up to {MAX_PATH_CHARS} characters, and no NUL.")


def check_upload_size(size: int, max_upload_mb: int) -> None:
    if size > max_upload_mb * MIB:
        message = f"An upload may have {max_upload_mb} MB (max_upload_mb). Send the file in parts."
        raise errors.TooLarge("upload_too_large", message)
