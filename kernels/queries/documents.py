"""Reads the text of PDF and Office files, with the libraries that the image has."""

import os
import site
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from typing import Any

from ..files.entries import require_regular
from . import Refusal


def _row(cells: Iterable[object]) -> str:
    return "\t".join("" if cell is None else str(cell) for cell in cells)


def _pdf(path: str) -> Iterator[str]:
    for page in import_module("pypdf").PdfReader(path).pages:
        yield page.extract_text()


def _word(path: str) -> Iterator[str]:
    for block in import_module("docx").Document(path).iter_inner_content():
        if hasattr(block, "rows"):
            yield from (_row(cell.text for cell in row.cells) for row in block.rows)
        else:
            yield block.text


def _slides(path: str) -> Iterator[str]:
    for number, slide in enumerate(import_module("pptx").Presentation(path).slides, 1):
        yield f"--- Slide {number} ---"
        yield from (shape.text_frame.text for shape in slide.shapes if shape.has_text_frame)


def _sheets(path: str) -> Iterator[str]:
    book = import_module("python_calamine").CalamineWorkbook.from_path(path)
    for name in book.sheet_names:
        yield f"--- {name} ---"
        for row in book.get_sheet_by_name(name).to_python(skip_empty_area=False):
            yield _row(int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row)


_READERS: dict[str, Callable[[str], Iterator[str]]] = {
    ".pdf": _pdf,
    ".docx": _word,
    ".pptx": _slides,
    **dict.fromkeys((".xlsx", ".xls", ".ods"), _sheets),
}


def text_of(path: str) -> str | None:
    """Return a document's text, or None if its name is not a document's."""
    require_regular(os.stat(path))
    if (read := _READERS.get(os.path.splitext(path)[1].lower())) is None:
        return None
    # The other questions start faster without the image's packages.
    site.main()
    try:
        # A PDF can hold half of a surrogate pair.
        return "\n".join(read(path)).encode(errors="replace").decode()
    except ModuleNotFoundError as error:
        raise Refusal("EMEDIUMTYPE", f"The session's image lacks the module {error.name}") from None
    except (MemoryError, PermissionError):
        raise
    except Exception as error:
        raise Refusal("EMEDIUMTYPE", f"It cannot be read as a document: {error!r:.100}") from None


def document_text(path: str) -> dict[str, Any]:
    return {"text": text_of(path)}
