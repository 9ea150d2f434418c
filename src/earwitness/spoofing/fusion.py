"""Learn a joint likelihood ratio from the scores of any verifier and any spoof detector."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import polars as pl

from earwitness.data.scores import Scores, raise_for_rows, read_scores
from earwitness.data.trials import TrialsLike, read_trials
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import DataError, EarwitnessError, ListError
from earwitness.runtime.files import PathLike
from earwitness.spoofing.joint import mixture_llr

SPOOF_SHARE = 0.84  # from ASVspoof's priors: 0.05 for a spoof against 0.0095 for a non-target
_KINDS = ("target", "nontarget", "spoof")
_MIN_TRIALS, _MAX_TRIALS = 10, 200_000  # of each kind


@dataclass(frozen=True)
class Fusion:
    """A fusion combines a verifier's scores and a spoof detector's into one log-likelihood ratio.

    Each system's scores are first calibrated by a linear map. With s the share of spoofs, the result is

        llr = −log((1 − s) e^−speaker + s e^−countermeasure)

    Use `train_fusion` to fit one, and call it to apply it.

    Attributes:
        verifier: The slope and offset that turn the verifier's scores into `speaker`.
        detector: The slope and offset that turn the detector's scores into `countermeasure`.
        spoof_share: The prior share of spoofs among the trials that should be rejected.
    """

    verifier: tuple[float, float]
    detector: tuple[float, float]
    spoof_share: float

    def __call__(self, verifier: Scores | PathLike, detector: Scores | PathLike | None = None) -> Scores:
        """Compute the joint score of each of the verifier's trials.

        Args:
            verifier: The verifier's scores or their file. Without `detector`, this must be one file with the
                columns `asv` and `cm`.
            detector: The detector's scores or their file, either of the trials or of their test recordings.

        Returns:
            The joint scores, with their two parts in the columns `speaker_llr` and `spoof_llr`.

        Raises:
            ListError: If ids are missing, or the detector has no score or two different scores for a trial.
            DataError: If a score is not finite.
        """
        trials, detector_scores = _align(verifier, detector)
        speaker, countermeasure = np.polyval(self.verifier, trials.values), np.polyval(self.detector, detector_scores)
        joint = mixture_llr(speaker, countermeasure, self.spoof_share)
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
    """Fit a fusion to labelled trials by logistic regression, with Platt's smoothed labels.

    The targets carry half of the weight. `spoof_share` divides the other half between spoofs and non-targets.
    At most 200,000 trials of each kind are used.

    Args:
        verifier: The verifier's scores or their file. Without `detector`, this must be one file with the columns
            `asv` and `cm`.
        detector: The detector's scores or their file, either of the trials or of their test recordings.
        key: The labelled trials. It is needed unless the verifier's scores have labels.
        spoof_share: The prior share of spoofs among the trials that should be rejected. The default follows
            ASVspoof's priors.

    Returns:
        The fitted fusion. Call it on other scores from the same two systems.

    Raises:
        DataError: If there are fewer than 10 target, non-target or spoof trials, if a score is not finite, or if
            either system's scores do not help.
        ListError: If the scores and the key do not cover the same trials.
        EarwitnessError: If `spoof_share` is not strictly between 0 and 1.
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
        joint = mixture_llr(speaker, countermeasure, spoof_share)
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
    """Return the verifier's scores with any labels, and the detector's score for each of those trials."""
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
