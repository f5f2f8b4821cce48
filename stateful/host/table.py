"""Lay out a table for a terminal."""

import unicodedata
from collections.abc import Sequence


def table_lines(*sections: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    """The lines of a table whose ``sections`` are lists of rows of cells, with a rule between each two sections.

    The first ``left`` columns are aligned to the left, and the others to the right.
    """
    rows = [row for section in sections for row in section]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    rule = "-" * (sum(widths) + 2 * (len(widths) - 1))
    lines = []
    for section in sections:
        lines.append(rule)
        for row in section:
            cells = []
            for column, cell in enumerate(row):
                space = " " * (widths[column] - _width(cell))
                cells.append(cell + space if column < left else space + cell)
            lines.append("  ".join(cells).rstrip())
    return lines[1:]


def _width(text: str) -> int:
    """The columns that ``text`` takes: none for an accent, and two for a wide character such as a Chinese one."""
    letters = [letter for letter in text if not unicodedata.combining(letter)]
    return len(letters) + sum(unicodedata.east_asian_width(letter) in "WF" for letter in letters)
