import json
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import earwitness as ew
from earwitness.augmentation.voices import RATE
from earwitness.runtime.errors import DataError, StoreError

LENIENT = ew.Costs(0.3)


@pytest.fixture
def store(tmp_path, guarded, testing):
    voiceprints = ew.Voiceprints(tmp_path / "private ?#/store", guarded)
    voiceprints.enroll("Zoë", testing[0].audio, testing[1].audio)
    voiceprints.enroll("x'); DROP TABLE speakers;--", testing[4].audio)
    return voiceprints


def test_verifying_equals_scoring_and_the_file_is_private(store, guarded, testing, testing_spoofs):
    verdict = store.verify(" Zoe\u0308 ", testing[2].audio, costs=LENIENT)
    expected = guarded.score(testing, [("m", testing[2].id)], {"m": [testing[0].id, testing[1].id]})
    assert verdict.decision == "accept"
    assert verdict.llr == pytest.approx(expected.values[0], abs=1e-3)
    assert store.verify("Zoë", testing[5].audio).reason == "another speaker"
    assert store.verify("Zoë", testing_spoofs[0].audio).reason == "likely synthetic"
    assert [path.stat().st_mode & 0o777 for path in (store.path, store.path.parent)] == [0o600, 0o700]
    assert store.path.stat().st_size < 40_000
    with pytest.raises(StoreError, match="nobody is enrolled as Zoe"):
        store.verify("Zoe", testing[2].audio)


def test_enrolling_again_adds_and_never_counts_a_recording_twice(store, testing):
    assert store.enroll("Zoë", testing[1].audio, testing[2].audio, testing[2].audio).recordings == 3
    assert store.enroll("Zoë", testing[8].audio, replace=True).recordings == 1
    assert [speaker.recordings for speaker in store.speakers()] == [1, 1]


def test_what_enrolment_refuses_leaves_the_store_as_it_was(store, testing, testing_spoofs, speech, caplog):
    before = store.speakers()
    for name, audio, cause in [
        ("new", [testing[8].audio, (np.zeros(RATE), RATE)], "no speech"),
        ("new", [(speech[: RATE // 2 + 4000], RATE)], "enrolment needs 1 s"),
        ("new", [testing_spoofs[0].audio], "likely synthetic"),
        ("new", [testing[at].audio for at in (0, 1, 4, 5)], "different people"),
        ("Zoë", [testing[4].audio], "different people"),
        ("new", [], "takes 1 to"),
    ]:
        with pytest.raises(DataError, match=cause):
            store.enroll(name, *audio)
    for name in ("", "two\nlines", "\x1b[2J", "x" * 300):
        with pytest.raises(StoreError, match="a name is"):
            store.enroll(name, testing[0].audio)
    embeddings = store.system.embed(testing[8:10])
    for change, cause in (
        ({"attacks": ["", "A1"]}, "marked as spoofs"),
        ({"seconds": np.array([0.5, 0.25])}, "needs 1 s"),
    ):
        with pytest.raises(DataError, match=cause):
            store.enroll_embeddings(embeddings.replace(**change))
    assert store.speakers() == before
    assert store.enroll("Zoë", testing[4].audio, force=True).recordings == 3
    assert "different people" in caplog.text


def test_identification_is_open_set_and_allows_for_the_number_enrolled(store, guarded, testing, testing_spoofs):
    found = store.identify(testing[2].audio, costs=LENIENT)
    assert (found.name, found.decision, found.enrolled) == ("Zoë", "accept", 2)
    assert found.candidates[0] == ("Zoë", pytest.approx(store.verify("Zoë", testing[2].audio).speaker_llr, abs=1e-3))
    for audio in (testing[8].audio, testing_spoofs[0].audio, (np.zeros(RATE), RATE)):
        assert store.identify(audio).name is None

    impostor = guarded.embed(testing[4:5])
    impostors = ew.Embeddings.joined([impostor.replace(ids=[f"impostor {at}"], speakers=None) for at in range(600)])
    ew.Voiceprints(store.path, guarded).enroll_embeddings(impostors)
    among_many = store.identify(testing[2].audio, costs=LENIENT)
    assert among_many.threshold == pytest.approx(LENIENT.threshold + np.log(602 * 0.997 + 0.003))
    assert (among_many.name, among_many.decision, among_many.candidates[0].name) == (None, "inconclusive", "Zoë")


def test_forgetting_leaves_no_trace_in_any_file(store, testing):
    with closing(sqlite3.connect(store.path)) as connection:
        vectors = [blob for (blob,) in connection.execute("SELECT vector FROM recordings WHERE name = 'Zoë'")]
    assert vectors[0] in store.path.read_bytes()
    assert store.identify(testing[2].audio).candidates[0].name == "Zoë"
    ew.Voiceprints(store.path).forget("Zoë")
    left = b"".join(path.read_bytes() for path in store.path.parent.iterdir())
    assert not [trace for trace in ("Zoë".encode(), *(vector[:16] for vector in vectors)) if trace in left]
    assert store.identify(testing[2].audio).enrolled == 1
    with pytest.raises(StoreError, match="nobody is enrolled as Zoë"):
        store.forget("Zoë")


def test_another_model_is_refused_until_the_store_is_empty(store, system, testing):
    other = ew.Voiceprints(store.path, system)
    for use in (lambda a: other.verify("Zoë", a), lambda a: other.enroll("new", a), other.identify):
        with pytest.raises(StoreError, match=f"made by the model {store.system.model.parameter_fingerprint}"):
            use(testing[2].audio)
    for speaker in other.speakers():
        other.forget(speaker.name)
    assert other.enroll("new", testing[2].audio).recordings == 1


def test_foreign_and_newer_files_are_refused_untouched(tmp_path, store, guarded, testing):
    (tmp_path / "text").write_text("not a database at all, but long enough to look into" * 9)
    for path, statement in ((tmp_path / "other", "CREATE TABLE t (x)"), (store.path, "PRAGMA user_version = 4")):
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(statement)
    for path, cause in (
        (tmp_path / "text", "not a database"),
        (tmp_path / "other", "not a voiceprint"),
        (store.path, "newer"),
    ):
        before = path.read_bytes(), path.stat().st_mode
        with pytest.raises(StoreError, match=cause):
            ew.Voiceprints(path, guarded).enroll("a", testing[0].audio)
        assert (path.read_bytes(), path.stat().st_mode) == before
    assert ew.Voiceprints(tmp_path / "none").speakers() == []
    assert not (tmp_path / "none").exists()


def test_concurrent_writers_lose_nothing(tmp_path, guarded, testing):
    def enroll(at):
        return ew.Voiceprints(tmp_path / "new/store", guarded).enroll(
            testing[at].speaker, testing[at].audio, force=True
        )

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(enroll, range(16)))
    assert [speaker.recordings for speaker in ew.Voiceprints(tmp_path / "new/store").speakers()] == [4] * 4


def test_a_writer_killed_half_way_loses_nothing(store, testing):
    before = store.speakers()
    program = f"""
import os, pathlib
from earwitness.voiceprints.store import transaction
with transaction(pathlib.Path({str(store.path)!r}), writes=True) as store:
    store.connection.execute("PRAGMA cache_size = 1")
    store.delete("Zoë")
    store.connection.execute("INSERT INTO speakers VALUES ('big', '', randomblob(3000000), '')")
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 9
    assert store.path.stat().st_size > 1_000_000
    assert [path.stat().st_mode & 0o777 for path in store.path.parent.iterdir()] == [0o600] * 2
    assert store.speakers() == before
    assert store.verify("Zoë", testing[2].audio, costs=LENIENT)


def test_the_commands(run, files, guarded, testing, tmp_path):
    guarded.save(tmp_path / "model")
    paths, options = [files / "eval" / recording.id for recording in testing], ["--model", tmp_path / "model", "--json"]
    assert json.loads(run("enroll", "007", *paths[:2], *options)[1])["recordings"] == 2
    assert [run("verify", "007", paths[at], "--prior", "0.3", *options)[0] for at in (2, 4)] == [0, 1]
    answers = [run("identify", paths[at], "--prior", "0.3", *options) for at in (2, 4)]
    assert [(status, json.loads(out)["name"]) for status, out, _ in answers] == [(0, "007"), (1, None)]
    assert [speaker["name"] for speaker in json.loads(run("list", "--json")[1])] == ["007"]
    assert run("verify", "007", paths[2])[0] == 2  # the bundled model did not make this voiceprint
    assert [run("forget", "007", *options)[0] for _ in range(2)] == [0, 2]
    assert run("list")[1] == "nobody is enrolled\n"
