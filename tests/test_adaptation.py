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


def drawn(speakers, seed, per_speaker=6, channels=0.0, shift=0.0):
    """Draw embeddings of a domain that moves them all by `shift`, and by random amounts along three directions."""
    rng, model_index = np.random.default_rng(seed), np.repeat(np.arange(speakers), per_speaker)
    vectors = 0.6 * rng.standard_normal((speakers, SIZE))[model_index] + rng.standard_normal((len(model_index), SIZE))
    vectors += channels * rng.standard_normal((len(model_index), 3)) @ CHANNELS + shift
    ids = [f"s{speaker}-{row % per_speaker}" for row, speaker in enumerate(model_index)]
    return ew.Embeddings(ids, vectors.astype(np.float32), speakers=[f"s{speaker}" for speaker in model_index])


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
    main = system.model.subsystems["main"]  # an imported back end may keep the mean in the PLDA, as Kaldi's does
    plda, projection = main.backend.plda, main.backend.projection
    plda = replace(plda, mean=plda.mean + 5 * projection.matrix.sum(axis=0))
    moved = replace(main.backend, projection=replace(projection, centre=projection.centre - 5), plda=plda)
    return ew.System(replace(system.model, subsystems={"main": replace(main, backend=moved)}))


def test_unlabelled_speech_undoes_a_new_domain_and_spares_the_old(backend):
    domain, home = {"channels": 0.3, "shift": 0.5}, drawn(60, 3)
    adapted, tests = backend.adapt(drawn(400, 1, 2, **domain).replace(speakers=None)), drawn(60, 2, **domain)
    (before, _), (after, false_accepts) = figures(backend, tests), figures(adapted, tests)
    assert after.eer < 0.6 * before.eer and after.cllr < 0.6 * before.cllr and false_accepts < 0.005
    at_home, false_accepts = figures(adapted, home)
    assert at_home.eer < 1.3 * figures(backend, home)[0].eer and false_accepts < 0.005


@pytest.mark.parametrize("people", [1, 4])
@pytest.mark.parametrize("labelled", [False, True])
def test_a_few_people_neither_blur_themselves_nor_let_impostors_in(backend, people, labelled):
    everyone = drawn(30, 4, per_speaker=40)
    known = everyone.take(
        np.flatnonzero((np.arange(len(everyone)) % 40 >= 10) & (np.arange(len(everyone)) < 40 * people))
    )
    adapted = backend.adapt(labelled=known) if labelled and people > 1 else backend.adapt(known)
    tests = everyone.take(np.flatnonzero(np.arange(len(everyone)) % 40 < 10))
    theirs = [trial for trial in trials_of(tests) if trial[2] == "target" and int(trial[0][1:-2]) < people]
    assert figures(adapted, tests)[1] < 0.005
    if people > 1:  # one voice cannot be told from a shift of the whole domain
        assert adapted.score(tests, theirs).values.mean() > 0.6 * backend.score(tests, theirs).values.mean()


def test_the_damping_is_that_of_its_equation(backend):
    original, vectors = backend.model.subsystems["main"].backend, drawn(500, 1, 1, channels=1).vectors
    offsets, expected = original.transform(vectors) - original.plda.mean, original.plda.between + original.plda.within
    voices = len(adaptation._distinct_speakers(offsets, original.plda))
    ratios, basis = eigh((offsets.T @ offsets + SIZE * expected) / (500 + SIZE), expected)
    gains = (1 + 2 * voices / (voices + 15) * np.clip(ratios - 1 - 0.3 * SIZE / voices, 0, None)) ** -0.5
    naive = original.projection.matrix @ basis @ np.diag(gains) @ np.linalg.inv(basis)
    matrix = adaptation.adapt_unlabelled(original, UncertainEmbeddings(vectors, np.ones(500))).projection.matrix
    np.testing.assert_allclose(matrix / np.linalg.norm(matrix), naive / np.linalg.norm(naive), atol=1e-7)
    assert gains.min() < 0.5


def test_interpolation_finds_the_within_speaker_variation(backend):
    original, known = backend.model.subsystems["main"].backend, drawn(300, 5, channels=0.3)
    embeddings, channels = (
        UncertainEmbeddings(known.vectors, np.ones(len(known))),
        CHANNELS @ original.projection.matrix,
    )

    def along_channels(weight):
        within = adaptation.interpolate(original, embeddings, known.speakers, weight).plda.within
        assert np.trace(within) == pytest.approx(np.trace(original.plda.within))
        return np.trace(channels @ within @ channels.T) / np.trace(channels @ original.plda.within @ channels.T)

    assert along_channels(0) == pytest.approx(1) and 1.5 < along_channels(0.5) < along_channels(1)


def test_labels_show_what_no_unlabelled_speech_can(backend):
    def domain(speakers, seed, per_speaker):
        """Half the dimensions say nothing of the voice, but the total covariance is as it was."""
        table = drawn(speakers, seed, per_speaker)
        return table.replace(
            vectors=np.hstack(
                [table.vectors[:, :75], np.random.default_rng(seed).permuted(table.vectors[:, 75:], axis=0)]
            )
        )

    known, tests = domain(150, 1, 10), domain(100, 2, 6)
    unlabelled, labelled = (
        figures(adapted, tests)[0].eer for adapted in (backend.adapt(known), backend.adapt(labelled=known))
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


def test_each_gender_is_adapted_separately(training, testing):
    system = ew.train(
        training, recipe="baseline", settings={"ubm.components": 16, "extractor.rank": 20, "ubm.per_gender": True}
    )
    adapted = system.adapt([recording for recording in testing if recording.gender == "f"])
    assert adapted.model.subsystems["m"].backend is system.model.subsystems["m"].backend
    assert adapted.model.subsystems["f"].backend is not system.model.subsystems["f"].backend


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "needs speech from your domain"),
        ({"data": drawn(3, 0, 3)}, "has 9 recordings with speech, but adaptation needs 10"),
        ({"data": drawn(9, 0), "weight": 0.5}, "goes with labelled speakers"),
        ({"labelled": drawn(9, 0), "weight": 2}, "from 0 to 1"),
        ({"labelled": drawn(9, 0).replace(speakers=None)}, "not every embedding has a speaker"),
        ({"labelled": drawn(20, 0, 1)}, "every speaker has one recording"),
        ({"data": drawn(9, 0).replace(attacks=np.full(54, "A1"))}, "no bona fide speech"),
        ({"data": ew.Embeddings(np.arange(20), np.ones((20, 5)))}, "has 5 dimensions"),
    ],
)
def test_unusable_data_is_explained(backend, options, cause):
    with pytest.raises(ew.EarwitnessError, match=cause):
        backend.adapt(**options)
