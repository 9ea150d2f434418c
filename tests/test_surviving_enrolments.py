"""Voiceprints outlive a recalibration, an adaptation, a new schema, a new bundled model, and a move between stores."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from released.observations import AUDIO, ENROLMENT, FOLDER, TRIALS, load_model, speech_for

import earwitness as ew
from earwitness.model.bundled import EarlierModel
from earwitness.runtime.errors import DataError, ModelError, StoreError

MODEL, STORED = FOLDER / "models/default.safetensors", FOLDER / "embeddings/default.npz"


@pytest.fixture(scope="module")
def old():
    return load_model("default")


@pytest.fixture(scope="module")
def domain(old, testing):
    return old.embed(testing)


@pytest.fixture(scope="module")
def descendant(old, domain, protocol, tmp_path_factory):
    """The model after adaptation and then recalibration, read back from its file."""
    path = tmp_path_factory.mktemp("descendant") / "model"
    old.adapt(domain).calibrate(domain, *protocol).save(path)
    return ew.load(path)


@pytest.fixture(scope="module")
def stored():
    return ew.read_embeddings(STORED)


@pytest.fixture
def version_1(tmp_path):
    return shutil.copy(FOLDER / "stores/default.sqlite", tmp_path)


@pytest.fixture
def today(old):
    """A system as `load()` gives it once another extractor is bundled."""
    earlier = EarlierModel("0.1", MODEL, old.provenance.extractor, old.model.parameter_fingerprint)
    return ew.System(load_model("baseline").model, (earlier,))


def query(path, statement, *values):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement, values).fetchall()


def assert_scores_as(store, system, stored, enrolment=ENROLMENT):
    """Assert that the store's ratios are those that the system computes from the embeddings, with no store."""
    scores = system.score(stored, [(name, "ann3") for name in enrolment], enrolment).table
    assert [store.verify(name, stored["ann3"]).llr for name in enrolment] == pytest.approx(scores["score"], abs=1e-3)
    wanted = dict(scores.select("model", "speaker_llr").rows())
    assert dict(store.identify(stored["ann3"]).candidates) == pytest.approx(wanted, abs=1e-3)


def test_a_version_1_store_opens_under_a_descendant_and_reading_leaves_it_alone(version_1, descendant, stored):
    store = ew.Voiceprints(version_1, descendant)
    before = store.path.read_bytes()
    assert_scores_as(store, descendant, stored)
    assert store.path.read_bytes() == before
    with pytest.raises(StoreError, match="is not known to descend from it"):
        ew.Voiceprints(version_1, load_model("adapted")).verify("ann", stored["ann3"])


def test_the_first_write_migrates_and_each_model_uses_only_its_moments(version_1, old, descendant, stored):
    store = ew.Voiceprints(version_1, descendant)
    before, speakers = store.path.read_bytes(), store.speakers()
    with pytest.raises(StoreError, match="nobody is enrolled as eve"):
        store.forget("eve")
    assert store.path.read_bytes() == before
    store.enroll("eve", stored["eve1"])
    assert query(version_1, "PRAGMA user_version") == [(2,)]
    assert [speaker for speaker in store.speakers() if speaker.name != "eve"] == speakers
    assert {writer for (writer,) in query(version_1, "SELECT model FROM speakers")} == {
        old.model.parameter_fingerprint,
        descendant.fingerprint,
    }
    for system in (old, descendant, load_model("adapted")):
        assert_scores_as(ew.Voiceprints(version_1, system), system, stored, ENROLMENT | {"eve": ["eve1"]})
    with pytest.raises(StoreError, match="has another extractor"):
        ew.Voiceprints(version_1, load_model("baseline")).verify("ann", AUDIO["ann3"])


def test_a_store_migrated_with_no_model_keeps_its_model(version_1, descendant, stored):
    ew.Voiceprints(version_1).forget("narrow")
    assert_scores_as(
        ew.Voiceprints(version_1, descendant), descendant, stored, {"ann": ["ann1", "ann2"], "bob": ["bob1"]}
    )


def test_recalibrating_for_posteriors_keeps_new_voiceprints(version_1, old, domain, protocol, stored):
    system = old.calibrate(domain, *protocol, settings={"scoring.uncertainty": "posterior"})
    with pytest.raises(ModelError, match="has neither the counts"):
        ew.Voiceprints(version_1, system).verify("ann", stored["ann3"])
    ew.Voiceprints(version_1, old).enroll("eve", stored["eve1"])
    verdict = ew.Voiceprints(version_1, system).verify("eve", stored["ann3"])
    assert verdict.llr == pytest.approx(system.compare(stored["eve1"], stored["ann3"]).llr, abs=1e-3)


def test_a_store_of_foreign_embeddings_opens_only_under_related_models(domain, tmp_path):
    table = ew.Embeddings(domain.ids, domain.vectors[:, :8], domain.seconds, domain.speakers)
    trained = ew.train(table, recipe="baseline", settings={"calibration.folds": 0})
    unrelated = ew.train(table.replace(vectors=table.vectors[:, ::-1]), recipe="baseline")
    ew.Voiceprints(tmp_path / "store", trained.adapt(table)).enroll_embeddings(table.take(slice(4)), force=True)
    for system in (trained, trained.adapt(table.take(slice(40)))):
        ew.Voiceprints(tmp_path / "store", system).enroll_embeddings(table.take(slice(4, 8)), force=True)
    with pytest.raises(StoreError, match="is not known to descend from it"):
        ew.Voiceprints(tmp_path / "store", unrelated).enroll_embeddings(table)


def test_an_earlier_bundled_model_serves_its_store_with_one_note(today, old, version_1, stored, caplog):
    store = ew.Voiceprints(version_1, today)
    for _ in range(2):  # before and after the migration
        verdict = store.verify("ann", AUDIO["ann3"])
        assert verdict == ew.Voiceprints(version_1, old).verify("ann", AUDIO["ann3"])
        assert store.identify(stored["ann3"]).model_sha256 == verdict.model_sha256 == old.model.sha256
        store.enroll("eve", AUDIO["eve1"])
    assert caplog.text.count("bundled model of release 0.1, so that model is used") == 1


def test_an_earlier_model_may_have_been_fitted_again(today, descendant, version_1, stored, tmp_path):
    facts = descendant.provenance.model_copy(update={"ancestors": []})
    ew.System(replace(descendant.model, provenance=facts)).save(tmp_path / "refitted")
    system = replace(today, earlier=(replace(today.earlier[0], path=tmp_path / "refitted"),))
    assert_scores_as(ew.Voiceprints(version_1, system), descendant, stored)


def test_an_earlier_bundled_model_serves_its_embeddings(today, old, domain, protocol):
    for use in (
        lambda system: system.score(STORED, TRIALS, ENROLMENT).values.tolist(),
        lambda system: system.detect(STORED).values.tolist(),
        lambda system: system.compare(f"{STORED}#ann1", AUDIO["ann3"]),
        lambda system: system.calibrate(domain, *protocol).fingerprint,
        lambda system: system.adapt(labelled=domain).fingerprint,
    ):
        assert use(today) == use(old)
    with pytest.raises(ModelError):
        ew.System(today.model).score(STORED, TRIALS, ENROLMENT)


def test_a_new_store_takes_todays_model_unless_it_is_given_earlier_embeddings(today, old, stored, tmp_path, caplog):
    unloadable = replace(today, earlier=(replace(today.earlier[0], path=tmp_path / "absent"),))
    new = ew.Voiceprints(tmp_path / "new", unloadable)
    new.enroll("ann", AUDIO["ann1"])
    assert new.verify("ann", AUDIO["ann3"]).model_fingerprint == today.fingerprint
    assert "release 0.1" not in caplog.text

    one, many, imported = (ew.Voiceprints(tmp_path / name, today) for name in ("one", "many", "imported"))
    one.enroll("ann1", stored["ann1"])
    many.enroll_embeddings(stored["ann1"].replace(speakers=None))
    one.export(tmp_path / "export")
    imported.import_(tmp_path / "export")
    for store in (one, many, imported):
        assert store.verify("ann1", AUDIO["ann3"]).model_fingerprint == old.fingerprint

    fresh, new = today.embed({"ann3": AUDIO["ann3"]}), ew.Voiceprints(new.path, today)
    for mix in (
        lambda: today.compare(stored["ann1"], fresh),
        lambda: today.adapt(stored, labelled=fresh),
        lambda: one.verify("ann1", fresh),
        lambda: new.identify(stored["ann3"]),
        lambda: new.enroll("bob", stored["bob1"]),
        lambda: new.import_(tmp_path / "export"),
    ):
        with pytest.raises(ModelError, match="cannot be mixed"):
            mix()
    one.forget("ann1")
    one.enroll("ann", AUDIO["ann1"])
    assert one.identify(AUDIO["ann3"]).model_fingerprint == today.fingerprint


@pytest.mark.parametrize("kind", ["default", "per-gender", "stored-embeddings"])
def test_verdicts_are_the_same_after_an_export_and_an_import(kind, tmp_path):
    system, speech = load_model(kind), speech_for(kind)
    source = ew.Voiceprints(shutil.copy(FOLDER / "stores" / f"{kind}.sqlite", tmp_path), system)
    target = ew.Voiceprints(tmp_path / "target", system)
    assert ew.Voiceprints(source.path).export(tmp_path / "export") == source.speakers()
    assert target.import_(tmp_path / "export") == target.speakers() == source.speakers()
    for name in ENROLMENT:
        before, after = (store.verify(name, speech["ann3"]) for store in (source, target))
        assert (after.decision, after.reason, after.llr) == (
            before.decision,
            before.reason,
            pytest.approx(before.llr, abs=1e-4),
        )


def test_every_column_is_carried_even_if_only_some_rows_have_it(version_1, old, stored, tmp_path):
    source, target = ew.Voiceprints(version_1, old), ew.Voiceprints(tmp_path / "target", old)
    source.enroll("eve", stored["eve1"])
    query(version_1, "UPDATE recordings SET hashes = ? WHERE name = 'bob'", b"\0\1\2\3")
    source.enroll("bob", stored["bob2"], force=True)
    source.export(tmp_path / "export")
    target.import_(tmp_path / "export")
    assert query(target.path, "SELECT * FROM recordings") == query(version_1, "SELECT * FROM recordings")
    assert query(target.path, "SELECT hashes FROM recordings WHERE name = 'bob'") == [(b"\0\1\2\3",), (None,)]


def test_the_export_and_import_commands(run, version_1, old, tmp_path):
    export, model = tmp_path / "export", ("--model", MODEL)
    export.touch(0o644)
    assert run("export", "bob", "--out", export, "--store", version_1, *model)[1] == "exported 1 voiceprint\n"
    assert export.stat().st_mode & 0o777 == 0o600
    with np.load(export, allow_pickle=False) as arrays:
        assert dict(arrays)["extractor"] == old.provenance.extractor
    assert run("import", export, "--model", FOLDER / "models/baseline.safetensors")[0] == 2
    assert run("enroll", "bob", AUDIO["bob1"], AUDIO["bob2"], "--force", *model)[0] == 0
    assert run("export", "--out", export, "--store", version_1)[1] == "exported 3 voiceprints\n"

    before = run("list")
    status, _, error = run("import", export, *model)
    assert status == 2 and "already has bob" in error and run("list") == before
    imported = json.loads(run("import", export, "--replace", "--json", *model)[1])
    assert [(speaker["name"], speaker["recordings"]) for speaker in imported] == [("ann", 2), ("bob", 1), ("narrow", 1)]


def test_an_export_destroys_no_other_file_and_needs_its_speakers(version_1, tmp_path):
    store = ew.Voiceprints(version_1)
    (tmp_path / "notes").write_text("notes")
    others = [tmp_path / shutil.copy(path, tmp_path) for path in (MODEL, STORED, AUDIO["ann1"])]
    for path in (*others, tmp_path / "notes", store.path):
        before = path.read_bytes()
        with pytest.raises(ew.EarwitnessError, match="destroy"):
            store.export(path)
        assert path.read_bytes() == before
    for source, names in ((store, ["ann", "eve"]), (ew.Voiceprints(tmp_path / "empty"), [])):
        with pytest.raises(StoreError, match="nobody is enrolled"):
            source.export(tmp_path / "export", *names)
    assert not (tmp_path / "export").exists()


def test_a_damaged_export_is_refused_whole(version_1, old, tmp_path):
    ew.Voiceprints(version_1).export(tmp_path / "export")
    with np.load(tmp_path / "export") as file:
        whole = dict(file)
    target, path = ew.Voiceprints(tmp_path / "target", old), tmp_path / "damaged.npz"
    for change in (
        {"format": "other"},
        {"format_version": 2},
        {"extractor": "other"},
        {"names": ["ann", "ann", "bob"]},
        {"names": ["ann", "two\nlines", "bob"]},
        {"names": np.array(["ann", "bob", None], object)},
        {"changed": ["never"] * 3},
        {"speaker": whole["speaker"] + 1},
        {"seconds": whole["seconds"][1:]},
        {"seconds": whole["seconds"] / 100},
        {"genuine": [np.inf, np.nan, 0, 0]},
        {"vector": whole["vector"][4:]},
        {"vector": whole["vector"] * 0},
        {"vector": whole["vector"] | 255},
        {"vector": whole["fit"], "vector_bytes": whole["fit_bytes"]},
        {"fit": whole["vector"], "fit_bytes": whole["vector_bytes"]},
        {"counts": np.zeros(4, np.uint8), "counts_bytes": [4, -1, -1, -1]},
    ):
        np.savez(path, **whole | change)
        with pytest.raises((StoreError, ModelError, DataError), match=r"damaged\.npz"):
            target.import_(path)
    path.write_bytes((tmp_path / "export").read_bytes()[:-200])
    for other in (path, STORED, version_1, tmp_path / "absent"):
        with pytest.raises(ew.EarwitnessError):
            target.import_(other)
    assert not target.path.exists()
