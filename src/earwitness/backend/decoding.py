"""Scorers for uncertain tests: uncertainty decoding, relative scoring, imputation and significance decoding.

A test t has its own covariance S, so its Gaussians must be factorised anew. But all the models of a group
share that factorisation, and then cost one triangular solve together. Only the listed trials are computed.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from earwitness.backend.enrolment import Enrolled
from earwitness.backend.plda import Plda
from earwitness.backend.scaled import Diagonalised
from earwitness.backend.scatter import diagonalise
from earwitness.backend.scoring import Pairs, Sides
from earwitness.backend.uncertainty import Scaled, Uncertain
from earwitness.runtime import packed
from earwitness.runtime.arrays import Floats, Integers, indices_by_label
from earwitness.runtime.devices import CPU, current_device, like, namespace, to_device, to_host
from earwitness.runtime.progress import Advance, no_progress
from earwitness.runtime.threads import even_slices, for_each

_TESTS_A_TASK, _GAPS_AT_A_TIME = (24, 256), (1 << 17, 1 << 25)  # on the processor, and on a GPU
_GROUPS_AT_A_TIME = 256

Group: TypeAlias = tuple[Integers, Floats, Floats]  # some models' indices, their means, and their covariance


def decode(plda: Plda, models: Enrolled, tests: Uncertain, pairs: Pairs, advance: Advance = no_progress) -> Floats:
    """PLDA with uncertainty decoding:  log N(t; m, P + W + S) − log N(t; μ, B + W + S)."""
    scores, members = np.empty(len(pairs.models)), indices_by_label(models.groups)
    for part in even_slices(len(members), _GROUPS_AT_A_TIME):
        groups = []
        for rows in members[part]:
            voices, spread = models.posterior(rows, plda)
            groups.append((rows, voices, spread + plda.within))
        inside = ((models.groups >= part.start) & (models.groups < part.stop))[pairs.models]
        scores[inside] = _ratios(plda, groups, len(models.groups), tests, pairs.take(inside), advance)
    return scores


def decode_relative(
    plda: Plda, models: Floats, tests: Uncertain, pairs: Pairs, advance: Advance = no_progress
) -> Floats:
    """Relative scoring, plain if S = 0:  log N(t; w, W + S) − log N(t; μ, B + W + S)."""
    return _ratios(plda, [(np.arange(len(models)), models, plda.within)], len(models), tests, pairs, advance)


def impute(
    plda: Plda,
    models: Floats,
    tests: Uncertain,
    pairs: Pairs,
    significance: bool = False,
    advance: Advance = no_progress,
) -> Floats:
    """Relative scoring of the test as moved toward each model w, as far as its uncertainty allows.

        t̂ = t + S (S + W)⁻¹ (w − t)        log N(t̂; w, W + R) − log N(t̂; μ, B + W + R)

    Modified imputation has R = 0. Significance decoding keeps what remains of S: R = S − S (S + W)⁻¹ S.
    In the basis A where W = I and B = diag(ψ), with V = W A:

        w − t̂ = Vᵀ (S + W)⁻¹ (w − t)        R = I − Vᵀ (S + W)⁻¹ V
    """
    spread, basis = diagonalise(plda.between, plda.within)
    triangles = map(packed.pack, (plda.within, np.eye(len(spread)), np.diag(1 + spread)))
    copies = _Copies(models, (models - plda.mean) @ basis, plda.within @ basis, 1 / (1 + spread), *triangles)
    constant = float(np.log1p(spread).sum())

    def score(tested: Floats, covariances: Floats, chosen: Integers) -> Floats:
        xp, (given, enrolled, into_basis, weights, within, identity, total) = namespace(tested), copies.like(tested)
        factors, gaps = covariances + within, given[chosen]
        gaps -= tested[:, None]
        packed.factorise(factors)
        if significance or chosen.shape[1] > len(spread):  # with many models, an inverse beats two triangular solves
            packed.invert(factors)
            gaps = gaps @ (gains := packed.unpack(factors) @ into_basis)
        else:
            packed.solve(factors, gaps)
            gaps = gaps @ into_basis
        imputed = enrolled[chosen]
        imputed -= gaps
        if significance:
            remaining = identity - packed.pack(into_basis.T @ gains)
            return _log_densities(gaps, identity + remaining) - _log_densities(imputed, total + remaining)
        imputed *= imputed
        return to_host(imputed @ weights - xp.vecdot(gaps, gaps) + constant) / 2

    return _in_batches(tests, pairs, np.zeros(len(models), np.int16), score, None, advance)


def _ratios(
    plda: Plda, groups: Sequence[Group], count: int, tests: Uncertain, pairs: Pairs, advance: Advance
) -> Floats:
    """log N(t; m, C + S) − log N(t; μ, B + W + S), for ``count`` models, each with its group's C."""
    means, model_index = np.zeros((count, len(plda.mean))), np.zeros(count, np.int16)
    for at, (rows, voices, _) in enumerate(groups):
        means[rows], model_index[rows] = voices, at
    total = plda.between + plda.within

    if isinstance(tests, Scaled):
        scores, everyone = np.empty(len(pairs.models)), np.arange(len(tests.means))
        anyone = _diagonal_sides(plda.mean[None], total, tests, everyone).matrix()[0]
        for trials in indices_by_label(model_index[pairs.models]):
            models, tested, within = pairs.take(trials).compacted()
            sides = _diagonal_sides(means[models], groups[model_index[models[0]]][2], tests, tested)
            scores[trials] = sides.pairs(within)
            advance(len(trials))
        return scores - anyone[pairs.tests]

    copies = _Copies(means, plda.mean, packed.pack(total), np.stack([packed.pack(own) for *_, own in groups]))

    def same(tested: Floats, covariances: Floats, chosen: Integers) -> Floats:
        centres, _, _, shared = copies.like(tested)
        gaps = centres[chosen]
        gaps -= tested[:, None]
        return _log_densities(gaps, covariances + shared[int(model_index[chosen[0, 0]])])

    def other(tested: Floats, covariances: Floats) -> Floats:
        _, centre, anyones, _ = copies.like(tested)
        return _log_densities((tested - centre)[:, None], covariances + anyones)[:, 0]

    return _in_batches(tests, pairs, model_index, same, other, advance)


def _diagonal_sides(means: Floats, covariance: Floats, tests: Scaled, rows: Integers) -> Sides:
    own = Diagonalised.of(covariance, tests.shape)
    return Sides(own.models(means), own.tests(tests, rows))


def _log_densities(gaps: Floats, covariances: Floats) -> Floats:
    """log N(gap; 0, C) (B, K), less its 2π, for ``gaps`` (B, K, D) and packed C (B, P). Both are overwritten."""
    packed.factorise(covariances)
    packed.whiten(covariances, gaps)
    return to_host(-namespace(gaps).vecdot(gaps, gaps) / 2 - packed.log_roots(covariances)[:, None])


def _in_batches(
    tests: Uncertain,
    pairs: Pairs,
    groups: Integers,
    score: Callable[[Floats, Floats, Integers], Floats],
    less: Callable[[Floats, Floats], Floats] | None,
    advance: Advance,
) -> Floats:
    """Each trial's ``score(tests (B, D), their packed covariances, their models (B, K))``, ``less`` a term of its test.

    Covariances are made a few at a time. The models of one call are all of one of the ``groups``.
    """
    scores, by_test, on_gpu = np.empty(len(pairs.models)), indices_by_label(pairs.tests), current_device() != CPU

    def task(part: slice) -> None:
        trials = np.concatenate(by_test[part])
        rows, places = np.unique(pairs.tests[trials], return_inverse=True)
        covariances = packed.pack(to_device(tests.covariances(rows)))
        means = like(tests.means[rows], covariances)
        for members in indices_by_label(groups[pairs.models[trials]]):
            for own, grid in _grids(places[members], _GAPS_AT_A_TIME[on_gpu] // means.shape[1]):
                chosen = trials[members[grid]]
                scores[chosen] = score(means[own], covariances[own], pairs.models[chosen].astype(np.intp))
        if less:
            scores[trials] -= less(means, covariances)[places]
        advance(len(trials))

    for_each(task, even_slices(len(by_test), _TESTS_A_TASK[on_gpu]))
    return scores


def _grids(places: Integers, most: int) -> Iterator[tuple[Integers, Integers]]:
    """Some of the distinct ``places``, which rise, and where each stands (B, K). A short row repeats its last."""
    distinct, starts, counts = np.unique(places, return_index=True, return_counts=True)
    order = np.argsort(counts, kind="stable")
    for part in even_slices(len(order), max(1, most // int(counts.max()))):
        own = order[part]
        yield distinct[own], starts[own, None] + np.minimum(np.arange(counts[own].max()), counts[own, None] - 1)


class _Copies:
    """Some arrays, kept in the type and on the device of the tests."""

    def __init__(self, *arrays: Floats) -> None:
        self._arrays, self._made = arrays, dict[object, list[Floats]]()

    def like(self, other: Floats) -> list[Floats]:
        if other.dtype not in self._made:
            self._made[other.dtype] = [like(array, other) for array in self._arrays]
        return self._made[other.dtype]
