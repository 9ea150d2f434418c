"""Format tables as plain text and as CSV."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

from earwitness.runtime.files import PathLike, atomic_write

if TYPE_CHECKING:
    import polars as pl


def text_table(rows: Sequence[Sequence[str]]) -> str:
    """Align a table as text, with the first column to the left and the rest to the right. Cells may span lines."""
    lines = [line for row in rows for line in zip_longest(*(cell.split("\n") for cell in row), fillvalue="")]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for label, *cells in lines
    )


def write_csv(path: PathLike, table: "pl.DataFrame") -> None:
    """Write a table as CSV with six decimals, escaping any text that a spreadsheet would run as a formula."""
    from earwitness.data.tables import escape_formulas

    with atomic_write(path) as file:
        escape_formulas(table).write_csv(file, float_precision=6)
