import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal

from earwitness import EarwitnessError
from earwitness.extractors.adaptation import adapt, frame_llrs, tilts
from earwitness.extractors.alignment import prune
from earwitness.extractors.gmm import DiagonalGmm, FullGmm
from earwitness.extractors.statistics import Statistics
from earwitness.extractors.ubm import UbmSettings, em_step, train_gmm

both_kinds = pytest.mark.parametrize("full", [False, True], ids=["diagonal", "full"])


def random_gmm(rng, full, components=5, size=4, spread=2.0, centre=0.0):
    weights, means = rng.dirichlet(np.full(components, 20)), rng.normal(centre, spread, (components, size))
    if not full:
        return DiagonalGmm(weights, means, rng.uniform(0.5, 2, (components, size)))
    roots = rng.normal(0, 0.4, (components, size, size))
    return FullGmm(weights, means, roots @ roots.mT + 0.5 * np.eye(size))


def matrices(gmm):
    return gmm.covariances if gmm.full else np.array([np.diag(row) for row in gmm.covariances])


def naive_joint(gmm, frames):
    parts = zip(gmm.weights, gmm.means, matrices(gmm), strict=True)
    return np.column_stack([np.log(w) + multivariate_normal(m, c).logpdf(frames) for w, m, c in parts])


@both_kinds
def test_likelihoods_equal_scipys(rng, full):
    gmm = random_gmm(rng, full)
    frames = gmm.sample(1300, rng)
    np.testing.assert_allclose(gmm.log_likelihoods(frames), logsumexp(naive_joint(gmm, frames), axis=1), atol=1e-10)


@both_kinds
def test_float32_stays_accurate_far_from_the_origin(rng, full):
    gmm = random_gmm(rng, full, centre=3000)
    frames = gmm.sample(5000, rng).astype(np.float32)
    np.testing.assert_allclose(gmm.log_likelihoods(frames), logsumexp(naive_joint(gmm, frames), axis=1), atol=1e-3)
    single, double = (gmm.updated(gmm.accumulate(x), np.full(4, 1e-6)) for x in (frames, frames.astype(float)))
    np.testing.assert_allclose(single.covariances, double.covariances, atol=1e-4)


@given(st.integers(0, 2**32 - 1), st.integers(1, 40), st.sampled_from([0, 1e-4, 0.01, 0.5]))
def test_pruning_keeps_the_components_near_the_best(seed, components, pruning):
    joint = np.random.default_rng(seed).normal(-100, 5, (7, components))
    kept = np.where(np.exp(joint - joint.max(1, keepdims=True)) >= pruning, joint, -np.inf)
    alignment, dense = prune(joint, pruning), np.zeros_like(joint)
    dense[np.repeat(np.arange(7), np.diff(alignment.offsets)), alignment.components] = alignment.posteriors
    np.testing.assert_allclose(dense, softmax(kept, axis=1), atol=1e-12)
    np.testing.assert_allclose(alignment.log_likelihoods, logsumexp(kept, axis=1))


@both_kinds
def test_one_step_equals_textbook_em(rng, full):
    gmm, frames = random_gmm(rng, full), rng.normal(0, 2, (1500, 4))
    posteriors = softmax(naive_joint(gmm, frames), axis=1)
    covariances = np.array([np.cov(frames.T, aweights=column, ddof=0) for column in posteriors.T])
    updated = gmm.updated(gmm.accumulate(frames[:700]) + gmm.accumulate(frames[700:]), np.full(4, 1e-9))
    np.testing.assert_allclose(updated.weights, posteriors.mean(0))
    np.testing.assert_allclose(updated.means, posteriors.T @ frames / posteriors.sum(0)[:, None])
    np.testing.assert_allclose(matrices(updated), covariances if full else covariances * np.eye(4), atol=1e-10)


@both_kinds
def test_the_likelihood_never_falls(rng, full):
    frames, gmm = random_gmm(rng, full).sample(3000, rng), random_gmm(rng, full)
    history = []
    for _ in range(12):
        history.append(gmm.log_likelihoods(frames).sum())
        gmm = em_step(gmm, frames, np.arange(3000), np.full(4, 1e-6), pruning=0)
    assert (np.diff(history) > 0).all()


@both_kinds
def test_a_planted_mixture_is_recovered(rng, full):
    truth = random_gmm(rng, full, components=4, size=3, spread=0.3)
    truth = type(truth)(
        truth.weights, truth.means + np.array([[9, 5, 0], [9, -5, 0], [-9, 0, 5], [-9, 0, -5]]), truth.covariances
    )
    settings = UbmSettings(components=4, covariance="full" if full else "diagonal", iterations=20)
    found = train_gmm(truth.sample(40_000, rng).astype(np.float32), settings)
    order = linear_sum_assignment(np.linalg.norm(truth.means[:, None] - found.means, axis=2))[1]
    np.testing.assert_allclose(found.weights[order], truth.weights, atol=0.01)
    np.testing.assert_allclose(found.means[order], truth.means, atol=0.06)
    np.testing.assert_allclose(found.covariances[order], truth.covariances, atol=0.1)


@both_kinds
def test_few_and_degenerate_frames_give_a_smaller_sound_mixture(rng, full, caplog):
    frames = np.repeat(rng.standard_normal((6, 3)), 100, axis=0) * [1, 1, 0]
    gmm = train_gmm(frames, UbmSettings(components=64, covariance="full" if full else "diagonal"))
    assert len(gmm.weights) == 12
    assert "12 Gaussians, not 64" in caplog.text
    assert np.isfinite(gmm.log_likelihoods(rng.standard_normal((50, 3)))).all()


def test_bad_frames_are_refused(rng):
    with pytest.raises(EarwitnessError, match="NaN"):
        train_gmm(np.full((100, 2), np.nan), UbmSettings())
    with pytest.raises(EarwitnessError, match=r"takes \(T, 4\)"):
        random_gmm(rng, False).log_likelihoods(np.zeros((10, 3)))


@both_kinds
def test_statistics_equal_their_definition(rng, full):
    gmm = random_gmm(rng, full)
    frames = gmm.sample(900, rng)
    posteriors = softmax(naive_joint(gmm, frames), axis=1)
    expected = [
        np.linalg.solve(np.linalg.cholesky(covariance), column @ (frames - mean))
        for column, mean, covariance in zip(posteriors.T, gmm.means, matrices(gmm), strict=True)
    ]
    statistics = Statistics.of([frames, frames[:0]], gmm, dtype=np.float64)
    np.testing.assert_allclose(statistics.counts, [posteriors.sum(0), np.zeros(5)])
    np.testing.assert_allclose(statistics.first, [expected, np.zeros((5, 4))], atol=1e-9)


@both_kinds
def test_map_adaptation_and_its_score_equal_their_definitions(rng, full):
    ubm = random_gmm(rng, full)
    enrolment, test = ubm.sample(200, rng) + 0.4, ubm.sample(700, rng) + 0.4
    posteriors = softmax(naive_joint(ubm, enrolment), axis=1)
    share = (posteriors.sum(0) / (posteriors.sum(0) + 16))[:, None]
    speaker = adapt(ubm, ubm.accumulate(enrolment, second_order=False), relevance=16)
    data_means = posteriors.T @ enrolment / posteriors.sum(0)[:, None]
    np.testing.assert_allclose(speaker.means, share * data_means + (1 - share) * ubm.means)

    expected = (logsumexp(naive_joint(speaker, test), axis=1) - logsumexp(naive_joint(ubm, test), axis=1)).mean()
    speakers = np.array([tilts(ubm, ubm), tilts(ubm, speaker)])
    np.testing.assert_allclose(frame_llrs(ubm, test, speakers, np.array([1, 0]), pruning=0), [expected, 0], atol=1e-10)
    assert frame_llrs(ubm, test, speakers, np.array([1]))[0] == pytest.approx(expected, abs=1e-3)
