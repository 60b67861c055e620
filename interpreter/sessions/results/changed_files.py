"""Orders a job's changed files by how likely the user is to want them, and lists them for a model."""

from collections import Counter
from collections.abc import Sequence
from posixpath import splitext

from interpreter.models import FileChange
from interpreter.sessions.results.clipping import clip

_LISTED_FILES = 20
_LISTED_FOLDERS = 3
_TOOL_FOLDERS = {"node_modules", "__pycache__", "site-packages", "venv", "catboost_info", "CMakeFiles"}
_VENV_MARKS = ("/pyvenv.cfg", "/bin/activate")
# Documents, then pictures and data, then all else, and last what tools leave beside their results.
_RANKS = {
    f".{suffix}": rank
    for rank, suffixes in (
        (0, "pdf docx doc pptx ppt xlsx xlsm xls odt ods odp rtf epub html htm ipynb zip 7z tar gz tgz"),
        (1, "csv tsv parquet md png jpg jpeg gif webp svg mp4 mp3 wav"),
        (3, "log tmp aux out toc o pyc lock bak"),
    )
    for suffix in suffixes.split()
}
_OTHER_RANK = 2


def sort_out(files: Sequence[FileChange]) -> tuple[list[FileChange], Counter[str]]:
    """Return the user's files, best first, and how many others there are in each folder of some tool.

    Kinds of file take turns, so that fifty charts do not hide the one table or script beside them.
    """
    venvs = {
        file.path.removesuffix(mark) for file in files for mark in _VENV_MARKS if file.path.endswith(mark)
    }
    own: list[FileChange] = []
    others = Counter[str]()
    for file in files:
        if folder := _tool_folder(file.path, venvs):
            others[folder] += 1
        else:
            own.append(file)
    seen = Counter[tuple[bool, str]]()

    def place(file: FileChange) -> tuple[bool, bool, int, int]:
        suffix, is_deleted = splitext(file.path)[1].lower(), file.change == "deleted"
        rank = _RANKS.get(suffix, _OTHER_RANK)
        seen[is_deleted, suffix] += 1
        is_by_product = rank > _OTHER_RANK or file.path.rpartition("/")[2].startswith(".")
        # Documents have three turns for each one of the rest.
        return is_deleted, is_by_product, (seen[is_deleted, suffix] - 1) // (1 if rank else 3), rank

    own.sort(key=lambda file: file.path.count("/"))
    return sorted(own, key=place), others


def _tool_folder(path: str, venvs: set[str]) -> str | None:
    """Return the outermost folder of a path that is hidden, or that a tool keeps for itself."""
    folder = ""
    for name in path.split("/", 16)[:-1]:
        folder += name
        if name.startswith(".") or name in _TOOL_FOLDERS or name.endswith(".egg-info") or folder in venvs:
            return folder
        folder += "/"
    return None


def describe(files: Sequence[FileChange], *, is_dry_run: bool = False) -> str:
    """List changed files in one remark, with counts for those in tools' folders and past a limit."""
    own, others = sort_out(files)
    if len(files) <= _LISTED_FOLDERS:
        own, others = own + [file for file in files if file not in own], Counter()
    parts = [
        f"{file.change} {_name(file.path)}" + f" ({file.size:,} bytes)" * (file.change != "deleted")
        for file in own[:_LISTED_FILES]
    ]
    folders = others.most_common(_LISTED_FOLDERS)
    parts += [f"{count:,} in {_name(folder)}/" for folder, count in folders]
    if more := len(files) - len(own[:_LISTED_FILES]) - sum(count for _, count in folders):
        deleted = sum(file.change == "deleted" for file in own[_LISTED_FILES:])
        parts.append(f"and {more:,} more" + f", {deleted:,} of them deleted" * bool(deleted))
    return f"Files{' that would change' * is_dry_run}: {'; '.join(parts)}"


def _name(path: str) -> str:
    return clip(path if path.isprintable() else repr(path), 200).replace("\n", "")
