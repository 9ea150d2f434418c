"""Learning the joint likelihood ratio from the scores of any verifier and any detector."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from earwitness.data.scores import Scores, raise_for_rows, read_scores
from earwitness.data.trials import TrialsLike, read_trials
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import DataError, EarwitnessError, ListError
from earwitness.runtime.files import PathLike
from earwitness.spoofing.joint import against_mixture

SPOOF_SHARE = 0.84  # as ASVspoof's priors have it: 0.05 against 0.0095
_KINDS = ("target", "nontarget", "spoof")
_MIN_TRIALS, _MAX_TRIALS = 10, 200_000  # of each kind


@dataclass(frozen=True)
class Fusion:
    """Each system's scores become log-likelihood ratios by a (slope, offset), and are then joined."""

    verifier: tuple[float, float]
    detector: tuple[float, float]
    spoof_share: float

    def __call__(self, verifier: Scores | PathLike, detector: Scores | PathLike | None = None) -> Scores:
        """Joint scores of the verifier's trials. The arguments are as for ``train_fusion``."""
        trials, detector_scores = _align(verifier, detector)
        speaker, countermeasure = np.polyval(self.verifier, trials.values), np.polyval(self.detector, detector_scores)
        joint = against_mixture(speaker, countermeasure, self.spoof_share)
        return Scores(trials.table.with_columns(score=joint, speaker_llr=speaker, spoof_llr=countermeasure))

    def __str__(self) -> str:
        return (
            "speaker = {:.6g} × verifier {:+.6g}\n".format(*self.verifier)
            + "genuine = {:.6g} × detector {:+.6g}\n".format(*self.detector)
            + f"llr = −log({1 - self.spoof_share:g} exp(−speaker) + {self.spoof_share:g} exp(−genuine))"
        )


def train_fusion(
    verifier: Scores | PathLike,
    detector: Scores | PathLike | None = None,
    key: TrialsLike | None = None,
    *,
    spoof_share: float = SPOOF_SHARE,
) -> Fusion:
    """Fit the joint ratio to labelled trials by logistic regression, with Platt's softened labels.

    The detector's scores are of the trials or of their test recordings. Without them, ``verifier`` is one file with
    the columns ``asv`` and ``cm``. Targets weigh half, and the other half is shared as ``spoof_share`` says.
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    if not 0 < spoof_share < 1:
        raise EarwitnessError("the share of spoofs must lie between 0 and 1")
    trials, detector_scores = _align(verifier, detector, key)
    keys = trials.table["key"] if "key" in trials.table.columns else pl.Series([], dtype=pl.String)
    kinds = [np.random.default_rng(0).permutation((keys == kind).arg_true())[:_MAX_TRIALS] for kind in _KINDS]
    if min(sizes := [len(rows) for rows in kinds]) < _MIN_TRIALS:
        raise DataError(f"{trials.origin}: fusion needs a key with {_MIN_TRIALS} target, nontarget and spoof trials")
    scores = np.stack([trials.values, detector_scores])[:, np.concatenate(kinds)]
    centres, scales = scores.mean(axis=1), np.maximum(scores.std(axis=1), 1e-300)
    standard = (scores - centres[:, None]) / scales[:, None]
    weights = np.repeat(np.array([1, 1 - spoof_share, spoof_share]) / 2 / sizes, sizes)
    labels = np.repeat((np.array([sizes[0], 0, 0]) + 1) / (np.array(sizes) + 2), sizes)

    def objective(parameters: Floats) -> tuple[float, Floats]:
        speaker, countermeasure = llrs = parameters[:2, None] * standard + parameters[2:, None]
        joint = against_mixture(speaker, countermeasure, spoof_share)
        errors = weights * (expit(joint) - labels) * np.exp(joint - llrs) * [[1 - spoof_share], [spoof_share]]
        return weights @ (np.logaddexp(0, joint) - labels * joint), np.r_[np.vecdot(errors, standard), errors.sum(1)]

    bounds = [(0, None)] * 2 + [(None, None)] * 2
    fit = minimize(
        objective, [2, 2, 0, 0], jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-12, "gtol": 1e-8}
    )
    for name, slope in zip(("verifier", "detector"), fit.x, strict=False):
        if slope < 0.05:
            raise DataError(f"{trials.origin}: the {name}'s scores do not help; higher must mean target, or bona fide")
    slopes = fit.x[:2] / scales
    verifier_map, detector_map = zip(slopes.tolist(), (fit.x[2:] - slopes * centres).tolist(), strict=True)
    return Fusion(verifier_map, detector_map, spoof_share)


def _align(
    verifier: Scores | PathLike, detector: Scores | PathLike | None, key: TrialsLike | None = None
) -> tuple[Scores, Floats]:
    """The verifier's trials, and the detector's score for each."""
    if detector is None:
        if isinstance(path := verifier, Scores):
            raise EarwitnessError("fusion needs a detector's scores as well as a verifier's")
        verifier, detector = read_scores(path, "asv"), read_scores(path, "cm")
    trials = verifier if isinstance(verifier, Scores) else read_scores(verifier)
    detections = detector if isinstance(detector, Scores) else read_scores(detector)
    for scores, id_columns in ((trials, 2), (detections, 1)):
        if len(scores.ids) < id_columns:
            raise ListError(f"{scores.origin}: should have lines of `{'model test' if id_columns > 1 else 'id'} score`")
        if not (np.abs(scores.values) < 1e100).all():
            raise DataError(f"{scores.origin}: some scores are infinite or absurdly large")
    trials, ids = trials if key is None else trials.with_key(read_trials(key)), detections.ids
    distinct = detections.table.select(*ids, "score").unique()
    scored_ids = distinct.select(ids)
    raise_for_rows(scored_ids.filter(scored_ids.is_duplicated()), f"{detections.origin}: has two scores for")
    joined = trials.table.select(ids).join(distinct, on=ids, how="left", maintain_order="left")
    raise_for_rows(joined.filter(pl.col("score").is_null()).select(ids), f"{detections.origin}: has no score for")
    return trials, joined["score"].to_numpy()
