"""A model takes another's spoof detector, and what was stored with it goes on working."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from released.observations import AUDIO, ENROLMENT, FOLDER, TRIALS, load_model

import earwitness as ew
from earwitness.model.bundled import EarlierModel, todays_bundled_model
from earwitness.runtime.errors import ModelError

STORED = FOLDER / "embeddings/default.npz"
SETTINGS = {"spoofing.spoof_share": 0.002, "spoofing.unseen_share": 0.6, "decision.synthetic_below": -3}


@pytest.fixture(scope="module")
def old():
    return load_model("default")


@pytest.fixture(scope="module")
def donor(old, tmp_path_factory):
    """The file of a detector alone, which scores otherwise than the old model's."""
    recipe = ew.load_recipe(old.recipe, SETTINGS | {"spoofing.verifier": "none", "decision.least_seconds": 9})
    facts = old.provenance.model_copy(update={"attacks": ["clone"], "extractor": "none"})
    path = tmp_path_factory.mktemp("donor") / "detector"
    ew.System(replace(old.model, recipe=recipe, provenance=facts, subsystems={}, calibration=None)).save(path)
    return path


@pytest.fixture(scope="module")
def new(old, donor):
    old.with_detector(donor).save(path := donor.with_name("model"))
    return ew.load(path)


def test_the_detector_brings_its_settings_and_attacks_and_nothing_else(old, donor, new, run, tmp_path):
    assert new.recipe == ew.load_recipe(old.recipe, SETTINGS)
    assert (new.provenance.attacks, new.provenance.extractor) == (["clone"], old.provenance.extractor)
    ours, theirs, before = (system.detect(AUDIO["ann3"]).values[0] for system in (new, ew.load(donor), old))
    assert ours == theirs != before
    assert new.with_detector(donor).fingerprint == new.fingerprint != old.fingerprint
    assert run("attach-detector", donor, "--model", old.model.origin, "--out", tmp_path / "model")[0] == 0
    assert ew.load(tmp_path / "model").fingerprint == new.fingerprint


def test_a_detector_that_would_not_work_there_is_refused(old, donor):
    slower = ew.load_recipe(old.recipe, {"features.sample_rate": 32_000})
    for system, detector, cause in (
        (old, load_model("baseline"), "has no spoof detector"),
        (old, load_model("svm-sum"), "reads its own model's embeddings"),
        (old, load_model("gmm-detector"), "that model's differ"),
        (load_model("stored-embeddings"), donor, "does not take"),
        (ew.System(replace(old.model, recipe=slower)), donor, "32,000 Hz"),
        (ew.load(donor), donor, "only detects"),
    ):
        with pytest.raises(ModelError, match=cause):
            system.with_detector(detector)


def test_stores_and_exports_open_under_the_new_detector(old, new, tmp_path):
    path = shutil.copy(FOLDER / "stores/default.sqlite", tmp_path)
    before, store = ew.Voiceprints(path, old).verify("ann", AUDIO["ann3"]), ew.Voiceprints(path, new)
    ew.Voiceprints(path, old).export(tmp_path / "export")
    (imported := ew.Voiceprints(tmp_path / "imported", new)).import_(tmp_path / "export")
    store.enroll("eve", AUDIO["eve1"])
    for verdict in (store.verify("ann", AUDIO["ann3"]), imported.identify(AUDIO["ann3"])):
        assert verdict.speaker_llr == pytest.approx(before.speaker_llr, abs=1e-3)
        assert (verdict.spoof_share, verdict.model_fingerprint) == (0.002, new.fingerprint)
    assert store.verify("ann", AUDIO["spoof"]).reason == "likely synthetic"


def test_a_store_from_a_model_with_no_detector_opens_under_one(donor, tmp_path):
    plain = load_model("baseline")
    ew.Voiceprints(tmp_path / "store", plain).enroll("ann", AUDIO["ann1"])
    store = ew.Voiceprints(tmp_path / "store", plain.with_detector(donor))
    store.enroll("eve", AUDIO["eve1"])
    assert store.identify(AUDIO["ann3"]).spoof_llr > 0 > store.verify("ann", AUDIO["spoof"]).spoof_llr


def test_another_detectors_stored_scores_count_only_against(old, new, caplog):
    before, after = (system.score(STORED, TRIALS, ENROLMENT).table for system in (old, new))
    assert "count against a recording but never for it" in caplog.text
    np.testing.assert_array_equal(after["speaker_llr"], before["speaker_llr"])
    assert after["spoof_llr"].max() <= 0 < before["spoof_llr"].max()
    assert after["spoof_llr"].min() == pytest.approx(before["spoof_llr"].min(), abs=0.01)
    verdict = new.compare(AUDIO["ann1"], f"{STORED}#ann3", threshold=0)
    assert verdict.spoof_llr <= 0 and verdict.reason.endswith("no sign of synthesis in another detector's stored score")
    assert new.compare(f"{STORED}#ann1", AUDIO["ann3"], threshold=0).reason.endswith("with no sign of synthesis")
    caplog.clear()
    new.compare(f"{STORED}#ann1", f"{STORED}#ann3")
    assert caplog.text.count("never for it") == 1
    with pytest.raises(ModelError, match="not those of the detector"):
        new.detect(STORED)


@pytest.mark.parametrize("suffix", [".npz", ".parquet"])
def test_new_embeddings_say_whose_scores_they_hold(old, new, tmp_path, suffix):
    new.embed(AUDIO["ann3"]).save(path := tmp_path / f"table{suffix}")
    assert new.detect(path).values == pytest.approx(new.detect(AUDIO["ann3"]).values)
    with pytest.raises(ModelError, match="not those of the detector"):
        old.detect(path)


def test_the_bundled_model_is_still_known_with_another_detector(donor):
    known, renewed = todays_bundled_model(), ew.load("bundled").with_detector(donor)
    assert (known.extractor, known.fingerprint) == (renewed.provenance.extractor, renewed.model.lineage[0])


def test_an_earlier_model_has_todays_detector_for_audio_and_its_own_for_embeddings(old, tmp_path):
    fingerprints = old.provenance.extractor, old.model.parameter_fingerprint
    earlier = EarlierModel("0.1", FOLDER / "models/default.safetensors", *fingerprints, renews_detector=True)
    today = ew.System(load_model("baseline").model, (earlier,))
    store = ew.Voiceprints(shutil.copy(FOLDER / "stores/default.sqlite", tmp_path), today)
    renewed = old.with_detector("bundled")
    for test, system in ((AUDIO["ann3"], renewed), (f"{STORED}#ann3", old)):
        for verdict in (store.identify(test), today.compare(f"{STORED}#ann1", test)):
            assert verdict.model_fingerprint == system.fingerprint
