"""Build self-contained HTML pages. Every function here escapes the text that it is given."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape

from matplotlib.figure import Figure

from earwitness.runtime.files import PathLike, atomic_write

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; max-width: 68rem; margin: 2rem auto; padding: 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin-bottom: 1.5rem }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #ddd; text-align: right; vertical-align: top }
th:first-child { text-align: left }
small { display: block; color: #666; font-weight: normal; white-space: nowrap }
img { max-width: 100% }
p { color: #555; max-width: 46rem }
"""


def write_page(path: PathLike, title: str, parts: Iterable[str]) -> None:
    """Write a page with a title. `parts` are HTML fragments made by the other functions in this module."""
    head = (
        '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title>\n<style>{_STYLE}</style>"
    )
    page = "\n".join([head, heading(title, 1), *parts, "</html>\n"])
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace"))


def heading(text: str, level: int = 2) -> str:
    return f"<h{level}>{escape(text)}</h{level}>"


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Return a table whose first row and first column are headings. A cell's second line is in small type."""

    def cell(text: str, is_heading: bool) -> str:
        first, _, second = escape(text).partition("\n")
        return ("<th>" if is_heading else "<td>") + first + (f"<small>{second}</small>" if second else "")

    lines = ("".join(cell(text, not (y and x)) for x, text in enumerate(row)) for y, row in enumerate(rows))
    return "<table>\n" + "".join(f"<tr>{line}\n" for line in lines) + "</table>"


def image(figure: Figure, description: str) -> str:
    """Return an `img` element with the figure embedded in it as SVG."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    encoded = base64.b64encode(svg.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{encoded}">'
