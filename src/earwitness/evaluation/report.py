"""One self-contained HTML page of figures and plots."""

import base64
import io
from collections.abc import Mapping
from html import escape

from matplotlib.figure import Figure

from earwitness.evaluation.plots import det_curves, score_distributions
from earwitness.evaluation.summary import Evaluation
from earwitness.io.atomic import PathLike, atomic_write

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .9rem; border-bottom: 1px solid #ddd; text-align: right }
th:first-child { text-align: left }
img { max-width: 100% }
p { color: #555; max-width: 46rem }
"""


def write_report(
    path: PathLike, evaluations: Evaluation | Mapping[str, Evaluation], note: str | None = None
) -> None:
    """Write a table, DET curves and score distributions for one evaluation, or several by name."""
    named = {"Scores": evaluations} if isinstance(evaluations, Evaluation) else evaluations
    distributions = (_image(score_distributions(name, named[name]), f"Scores of {name}") for name in named)
    page = f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Speaker verification report</title>
<style>{_STYLE}</style>
<h1>Speaker verification report</h1>
{f"<p>{escape(note)}</p>" if note else ""}
{_table(named)}
<p>Lower is better throughout. EER, minDCF and minCllr measure how well the scores separate the two kinds of
trial. actDCF and Cllr also take the scores as natural-log likelihood ratios, so they are large for scores that
are not calibrated.</p>
<h2>Detection error trade-off</h2>
<p>A curve meets the dotted line at its equal error rate. The dot marks the threshold of minDCF.</p>
{_image(det_curves(named), "DET curves")}
<h2>Score distributions</h2>
{"".join(distributions)}
</html>
"""
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace"))


def _table(evaluations: Mapping[str, Evaluation]) -> str:
    columns = [evaluation.rows() for evaluation in evaluations.values()]
    lines = ["<tr><th>" + "".join(f"<th>{escape(name)}" for name in evaluations)]
    for label in dict.fromkeys(label for column in columns for label in column):
        lines.append(f"<tr><th>{escape(label)}" + "".join(f"<td>{column.get(label, '')}" for column in columns))
    return "<table>\n" + "\n".join(lines) + "\n</table>"


def _image(figure: Figure, description: str) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    encoded = base64.b64encode(svg.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{encoded}">'
