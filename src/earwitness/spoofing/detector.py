"""The spoof detector: a countermeasure, and the calibration that turns its scores into log-likelihood ratios.

A stretch of speech is tested against a mixture of three kinds of spoof. Those like the training attacks have the ratio
k, and those of generators left out have u. The rest leave no trace at all, so that no ratio can exceed −ln m:

    c = −log((1 − m) ((1 − v) e^−k + v e^−u) + m)        v = unseen_share, m = undetected_share

A recording may be spoofed whole, or in one run of its W windows. The run's length is 1, 2, 4, ... windows, all equally
likely, and it may start anywhere. Averaging over these, and not taking the worst, allows for the number of looks:

    c_recording = −log((1 − p) e^−c(whole) + p · mean over lengths of mean over starts of e^−c(run))

Here p is partial_share.
"""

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
from earwitness.spoofing.base import Countermeasure, SpoofingSettings, TrainedCountermeasure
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
        settings: The recipe's settings, which have the shares v, m and p.
        sum_scale: The paper's factor, which brings log P(bona fide) to the spread of the verifier's raw scores.
    """

    countermeasure: Countermeasure
    calibrators: tuple[Calibrator, ...]
    settings: SpoofingSettings
    sum_scale: float = 1

    @property
    def shares(self) -> tuple[float, float, float]:
        """The settings on which its ratios depend."""
        return self.settings.unseen_share, self.settings.undetected_share, self.settings.partial_share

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
        return np.array([self._recording_llr(*pair) for pair in zip(segments, seconds, strict=True)])

    def _recording_llr(self, segment: Segment, seconds: float) -> float:
        scores = self._scores(windows := self.countermeasure.windows(segment))
        whole = self.calibrate(self.countermeasure.pool(scores)[None], np.array([seconds]))[0]
        if len(windows) == 1 or not self.settings.partial_share:
            return whole
        partial = self.partial_llr(scores, np.array([window.seconds for window in windows]))
        return float(mixture_llr(whole, partial, self.settings.partial_share))

    def partial_llr(self, scores: Floats, seconds: Floats) -> Floats:
        """Return the ratio against one spoofed run among W > 1 windows, from their scores (W, columns) and seconds."""
        sums, odds = np.cumsum(np.pad(np.column_stack([scores, seconds]), [(1, 0), (0, 0)]), axis=0), []
        for length in 2 ** np.arange((len(scores) - 1).bit_length()):
            runs = sums[length:] - sums[:-length]
            odds.append(np.exp(-self.calibrate(runs[:, :-1] / length, runs[:, -1])).mean())
        return -np.log(np.mean(odds))

    def _scores(self, windows: Sequence[Segment]) -> Floats:
        return self.countermeasure.score(windows, np.empty((len(windows), 0)))

    def calibrate(self, scores: Floats, seconds: Floats) -> Floats:
        """Turn raw scores (N, columns) into ratios (N,), which are 0 where there is no speech."""
        pairs, columns = Pairs(np.zeros(len(scores), np.intp), np.arange(len(scores))), iter(scores.T)
        known, *unseen = (calibrator(next(columns), pairs, np.ones(1), seconds) for calibrator in self.calibrators)
        if self.countermeasure.leaves_held_out and not unseen:  # no spoofs were held out, so nothing is known of others
            unseen = [np.zeros(len(known))]
        llrs = mixture_llr(known, unseen[0], self.settings.unseen_share) if unseen else known
        if undetected := self.settings.undetected_share:
            llrs = mixture_llr(llrs, np.zeros(len(llrs)), undetected)
        return np.where(seconds > 0, llrs, 0)

    def added_to(self, verifier_scores: Floats, llrs: Floats) -> Floats:
        """Fuse a verifier's raw scores with this detector's ratios by the paper's scaled sum."""
        return verifier_scores + self.sum_scale * log_probabilities(llrs)


def calibrate_detector(
    trained: TrainedCountermeasure, settings: SpoofingSettings, verifier_spread: float | None
) -> Detector:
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
    detector = Detector(countermeasure, tuple(calibrators), settings)
    spread = log_probabilities(detector.calibrate(scores, seconds)).std()
    return detector if verifier_spread is None else replace(detector, sum_scale=float(verifier_spread / spread))


def log_probabilities(llrs: Floats) -> Floats:
    """Return log P(bona fide) at even priors."""
    return -np.logaddexp(0, -llrs)
