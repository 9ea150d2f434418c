"""Score vectors that have no uncertainty. Both sides are prepared once, so that a trial's score is one dot product."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from earwitness.backend.plda import Plda
from earwitness.backend.projection import length_normalise
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.runtime.device_thread import on_device_thread
from earwitness.runtime.devices import columns, like, to_device, to_host

_BELOW_ONE = 0.9999  # keeps the z of two equal embeddings finite
_DENSE_GAIN = 60  # how many entries of a matrix product cost as much as one gathered dot product
_SCORES_AT_A_TIME = 1 << 23  # entries of the score matrix held at a time


class Pairs(NamedTuple):
    """This class lists N trials.

    Attributes:
        models: Each trial's index among the models (N,).
        tests: Each trial's index among the tests (N,).
    """

    models: Integers
    tests: Integers

    @classmethod
    def every(cls, models: int, tests: int) -> Pairs:
        """List all the trials, in the order of a (models, tests) matrix."""
        return cls.grid(np.arange(models, dtype=np.int32), np.arange(tests, dtype=np.int32))

    @classmethod
    def grid(cls, models: Integers, tests: Integers) -> Pairs:
        """List the trials of each of these models against each of these tests, one model after another."""
        return cls(models.repeat(len(tests)), np.tile(tests, len(models)))

    def take(self, trials: Flags | Integers) -> Pairs:
        """Select some of the trials."""
        return self if trials.dtype == bool and trials.all() else Pairs(self.models[trials], self.tests[trials])

    def compacted(self) -> tuple[Integers, Integers, Pairs]:
        """Return the models and the tests that occur, and the trials as indices among those."""
        (models, among_models), (tests, among_tests) = map(occurring, self)
        return models, tests, Pairs(among_models, among_tests)


class Scoring(Protocol):
    """A scoring holds prepared models and tests, and scores either a list of trials or a whole block of them."""

    def pairs(self, pairs: Pairs, /) -> Floats:
        """Return the scores (N,) of the listed trials."""

    def block(self, models: Integers, tests: Integers) -> Floats:
        """Return the scores (M, T) of each of these models (M,) against each of these tests (T,)."""


class PairwiseScoring(NamedTuple):
    """This `Scoring` wraps a function that scores only lists of trials."""

    pairs: Callable[[Pairs], Floats]

    def block(self, models: Integers, tests: Integers) -> Floats:
        """Return the scores (M, T) of these models against these tests, by listing every trial."""
        return self.pairs(Pairs.grid(models, tests)).reshape(len(models), -1)


def occurring(indices: Integers) -> tuple[Integers, Integers]:
    """Return the distinct indices in rising order, and the position of each given index among those."""
    occurs = np.zeros(int(indices.max()) + 1, bool)
    occurs[indices] = True
    return np.flatnonzero(occurs), indices if occurs.all() else (occurs.cumsum(dtype=np.int32) - 1)[indices]


@dataclass(frozen=True, eq=False)
class Sides:
    """This class holds prepared models and tests, such that a trial's score is the dot product of their rows.

    Attributes:
        models: The prepared models (M, F).
        tests: The prepared tests (T, F).
    """

    models: Floats
    tests: Floats

    def matrix(self) -> Floats:
        """Score every model against every test.

        Returns:
            The scores (M, T).
        """
        return self.models @ self.tests.T

    def block(self, models: Integers, tests: Integers) -> Floats:
        """Score some of the models against some of the tests.

        Args:
            models: Indices among the models.
            tests: Indices among the tests.

        Returns:
            The scores, with a row for each of those models and a column for each of those tests.
        """
        return self.models[models] @ self.tests[tests].T

    @on_device_thread
    def pairs(self, pairs: Pairs) -> Floats:
        """Score the listed trials, at a cost that follows the list's length however sparse it is.

        Args:
            pairs: The N trials.

        Returns:
            The scores (N,).
        """
        models, tests = pairs
        scores = np.empty(len(models))
        if len(models) * _DENSE_GAIN < len(self.models) * len(self.tests):
            for at in range(0, len(models), 256):
                part = slice(at, at + 256)
                scores[part] = np.vecdot(self.models[models[part]], self.tests[tests[part]])
            return scores
        height = max(1, _SCORES_AT_A_TIME // len(self.tests))
        all_tests = to_device(self.tests.astype(np.result_type(self.models, self.tests), copy=False))
        for top in range(0, len(self.models), height):
            inside = (models >= top) & (models < top + height) if height < len(self.models) else slice(None)
            places = (models[inside] - top).astype(np.intp, copy=False) * len(self.tests) + tests[inside]
            matrix = like(self.models[top : top + height], all_tests) @ all_tests.T
            scores[inside] = to_host(columns(matrix.reshape(-1), places))
            del matrix  # or it would stay in memory while the next is made
        return scores


class FisherScoring(NamedTuple):
    """This `Scoring` gives Fisher's z, artanh(cosine).

    Cosines crowd together as they near 1, which is where a shared condition puts them. Their z has much the same spread
    at any mean, so a calibration that is linear in it holds over a wider range.
    """

    cosines: Scoring

    def pairs(self, pairs: Pairs) -> Floats:
        return np.arctanh(_BELOW_ONE * self.cosines.pairs(pairs))

    def block(self, models: Integers, tests: Integers) -> Floats:
        return np.arctanh(_BELOW_ONE * self.cosines.block(models, tests))


def cosine_sides(models: Floats, tests: Floats) -> Sides:
    """Prepare models (M, D) and tests (T, D) for cosine scoring."""
    return Sides(length_normalise(models), length_normalise(tests))


def plda_sides(plda: Plda, models: Floats, tests: Floats, counts: Integers | int = 1) -> Sides:
    """Prepare models and tests for scoring by PLDA's log-likelihood ratio.

    In PLDA's diagonal space, n recordings with mean ū leave the speaker at N(m, p) in each dimension:

        p = ψ / (1 + n ψ)        m = n p ū
        score = Σ log N(t; m, 1 + p) − log N(t; 0, 1 + ψ)

    This is exact for any n, and it is linear in [t, t², 1].

    Args:
        plda: The PLDA model.
        models: The mean of each model's enrolment vectors (M, D).
        tests: The test vectors (T, D).
        counts: n, the number of vectors in each mean, as one number or with shape (M,).

    Returns:
        The prepared sides, whose `matrix` or `pairs` gives the scores.
    """
    spread, basis = plda.diagonal
    enrolled, tested = (models - plda.mean) @ basis, (tests - plda.mean) @ basis
    recordings = np.broadcast_to(counts, len(models))[:, None]
    uncertainty = spread / (1 + recordings * spread)
    centres, same, different = recordings * uncertainty * enrolled, 1 + uncertainty, 1 + spread
    constant = (np.log(different / same) - centres**2 / same).sum(axis=1, keepdims=True) / 2
    return Sides(
        np.hstack([centres / same, (1 / different - 1 / same) / 2, constant]),
        np.hstack([tested, tested**2, np.ones((len(tests), 1))]),
    )


def kaldi_normalised(plda: Plda, vectors: Floats, counts: Integers | int = 1) -> Floats:
    """Normalise length as Kaldi does: scale each mean of n recordings about μ until u² / (ψ + 1 / n) averages 1."""
    spread, basis = plda.diagonal
    offsets = vectors - plda.mean
    squares = ((offsets @ basis) ** 2 / (spread + 1 / np.broadcast_to(counts, len(vectors))[:, None])).mean(axis=1)
    return plda.mean + offsets / np.sqrt(np.where(squares > 0, squares, 1))[:, None]
