"""Cuts Debian's locales down to those of common languages, and links their short names.

The recipe runs this once, in the build. Compiling the same locales with localedef would take minutes.
"""

import locale
import os
import re
import shutil
from pathlib import Path

_FOLDER = Path("/usr/lib/locale")
_LANGUAGES = (
    "ar bg bn ca cs da de el en es et fa fi fil fr he hi hr hu id it ja ko lt lv mr ms nb nl pl pt ro ru sk "
    "sl sr sv sw ta te th tr uk ur vi zh"
)


def final_name(folder: Path) -> str | None:
    """Return the name under which to keep a locale, or None.

    A bare name such as de_DE is freed for UTF-8, or setting it would have `open` write Latin-1. Its old
    encoding stays under the name that Python's `getlocale` gives, so that it can be set again.
    """
    if not re.fullmatch(rf"({_LANGUAGES.replace(' ', '|')})_[A-Z]+(\.\w+)?", folder.name):
        return None
    if not Path(f"{folder}.utf8").exists():
        return folder.name
    encoding = re.sub(r"\W", "", locale.normalize(folder.name).partition(".")[2].lower())
    return f"{folder.name}.{encoding}" if encoding not in ("", "utf8") else None


def keep_common_locales() -> None:
    """Delete the other locales. Equal files are links to one copy, which may be in any locale."""
    folders = [folder for folder in sorted(_FOLDER.iterdir()) if folder.name != "C.utf8"]
    sources = {
        Path(name, path.relative_to(folder)): path.resolve()
        for folder in folders
        if (name := final_name(folder))
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    kept = _FOLDER / "kept"
    copies: dict[Path, Path] = {}
    for relative, source in sources.items():
        (path := kept / relative).parent.mkdir(parents=True, exist_ok=True)
        if source in copies:
            path.symlink_to(os.path.relpath(copies[source], path.parent))
        else:
            copies[source] = source.rename(path)
    for folder in folders:
        shutil.rmtree(folder)
    for folder in sorted(kept.iterdir()):
        folder.rename(_FOLDER / folder.name)
    kept.rmdir()


def link_short_names() -> None:
    """Add de_DE, de, german and German. glibc itself accepts any spelling of UTF-8 after them."""
    for folder in sorted(_FOLDER.glob("*_*.utf8")):
        folder.with_suffix("").symlink_to(folder.name)
    # Python's table has English as en_EN, which is no locale.
    for alias, full_name in (locale.locale_alias | {"english": "en_US"}).items():
        if alias.isalpha() and (folder := _FOLDER / full_name.partition(".")[0]).exists():
            for name in [alias, alias.title()] if len(alias) > 3 else [alias]:
                (_FOLDER / name).symlink_to(folder.name)


if __name__ == "__main__":
    keep_common_locales()
    link_short_names()
