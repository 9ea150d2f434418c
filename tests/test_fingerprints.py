"""A model's fingerprint changes with whatever changes its scores, and stores from before that still open."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from released.observations import FOLDER, load_model

import earwitness as ew


@pytest.fixture(scope="module")
def model():
    return load_model("default").model


def with_settings(model, settings):
    return replace(model, recipe=ew.load_recipe(model.recipe, settings))


def test_every_setting_that_changes_a_score_changes_the_fingerprint(model):
    changes = {
        "spoofing.spoof_share": 0.31,
        "spoofing.unseen_share": 0.31,
        "spoofing.fusion": "sum",
        "decision.repeats": True,
        "decision.least_seconds": 3,
        "backend.length_normalise": not model.recipe.backend.length_normalise,
        "ubm.pruning": 0.31,
        "ubm.relevance": 3,
        "features.preemphasis": 0.31,
        "streams.linear.ubm.pruning": 0.31,
        "encoder.seconds": 3,
    }
    others = [with_settings(model, {key: value}) for key, value in changes.items()]
    others.append(replace(model, detector=replace(model.detector, sum_scale=31)))
    for fact in ({"variance": 31.0}, {"speech_seconds": 31.0}, {"narrow_band": True}):
        others.append(replace(model, provenance=model.provenance.model_copy(update=fact)))
    assert len({other.fingerprint for other in (model, *others)}) == len(others) + 1
    assert {other.parameter_fingerprint for other in others} == {model.parameter_fingerprint}


def test_a_setting_added_later_is_covered_and_its_default_changes_nothing():
    class LaterRecipe(ew.Recipe):
        offset: float = 0

    model = load_model("baseline").model
    same, other = (replace(model, recipe=LaterRecipe(**model.recipe.model_dump(), offset=offset)) for offset in (0, 1))
    assert model.fingerprint == same.fingerprint != other.fingerprint


def test_history_and_the_place_of_an_encoder_change_no_fingerprint(model):
    assert (
        replace(model, provenance=model.provenance.model_copy(update={"version": "9"})).fingerprint == model.fingerprint
    )
    neural = load_model("onnx").model
    moved = neural.recipe.encoder.model_copy(update={"source": "moved.onnx"})
    assert replace(neural, recipe=neural.recipe.model_copy(update={"encoder": moved})).fingerprint == neural.fingerprint


@pytest.mark.parametrize("version", [1, 2])
def test_moments_stored_under_the_older_fingerprint_are_computed_again(model, version, tmp_path):
    stored, system = ew.read_embeddings(FOLDER / "embeddings/default.npz"), ew.System(model)
    store = ew.Voiceprints(shutil.copy(FOLDER / "stores/default.sqlite", tmp_path), system)
    if version == 2:
        store.forget("narrow")
    expected = system.score(stored, [("ann", "ann3")], {"ann": ["ann1", "ann2"]}).values[0]
    with closing(sqlite3.connect(store.path)) as connection, connection:
        connection.execute("UPDATE speakers SET moments = zeroblob(length(moments))")
    assert store.verify("ann", stored["ann3"]).llr == pytest.approx(expected, abs=1e-3)

    speakers = store.speakers()
    assert list(store.migrate().speakers) == speakers
    with closing(sqlite3.connect(store.path)) as connection:
        assert set(connection.execute("SELECT model FROM speakers")) == {(model.fingerprint,)}
    assert store.verify("ann", stored["ann3"]).llr == pytest.approx(expected, abs=1e-3)
