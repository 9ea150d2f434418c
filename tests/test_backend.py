from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import eigh, subspace_angles
from scipy.stats import multivariate_normal

from earwitness import EarwitnessError, Roc
from earwitness.backend.back_end import ScoringSettings, UncertainEmbeddings
from earwitness.backend.examples import TrainingExamples
from earwitness.backend.plda import Plda, em_step, train_plda
from earwitness.backend.projection import train_projection
from earwitness.backend.scatter import Scatter
from earwitness.backend.scoring import Pairs, Sides, plda_sides
from earwitness.backend.training import BackendSettings, train_backend


def random_plda(rng, size=6, rank=3):
    root = rng.normal(0, 0.4, (size, size))
    return Plda(rng.standard_normal(size), rng.standard_normal((size, rank)), root @ root.T + 0.5 * np.eye(size))


def trained(vectors, speakers, **settings):
    return train_backend(TrainingExamples.of(vectors, speakers), BackendSettings(**settings), has_posterior=False)


def score_matrix(backend, enrolment, model_index, tests, method="plda"):
    shape, (enrolment, tests) = (
        (model_index.max() + 1, len(tests)),
        (UncertainEmbeddings(x, np.ones(len(x))) for x in (enrolment, tests)),
    )
    return backend.score(enrolment, model_index, tests, Pairs.every(*shape), ScoringSettings(method=method)).reshape(
        shape
    )


def one_speaker_log_likelihood(plda, vectors):
    """The density of the stacked vectors, which share B and each add W."""
    count = len(vectors)
    covariance = np.kron(np.ones((count, count)), plda.between) + np.kron(np.eye(count), plda.within)
    return multivariate_normal(np.tile(plda.mean, count), covariance).logpdf(np.ravel(vectors))


def naive_llr(plda, enrolment, test):
    apart = one_speaker_log_likelihood(plda, enrolment) + one_speaker_log_likelihood(plda, [test])
    return one_speaker_log_likelihood(plda, [*enrolment, test]) - apart


@given(st.integers(0, 2**32 - 1), st.integers(1, 6), st.integers(1, 5))
def test_plda_scores_equal_the_stacked_gaussians(seed, rank, count):
    rng = np.random.default_rng(seed)
    plda, enrolment, tests = (random_plda(rng, rank=rank), rng.normal(0, 2, (count, 6)), rng.normal(0, 2, (3, 6)))
    scores = plda_sides(plda, enrolment.mean(0, keepdims=True), tests, count).matrix()[0]
    np.testing.assert_allclose(scores, [naive_llr(plda, enrolment, test) for test in tests], atol=1e-8)


def test_each_method_equals_its_definition(rng):
    vectors, speakers = random_plda(rng).sample(np.full(50, 4), rng)
    backend = trained(vectors, speakers, lda=4, wccn=True)
    enrolment, model_index, tests = vectors[:5], np.array([1, 0, 1, 1, 0]), vectors[5:8]
    for model in (0, 1):
        enrolled, tested = backend.transform(enrolment[model_index == model]), backend.transform(tests)
        average = enrolled.mean(0) / np.linalg.norm(enrolled.mean(0))
        for method, expected in {
            "plda": [naive_llr(backend.plda, enrolled, test) for test in tested],
            "plda-average": [naive_llr(backend.plda, [average], test) for test in tested],
            "ud": [naive_llr(backend.plda, enrolled, test) for test in tested],  # there is no uncertainty to use
            "cosine": tested @ average,
        }.items():
            np.testing.assert_allclose(score_matrix(backend, enrolment, model_index, tests, method)[model], expected)


@pytest.mark.parametrize("share", [0.002, 0.1], ids=["sparse", "dense"])
@pytest.mark.parametrize("shape", [(40, 70), (3000, 3000)], ids=["one block", "two blocks"])
def test_listed_trials_equal_the_matrix(rng, share, shape):
    sides = Sides(*(rng.standard_normal((count, 5)) for count in shape))
    models, tests = (rng.integers(count, size=int(share * np.prod(shape))) for count in shape)
    np.testing.assert_allclose(sides.pairs(Pairs(models, tests)), sides.matrix()[models, tests])


@pytest.mark.parametrize("has_posterior", [True, False])
def test_drift_is_removed_only_for_an_extractor_with_no_posterior(rng, has_posterior):
    vectors, speakers = random_plda(rng).sample(np.full(100, 4), rng)
    direction, seconds = rng.standard_normal(6), rng.uniform(1, 5, (400, 1))
    parents = TrainingExamples.of(vectors + direction / 31, speakers, np.full(400, 30.0))
    cropped = vectors + direction / (seconds + 1) + rng.normal(0, 0.05, vectors.shape)
    no = np.zeros(400, bool)
    crops = replace(parents, vectors=cropped, seconds=seconds[:, 0], is_recording=no, is_joined=no)
    drift = train_backend(TrainingExamples.joined([parents, crops]), BackendSettings(), has_posterior).drift
    if has_posterior:
        assert drift is None
    else:
        np.testing.assert_allclose(drift.direction, direction, atol=0.05)


def test_one_step_equals_naive_em(rng):
    vectors, speakers = random_plda(rng).sample(rng.integers(1, 6, 30), rng)
    plda = random_plda(rng)
    centred, gain = vectors - plda.mean, plda.loadings.T @ np.linalg.inv(plda.within)
    cross, weighted, prior = np.zeros((6, 3)), np.zeros((3, 3)), np.zeros((3, 3))
    for speaker in range(30):
        rows = centred[speakers == speaker]
        covariance = np.linalg.inv(np.eye(3) + len(rows) * gain @ plda.loadings)
        voice = covariance @ gain @ rows.sum(0)
        cross += np.outer(rows.sum(0), voice)
        weighted += len(rows) * (covariance + np.outer(voice, voice))
        prior += (covariance + np.outer(voice, voice)) / 30
    loadings = cross @ np.linalg.inv(weighted)
    updated = em_step(plda, Scatter.of(vectors, speakers))
    np.testing.assert_allclose(updated.between, loadings @ prior @ loadings.T, atol=1e-8)
    np.testing.assert_allclose(updated.within, (centred.T @ centred - loadings @ cross.T) / len(vectors), atol=1e-7)


@pytest.mark.parametrize("rank", [2, 6])
def test_the_likelihood_never_falls(rng, rank):
    vectors, speakers = random_plda(rng).sample(rng.integers(1, 5, 40), rng)
    plda, history = random_plda(rng, rank=rank), []
    for _ in range(8):
        history.append(sum(one_speaker_log_likelihood(plda, vectors[speakers == s]) for s in range(40)))
        plda = em_step(plda, Scatter.of(vectors, speakers))
    assert (np.diff(history) > 0).all()


@pytest.mark.parametrize(("true_rank", "rank"), [(3, 3), (6, 0)], ids=["low-rank", "two-covariance"])
def test_a_planted_model_is_recovered(rng, true_rank, rank):
    truth = random_plda(rng, rank=true_rank)
    found = train_plda(Scatter.of(*truth.sample(rng.integers(1, 5, 20_000), rng)), rank, iterations=30)
    assert found.loadings.shape == (6, true_rank)
    for name in ("between", "within"):
        assert np.linalg.norm(getattr(found, name) - getattr(truth, name)) < 0.03 * np.linalg.norm(getattr(truth, name))


def test_lda_wccn_and_centring(rng):
    vectors, speakers = random_plda(rng).sample(np.full(60, 5), rng)
    scatter = Scatter.of(vectors, speakers)
    projection = train_projection(scatter, lda=3, wccn=True)
    assert subspace_angles(projection.matrix, eigh(scatter.between, scatter.within)[1][:, -3:]).max() < 1e-6
    projected = projection(vectors).reshape(60, 5, 3)
    np.testing.assert_allclose(projected.mean((0, 1)), 0, atol=1e-10)
    np.testing.assert_allclose(np.mean([np.cov(rows.T) for rows in projected], axis=0), np.eye(3), atol=1e-6)


def error_rate(backend, truth, rng, lift=None):
    vectors = truth.sample(np.full(150, 2), rng)[0]
    vectors = vectors if lift is None else vectors @ lift
    scores = score_matrix(backend, vectors[::2], np.arange(150), vectors[1::2])
    return Roc(scores.diagonal(), scores[~np.eye(150, dtype=bool)]).eer()


def test_shrinkage_makes_few_speakers_sound(rng):
    truth = Plda(np.zeros(50), np.diag(rng.uniform(0.6, 1.4, 50)), np.eye(50))
    few = truth.sample(np.full(15, 5), rng)
    plain, shrunk = trained(*few, prior_speakers=0), trained(*few)
    assert error_rate(shrunk, truth, rng) < 0.06 < 0.2 < error_rate(plain, truth, rng)


def test_fewer_recordings_than_dimensions(rng, caplog):
    truth = Plda(np.zeros(100), 2 * np.eye(100), np.eye(100))
    backend = trained(*truth.sample(np.full(10, 4), rng), lda=50, wccn=True)
    assert "keeps 30 of 100 dimensions" in caplog.text
    assert "LDA keeps 9 dimensions, not 50" in caplog.text
    assert error_rate(backend, truth, rng) < 0.15


def test_collinear_embeddings(rng, caplog):
    truth, lift = Plda(np.zeros(8), 3 * np.eye(8), np.eye(8)), rng.standard_normal((8, 40))
    vectors, speakers = truth.sample(np.full(60, 4), rng)
    backend = trained((vectors @ lift).astype(np.float32), speakers)
    assert "keeps 8 of 40 dimensions" in caplog.text
    assert error_rate(backend, truth, rng, lift) < 0.08


@pytest.mark.parametrize(
    ("speakers", "cause"),
    [([0, 1, 2, 3], "one recording"), ([0, 0, 0, 0], "two speakers"), ([0, 0, 1, 1], "copies"), ([0, 1], "labels")],
)
def test_data_that_cannot_train_are_explained(speakers, cause):
    with pytest.raises(EarwitnessError, match=cause):
        Scatter.of(np.repeat(np.eye(2), 2, axis=0), speakers)
