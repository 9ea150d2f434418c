import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_normal

from earwitness.extractors.gmm import DiagonalGmm
from earwitness.extractors.settings import ExtractorSettings
from earwitness.extractors.statistics import Statistics
from earwitness.extractors.subspace import Subspace, maximise, rebased, standard_basis
from earwitness.extractors.subspace_training import em_step, train_subspace
from earwitness.runtime import packed

COMPONENTS, FEATURES = 6, 5
WEIGHTS = np.full(COMPONENTS, 1 / COMPONENTS)


def draw(loadings, recordings, rng, frames=8):
    """Whitened statistics from the model: f = n T w + √n ε."""
    counts = rng.gamma(2, frames / 2, (recordings, len(loadings)))
    latent = rng.standard_normal((recordings, loadings.shape[2]))
    noise = rng.standard_normal((recordings, *loadings.shape[:2]))
    first = counts[..., None] * np.einsum("cdr,nr->ncd", loadings, latent) + np.sqrt(counts)[..., None] * noise
    return Statistics(counts, first, np.zeros(recordings))


def naive_posterior(loadings, counts, first):
    supervector = loadings.reshape(-1, loadings.shape[2])
    occupancy = np.diag(np.repeat(counts, loadings.shape[1]))
    covariance = np.linalg.inv(np.eye(loadings.shape[2]) + supervector.T @ occupancy @ supervector)
    return covariance @ supervector.T @ first.ravel(), covariance


@given(st.integers(0, 2**32 - 1), st.integers(1, 12), st.sampled_from([np.float32, np.float64]))
def test_packed_algebra_equals_numpys(seed, size, dtype):
    rng = np.random.default_rng(seed)
    factors, rows = rng.standard_normal((3, 3 * size + 5, size)), rng.standard_normal((3, 2, size))
    matrices, triangles = factors.mT @ factors, np.zeros((3, packed.packed_size(size)), dtype)
    close = {"atol": 1e-4 if dtype is np.float32 else 1e-12}
    packed.add_products(triangles, factors.astype(dtype))
    np.testing.assert_allclose(packed.unpack(triangles), matrices, **close)
    packed.factorise(triangles)
    packed.solve(triangles, solved := rows.astype(dtype))
    np.testing.assert_allclose(solved, rows @ np.linalg.inv(matrices), **close)
    packed.invert(triangles)
    np.testing.assert_allclose(packed.unpack(triangles), np.linalg.inv(matrices), **close)


def test_packed_routines_refuse_what_lapack_would_overrun():
    with pytest.raises(ValueError, match="contiguous"):
        packed.solve(np.ones((2, 6)), np.ones((2, 1, 2)))
    with pytest.raises(ValueError, match="contiguous"):
        packed.solve(np.ones((2, 6)), np.ones((2, 1, 3), np.float32))
    with pytest.raises(np.linalg.LinAlgError):
        packed.factorise(-np.ones((1, 6)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 1e-4)])
@pytest.mark.parametrize("rank", [1, 4, 7])
def test_the_posterior_equals_the_supervector_formula(rng, dtype, tolerance, rank):
    loadings = rng.normal(0, 0.5, (COMPONENTS, FEATURES, rank))
    statistics = draw(loadings, 9, rng)
    posterior = Subspace(loadings.astype(dtype)).posterior(statistics, covariances=True)
    for row in range(9):
        mean, covariance = naive_posterior(loadings, statistics.counts[row], statistics.first[row])
        np.testing.assert_allclose(posterior.means[row], mean, atol=tolerance)
        np.testing.assert_allclose(packed.unpack(posterior.covariances[row]), covariance, atol=tolerance)


def test_the_gain_is_a_ratio_of_marginal_likelihoods(rng):
    loadings = rng.normal(0, 0.5, (COMPONENTS, FEATURES, 3))
    statistics = draw(loadings, 1, rng)
    occupancy, first = np.diag(np.repeat(statistics.counts[0], FEATURES)), statistics.first[0].ravel()
    shift = occupancy @ loadings.reshape(-1, 3)
    with_subspace, without = (multivariate_normal(cov=occupancy + shift @ shift.T), multivariate_normal(cov=occupancy))
    expected = with_subspace.logpdf(first) - without.logpdf(first)
    assert Subspace(loadings).posterior(statistics).gains[0] == pytest.approx(expected)


def test_the_update_equals_a_naive_one(rng):
    loadings = rng.normal(0, 0.5, (COMPONENTS, FEATURES, 4))
    shards = [draw(loadings, 15, rng), draw(loadings, 10, rng)]
    weighted, cross = np.zeros((COMPONENTS, 4, 4)), np.zeros_like(loadings)
    for shard in shards:
        for counts, first in zip(shard.counts, shard.first, strict=True):
            mean, covariance = naive_posterior(loadings, counts, first)
            weighted += counts[:, None, None] * (covariance + np.outer(mean, mean))
            cross += first[..., None] * mean
    accumulators = Subspace(loadings).accumulate(shards[0]) + Subspace(loadings).accumulate(shards[1])
    np.testing.assert_allclose(
        maximise(accumulators.weighted, accumulators.cross, 3),
        cross @ np.linalg.inv(weighted + 3 * np.eye(4)),
        atol=1e-5,
    )


def test_standardising_absorbs_the_moment_and_orthogonalises(rng):
    loadings, root = rng.standard_normal((COMPONENTS, FEATURES, 4)), rng.standard_normal((4, 9))
    weights = rng.dirichlet(np.ones(COMPONENTS))
    result = rebased(loadings, standard_basis(loadings, root @ root.T, weights))
    before, after = loadings.reshape(-1, 4), result.reshape(-1, 4)
    np.testing.assert_allclose(after @ after.T, before @ root @ root.T @ before.T, atol=1e-9)
    inner = np.einsum("c,cdr,cds->rs", weights, result, result)
    np.testing.assert_allclose(inner, np.diag(np.sort(inner.diagonal())[::-1]), atol=1e-9)


def test_the_marginal_likelihood_never_falls(rng):
    statistics = draw(rng.normal(0, 0.4, (COMPONENTS, FEATURES, 5)), 200, rng)
    subspace, history = Subspace(rng.normal(0, 0.1, (COMPONENTS, FEATURES, 3))), []
    for _ in range(10):
        history.append(subspace.posterior(statistics).gains.sum())
        subspace = em_step(subspace, [statistics], WEIGHTS).after
    assert (np.diff(history) > 0).all()


def test_leaving_a_shard_out_of_a_step_equals_an_update_on_the_others(rng):
    loadings = rng.normal(0, 0.5, (COMPONENTS, FEATURES, 4))
    subspace, shards = Subspace(loadings), [draw(loadings, 30, rng), draw(loadings, 10, rng)]
    step = em_step(subspace, shards, WEIGHTS, ridge=2)
    rest = subspace.accumulate(shards[0])
    expected = maximise(rest.weighted, rest.cross, 2) @ step.basis
    np.testing.assert_allclose(step.without(shards[1]).loadings, expected, atol=1e-4)
    assert np.abs(step.after.loadings - expected).max() > 0.01


def test_a_planted_subspace_is_recovered_even_with_an_unvisited_component(rng):
    truth = rng.normal(0, 0.5, (COMPONENTS, FEATURES, 3))
    shards = [draw(truth, 2000, rng) for _ in range(4)]
    for shard in shards:
        shard.counts[:, 0] = shard.first[:, 0] = truth[0] = 0
    ubm = DiagonalGmm(WEIGHTS, np.zeros((COMPONENTS, FEATURES)), np.ones((COMPONENTS, FEATURES)))
    found = train_subspace(shards, ubm, ExtractorSettings(rank=3, iterations=8, ridge=0)).loadings.reshape(-1, 3)
    expected = truth.reshape(-1, 3) @ truth.reshape(-1, 3).T
    assert np.linalg.norm(found @ found.T - expected) < 0.05 * np.linalg.norm(expected)
