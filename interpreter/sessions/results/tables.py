"""Lays out an HTML table's cells as a Markdown table."""

import re
from dataclasses import dataclass, field

_SPACES = re.compile(r"[ \t\r\n\f]+")
_MAX_CELLS = 20_000
_MAX_COPIED_CHARS = 100
# A longer table may be cut further on, and must still say how large it is.
_LONG_ROWS = 61


@dataclass
class Cell:
    """A `td` or a `th`."""

    is_heading: bool
    rows: int = 1
    columns: int = 1
    lines: list[list[str]] = field(default_factory=lambda: [[]])
    """The pieces of text on each of its lines."""

    def text(self) -> str:
        lines = (_SPACES.sub(" ", "".join(line)).replace("\xa0", " ").strip() for line in self.lines)
        return "<br>".join(filter(None, lines)).replace("|", r"\|")


@dataclass
class Table:
    """A table's rows, as its markup gives them."""

    caption: Cell = field(default_factory=lambda: Cell(is_heading=True))
    rows: list[list[Cell]] = field(default_factory=list)
    head_rows: int = 0
    """How many of the rows are in a `thead`."""
    skipped_rows: int = 0
    """How many rows of its middle were not read. One row stands for them."""

    def markdown(self) -> str:
        if not any(self.rows):
            return self.caption.text()
        head_rows = self.head_rows or int(all(cell.is_heading for cell in self.rows[0]))
        grid = self._grid(head_rows)
        width = max(map(len, grid))
        rows = [_column_names(grid[:head_rows], width), ["---"] * width]
        rows += [row + [""] * (width - len(row)) for row in grid[head_rows:]]
        lines = [f"| {' | '.join(row)} |" for row in rows]
        size = len(self.rows) - head_rows + max(0, self.skipped_rows - 1)
        if size > _LONG_ROWS or self.skipped_rows or len(grid) < len(self.rows):
            cut = f", of which {len(grid) - head_rows:,} are shown" * (len(grid) < len(self.rows))
            lines.append(f"\n[The table has {size:,} rows{cut}]")
        return "\n\n".join(filter(None, [self.caption.text(), "\n".join(lines)]))

    def _grid(self, head_rows: int) -> list[list[str]]:
        """Give each cell its place. A label that spans rows or columns is repeated in each."""
        widest = max(map(len, self.rows))
        grid: list[list[str]] = []
        spans: dict[int, tuple[int, str]] = {}  # by column: the row where it ends, and its text
        width = 0
        for number, cells in enumerate(self.rows):
            spans = {column: span for column, span in spans.items() if span[0] > number}
            row = {column: text for column, (_, text) in spans.items()}
            column = 0
            for cell in cells:
                while column in row:
                    column += 1
                text = cell.text()
                copy = text[:_MAX_COPIED_CHARS]
                for extra in range(min(cell.columns, widest, _MAX_CELLS - column)):
                    beside = copy if number < head_rows else ""
                    row[column] = beside if extra else text
                    if cell.rows > 1:
                        spans[column] = number + cell.rows, beside if extra else copy
                    column += 1
            width = max(width, max(row, default=-1) + 1)
            if grid and width * (len(grid) + 1) > _MAX_CELLS:
                break
            grid.append([row.get(column, "") for column in range(width)])
        return grid


def _column_names(head: list[list[str]], width: int) -> list[str]:
    """Merge the rows of a table's head, as Markdown has only one."""
    head = [row + [""] * (width - len(row)) for row in head]
    # pandas gives the index's names a last row to themselves, under the names of the columns' levels.
    index_names = head.pop() if len(head) > 1 and head[-1][0] and not head[-1][-1] else [""] * width
    names = (" / ".join(filter(None, (row[column] for row in head))) for column in range(width))
    return [" \\ ".join(filter(None, pair)) for pair in zip(index_names, names, strict=True)]
