"""Write the HTML report on one or more sets of scores."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from earwitness.data.destinations import check_destination
from earwitness.data.file_kinds import REPORT
from earwitness.evaluation import plots
from earwitness.evaluation.comparison import Comparison
from earwitness.evaluation.page import heading, image, paragraph, table, write_page
from earwitness.evaluation.summary import Evaluation
from earwitness.runtime.files import PathLike


def write_report(
    path: PathLike,
    results: Evaluation | Comparison | Mapping[str, Evaluation],
    note: str | None = None,
    *,
    force: bool = False,
) -> None:
    """Write a self-contained HTML page with the metrics, DET curves, calibration plots and score histograms.

    Args:
        path: The file to write.
        results: One evaluation, a comparison, or a mapping from names to evaluations.
        note: A paragraph to show below the title.
        force: Whether to replace a file that holds something other than a report.

    Raises:
        EarwitnessError: If the file cannot be written, or is of another kind.
    """
    check_destination(path, kind=REPORT, force=force)
    write_page(path, "Speaker verification report", _parts(results, note))


def _parts(results: Evaluation | Comparison | Mapping[str, Evaluation], note: str | None) -> Iterator[str]:
    """Yield the report's HTML fragments in order."""
    if isinstance(results, Evaluation):
        results = {"Scores": results}
    named = results.evaluations if isinstance(results, Comparison) else results
    if note:
        yield paragraph(note)
    columns = [evaluation.rows() for evaluation in named.values()]
    labels = dict.fromkeys(label for column in columns for label in column)
    yield table([["", *named], *([label, *(column.get(label, "") for column in columns)] for label in labels)])
    yield paragraph(
        "Lower is better throughout. EER, minDCF and minCllr measure how well the scores separate the two "
        "kinds of trial. actDCF and Cllr also take the scores as natural-log likelihood ratios, so they are "
        "large for scores that are not calibrated."
    )
    if isinstance(results, Comparison):
        yield heading("Is the difference real?")
        yield table(results.rows())
        yield paragraph(results.method)

    for name, evaluation in named.items():
        if evaluation.under_attack:
            yield heading(f"Under attack: {name}")
            yield table(evaluation.under_attack.rows())
            yield paragraph(evaluation.under_attack.method)

    yield heading("Detection error trade-off")
    yield paragraph("A curve meets the dotted line at its equal error rate. The dot marks minDCF's threshold.")
    yield image(plots.det_curves(named), "DET curves")
    yield heading("Calibration")
    yield paragraph(
        "The Tippett plot shows the share of each kind of trial at or above a score. The Bayes-error plot "
        "shows the normalised cost at each prior: solid as the scores stand, dashed at the best threshold. "
        "Where the two meet, the scores are well calibrated; above 1, they do more harm than ignoring them."
    )
    yield image(plots.tippett(named), "Tippett plot")
    yield image(plots.bayes_errors(named), "Bayes-error plot")
    yield heading("Score distributions")
    for name, evaluation in named.items():
        yield image(plots.score_distributions(name, evaluation), f"Scores of {name}")
