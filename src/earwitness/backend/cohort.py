"""Normalise scores against a cohort, by adaptive symmetric normalisation (s-norm)."""

from collections.abc import Callable

import numpy as np

from earwitness.backend.scoring import Pairs
from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.threads import even_slices, map_shards

LEAST_COHORT = 10
_SCORES_AT_A_TIME = 1 << 21
_TRIALS_AT_A_TIME = 1 << 15  # few enough to stay in the processor's cache


def adaptive_s_norm(scores: Floats, pairs: Pairs, models: Floats, tests: Floats) -> Floats:
    """Return ½ ((s − μₘ) / σₘ + (s − μₜ) / σₜ), given the `nearest_moments` of the models and of the tests."""
    normalised = np.zeros(len(scores))
    for at in range(0, len(scores), _TRIALS_AT_A_TIME):
        part = slice(at, at + _TRIALS_AT_A_TIME)
        for (means, deviations), rows in zip((models, tests), pairs, strict=True):
            normalised[part] += (scores[part] - means.take(rows[part])) / deviations.take(rows[part]) / 2
    return normalised


def nearest_moments(score: Callable[[Integers, Integers], Floats], count: int, cohort: int, top: int) -> Floats:
    """Return the mean and deviation (2, count) of each row's `top` highest scores against the cohort.

    `score(rows, members)` gives the scores of some rows against the cohort's members, with shape (rows, members).
    """
    members, top = np.arange(cohort, dtype=np.int32), min(max(top, LEAST_COHORT), cohort)

    def moments(part: slice) -> Floats:
        scores = np.ascontiguousarray(score(np.arange(part.start, part.stop, dtype=np.int32), members))
        scores.partition(-top, axis=1)
        nearest = scores[:, -top:].astype(np.float64)
        return np.stack([nearest.mean(axis=1), np.maximum(nearest.std(axis=1), 1e-9)])

    return np.hstack(list(map_shards(moments, even_slices(count, max(1, _SCORES_AT_A_TIME // cohort)))))
