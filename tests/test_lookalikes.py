"""`identify` among more speakers than the bound on a ratio would allow, on embeddings drawn from a known model."""

from dataclasses import replace

import numpy as np
import pytest
from released.observations import load_model

import earwitness as ew

SIZE, ENROLLED = 48, 1000


def embeddings_of(voices, rng, prefix, times=1):
    vectors = np.repeat(voices, times, axis=0)
    vectors = (vectors + 0.4 * rng.normal(size=vectors.shape)).astype(np.float32)
    names = [f"{prefix}{at // times}" for at in range(len(vectors))]
    ids = [f"{name}-{at}" for at, name in enumerate(names)]
    return ew.Embeddings(ids, vectors, speakers=names, seconds=np.full(len(ids), 10.0))


@pytest.fixture(scope="module")
def system():
    rng = np.random.default_rng(1)
    return ew.train(embeddings_of(rng.normal(size=(80, SIZE)), rng, "t", 4), settings={"scoring.cohort_top": 0})


def test_a_gallery_without_lookalikes_lets_its_speakers_in_and_no_stranger(system, tmp_path, rng):
    voices = rng.normal(size=(ENROLLED + 100, SIZE))
    store, tests = ew.Voiceprints(tmp_path / "store", system), embeddings_of(voices, rng, "q")
    store.enroll_embeddings(embeddings_of(voices[:ENROLLED], rng, "v"))
    found = [store.identify(tests.take(np.array([row]))) for row in (*range(20), *range(ENROLLED, len(voices)))]
    assert system.model.calibration.calibrator.bounds[1] < found[0].threshold - 2
    assert [verdict.name for verdict in found] == [f"v{row}" for row in range(20)] + [None] * 100


def test_an_unsure_spoof_check_does_not_keep_a_gallerys_speakers_out(system, tmp_path, rng):
    """The second test needs a speaker's ratio above the bound only because its spoof check leaves so little room."""
    recipe = ew.load_recipe(system.recipe, {"spoofing.spoof_share": 0.002, "decision.synthetic_below": -3})
    guarded = ew.System(replace(system.model, recipe=recipe, detector=load_model("default").model.detector))
    store, voices = ew.Voiceprints(tmp_path / "store", guarded), rng.normal(size=(ENROLLED, SIZE))
    store.enroll_embeddings(embeddings_of(voices, rng, "v").replace(genuine=np.zeros(ENROLLED)))
    test = embeddings_of(voices[:1], rng, "q").replace(genuine=[0.0])
    assert store.identify(test).name == "v0"
    low = system.model.calibration.calibrator.bounds[1] - np.log(ENROLLED) - 2
    narrow = test.replace(genuine=[low + np.log(0.5) + 0.025])
    assert store.identify(narrow, threshold=low, spoof_share=0.5).name == "v0"


@pytest.mark.parametrize(("twins", "group"), [(0, 0), (2, 0), (0, 3), (30, 0)])
def test_the_ratio_is_bounded_by_the_share_of_lookalikes(system, tmp_path, rng, twins, group):
    """Twins and the group's members have the very embedding of another speaker, so they match better than any test."""
    voices = rng.normal(size=(ENROLLED, SIZE))
    table = embeddings_of(voices, rng, "v")
    vectors = table.vectors.copy()
    vectors[1 : 1 + twins], vectors[100 : 100 + group] = vectors[ENROLLED - twins :], vectors[99]
    store = ew.Voiceprints(tmp_path / "store", system)
    store.enroll_embeddings(table.replace(vectors=vectors))
    found = store.identify(embeddings_of(voices[:1], rng, "q"))
    share = (twins + group + 1) / (ENROLLED * (ENROLLED - 1) / 2 + 1 / system.model.calibration.calibrator.outliers[1])
    assert found.speaker_llr == pytest.approx(-np.log(share), abs=0.05)
    assert found.name == ("v0" if twins < 30 else None)
