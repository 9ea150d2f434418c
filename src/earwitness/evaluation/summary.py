"""Compute the standard metrics of scored trials."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from earwitness.data.scores import Scores
from earwitness.evaluation.attacks import UnderAttack, detector_under_attack, scores_with_key, verifier_under_attack
from earwitness.evaluation.labelling import KeyLike, ScoresLike, labelled_scores
from earwitness.evaluation.metrics import DEFAULT_COSTS, ChosenThreshold, Costs, EerConvention, OperatingPoint, Roc
from earwitness.evaluation.tandem import ASVSPOOF_COSTS, SpoofCosts
from earwitness.evaluation.text import text_table
from earwitness.runtime.errors import DataError, ListError
from earwitness.runtime.files import PathLike
from earwitness.runtime.progress import log

_KINDS = {"target": "Targets", "nontarget": "Non-targets", "bonafide": "Bona fide", "spoof": "Spoofs"}


@dataclass(frozen=True)
class Evaluation:
    """An evaluation holds the metrics of one set of scores. Printing it gives a table.

    For a spoof detector, the targets are the bona fide recordings and the non-targets are the spoofs.

    Attributes:
        eer: The equal error rate, as a fraction.
        min_dcf: The normalised detection cost at the best threshold.
        act_dcf: The normalised detection cost at the Bayes threshold.
        cllr: The cost of the scores as log-likelihood ratios, in bits.
        min_cllr: Cllr after the best monotonic recalibration.
        targets: The number of target trials.
        nontargets: The number of non-target trials.
        convention: The convention by which `eer` was computed.
        costs: The prior and costs behind `min_dcf` and `act_dcf`.
        roc: The ROC curve, from which other operating points can be read.
        under_attack: The metrics that involve spoofs, or None if there are no spoofs.
        kinds: The names that tables and plots use for the two kinds of trial.
        at_false_accept_rate: The threshold for the false-accept rate that was asked for, if any, and its errors.
        at_threshold: The errors at the threshold that was given, if any.
    """

    eer: float
    min_dcf: float
    act_dcf: float
    cllr: float
    min_cllr: float
    targets: int
    nontargets: int
    convention: EerConvention = field(repr=False)
    costs: Costs = field(repr=False)
    roc: Roc = field(repr=False, compare=False)
    under_attack: UnderAttack | None = field(default=None, repr=False)
    kinds: tuple[str, str] = field(default=("Targets", "Non-targets"), repr=False)
    at_false_accept_rate: ChosenThreshold | None = field(default=None, repr=False)
    at_threshold: OperatingPoint | None = field(default=None, repr=False)

    def as_dict(self) -> dict[str, Any]:
        """Return the metrics and counts by name, with any under attack, in a form that can be written as JSON."""
        figures = {item.name: getattr(self, item.name) for item in fields(self) if item.repr}
        points = {"at_false_accept_rate": self.at_false_accept_rate, "at_threshold": self.at_threshold}
        figures |= {name: asdict(point) for name, point in points.items() if point}
        return figures | (self.under_attack.as_dict() if self.under_attack else {})

    def rows(self) -> dict[str, str]:
        """Return each metric's label and formatted value, for display."""
        costs = self.costs
        application = f"p = {costs.prior:g}"
        if (costs.miss, costs.false_alarm) != (1, 1):
            application += f", costs {costs.miss:g} and {costs.false_alarm:g}"
        return {
            self.kinds[0]: f"{self.targets:,}",
            self.kinds[1]: f"{self.nontargets:,}",
            f"EER ({self.convention})": f"{self.eer:.2%}",
            f"minDCF ({application})": f"{self.min_dcf:.4f}",
            f"actDCF ({application})": f"{self.act_dcf:.4f}",
            "Cllr": f"{self.cllr:.4f}",
            "minCllr": f"{self.min_cllr:.4f}",
        } | self.threshold_rows()

    def threshold_rows(self) -> dict[str, str]:
        """Return the rows for any operating points. A threshold is not rounded, since that could change its errors."""
        rows = {}
        if chosen := self.at_false_accept_rate:
            rows[f"Threshold for {100 * chosen.requested_rate:g}% false accepts"] = repr(chosen.threshold)
            rows |= self._error_rows(chosen, "that threshold")
            if chosen.too_few_trials:
                rows["Too few trials to show that rate"] = f"needs {chosen.nontargets_needed:,} {self.kinds[1].lower()}"
        if given := self.at_threshold:
            rows |= self._error_rows(given, repr(given.threshold))
        return rows

    def _error_rows(self, point: OperatingPoint, where: str) -> dict[str, str]:
        return {
            f"False accepts at {where}": f"{100 * point.false_accept_rate:.4g}% ({point.false_accepts:,})",
            f"False rejects at {where}": f"{100 * point.false_reject_rate:.4g}% ({point.false_rejects:,})",
        }

    def __str__(self) -> str:
        parts = [text_table(list(self.rows().items()))]
        if self.under_attack:
            parts += [text_table(self.under_attack.rows()), self.under_attack.method]
        return "\n\n".join(parts)


def evaluate(
    scores: ScoresLike,
    key: KeyLike | None = None,
    *,
    costs: Costs = DEFAULT_COSTS,
    eer: EerConvention | None = None,
    column: str | None = None,
    spoof_costs: SpoofCosts = ASVSPOOF_COSTS,
    verifier: Scores | PathLike | None = None,
    verifier_key: KeyLike | None = None,
    false_accept_rate: float | None = None,
    threshold: float | None = None,
    subset: str | None = None,
) -> Evaluation:
    """Compute EER, minDCF, actDCF, Cllr and minCllr from scores and their labels.

    A verifier's targets are measured against its non-targets, and also against any spoofs. A spoof detector's bona
    fide recordings are measured against the spoofs.

    Args:
        scores: The scores, the path of a score file, or an array of shape (N,).
        key: The labels, as a trial list or, for a detector, also a corpus that names attacks. It is needed unless
            the scores have labels. It may also be an array (N,) in the scores' order, with True or 1 for a target and
            False, 0 or −1 for a non-target, or with words such as `target`, `bonafide` and `spoof`.
        costs: The prior and costs for minDCF and actDCF.
        eer: The convention for every EER: `"hull"`, `"nearest"` or `"interpolated"`. The default is the convex
            hull, except that the SASV challenge's three EERs are interpolated, as it defines them.
        column: The heading of the score column to read, if the file has several.
        spoof_costs: The priors and costs for a-DCF, t-DCF and ASVspoof 5's detection costs.
        verifier: When `scores` are a detector's, the scores of the verifier that it protects. This adds t-DCF.
        verifier_key: The labels for `verifier`, unless it has them.
        false_accept_rate: A fraction of the non-targets. This adds the lowest threshold that accepts no more.
        threshold: A score. This adds the error rates of accepting the trials at or above it.
        subset: The subset of an ASVspoof 2021 key to evaluate, such as `"progress"`, or `"all"` to pool them. The
            default is `"eval"`.

    Returns:
        The metrics, with those that involve spoofs in `under_attack`.

    Raises:
        ListError: If a file is malformed, the labels are missing, or the scores and the key cover different trials.
        DataError: If one kind of trial is absent, or a score is not finite.
        EarwitnessError: If the false-accept rate is not between 0 and 1, or the threshold is not finite.
    """
    scores = labelled_scores(scores, key, column, subset)
    keys = set(scores.table["key"].unique())
    is_detector = not keys & {"target", "nontarget"}
    negative = "spoof" if is_detector or keys == {"target", "spoof"} else "nontarget"
    sides = "bonafide" if is_detector else "target", negative
    if "bonafide" in keys and not is_detector:
        log.warning(f"{scores.origin}: trials marked bonafide, and neither target nor non-target, are left out")
    if verifier is not None and not is_detector:
        raise ListError(f"{scores.origin}: holds a verifier's scores, but t-DCF is a figure for a detector's")
    verifier_scores = None if verifier is None else labelled_scores(verifier, verifier_key, None, subset)
    try:
        roc, under_attack = Roc(*(scores_with_key(scores, side) for side in sides)), None
        if is_detector:
            under_attack = detector_under_attack(scores, verifier_scores, spoof_costs, eer or "hull")
        elif "spoof" in keys:
            bona_fide = roc if "nontarget" in keys else None
            under_attack = verifier_under_attack(scores, bona_fide, spoof_costs, eer or "interpolated")
    except DataError as error:
        raise DataError(f"{scores.origin}: {error}") from None
    figures = roc.eer(eer or "hull"), roc.min_dcf(costs), roc.act_dcf(costs), roc.cllr(), roc.min_cllr()
    kinds = _KINDS[sides[0]], _KINDS[sides[1]]
    chosen = None if false_accept_rate is None else roc.at_false_accept_rate(false_accept_rate)
    given = None if threshold is None else roc.at_threshold(threshold)
    counts = len(roc.targets), len(roc.nontargets)
    return Evaluation(*figures, *counts, eer or "hull", costs, roc, under_attack, kinds, chosen, given)
