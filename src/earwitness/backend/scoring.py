"""Scorers for certain vectors. Each prepares both sides once, so that a trial's score is one dot product."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from earwitness.backend.plda import Plda
from earwitness.backend.projection import length_normalise
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.runtime.devices import columns, like, to_device, to_host

_DENSE_GAIN = 60  # how many entries of a matrix product cost as much as one gathered dot product
_BLOCK = 1 << 23  # entries of the score matrix held at a time


class Pairs(NamedTuple):
    """N trials, as each one's index among the models (N,) and among the tests (N,)."""

    models: Integers
    tests: Integers

    @classmethod
    def every(cls, models: int, tests: int) -> "Pairs":
        """All the trials, in the order of a (models, tests) matrix."""
        return cls(*np.indices((models, tests), np.int32).reshape(2, -1))

    def take(self, trials: Flags | Integers) -> "Pairs":
        return self if trials.dtype == bool and trials.all() else Pairs(self.models[trials], self.tests[trials])

    def compacted(self) -> tuple[Integers, Integers, "Pairs"]:
        """The models and the tests that occur, and the trials as indices among those."""
        (models, among_models), (tests, among_tests) = map(occurring, self)
        return models, tests, Pairs(among_models, among_tests)


class Block(NamedTuple):
    """Every one of these models (M,) against every one of these tests (T,). Its scores are (M, T)."""

    models: Integers
    tests: Integers

    def scored(self, score: Callable[[Pairs], Floats]) -> Floats:
        """By a scorer that takes only lists of trials."""
        listed = Pairs(self.models.repeat(len(self.tests)), np.tile(self.tests, len(self.models)))
        return score(listed).reshape(len(self.models), -1)


def occurring(indices: Integers) -> tuple[Integers, Integers]:
    """The distinct indices, and each one's place among those."""
    occurs = np.zeros(int(indices.max()) + 1, bool)
    occurs[indices] = True
    return np.flatnonzero(occurs), indices if occurs.all() else (occurs.cumsum(dtype=np.int32) - 1)[indices]


@dataclass(frozen=True, eq=False)
class Sides:
    """``models`` (M, F) and ``tests`` (T, F), such that the score of trial (m, t) is their rows' product."""

    models: Floats
    tests: Floats

    def matrix(self) -> Floats:
        """Every model against every test: (M, T)."""
        return self.models @ self.tests.T

    def pairs(self, pairs: Pairs | Block) -> Floats:
        """The listed trials only, at a cost that follows the list's length however sparse it is."""
        models, tests = pairs
        if isinstance(pairs, Block):
            return self.models[models] @ self.tests[tests].T
        scores = np.empty(len(models))
        if len(models) * _DENSE_GAIN < len(self.models) * len(self.tests):
            for at in range(0, len(models), 256):
                part = slice(at, at + 256)
                scores[part] = np.vecdot(self.models[models[part]], self.tests[tests[part]])
            return scores
        height, every = (
            max(1, _BLOCK // len(self.tests)),
            to_device(self.tests.astype(np.result_type(self.models, self.tests), copy=False)),
        )
        for top in range(0, len(self.models), height):
            inside = (models >= top) & (models < top + height) if height < len(self.models) else slice(None)
            places = (models[inside] - top).astype(np.intp, copy=False) * len(self.tests) + tests[inside]
            scores[inside] = to_host(
                columns((like(self.models[top : top + height], every) @ every.T).reshape(-1), places)
            )
        return scores


def cosine_sides(models: Floats, tests: Floats) -> Sides:
    return Sides(length_normalise(models), length_normalise(tests))


def plda_sides(plda: Plda, models: Floats, tests: Floats, counts: Integers | int = 1) -> Sides:
    """Log-likelihood ratios for models (M, D) that are each the mean of ``counts`` recordings.

    In PLDA's diagonal space, n recordings with mean ū leave the speaker at N(m, p) in each dimension:

        p = ψ / (1 + n ψ)        m = n p ū
        score = Σ log N(t; m, 1 + p) − log N(t; 0, 1 + ψ)

    This is exact for any n, and it is linear in [t, t², 1].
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
    """Kaldi's length normalisation: scale each mean of n recordings about μ until u² / (ψ + 1 / n) averages 1."""
    spread, basis = plda.diagonal
    offsets = vectors - plda.mean
    squares = ((offsets @ basis) ** 2 / (spread + 1 / np.broadcast_to(counts, len(vectors))[:, None])).mean(axis=1)
    return plda.mean + offsets / np.sqrt(np.where(squares > 0, squares, 1))[:, None]
