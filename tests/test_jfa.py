from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import earwitness as ew
from earwitness.extractors.gmm import DiagonalGmm
from earwitness.extractors.ivector import IvectorExtractor
from earwitness.extractors.jfa import JointSubspace
from earwitness.extractors.settings import ExtractorSettings
from earwitness.extractors.statistics import Statistics
from earwitness.extractors.subspace_training import em_step, train_subspace
from earwitness.features.frames import Frames
from earwitness.features.segments import Segment
from earwitness.runtime import packed
from earwitness.runtime.errors import DataError

COMPONENTS, FEATURES = 6, 5
WEIGHTS = np.full(COMPONENTS, 1 / COMPONENTS)
UBM = DiagonalGmm(WEIGHTS, np.zeros((COMPONENTS, FEATURES)), np.ones((COMPONENTS, FEATURES)))


def random_model(ranks, rng, scale=0.5):
    return JointSubspace(rng.normal(0, scale, (COMPONENTS, FEATURES, sum(ranks))), np.array(ranks))


def nodes_of(groups):
    """Return, for each level, the index of each recording's factor."""
    shared = [
        np.unique(groups[:, : depth + 1], axis=0, return_inverse=True)[1].ravel() for depth in range(groups.shape[1])
    ]
    return [*shared, np.arange(len(groups))]


def draw(model, speakers, recordings, rng):
    """Recordings come in no order, and speakers and attacks have unequal numbers of them."""
    groups = np.column_stack([rng.integers(speakers, size=recordings), rng.integers(3, size=recordings)])
    groups = groups[:, : len(model.ranks) - 1]
    factors = np.hstack(
        [rng.standard_normal((recordings, r))[o] for r, o in zip(model.ranks, nodes_of(groups), strict=True)]
    )
    counts = rng.gamma(2, 4, (recordings, COMPONENTS, 1))
    first = counts * np.einsum("cdr,nr->ncd", model.loadings, factors)
    first += np.sqrt(counts) * rng.standard_normal(first.shape)
    return Statistics(counts[..., 0], first, np.zeros(recordings), groups)


def stacked_posterior(model, statistics):
    """Equations 3 and 4: every factor in one vector Y, and every recording's supervector under one matrix."""
    places, width = [], 0
    for rank, nodes in zip(model.ranks, nodes_of(statistics.groups), strict=True):
        places.append(width + nodes[:, None] * rank + np.arange(rank))
        width += (nodes.max() + 1) * rank
    places = np.hstack(places)
    stacked = np.zeros((len(statistics), COMPONENTS * FEATURES, width))
    for row, columns in enumerate(places):
        stacked[row][:, columns] = model.loadings.reshape(-1, model.rank)
    stacked = stacked.reshape(-1, width)
    covariance = np.linalg.inv(np.eye(width) + stacked.T * np.repeat(statistics.counts.ravel(), FEATURES) @ stacked)
    linear = stacked.T @ statistics.first.ravel()
    mean = covariance @ linear
    gain = (linear @ mean + np.linalg.slogdet(covariance)[1]) / 2
    return mean[places], np.stack([covariance[np.ix_(columns, columns)] for columns in places]), gain


@given(st.integers(0, 2**32 - 1), st.lists(st.integers(1, 4), min_size=2, max_size=3), st.integers(1, 14))
def test_the_posterior_and_the_accumulators_equal_the_stacked_models(seed, ranks, recordings):
    rng = np.random.default_rng(seed)
    model = random_model(ranks, rng)
    statistics = draw(model, 3, recordings, rng)
    means, covariances, gain = stacked_posterior(model, statistics)
    moments = covariances + means[:, :, None] * means[:, None]

    posterior, accumulators = model.joint_posterior(statistics), model.accumulate(statistics)
    np.testing.assert_allclose(posterior.means, means, atol=1e-9)
    assert posterior.gain == pytest.approx(gain)
    np.testing.assert_allclose(
        packed.unpack(accumulators.weighted), np.einsum("nc,nrs->crs", statistics.counts, moments), atol=1e-8
    )
    np.testing.assert_allclose(accumulators.cross, np.einsum("ncd,nr->cdr", statistics.first, means), atol=1e-8)
    for level, (block, nodes) in enumerate(zip(model.blocks, nodes_of(statistics.groups), strict=True)):
        once = moments[np.unique(nodes, return_index=True)[1], : block.stop, : block.stop]
        np.testing.assert_allclose(
            packed.unpack(accumulators.moment[level], block.stop) / accumulators.draws[level],
            once.mean(axis=0),
            atol=1e-9,
        )


@pytest.mark.parametrize("ranks", [(3, 2), (3, 2, 2)])
def test_a_test_recording_keeps_the_marginal_of_all_but_its_session_factor(rng, ranks):
    model = random_model(ranks, rng)
    front_end, size = ew.FrontEnd(cepstra=FEATURES, energy=False, deltas=0), sum(ranks[:-1])
    ubm = replace(UBM, means=rng.standard_normal(UBM.means.shape))
    values, is_speech = ubm.sample(50, rng), np.ones(50, bool)
    statistics = Statistics.of([front_end.normalise(values)], ubm, dtype=np.float64)
    statistics = replace(statistics, groups=np.zeros((1, len(ranks) - 1), int))
    means, covariances, _ = stacked_posterior(model, statistics)
    posterior = model.posterior(statistics, covariances=True)
    spreads = packed.unpack(posterior.covariances)[:, :size, :size]
    np.testing.assert_allclose(posterior.means[:, :size], means[:, :size], atol=1e-10)
    np.testing.assert_allclose(spreads, covariances[:, :size, :size], atol=1e-10)
    np.testing.assert_allclose(model.covariances(statistics.counts), spreads)

    extractor, frames = IvectorExtractor(front_end, ubm, model, 0), Frames(values, is_speech, is_speech, 0.01)
    batch = extractor.embed([Segment(ew.Audio(b""), front_end, {front_end: frames})])  # with float32 statistics
    np.testing.assert_allclose(batch.vectors, means[:, :size], atol=1e-5)
    np.testing.assert_allclose(extractor.covariances(batch.uncertainty), spreads, atol=1e-5)


@pytest.mark.parametrize("ranks", [(3, 2), (2, 2, 2)])
def test_the_marginal_likelihood_never_falls(rng, ranks):
    statistics = draw(random_model(ranks, rng), 30, 200, rng)
    model, history = random_model(ranks, rng, 0.1), []
    for _ in range(12):
        history.append(model.joint_posterior(statistics).gain)
        model = em_step(model, [statistics], WEIGHTS).after
    assert (np.diff(history) > 0).all()


@pytest.mark.parametrize("ranks", [(3, 0, 2), (2, 2, 2)])
def test_planted_subspaces_are_recovered_in_their_places(rng, ranks):
    settings = ExtractorSettings(rank=ranks[0], spoof_rank=ranks[1], session_rank=ranks[2], iterations=8, ridge=0)
    truth = random_model(settings.ranks, rng)
    found = train_subspace([draw(truth, 200, 1500, rng) for _ in range(2)], UBM, settings)
    for block in truth.blocks:
        planted, fitted = (model.loadings[..., block].reshape(COMPONENTS * FEATURES, -1) for model in (truth, found))
        assert np.linalg.norm(fitted @ fitted.T - planted @ planted.T) < 0.2 * np.linalg.norm(planted @ planted.T)


def test_unlabelled_statistics_are_refused(rng):
    model = random_model((2, 2), rng)
    with pytest.raises(DataError, match=r"groups of shape \(4, 1\)"):
        model.accumulate(replace(draw(model, 2, 4, rng), groups=None))
