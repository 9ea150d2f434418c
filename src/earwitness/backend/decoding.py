"""Scorers for uncertain tests: uncertainty decoding, relative scoring, imputation and significance decoding.

A test t has its own covariance S, so its Gaussians must be factorised anew. But all the models of a group
share that factorisation, and then cost one triangular solve together. Only the listed trials are computed.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from earwitness import packed
from earwitness.arrays import Floats, Integers, runs
from earwitness.backend.enrolment import Enrolled
from earwitness.backend.plda import Plda
from earwitness.backend.scaled import Diagonalised
from earwitness.backend.scatter import diagonalise
from earwitness.backend.scoring import Pairs, Sides
from earwitness.backend.uncertainty import Scaled, Uncertain
from earwitness.parallel import even_slices, for_each
from earwitness.progress import Advance, unwatched

_TESTS_A_TASK = 24
_GROUPS_AT_A_TIME = 256

Group: TypeAlias = tuple[Integers, Floats, Floats]  # some models' indices, their means, and their covariance


def decode(plda: Plda, models: Enrolled, tests: Uncertain, pairs: Pairs, advance: Advance = unwatched) -> Floats:
    """PLDA with uncertainty decoding:  log N(t; m, P + W + S) − log N(t; μ, B + W + S)."""
    scores, members = np.empty(len(pairs.models)), runs(models.groups)
    for part in even_slices(len(members), _GROUPS_AT_A_TIME):
        groups = []
        for rows in members[part]:
            voices, spread = models.posterior(rows, plda)
            groups.append((rows, voices, spread + plda.within))
        inside = ((models.groups >= part.start) & (models.groups < part.stop))[pairs.models]
        scores[inside] = _ratios(plda, groups, len(models.groups), tests, pairs.take(inside), advance)
    return scores


def decode_relative(plda: Plda, models: Floats, tests: Uncertain, pairs: Pairs, advance: Advance = unwatched) -> Floats:
    """Relative scoring, plain if S = 0:  log N(t; w, W + S) − log N(t; μ, B + W + S)."""
    return _ratios(plda, [(np.arange(len(models)), models, plda.within)], len(models), tests, pairs, advance)


def impute(
    plda: Plda, models: Floats, tests: Uncertain, pairs: Pairs, significance: bool = False, advance: Advance = unwatched
) -> Floats:
    """Relative scoring of the test as moved toward each model w, as far as its uncertainty allows.

        t̂ = t + S (S + W)⁻¹ (w − t)        log N(t̂; w, W + R) − log N(t̂; μ, B + W + R)

    Modified imputation has R = 0. Significance decoding keeps what remains of S: R = S − S (S + W)⁻¹ S.
    In the basis A where W = I and B = diag(ψ), with V = W A:

        w − t̂ = Vᵀ (S + W)⁻¹ (w − t)        R = I − Vᵀ (S + W)⁻¹ V
    """
    spread, basis = diagonalise(plda.between, plda.within)
    within, identity, total = map(packed.pack, (plda.within, np.eye(len(spread)), np.diag(1 + spread)))
    arrays = _in_both_types(models, (models - plda.mean) @ basis, plda.within @ basis, 1 / (1 + spread))

    def score(test: Floats, covariance: Floats, chosen: Integers) -> Floats:
        given, enrolled, into_basis, weights = arrays[test.dtype]
        factor, gaps = (covariance + within).astype(test.dtype)[None], given[chosen]
        gaps -= test
        packed.factorise(factor)
        if significance or len(gaps) > len(test):  # with many models, an inverse beats two triangular solves
            packed.invert(factor)
            gaps = gaps @ (gain := packed.unpack(factor[0]) @ into_basis)
        else:
            packed.solve(factor, gaps[None])
            gaps = gaps @ into_basis
        imputed = enrolled[chosen]
        imputed -= gaps
        if significance:
            remaining = identity - packed.pack(into_basis.T @ gain)
            return _log_densities(gaps, identity + remaining) - _log_densities(imputed, total + remaining)
        return (np.square(imputed, out=imputed) @ weights - np.vecdot(gaps, gaps) + np.log1p(spread).sum()) / 2

    return _test_by_test(tests, pairs, score, advance)


def _ratios(
    plda: Plda, groups: Sequence[Group], count: int, tests: Uncertain, pairs: Pairs, advance: Advance
) -> Floats:
    """log N(t; m, C + S) − log N(t; μ, B + W + S), for ``count`` models, each with its group's C."""
    means, owners = np.zeros((count, len(plda.mean))), np.zeros(count, np.int16)
    for at, (rows, voices, _) in enumerate(groups):
        means[rows], owners[rows] = voices, at
    total = plda.between + plda.within

    if isinstance(tests, Scaled):
        scores, everyone = np.empty(len(pairs.models)), np.arange(len(tests.means))
        anyone = _diagonal_sides(plda.mean[None], total, tests, everyone).matrix()[0]
        for trials in runs(owners[pairs.models]):
            models, tested, within = pairs.take(trials).compacted()
            sides = _diagonal_sides(means[models], groups[owners[models[0]]][2], tests, tested)
            scores[trials] = sides.pairs(within)
            advance(len(trials))
        return scores - anyone[pairs.tests]

    shared, anyones, centres = (
        [packed.pack(covariance) for *_, covariance in groups],
        packed.pack(total),
        _in_both_types(means),
    )

    def score(test: Floats, covariance: Floats, chosen: Integers) -> Floats:
        scores = np.empty(len(chosen))
        for part in runs(owners[chosen]):
            gaps = centres[test.dtype][0][chosen[part]]
            gaps -= test
            scores[part] = _log_densities(gaps, shared[owners[chosen[part[0]]]] + covariance)
        return scores - _log_densities((test - plda.mean).astype(test.dtype)[None], anyones + covariance)

    return _test_by_test(tests, pairs, score, advance)


def _diagonal_sides(means: Floats, covariance: Floats, tests: Scaled, rows: Integers) -> Sides:
    own = Diagonalised.of(covariance, tests.shape)
    return Sides(own.models(means), own.tests(tests, rows))


def _log_densities(gaps: Floats, covariance: Floats) -> Floats:
    """log N(gap; 0, C), less its 2π, for ``gaps`` (K, D), which are overwritten, and a packed C."""
    factor = covariance.astype(gaps.dtype)[None]
    packed.factorise(factor)
    packed.whiten(factor, gaps[None])
    return -np.vecdot(gaps, gaps) / 2 - np.log(factor[0, packed.diagonal(factor)]).sum(dtype=np.float64)


def _test_by_test(
    tests: Uncertain, pairs: Pairs, score: Callable[[Floats, Floats, Integers], Floats], advance: Advance
) -> Floats:
    """Call ``score(test, its packed covariance, its models)``, making a few covariances at a time."""
    scores, by_test = np.empty(len(pairs.models)), runs(pairs.tests)

    def task(part: slice) -> None:
        rows = pairs.tests[[trials[0] for trials in by_test[part]]]
        for row, covariance, trials in zip(rows, packed.pack(tests.covariances(rows)), by_test[part], strict=True):
            scores[trials] = score(tests.means[row].astype(covariance.dtype), covariance, pairs.models[trials])
            advance(len(trials))

    for_each(task, even_slices(len(by_test), _TESTS_A_TASK))
    return scores


def _in_both_types(*arrays: Floats) -> dict[np.dtype, list[Floats]]:
    return {np.dtype(kind): [array.astype(kind) for array in arrays] for kind in (np.float32, np.float64)}
