"""Compare two systems on the same trials, with a paired bootstrap over speakers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from earwitness.data.scores import Scores, read_scores
from earwitness.data.trials import Trials, TrialsLike, distinct, read_trials
from earwitness.evaluation.labelling import labelled_scores
from earwitness.evaluation.metrics import DEFAULT_COSTS, Costs, EerConvention
from earwitness.evaluation.resampling import Resampling, interval
from earwitness.evaluation.summary import Evaluation, evaluate
from earwitness.evaluation.tandem import ASVSPOOF_COSTS, SpoofCosts
from earwitness.evaluation.text import text_table
from earwitness.runtime.errors import ListError
from earwitness.runtime.files import PathLike
from earwitness.runtime.progress import stage

_FIGURES = {"eer": ("EER", ".2%"), "min_dcf": ("minDCF", ".4f"), "act_dcf": ("actDCF", ".4f"), "cllr": ("Cllr", ".4f")}


class Difference(NamedTuple):
    """A difference is the first system's metric minus the second's, with the ends of its 95% interval."""

    difference: float
    low: float
    high: float


@dataclass(frozen=True)
class Comparison:
    """A comparison holds two systems' metrics and their differences. Printing it gives a table.

    Attributes:
        evaluations: The two systems' evaluations, in order, under the names of their scores.
        differences: For `eer`, `min_dcf`, `act_dcf` and `cllr`, the first system's value minus the second's, as
            `(difference, low, high)` with a 95% interval. A negative difference favours the first.
        method: A statement of how the intervals were computed.
    """

    evaluations: dict[str, Evaluation]
    differences: dict[str, Difference]
    method: str

    def as_dict(self) -> dict[str, object]:
        """Return the first system's metrics, with the second's under `against`, and the `differences`."""
        first, second = (evaluation.as_dict() for evaluation in self.evaluations.values())
        return {**first, "against": second, "differences": {k: v._asdict() for k, v in self.differences.items()}}

    def rows(self) -> list[list[str]]:
        """Return a table of formatted cells, with a header row and a row for each metric."""
        names = list(self.evaluations)
        rows = [["", *names, "Difference", "95% interval", "Better"]]
        for key, (difference, low, high) in self.differences.items():
            label, form = _FIGURES[key]
            values = [format(getattr(evaluation, key), form) for evaluation in self.evaluations.values()]
            better = names[0] if high < 0 else names[1] if low > 0 else "unclear"
            rows.append([label, *values, f"{difference:+{form}}", f"{low:+{form}} to {high:+{form}}", better])
        return rows

    def __str__(self) -> str:
        parts = [text_table(self.rows()), self.method]
        first, second = (evaluation.threshold_rows() for evaluation in self.evaluations.values())
        if first:
            parts.append(
                text_table([["", *self.evaluations], *([key, first[key], second.get(key, "")] for key in first)])
            )
        return "\n\n".join(parts)


def compare_scores(
    first: Scores | PathLike,
    second: Scores | PathLike,
    key: TrialsLike | None = None,
    *,
    costs: Costs = DEFAULT_COSTS,
    eer: EerConvention | None = None,
    column: str | None = None,
    spoof_costs: SpoofCosts = ASVSPOOF_COSTS,
    resamples: int = 1000,
    false_accept_rate: float | None = None,
    threshold: float | None = None,
    subset: str | None = None,
) -> Comparison:
    """Evaluate two systems on the same trials, and give a 95% interval for each difference.

    The intervals come from resampling speakers, with the same draws for both systems.

    Args:
        first: The first system's scores, or the path of a score file.
        second: The second system's scores. They must cover the same trials, in any order.
        key: The labelled trials. It is needed unless `first` has labels.
        costs: The prior and costs for minDCF and actDCF.
        eer: The EER convention, as for `evaluate`.
        column: The heading of the score column to read, if the files have several.
        spoof_costs: The priors and costs for a-DCF.
        resamples: The number of bootstrap draws, from 10 to 100,000.
        false_accept_rate: As for `evaluate`. Each system gets a threshold of its own.
        threshold: As for `evaluate`.
        subset: As for `evaluate`.

    Returns:
        Both evaluations and the differences between them.

    Raises:
        ListError: If the scores lack ids or labels, or do not cover the same trials.
        DataError: If there are no target or no non-target trials, or a score is not finite.
        EarwitnessError: If `resamples` is out of range.
    """
    first = first if isinstance(first, Scores) else read_scores(first, column)
    if "model" not in first.table.columns:
        raise ListError(f"{first.origin}: has no model and test ids, by which to pair its trials")
    listed = Trials(first.table.drop("score"), first.origin) if key is None else read_trials(key)
    first = labelled_scores(first, None if key is None else listed, None, subset)
    second = labelled_scores(second, listed, column, subset)
    names = [first.origin, second.origin] if first.origin != second.origin else ["First", "Second"]
    evaluations = {
        name: evaluate(
            scores,
            costs=costs,
            eer=eer,
            spoof_costs=spoof_costs,
            false_accept_rate=false_accept_rate,
            threshold=threshold,
        )
        for name, scores in zip(names, (first, second), strict=True)
    }

    others = second.table.select("model", "test", other="score").unique(["model", "test"], keep="first")
    both = first.table.filter(pl.col("key").is_in(["target", "nontarget"])).join(
        others, on=["model", "test"], maintain_order="left"
    )
    if both["key"].n_unique() < 2:
        raise ListError(f"{first.origin}: lacks target or non-target trials, by which to tell its speakers apart")
    models, tests = distinct(pl.concat([both["model"], both["test"]]))[1].reshape(2, -1)
    resampling = Resampling.of(models, tests, (both["key"] == "target").to_numpy(), resamples)
    figures = []
    with stage("Resampling speakers", 2) as advance:
        for name in ("score", "other"):
            figures.append(resampling.figures(both[name].to_numpy(), costs, eer or "hull"))
            advance(1)

    of_first, of_second = evaluations.values()
    ends = interval(figures[0] - figures[1]).T.tolist()
    differences = {
        key: Difference(getattr(of_first, key) - getattr(of_second, key), *end)
        for key, end in zip(_FIGURES, ends, strict=True)
    }
    speakers = len(resampling.draws)
    method = f"Intervals are from {resamples:,} draws of {speakers:,} speakers, shared by both systems."
    return Comparison(evaluations, differences, method)
