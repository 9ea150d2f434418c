from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import eigh
from test_stored import trials_of

import earwitness as ew
from earwitness.backend import adaptation
from earwitness.backend.back_end import UncertainEmbeddings

SIZE = 150
CHANNELS = np.random.default_rng(7).standard_normal((3, SIZE))


def drawn(speakers, seed, each=6, channels=0.0, shift=0.0):
    """A domain moves every recording by ``shift``, and each by its own amounts along three directions."""
    rng, model_index = np.random.default_rng(seed), np.repeat(np.arange(speakers), each)
    vectors = 0.6 * rng.standard_normal((speakers, SIZE))[model_index] + rng.standard_normal((len(model_index), SIZE))
    vectors += channels * rng.standard_normal((len(model_index), 3)) @ CHANNELS + shift
    ids = [f"s{owner}-{row % each}" for row, owner in enumerate(model_index)]
    return ew.Embeddings(ids, vectors.astype(np.float32), speakers=[f"s{owner}" for owner in model_index])


def figures(system, tests):
    scores = system.score(tests, trials_of(tests))
    accepted = scores.values[(scores.table["key"] == "nontarget").to_numpy()] > ew.Costs().threshold
    return ew.evaluate(scores), accepted.mean()


@pytest.fixture(scope="module", params=["default", "plain", "imported"])
def backend(request):
    if request.param == "default":
        return ew.train(drawn(300, 0))
    system = ew.train(
        drawn(300, 0), recipe="baseline", settings={"backend.length_normalise": False, "scoring.cohort_top": 0}
    )
    if request.param == "plain":
        return system
    own = system.streams["main"].backend  # as Kaldi's may, it keeps the mean in the PLDA
    moved = replace(own.plda, mean=own.plda.mean + 5 * own.projection.matrix.sum(axis=0))
    own = replace(own, projection=replace(own.projection, centre=own.projection.centre - 5), plda=moved)
    return replace(system, streams={"main": replace(system.streams["main"], backend=own)})


def test_unlabelled_speech_undoes_a_new_domain_and_spares_the_old(backend):
    domain, home = {"channels": 0.3, "shift": 0.5}, drawn(60, 3)
    adapted, tests = backend.adapt(replace(drawn(400, 1, 2, **domain), speakers=None)), drawn(60, 2, **domain)
    (before, _), (after, false_accepts) = figures(backend, tests), figures(adapted, tests)
    assert after.eer < 0.6 * before.eer and after.cllr < 0.6 * before.cllr and false_accepts < 0.005
    at_home, false_accepts = figures(adapted, home)
    assert at_home.eer < 1.3 * figures(backend, home)[0].eer and false_accepts < 0.005


@pytest.mark.parametrize("people", [1, 4])
@pytest.mark.parametrize("labelled", [False, True])
def test_a_few_people_neither_blur_themselves_nor_let_strangers_in(backend, people, labelled):
    everyone = drawn(30, 4, each=40)
    own = everyone.take(
        np.flatnonzero((np.arange(len(everyone)) % 40 >= 10) & (np.arange(len(everyone)) < 40 * people))
    )
    adapted = backend.adapt(labelled=own) if labelled and people > 1 else backend.adapt(own)
    tests = everyone.take(np.flatnonzero(np.arange(len(everyone)) % 40 < 10))
    theirs = [trial for trial in trials_of(tests) if trial[2] == "target" and int(trial[0][1:-2]) < people]
    assert figures(adapted, tests)[1] < 0.005
    if people > 1:  # one voice cannot be told from a shift of the whole domain
        assert adapted.score(tests, theirs).values.mean() > 0.6 * backend.score(tests, theirs).values.mean()


def test_the_damping_is_that_of_its_equation(backend):
    own, vectors = backend.streams["main"].backend, drawn(500, 1, 1, channels=1).vectors
    offsets, expected = own.transform(vectors) - own.plda.mean, own.plda.between + own.plda.within
    voices = len(adaptation._distinct_speakers(offsets, own.plda))
    ratios, basis = eigh((offsets.T @ offsets + SIZE * expected) / (500 + SIZE), expected)
    gains = (1 + 2 * voices / (voices + 15) * np.clip(ratios - 1 - 0.3 * SIZE / voices, 0, None)) ** -0.5
    naive = own.projection.matrix @ basis @ np.diag(gains) @ np.linalg.inv(basis)
    matrix = adaptation.adapt_unlabelled(own, UncertainEmbeddings(vectors, np.ones(500))).projection.matrix
    np.testing.assert_allclose(matrix / np.linalg.norm(matrix), naive / np.linalg.norm(naive), atol=1e-7)
    assert gains.min() < 0.5


def test_interpolation_finds_the_speakers_own_variation(backend):
    own, known = backend.streams["main"].backend, drawn(300, 5, channels=0.3)
    heard, channels = UncertainEmbeddings(known.vectors, np.ones(len(known))), CHANNELS @ own.projection.matrix

    def along_channels(weight):
        within = adaptation.interpolate(own, heard, known.speakers, weight).plda.within
        assert np.trace(within) == pytest.approx(np.trace(own.plda.within))
        return np.trace(channels @ within @ channels.T) / np.trace(channels @ own.plda.within @ channels.T)

    assert along_channels(0) == pytest.approx(1) and 1.5 < along_channels(0.5) < along_channels(1)


def test_labels_show_what_no_unlabelled_speech_can(backend):
    def domain(speakers, seed, each):
        """Half the dimensions say nothing of the voice, but the total covariance is as it was."""
        own = drawn(speakers, seed, each)
        return replace(
            own,
            vectors=np.hstack([own.vectors[:, :75], np.random.default_rng(seed).permuted(own.vectors[:, 75:], axis=0)]),
        )

    known, tests = domain(150, 1, 10), domain(100, 2, 6)
    unlabelled, labelled = (
        figures(each, tests)[0].eer for each in (backend.adapt(known), backend.adapt(labelled=known))
    )
    assert labelled < 0.9 * unlabelled


def test_the_command_adapts_on_audio(run, files, system, testing, protocol, tmp_path):
    arguments = "adapt", files / "eval", "--labelled", files / "train", "--model", files / "model.safetensors"
    assert run(*arguments, "--weight", 0.2, "--out", tmp_path / "adapted")[0] == 0
    adapted = ew.load(tmp_path / "adapted")
    assert "Adapted on 168 recordings, 40 speakers of them labelled" in adapted.describe()
    assert adapted.fingerprint != system.fingerprint
    twin, stored = system.adapt(files / "eval", labelled=files / "train", weight=0.2), system.embed(testing)
    np.testing.assert_allclose(adapted.score(stored, *protocol).values, twin.score(stored, *protocol).values, atol=1e-6)


def test_each_gender_is_adapted_on_its_own_speech(training, testing):
    system = ew.train(
        training, recipe="baseline", settings={"ubm.components": 16, "extractor.rank": 20, "ubm.per_gender": True}
    )
    adapted = system.adapt([each for each in testing if each.gender == "f"])
    assert adapted.streams["m"].backend is system.streams["m"].backend
    assert adapted.streams["f"].backend is not system.streams["f"].backend


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "needs speech from your domain"),
        ({"data": drawn(3, 0, 3)}, "has 9 recordings with speech, but adaptation needs 10"),
        ({"data": drawn(9, 0), "weight": 0.5}, "goes with labelled speakers"),
        ({"labelled": drawn(9, 0), "weight": 2}, "from 0 to 1"),
        ({"labelled": replace(drawn(9, 0), speakers=None)}, "not every embedding has a speaker"),
        ({"labelled": drawn(20, 0, 1)}, "every speaker has one recording"),
        ({"data": replace(drawn(9, 0), attacks=np.full(54, "A1"))}, "no bona fide speech"),
        ({"data": ew.Embeddings(np.arange(20), np.ones((20, 5)))}, "has 5 dimensions"),
    ],
)
def test_unusable_data_is_explained(backend, options, cause):
    with pytest.raises(ew.EarwitnessError, match=cause):
        backend.adapt(**options)
