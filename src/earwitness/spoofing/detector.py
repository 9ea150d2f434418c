"""The spoof detector: a countermeasure, and the calibration that turns its scores into log-likelihood ratios."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from earwitness.backend.calibration import Calibrator, LabelledScores, train_calibrator
from earwitness.backend.scoring import Pairs
from earwitness.features.segments import Segment
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import DataError
from earwitness.runtime.parts import NamedArrays, named_arrays
from earwitness.spoofing.base import Countermeasure, TrainedCountermeasure
from earwitness.spoofing.joint import mixture_llr


class Timeline(NamedTuple):
    """A recording's windows in time order: their `spans` (W, 2), in seconds from its start, and their `llrs` (W,)."""

    spans: Floats
    llrs: Floats


@dataclass(frozen=True, eq=False)
class Detector:
    """A calibrated countermeasure.

    Attributes:
        countermeasure: Gives the raw scores.
        calibrators: One for each column of scores. That for unseen attacks is left out if its column could not find
            even the known attacks.
        unseen_share: The prior share of unseen attacks among all attacks.
        sum_scale: The paper's factor, which brings log P(bona fide) to the spread of the verifier's raw scores.
    """

    countermeasure: Countermeasure
    calibrators: tuple[Calibrator, ...]
    unseen_share: float
    sum_scale: float = 1

    def arrays(self) -> NamedArrays:
        calibrators = {f"calibrator{column}": calibrator for column, calibrator in enumerate(self.calibrators)}
        return {**self.countermeasure.arrays(), **named_arrays(calibrators)}

    def timeline(self, segment: Segment) -> Timeline:
        """Return the ratio of each window of a segment that has speech, with a countermeasure that reads audio."""
        windows = self.countermeasure.windows(segment)
        spans = np.array([(window.speech.start, window.speech.end) for window in windows])
        return Timeline(spans, self.calibrate(self._scores(windows), np.array([window.seconds for window in windows])))

    def llrs(self, segments: Sequence[Segment], embeddings: Floats, seconds: Floats) -> Floats:
        """Return the ratios (N,) of bona fide against spoof. Stored embeddings come with no segments."""
        if self.countermeasure.reads_embeddings:
            return self.calibrate(self.countermeasure.score(segments, embeddings), seconds)
        pooled = [self.countermeasure.pool(self._scores(self.countermeasure.windows(segment))) for segment in segments]
        return self.calibrate(np.array(pooled), seconds)

    def _scores(self, windows: Sequence[Segment]) -> Floats:
        return self.countermeasure.score(windows, np.empty((len(windows), 0)))

    def calibrate(self, scores: Floats, seconds: Floats) -> Floats:
        """Turn raw scores (N, columns) into ratios (N,), which are 0 where there is no speech."""
        pairs, columns = Pairs(np.zeros(len(scores), np.intp), np.arange(len(scores))), iter(scores.T)
        known, *unseen = (calibrator(next(columns), pairs, np.ones(1), seconds) for calibrator in self.calibrators)
        return np.where(seconds > 0, mixture_llr(known, unseen[0], self.unseen_share) if unseen else known, 0)

    def added_to(self, verifier_scores: Floats, llrs: Floats) -> Floats:
        """Fuse a verifier's raw scores with this detector's ratios by the paper's scaled sum."""
        return verifier_scores + self.sum_scale * log_probabilities(llrs)


def calibrate_detector(trained: TrainedCountermeasure, unseen_share: float, verifier_spread: float | None) -> Detector:
    """Calibrate each column of held-out scores. `verifier_spread` is the deviation of the verifier's raw scores."""
    countermeasure, scores, is_bona_fide, seconds, calibrates = trained
    seconds, calibrators = np.ones(len(scores)) if seconds is None else seconds, []
    for column in range(countermeasure.columns):
        trials = LabelledScores(scores[:, column], is_bona_fide, np.ones(len(scores)), seconds)
        try:
            calibrators.append(train_calibrator(trials if calibrates is None else trials.take(calibrates[:, column])))
        except DataError:
            if not column:
                raise DataError("the detector cannot tell these spoofs from the bona fide speech") from None
    detector = Detector(countermeasure, tuple(calibrators), unseen_share)
    spread = log_probabilities(detector.calibrate(scores, seconds)).std()
    return detector if verifier_spread is None else replace(detector, sum_scale=float(verifier_spread / spread))


def log_probabilities(llrs: Floats) -> Floats:
    """Return log P(bona fide) at even priors."""
    return -np.logaddexp(0, -llrs)
