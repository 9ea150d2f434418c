"""From scored trials to the standard figures."""

from dataclasses import dataclass, field, fields

from earwitness.errors import DataError, ListError
from earwitness.evaluation.metrics import DEFAULT_COSTS, Costs, EerConvention, Roc
from earwitness.evaluation.text import text_table
from earwitness.io.atomic import PathLike
from earwitness.io.scores import Scores, read_scores
from earwitness.io.trials import TrialsLike, read_trials
from earwitness.progress import log


@dataclass(frozen=True)
class Evaluation:
    """Figures for one set of trials. ``eer`` is a fraction, and the costs are normalised."""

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

    def as_dict(self) -> dict[str, float]:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.repr}

    def rows(self) -> dict[str, str]:
        """Labels and formatted values, for people to read."""
        costs = self.costs
        application = f"p = {costs.prior:g}"
        if (costs.miss, costs.false_alarm) != (1, 1):
            application += f", costs {costs.miss:g} and {costs.false_alarm:g}"
        return {
            "Targets": f"{self.targets:,}",
            "Non-targets": f"{self.nontargets:,}",
            f"EER ({self.convention})": f"{self.eer:.2%}",
            f"minDCF ({application})": f"{self.min_dcf:.4f}",
            f"actDCF ({application})": f"{self.act_dcf:.4f}",
            "Cllr": f"{self.cllr:.4f}",
            "minCllr": f"{self.min_cllr:.4f}",
        }

    def __str__(self) -> str:
        return text_table(list(self.rows().items()))


def evaluate(
    scores: Scores | PathLike,
    key: TrialsLike | None = None,
    *,
    costs: Costs = DEFAULT_COSTS,
    eer: EerConvention = "hull",
    column: str | None = None,
) -> Evaluation:
    """Measure targets against non-targets, or bona fide against spoof if those are the only labels.

    ``key`` is a trial list with labels, needed unless the scores carry their own.
    ``column`` picks one of several score columns in a file, by its header.
    """
    scores = labelled(scores, key, column)
    table = scores.table
    accepted, rejected = (table["score"].filter(table["key"] == label) for label in ("target", "nontarget"))
    if not len(accepted) and not len(rejected):
        accepted, rejected = (table["score"].filter(table["key"] == label) for label in ("bonafide", "spoof"))
    if left_out := len(scores) - len(accepted) - len(rejected):
        log.warning(f"{left_out:,} trials that are neither target nor non-target, such as spoofs, are left out")
    try:
        roc = Roc(accepted.to_numpy(), rejected.to_numpy())
    except DataError as error:
        raise DataError(f"{scores.origin}: {error}") from None
    figures = roc.eer(eer), roc.min_dcf(costs), roc.act_dcf(costs), roc.cllr(), roc.min_cllr()
    return Evaluation(*figures, len(accepted), len(rejected), eer, costs, roc)


def labelled(scores: Scores | PathLike, key: TrialsLike | None, column: str | None) -> Scores:
    if not isinstance(scores, Scores):
        scores = read_scores(scores, column)
    if key is not None:
        scores = scores.with_key(read_trials(key))
    if "key" not in scores.table.columns:
        raise ListError(f"{scores.origin}: nothing says which trials are targets; give a trial list as the key")
    return scores
