"""Score uncertain tests, by uncertainty decoding, relative scoring, imputation or significance decoding.

A test t has its own covariance S, so its Gaussians must be factorised anew. But all the models of a group share that
factorisation, and then cost one triangular solve together. Only the listed trials are computed.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from earwitness.backend.enrolment import Enrolled
from earwitness.backend.plda import Plda
from earwitness.backend.scaled import Diagonalised
from earwitness.backend.scatter import diagonalise
from earwitness.backend.scoring import Pairs, Sides
from earwitness.backend.uncertainty import Scaled, Uncertain
from earwitness.runtime import packed
from earwitness.runtime.arrays import Floats, Integers, indices_by_label
from earwitness.runtime.device_thread import on_device_thread
from earwitness.runtime.devices import CPU, batch_size, current_device, like, namespace, to_device, to_host
from earwitness.runtime.progress import Advance, no_progress
from earwitness.runtime.threads import even_slices, for_each

_TESTS_A_TASK, _GAPS_AT_A_TIME = 24, 1 << 17  # on the processor
_GROUPS_AT_A_TIME = 256

type Group = tuple[Integers, Floats, Floats]  # some models' indices, their means, and their covariance


def decode(plda: Plda, models: Enrolled, tests: Uncertain, pairs: Pairs, advance: Advance = no_progress) -> Floats:
    """Score trials by PLDA with uncertainty decoding: log N(t; m, P + W + S) − log N(t; μ, B + W + S)."""
    scores, members = np.empty(len(pairs.models)), indices_by_label(models.groups)
    for part in even_slices(len(members), _GROUPS_AT_A_TIME):
        groups = []
        for rows in members[part]:
            means, covariance = models.posterior(rows, plda)
            groups.append((rows, means, covariance + plda.within))
        inside = ((models.groups >= part.start) & (models.groups < part.stop))[pairs.models]
        scores[inside] = _ratios(plda, groups, len(models.groups), tests, pairs.take(inside), advance)
    return scores


def decode_relative(
    plda: Plda, models: Floats, tests: Uncertain, pairs: Pairs, advance: Advance = no_progress
) -> Floats:
    """Score trials by relative scoring, which is plain if S = 0: log N(t; w, W + S) − log N(t; μ, B + W + S)."""
    return _ratios(plda, [(np.arange(len(models)), models, plda.within)], len(models), tests, pairs, advance)


def impute(
    plda: Plda,
    models: Floats,
    tests: Uncertain,
    pairs: Pairs,
    significance: bool = False,
    advance: Advance = no_progress,
) -> Floats:
    """Score trials by relative scoring, after moving the test toward each model w as far as its uncertainty allows.

        t̂ = t + S (S + W)⁻¹ (w − t)        log N(t̂; w, W + R) − log N(t̂; μ, B + W + R)

    Modified imputation has R = 0. Significance decoding keeps what remains of S: R = S − S (S + W)⁻¹ S. In the basis A
    where W = I and B = diag(ψ), with V = W A:

        w − t̂ = Vᵀ (S + W)⁻¹ (w − t)        R = I − Vᵀ (S + W)⁻¹ V
    """
    spread, basis = diagonalise(plda.between, plda.within)
    triangles = map(packed.pack, (plda.within, np.eye(len(spread)), np.diag(1 + spread)))
    arrays = _DeviceArrays(models, (models - plda.mean) @ basis, plda.within @ basis, 1 / (1 + spread), *triangles)
    constant = float(np.log1p(spread).sum())

    def score(tested: Floats, covariances: Floats, chosen: Integers) -> Floats:
        """Return the scores (B, K) of B tests, each against its K `chosen` models."""
        xp, (given, enrolled, into_basis, weights, within, identity, total) = namespace(tested), arrays.like(tested)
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
    """Return log N(t; m, C + S) − log N(t; μ, B + W + S) for trials of `count` models, each with its group's C."""
    means, group_index = np.zeros((count, len(plda.mean))), np.zeros(count, np.int16)
    for at, (rows, model_means, _) in enumerate(groups):
        means[rows], group_index[rows] = model_means, at
    total = plda.between + plda.within

    if isinstance(tests, Scaled):
        scores = np.empty(len(pairs.models))
        marginals = _diagonal_sides(plda.mean[None], total, tests).matrix()[0]
        for trials in indices_by_label(group_index[pairs.models]):
            models, tested, within = pairs.take(trials).compacted()
            sides = _diagonal_sides(means[models], groups[group_index[models[0]]][2], tests.select(tested))
            scores[trials] = sides.pairs(within)
            advance(len(trials))
        return scores - marginals[pairs.tests]

    group_covariances = np.stack([packed.pack(covariance) for *_, covariance in groups])
    arrays = _DeviceArrays(means, plda.mean, packed.pack(total), group_covariances)

    def conditional(tested: Floats, covariances: Floats, chosen: Integers) -> Floats:
        """Return log N(t; m, C + S) (B, K) for B tests, each against K `chosen` models of one group."""
        centres, _, _, shared = arrays.like(tested)
        gaps = centres[chosen]
        gaps -= tested[:, None]
        return _log_densities(gaps, covariances + shared[int(group_index[chosen[0, 0]])])

    def marginal(tested: Floats, covariances: Floats) -> Floats:
        _, centre, marginal_covariance, _ = arrays.like(tested)
        return _log_densities((tested - centre)[:, None], covariances + marginal_covariance)[:, 0]

    return _in_batches(tests, pairs, group_index, conditional, marginal, advance)


def _diagonal_sides(means: Floats, covariance: Floats, tests: Scaled) -> Sides:
    """Prepare sides whose products are log N(t; m, C + s · shape), without the 2π term."""
    diagonalised = Diagonalised.of(covariance, tests.shape)
    return Sides(diagonalised.models(means), diagonalised.tests(tests))


def _log_densities(gaps: Floats, covariances: Floats) -> Floats:
    """Return log N(gap; 0, C) (B, K), without the 2π term.

    `gaps` has shape (B, K, D), and `covariances` holds packed C (B, P). Both are overwritten.
    """
    packed.factorise(covariances)
    packed.whiten(covariances, gaps)
    return to_host(-namespace(gaps).vecdot(gaps, gaps) / 2 - packed.half_log_determinants(covariances)[:, None])


@on_device_thread
def _in_batches(
    tests: Uncertain,
    pairs: Pairs,
    groups: Integers,
    score: Callable[[Floats, Floats, Integers], Floats],
    test_term: Callable[[Floats, Floats], Floats] | None,
    advance: Advance,
) -> Floats:
    """Score the trials in batches of tests, making only a few covariances at a time.

    A trial's result is `score(tests, covariances, models)` minus `test_term(tests, covariances)`, if that is given. The
    tests have shape (B, D), their covariances are packed, and the models (B, K) of one call all belong to one of the
    `groups`.
    """
    scores, by_test = np.empty(len(pairs.models)), indices_by_label(pairs.tests)
    most_tests, most_gaps = _TESTS_A_TASK, _GAPS_AT_A_TIME
    if current_device() != CPU:  # a test's covariance may be much larger before it is projected
        most_tests, most_gaps = batch_size(32 * tests.means.shape[1] ** 2), batch_size(8)

    def task(part: slice) -> None:
        """Fill in the scores of all the trials of one batch of tests."""
        trials = np.concatenate(by_test[part])
        rows, places = np.unique(pairs.tests[trials], return_inverse=True)
        covariances = packed.pack(to_device(tests.covariances(rows)))
        means = like(tests.means[rows], covariances)
        for members in indices_by_label(groups[pairs.models[trials]]):
            for batch, grid in _grids(places[members], most_gaps // means.shape[1]):
                chosen = trials[members[grid]]
                scores[chosen] = score(means[batch], covariances[batch], pairs.models[chosen].astype(np.intp))
        if test_term:
            scores[trials] -= test_term(means, covariances)[places]
        advance(len(trials))

    for_each(task, even_slices(len(by_test), most_tests))
    return scores


def _grids(places: Integers, most: int) -> Iterator[tuple[Integers, Integers]]:
    """Yield batches of the distinct values in the sorted `places`, each with its positions in `places` (B, K).

    A row with fewer than K positions repeats its last one.
    """
    distinct, starts, counts = np.unique(places, return_index=True, return_counts=True)
    order = np.argsort(counts, kind="stable")
    for part in even_slices(len(order), max(1, most // int(counts.max()))):
        batch = order[part]
        yield distinct[batch], starts[batch, None] + np.minimum(np.arange(counts[batch].max()), counts[batch, None] - 1)


class _DeviceArrays:
    """This cache keeps some arrays in the floating-point type and on the device of the tests."""

    def __init__(self, *arrays: Floats) -> None:
        self._arrays, self._made = arrays, dict[object, list[Floats]]()

    def like(self, other: Floats) -> list[Floats]:
        """Return the arrays in the type and on the device of `other`."""
        if other.dtype not in self._made:
            self._made[other.dtype] = [like(array, other) for array in self._arrays]
        return self._made[other.dtype]
