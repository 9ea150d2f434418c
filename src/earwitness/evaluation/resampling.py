"""Compute confidence intervals with a bootstrap over speakers.

Trials that share a speaker are not independent, so resampling trials would give intervals that are far too narrow.
Each draw samples the speakers with replacement. If it has speaker a nₐ times, then a's target trials count nₐ times,
and a's trials against speaker b count nₐ · n_b times.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from earwitness.evaluation.metrics import Costs, Curve, EerConvention
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.runtime.errors import EarwitnessError

LEVEL = 0.95
_WEIGHTS_AT_A_TIME = 1 << 24


def number_speaker_pairs(models: Integers, tests: Integers, is_target: Flags) -> tuple[Integers, Integers]:
    """Return each trial's index (N,) among the distinct pairs of model and test speaker, and those pairs (K, 2).

    No speaker labels are needed: a speaker is a set of models and tests that target trials connect. `models` and
    `tests` (N,) share one numbering, since a recording may serve as both.
    """
    links = sparse.coo_array(
        (np.ones(is_target.sum()), (models[is_target], tests[is_target])), (max(models.max(), tests.max()) + 1,) * 2
    )
    labels = connected_components(links, directed=False)[1]
    names, both = np.unique(np.concatenate([labels[models], labels[tests]]), return_inverse=True)
    distinct, speaker_pairs = np.unique(both[: len(models)] * len(names) + both[len(models) :], return_inverse=True)
    return speaker_pairs, np.column_stack(np.divmod(distinct, len(names)))


@dataclass(frozen=True, eq=False)
class Resampling:
    """This class holds R bootstrap draws of the S speakers in N trials.

    Every system is measured on the same draws, so the differences between systems are paired.

        is_target       (N,)
        speaker_pairs   (N,)     each trial's row in `speakers`
        speakers        (K, 2)   the distinct pairs of model speaker and test speaker
        draws           (S, R)   how often each speaker occurs in each draw
    """

    is_target: Flags
    speaker_pairs: Integers
    speakers: Integers
    draws: Floats

    @classmethod
    def of(cls, models: Integers, tests: Integers, is_target: Flags, resamples: int, seed: int = 0) -> Self:
        """Draw the speakers `resamples` times. The trials are given as for `number_speaker_pairs`."""
        if not 10 <= resamples <= 100_000:
            raise EarwitnessError("the number of resamples must lie between 10 and 100,000")
        speaker_pairs, speakers = number_speaker_pairs(models, tests, is_target)
        count = int(speakers.max()) + 1
        draws = np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), resamples)
        return cls(is_target, speaker_pairs, speakers, draws.T.astype(np.float64))

    def take(self, trials: Flags) -> Self:
        """Select a subset of the trials, keeping the same draws."""
        return type(self)(self.is_target[trials], self.speaker_pairs[trials], self.speakers, self.draws)

    def figures(self, scores: Floats, costs: Costs, convention: EerConvention = "hull") -> Floats:
        """Return EER, minDCF, actDCF and Cllr in each draw (R, 4), or NaN where a draw lacks one kind of trial."""
        # The hull can only turn at a target's score, so the non-targets between two of those share a bin.
        edges = np.unique(np.append(scores[self.is_target] if convention == "hull" else scores, costs.threshold))
        bins = np.searchsorted(edges, scores, side="right")
        accepted_from = np.searchsorted(edges, costs.threshold) + 1
        bits = np.logaddexp(0, np.where(self.is_target, -scores, scores)) / np.log(2)
        shape, kinds = (len(edges) + 1, len(self.speakers)), (self.is_target, ~self.is_target)
        counters = [
            sparse.csr_array((np.ones(kind.sum()), (bins[kind], self.speaker_pairs[kind])), shape) for kind in kinds
        ]
        losses = [np.bincount(self.speaker_pairs[kind], bits[kind], len(self.speakers)) for kind in kinds]

        first, second = self.speakers.T
        figures, step = np.full((self.draws.shape[1], 4), np.nan), max(1, _WEIGHTS_AT_A_TIME // max(shape))
        for start in range(0, len(figures), step):
            draws = self.draws[:, start : start + step]
            weights = draws[first] * np.where((first == second)[:, None], 1, draws[second])
            counts, lost = [(counter @ weights).T for counter in counters], [loss @ weights for loss in losses]
            for at, (targets, nontargets) in enumerate(zip(*counts, strict=True)):
                if targets.any() and nontargets.any():
                    curve = Curve(targets, nontargets)
                    actual = costs.normalised(curve.misses[accepted_from], curve.false_alarms[accepted_from])
                    cllr = (lost[0][at] / targets.sum() + lost[1][at] / nontargets.sum()) / 2
                    figures[start + at] = curve.eer(convention), curve.min_dcf(costs), float(actual), cllr
        return figures


def interval(figures: Floats) -> Floats:
    """Return the central 95% interval over the draws on the first axis, ignoring draws that have a NaN.

    The result's first axis has the low end and the high end.
    """
    usable = figures[~np.isnan(figures).reshape(len(figures), -1).any(axis=1)]
    return np.quantile(usable, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0) if len(usable) else figures[:2]
