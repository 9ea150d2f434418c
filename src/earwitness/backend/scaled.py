"""Uncertainty decoding where every covariance is a multiple of one shape, so that no test needs a factorisation.

One change of basis makes C + s · shape diagonal for every s, and log N(t; m, C + s · shape) is then linear in
[m, m², 1]. Enrolments are rounded to a few values of C, and each one's basis is found once for a back end.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from earwitness.backend.enrolment import STEPS_AN_OCTAVE, pool, voice_posterior
from earwitness.backend.plda import Plda
from earwitness.backend.scatter import diagonalise
from earwitness.backend.scoring import Block, Pairs, Sides, occurring
from earwitness.backend.uncertainty import Scaled
from earwitness.runtime.arrays import Floats, Integers, indices_by_label
from earwitness.runtime.progress import Advance, no_progress

_MOST_DOUBLE_MODELS = 20_000  # more are kept in float32, since a search reads every one
_MOST_CACHED = 256


class Diagonalised(NamedTuple):
    """Aᵀ C A = I and Aᵀ shape A = diag(``spread``), with A the ``basis``."""

    spread: Floats
    basis: Floats
    log_determinant: float

    @classmethod
    def of(cls, covariance: Floats, shape: Floats) -> "Diagonalised":
        return cls(*diagonalise(shape, covariance), float(np.linalg.slogdet(covariance)[1]))

    def models(self, means: Floats, dtype: type = np.float64) -> Floats:
        centres: Floats = (means @ self.basis).astype(dtype, copy=False)
        return np.hstack([centres, centres**2, np.ones((len(centres), 1), dtype)])

    def tests(self, tests: Scaled, rows: Integers | slice = slice(None)) -> Floats:
        """Its product with ``models`` is log N(t; m, C + s · shape), less its 2π."""
        tested, precisions = tests.means[rows] @ self.basis, 1 / (1 + tests.scales[rows, None] * self.spread)
        constant = (np.log(precisions) - precisions * tested**2).sum(axis=1) - self.log_determinant
        return np.column_stack([precisions * tested, -precisions / 2, constant / 2])


@dataclass(frozen=True, eq=False)
class ScaledDecoder:
    plda: Plda
    shape: Floats
    _groups: dict[tuple[int, float], tuple[Floats, Diagonalised]] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def pooling(self) -> tuple[Floats, Floats]:
        return diagonalise(self.shape, self.plda.within)

    def anyone(self, tests: Scaled) -> Floats:
        """log N(t; μ, B + W + S), less its 2π."""
        return self._total.tests(tests) @ self._total.models(self.plda.mean[None])[0]

    def group(self, count: int, scale: float) -> tuple[Floats, Diagonalised]:
        """The gain and C = P + W of the enrolments whose N is (W + scale · shape) / count."""
        if (found := self._groups.get((count, scale))) is None:
            gain, spread = voice_posterior(self.plda, (self.plda.within + scale * self.shape) / count)
            found = gain, Diagonalised.of(spread + self.plda.within, self.shape)
            if len(self._groups) < _MOST_CACHED:
                self._groups[count, scale] = found
        return found

    @cached_property
    def _total(self) -> Diagonalised:
        return Diagonalised.of(self.plda.between + self.plda.within, self.shape)


@dataclass(frozen=True, eq=False)
class ScaledModels:
    """Model i is row ``places[i]`` of the sides in ``parts[groups[i]]``."""

    decoder: ScaledDecoder
    groups: Integers
    places: Integers
    parts: list[tuple[Diagonalised, Floats]]

    @classmethod
    def enrol(
        cls, decoder: ScaledDecoder, recordings: Scaled, model_index: Integers, steps: int = STEPS_AN_OCTAVE
    ) -> Self:
        plda = decoder.plda
        averages, counts, scales, groups = pool(plda, recordings, model_index, decoder.pooling, steps)
        places, parts = np.empty(len(groups), np.intp), []
        for rows in indices_by_label(groups):
            gain, own = decoder.group(int(counts[rows[0]]), float(scales[rows[0]]))
            voices, places[rows] = plda.mean + (averages[rows] - plda.mean) @ gain, np.arange(len(rows))
            parts.append((own, own.models(voices, np.float32 if len(groups) > _MOST_DOUBLE_MODELS else np.float64)))
        return cls(decoder, groups, places, parts)

    def scores(self, tests: Scaled, pairs: Pairs | Block, advance: Advance = no_progress) -> Floats:
        """log N(t; m, P + W + S) − log N(t; μ, B + W + S)."""
        rows, among = (pairs.tests, None) if isinstance(pairs, Block) else occurring(pairs.tests)
        tests = Scaled(tests.means[rows], tests.shape, tests.scales[rows])
        scores = np.empty((len(pairs.models), len(rows)) if among is None else len(among))
        anyone = self.decoder.anyone(tests)
        for trials in indices_by_label(self.groups[pairs.models]):
            models = pairs.models[trials]
            own, sides = self.parts[self.groups[models[0]]]
            used, tested = (np.arange(len(rows)),) * 2 if among is None else occurring(among[trials])
            against = own.tests(tests, used)
            against[:, -1] -= anyone[used]
            asked = type(pairs)(self.places[models], tested)
            scores[trials] = Sides(sides, against.astype(sides.dtype, copy=False)).pairs(asked)
            advance(len(trials))
        return scores
