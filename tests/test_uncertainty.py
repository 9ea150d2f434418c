"""Each scorer against its formula, written naively, and each estimator on data drawn from known parameters."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag
from scipy.optimize import minimize
from scipy.stats import multivariate_normal
from test_backend import random_plda

from earwitness.backend.back_end import ScoringSettings, UncertainEmbeddings
from earwitness.backend.decoding import decode, decode_relative, impute
from earwitness.backend.duration import train_duration_model
from earwitness.backend.enrolment import enrol_certain, enrol_exactly, enrol_rounded
from earwitness.backend.plda import Plda, train_plda, train_residual_plda
from earwitness.backend.scaled import ScaledDecoder, ScaledModels, ScaledScoring
from earwitness.backend.scatter import Scatter
from earwitness.backend.scoring import Pairs, PairwiseScoring, plda_sides
from earwitness.backend.uncertainty import Scaled, Streamed, oracle

SIZE = 6
seeds, kinds, ranks = (st.integers(0, 2**32 - 1), st.sampled_from(["full", "singular", "scaled"]), st.integers(1, SIZE))


def uncertain(rng, count, kind="full", dtype=np.float64):
    means, roots = (
        rng.normal(0, 2, (count, SIZE)),
        rng.normal(0, 0.6, (count, SIZE, 2 if kind == "singular" else SIZE)),
    )
    if kind == "scaled":
        return Scaled(means, roots[0] @ roots[0].T, rng.uniform(0, 3, count))
    return Streamed(means, lambda rows: (roots @ roots.mT)[rows].astype(dtype))


def gaussians(vectors):
    return list(zip(vectors.means, vectors.covariances(np.arange(len(vectors.means))), strict=True))


def density(vector, mean, covariance):
    return multivariate_normal(mean, covariance).logpdf(vector)


def one_speaker(plda, recordings):
    """The stacked Gaussian: the recordings share B, and each adds W and its own S."""
    count = len(recordings)
    covariance = np.kron(np.ones((count, count)), plda.between) + block_diag(*(plda.within + s for _, s in recordings))
    return density(np.concatenate([x for x, _ in recordings]), np.tile(plda.mean, count), covariance)


def naive_ud(plda, enrolment, test):
    return one_speaker(plda, [*enrolment, test]) - one_speaker(plda, enrolment) - one_speaker(plda, [test])


def naive_relative(plda, model, test, covariance):
    same = density(test, model, plda.within + covariance)
    return same - density(test, plda.mean, plda.between + plda.within + covariance)


def imputed(plda, model, test, covariance):
    gain = covariance @ np.linalg.inv(covariance + plda.within)
    return test + gain @ (model - test), covariance - gain @ covariance


FORMULAS = {
    "ud": (
        lambda plda, models, *rest: decode(plda, enrol_certain(plda, models), *rest),
        lambda plda, model, test, covariance: naive_ud(plda, [(model, 0)], (test, covariance)),
    ),
    "rs-ud": (decode_relative, naive_relative),
    "rs-mi": (impute, lambda plda, model, *test: naive_relative(plda, model, imputed(plda, model, *test)[0], 0)),
    "rs-sd": (
        lambda *arguments: impute(*arguments, significance=True),
        lambda plda, model, *test: naive_relative(plda, model, *imputed(plda, model, *test)),
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
@given(seeds, kinds, ranks)
def test_each_scorer_equals_its_formula(name, seed, kind, rank):
    rng, (fast, naive) = np.random.default_rng(seed), FORMULAS[name]
    plda, models, tests = random_plda(rng, SIZE, rank), rng.normal(0, 2, (4, SIZE)), uncertain(rng, 5, kind)
    pairs = Pairs(rng.integers(4, size=8), rng.integers(5, size=8))
    expected = [naive(plda, models[m], *gaussians(tests)[t]) for m, t in zip(*pairs, strict=True)]
    np.testing.assert_allclose(fast(plda, models, tests, pairs), expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("name", FORMULAS)
def test_float32_covariances_serve(rng, name):
    plda, models, pairs = random_plda(rng), rng.normal(0, 2, (4, SIZE)), Pairs.every(4, 5)
    single, double = (uncertain(np.random.default_rng(1), 5, dtype=dtype) for dtype in (np.float32, np.float64))
    score = FORMULAS[name][0]
    np.testing.assert_allclose(score(plda, models, single, pairs), score(plda, models, double, pairs), atol=1e-4)


def test_imputation_with_more_models_than_dimensions_equals_its_formula(rng):
    plda, models, tests = random_plda(rng), rng.normal(0, 2, (20, SIZE)), uncertain(rng, 1, "singular")
    expected = [FORMULAS["rs-mi"][1](plda, model, *gaussians(tests)[0]) for model in models]
    np.testing.assert_allclose(impute(plda, models, tests, Pairs.every(20, 1)), expected, rtol=0, atol=1e-8)


def test_with_no_uncertainty_ud_is_plda_and_the_rest_are_relative_scoring(rng):
    plda, models, means, pairs = (
        random_plda(rng),
        rng.normal(0, 2, (4, SIZE)),
        rng.normal(0, 2, (5, SIZE)),
        Pairs.every(4, 5),
    )
    relative = [naive_relative(plda, models[m], means[t], 0) for m, t in zip(*pairs, strict=True)]
    for tests in (oracle(means, means), Scaled.certain(means)):
        for name, (score, _) in FORMULAS.items():
            expected = plda_sides(plda, models, means).pairs(pairs) if name == "ud" else relative
            np.testing.assert_allclose(score(plda, models, tests, pairs), expected, rtol=0, atol=1e-8)


def test_the_imputed_vector_is_the_mode_of_the_two_gaussians(rng):
    plda, model, ((test, covariance),) = random_plda(rng), rng.normal(0, 2, SIZE), gaussians(uncertain(rng, 1))
    mode = minimize(lambda w: -density(w, model, plda.within) - density(w, test, covariance), test).x
    np.testing.assert_allclose(imputed(plda, model, test, covariance)[0], mode, atol=1e-4)


@given(seeds, kinds, kinds, ranks)
def test_exact_enrolment_from_unequal_recordings_equals_the_stacked_gaussians(seed, enrolled_kind, test_kind, rank):
    rng, model_index, pairs = np.random.default_rng(seed), np.array([2, 0, 2, 1, 2, 0]), Pairs.every(3, 2)
    plda, recordings, tests = (
        random_plda(rng, SIZE, rank),
        uncertain(rng, 6, enrolled_kind),
        uncertain(rng, 2, test_kind),
    )
    expected = [
        naive_ud(plda, [gaussians(recordings)[row] for row in np.flatnonzero(model_index == m)], gaussians(tests)[t])
        for m, t in zip(*pairs, strict=True)
    ]
    scores = decode(plda, enrol_exactly(plda, recordings, model_index), tests, pairs)
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("kind", ["full", "scaled"])
def test_more_exact_enrolments_than_are_decoded_at_a_time_equal_the_stacked_gaussians(rng, kind):
    plda, recordings, tests = random_plda(rng), uncertain(rng, 300), uncertain(rng, 2, kind)
    pairs = Pairs(rng.permutation(300), rng.integers(2, size=300))
    enrolled, tested = gaussians(recordings), gaussians(tests)
    expected = [naive_ud(plda, [enrolled[m]], tested[t]) for m, t in zip(*pairs, strict=True)]
    scores = decode(plda, enrol_exactly(plda, recordings, np.arange(300)), tests, pairs)
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-8)


def test_rounded_enrolment_is_close_to_exact_in_few_groups(rng):
    plda, recordings, tests = random_plda(rng), uncertain(rng, 300, "scaled"), uncertain(rng, 10)
    model_index, pairs = np.r_[np.arange(200), np.arange(100)], Pairs.every(200, 10)
    exact, rounded = (
        decode(plda, enrol_exactly(plda, recordings, model_index), tests, pairs),
        enrol_rounded(plda, recordings, model_index),
    )
    assert rounded.groups.max() < 30
    assert np.std(decode(plda, rounded, tests, pairs) - exact) < 0.05 * exact.std()
    single = pairs.models >= 100
    np.testing.assert_allclose(
        decode(plda, enrol_rounded(plda, recordings, model_index, 1e10), tests, pairs)[single], exact[single], atol=1e-8
    )


@pytest.mark.parametrize(("count", "dtype", "tolerance"), [(40, np.float64, 1e-8), (20_001, np.float32, 1e-3)])
def test_prepared_models_score_as_the_general_decoder_does(rng, count, dtype, tolerance):
    plda, recordings = random_plda(rng), uncertain(rng, count + 20, "scaled")
    tests = replace(uncertain(rng, 10, "scaled"), shape=recordings.shape)
    model_index = np.r_[np.arange(count), np.arange(20)]
    enrolled = enrol_rounded(plda, recordings, model_index)
    general = PairwiseScoring(partial(decode, plda, enrolled, Streamed(tests.means, tests.covariances)))
    prepared = ScaledScoring(ScaledModels.enrol(ScaledDecoder(plda, recordings.shape), recordings, model_index), tests)
    assert prepared.models.parts[0][1].dtype == dtype

    pairs = Pairs(rng.integers(count, size=150), rng.integers(1, 10, size=150))
    np.testing.assert_allclose(prepared.pairs(pairs), general.pairs(pairs), atol=tolerance)
    block = rng.permutation(40)[:30], rng.permutation(10)
    np.testing.assert_allclose(prepared.block(*block), general.block(*block), atol=tolerance)


def test_a_sparse_list_makes_only_the_covariances_that_it_needs_a_few_at_a_time(rng):
    plda, tests, asked = random_plda(rng), uncertain(rng, 1000), []
    watched = Streamed(tests.means, lambda rows: asked.append(rows) or tests.covariances(rows))
    decode_relative(plda, rng.normal(0, 2, (9, SIZE)), watched, Pairs(np.arange(60) % 9, np.arange(60) // 2 * 7))
    assert sorted(np.concatenate(asked)) == list(range(0, 210, 7))
    assert max(map(len, asked)) <= 24


@pytest.mark.parametrize("kind", ["full", "scaled"])
def test_propagation_equals_its_formulas(rng, kind):
    vectors, matrix, centre = uncertain(rng, 3, kind), rng.standard_normal((SIZE, 4)), rng.standard_normal(SIZE)
    projected = vectors.through(matrix, centre)
    normalised = projected.length_normalised() if kind == "scaled" else projected.length_normalised("ln")
    before_pln = Streamed(normalised.means, normalised.covariances) if kind == "scaled" else projected
    ln, pln = gaussians(normalised), gaussians(before_pln.length_normalised("pln"))
    for row, (mean, covariance) in enumerate(gaussians(vectors)):
        x, s = matrix.T @ (mean - centre), matrix.T @ covariance @ matrix
        length = np.linalg.norm(x)
        jacobian = (np.eye(4) - np.outer(x, x) / length**2) / length
        np.testing.assert_allclose([ln[row][0], pln[row][0]], [x / length] * 2)
        np.testing.assert_allclose([ln[row][1], pln[row][1]], [s / length**2, jacobian @ s @ jacobian], atol=1e-12)


def test_eln_gives_the_expected_length_and_the_weight_scales_the_covariance(system, testing):
    backend, embeddings = system.model.subsystems["main"].backend, system.embed(testing[:3])
    settings, matrix = ScoringSettings(propagation="eln", weight=0.5), backend.projection.matrix
    result = gaussians(backend.propagate(UncertainEmbeddings(embeddings.vectors, embeddings.seconds), settings))
    for (mean, covariance), unit, seconds in zip(
        result, backend.transform(embeddings.vectors), embeddings.seconds, strict=True
    ):
        expected = matrix.T @ backend.duration.shape @ matrix / (seconds + backend.duration.knee)
        np.testing.assert_allclose(covariance, expected / 2)
        np.testing.assert_allclose(mean, unit * np.sqrt(1 + np.trace(expected)))


def test_pln_agrees_with_monte_carlo_where_ln_does_not(rng):
    ((mean, covariance),) = gaussians(uncertain(rng, 1))
    vectors = Streamed(30 * mean[None], lambda rows: covariance[None])
    samples = rng.multivariate_normal(30 * mean, covariance, 200_000)
    sampled = np.cov((samples / np.linalg.norm(samples, axis=1, keepdims=True)).T)
    ln, pln = (np.linalg.norm(gaussians(vectors.length_normalised(name))[0][1] - sampled) for name in ("ln", "pln"))
    assert pln < 0.02 * np.linalg.norm(sampled) < ln / 5


def test_the_oracle_is_the_squared_error_on_the_diagonal():
    assert oracle(np.array([[1.0, 5]]), np.array([[3.0, 2]])).covariances(np.array([0])).tolist() == [[[4, 0], [0, 9]]]


def test_a_planted_duration_model_is_recovered(rng):
    ((_, shape),) = gaussians(uncertain(rng, 1))
    seconds, parents = rng.choice([1.0, 2, 5, 10], 30_000), rng.uniform(15, 60, 30_000)
    shares = 1 / (seconds + 1.5) - 1 / (parents + 1.5)
    errors = rng.multivariate_normal(np.zeros(SIZE), shape, 30_000) * np.sqrt(shares)[:, None]
    model = train_duration_model(errors, seconds, parents, posterior_gaps=shares * np.trace(shape) / 3)
    assert model.knee[0] == pytest.approx(1.5, rel=0.1)
    assert model.posterior_scale[0] == pytest.approx(3, rel=0.03)
    assert np.linalg.norm(model.shape - shape) < 0.06 * np.linalg.norm(shape)


def test_plda_with_the_residual_w_plus_s_does_not_count_uncertainty_twice(rng):
    base, ((_, shape),) = random_plda(rng, SIZE, SIZE), gaussians(uncertain(rng, 1))
    truth = Plda(base.mean, np.linalg.cholesky(base.between + np.eye(SIZE)), base.within)
    counts = rng.integers(1, 4, 30_000)
    vectors, speakers = truth.sample(counts, rng)
    scales = rng.uniform(0, 1, len(vectors)) * np.where(counts[speakers] == 1, 2, 1)
    vectors += rng.multivariate_normal(np.zeros(SIZE), shape, len(vectors)) * np.sqrt(scales)[:, None]
    plain = train_plda(Scatter.of(vectors, speakers), iterations=30)
    found = train_residual_plda(Scaled(vectors, shape, scales), speakers)

    def error(plda, name):
        return np.linalg.norm(getattr(plda, name) - getattr(truth, name)) / np.linalg.norm(getattr(truth, name))

    assert error(found, "within") < 0.1 < 0.5 < error(plain, "within")
    assert error(found, "between") < 0.05
