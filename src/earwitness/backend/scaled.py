"""Decode uncertainty where every covariance is a multiple of one shape, so that no test needs a factorisation.

One change of basis makes C + s · shape diagonal for every s, and log N(t; m, C + s · shape) is then linear in [m, m²,
1]. Enrolments are rounded to a few values of C, and each one's basis is found once for a back end.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from earwitness.backend.enrolment import STEPS_AN_OCTAVE, pool, speaker_posterior
from earwitness.backend.plda import Plda
from earwitness.backend.scatter import diagonalise
from earwitness.backend.scoring import Pairs, Sides, occurring
from earwitness.backend.uncertainty import Scaled
from earwitness.runtime.arrays import Floats, Integers, indices_by_label
from earwitness.runtime.progress import Advance, no_progress

_MOST_DOUBLE_MODELS = 20_000  # more are kept in float32, since a search reads every one
_MOST_CACHED = 256


class Diagonalised(NamedTuple):
    """This class holds a `basis` A in which Aᵀ C A = I and Aᵀ shape A = diag(`spread`), and log|C|."""

    spread: Floats
    basis: Floats
    log_determinant: float

    @classmethod
    def of(cls, covariance: Floats, shape: Floats) -> Diagonalised:
        """Diagonalise the covariance C and the shape together."""
        return cls(*diagonalise(shape, covariance), float(np.linalg.slogdet(covariance)[1]))

    def models(self, means: Floats, dtype: type = np.float64) -> Floats:
        """Return [m, m², 1] in this basis for each of the `means` (M, D), with shape (M, 2 D + 1)."""
        centres: Floats = (means @ self.basis).astype(dtype, copy=False)
        return np.hstack([centres, centres**2, np.ones((len(centres), 1), dtype)])

    def tests(self, tests: Scaled) -> Floats:
        """Return rows (T, 2 D + 1) whose product with `models` is log N(t; m, C + s · shape), without the 2π term."""
        tested, precisions = tests.means @ self.basis, 1 / (1 + tests.scales[:, None] * self.spread)
        constant = (np.log(precisions) - precisions * tested**2).sum(axis=1) - self.log_determinant
        return np.column_stack([precisions * tested, -precisions / 2, constant / 2])


@dataclass(frozen=True, eq=False)
class ScaledDecoder:
    """A decoder caches the changes of basis for one PLDA model and one `shape` (D, D) of uncertainty."""

    plda: Plda
    shape: Floats
    _groups: dict[tuple[int, float], tuple[Floats, Diagonalised]] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def pooling(self) -> tuple[Floats, Floats]:
        """Return the variances and the basis that diagonalise the shape against W, as `pool` needs them."""
        return diagonalise(self.shape, self.plda.within)

    def marginals(self, tests: Scaled) -> Floats:
        """Return each test's marginal log density, log N(t; μ, B + W + S), without the 2π term."""
        return self._total.tests(tests) @ self._total.models(self.plda.mean[None])[0]

    def group(self, count: int, scale: float) -> tuple[Floats, Diagonalised]:
        """Return the gain and the diagonalised C = P + W of enrolments whose N is (W + scale · shape) / count."""
        if (found := self._groups.get((count, scale))) is None:
            gain, spread = speaker_posterior(self.plda, (self.plda.within + scale * self.shape) / count)
            found = gain, Diagonalised.of(spread + self.plda.within, self.shape)
            if len(self._groups) < _MOST_CACHED:
                self._groups[count, scale] = found
        return found

    @cached_property
    def _total(self) -> Diagonalised:
        return Diagonalised.of(self.plda.between + self.plda.within, self.shape)


@dataclass(frozen=True, eq=False)
class ScaledModels:
    """This class holds enrolled models, in groups that share a basis.

    Each of the `parts` is one group's basis and its prepared models. Model i is row `places[i]` of the models in
    `parts[groups[i]]`.
    """

    decoder: ScaledDecoder
    groups: Integers
    places: Integers
    parts: list[tuple[Diagonalised, Floats]]

    @classmethod
    def enrol(
        cls, decoder: ScaledDecoder, recordings: Scaled, model_index: Integers, steps: int = STEPS_AN_OCTAVE
    ) -> Self:
        """Enrol models with N rounded as in `pool`. Recording i belongs to model `model_index[i]`."""
        plda = decoder.plda
        averages, counts, scales, groups = pool(plda, recordings, model_index, decoder.pooling, steps)
        places, parts = np.empty(len(groups), np.intp), []
        dtype = np.float32 if len(groups) > _MOST_DOUBLE_MODELS else np.float64
        for rows in indices_by_label(groups):
            gain, diagonalised = decoder.group(int(counts[rows[0]]), float(scales[rows[0]]))
            means, places[rows] = plda.mean + (averages[rows] - plda.mean) @ gain, np.arange(len(rows))
            parts.append((diagonalised, diagonalised.models(means, dtype)))
        return cls(decoder, groups, places, parts)

    def sides(self, group: int, tests: Scaled, marginals: Floats) -> Sides:
        """Prepare the tests for one group of models. `marginals` (T,) are those of `ScaledDecoder.marginals`."""
        diagonalised, models = self.parts[group]
        terms = diagonalised.tests(tests)
        terms[:, -1] -= marginals
        return Sides(models, terms.astype(models.dtype, copy=False))


class ScaledScoring(NamedTuple):
    """This `Scoring` applies uncertainty decoding to `ScaledModels`, one group of models at a time.

    A trial's score is log N(t; m, P + W + S) − log N(t; μ, B + W + S).
    """

    models: ScaledModels
    tests: Scaled
    advance: Advance = no_progress

    def pairs(self, pairs: Pairs) -> Floats:
        """Return the scores (N,) of the listed trials. A test is prepared only for the groups that it meets."""
        rows, test_index = occurring(pairs.tests)
        tests, scores = self.tests.select(rows), np.empty(len(test_index))
        marginals = self.models.decoder.marginals(tests)
        for trials in indices_by_label(self.models.groups[pairs.models]):
            models, (used, among_used) = pairs.models[trials], occurring(test_index[trials])
            sides = self.models.sides(self.models.groups[models[0]], tests.select(used), marginals[used])
            scores[trials] = sides.pairs(Pairs(self.models.places[models], among_used))
            self.advance(len(trials))
        return scores

    def block(self, models: Integers, tests: Integers) -> Floats:
        """Return the scores (M, T) of these models against these tests."""
        chosen = Scaled(self.tests.means[tests], self.tests.shape, self.tests.scales[tests])
        marginals, scores = self.models.decoder.marginals(chosen), np.empty((len(models), len(tests)))
        for rows in indices_by_label(self.models.groups[models]):
            sides = self.models.sides(self.models.groups[models[rows[0]]], chosen, marginals)
            scores[rows] = sides.models[self.models.places[models[rows]]] @ sides.tests.T
        return scores
