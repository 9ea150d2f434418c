"""Tables as plain text, and as CSV."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

from earwitness.runtime.files import PathLike, atomic_write

if TYPE_CHECKING:
    import polars as pl


def text_table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is set left and the others right. A cell may take several lines."""
    lines = [line for row in rows for line in zip_longest(*(cell.split("\n") for cell in row), fillvalue="")]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for label, *cells in lines
    )


def write_csv(path: PathLike, table: "pl.DataFrame") -> None:
    from earwitness.data.tables import escape_formulas

    with atomic_write(path) as file:
        escape_formulas(table).write_csv(file, float_precision=6)
