"""Format tables as plain text and as CSV."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

from earwitness.runtime.files import PathLike, atomic_write
from earwitness.runtime.terminal import printable

if TYPE_CHECKING:
    import polars as pl


def text_table(rows: Sequence[Sequence[str]]) -> str:
    """Align a table as text, with the first column to the left and the rest to the right.

    Control characters are written out. Cells may span lines, except in the first column, which holds users' names.
    """
    shown = [[printable(cell, one_line=at == 0) for at, cell in enumerate(row)] for row in rows]
    lines = [line for row in shown for line in zip_longest(*(cell.split("\n") for cell in row), fillvalue="")]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths, strict=True)]).rstrip() for label, *cells in lines
    )


def write_csv(path: PathLike, table: pl.DataFrame) -> None:
    """Write a table as CSV with six decimals, escaping any text that a spreadsheet would run as a formula."""
    from earwitness.data.tables import escape_formulas

    with atomic_write(path) as file:
        escape_formulas(table).write_csv(file, float_precision=6)
