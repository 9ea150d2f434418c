"""One speaker or many are enrolled under the same checks, under one name each, and can move to another model."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from released.observations import AUDIO, FOLDER, load_model, spectrum_encoder

import earwitness as ew
from earwitness.runtime.errors import DataError, StoreError

SIZE = 24


def drawn(speakers, recordings, seed):
    """Draw embeddings of well separated speakers, with the ids `s0-0`, `s0-1` and so on."""
    rng, labels = np.random.default_rng(seed), np.arange(speakers).repeat(recordings)
    vectors = rng.normal(size=(speakers, SIZE))[labels] + 0.5 * rng.normal(size=(len(labels), SIZE))
    ids = [f"s{speaker}-{at % recordings}" for at, speaker in enumerate(labels)]
    return ew.Embeddings(ids, vectors, np.full(len(ids), 10.0), [f"s{speaker}" for speaker in labels])


@pytest.fixture(scope="module")
def backend():
    return ew.train(drawn(150, 4, seed=0), recipe="baseline")


@pytest.fixture(scope="module")
def people():
    return drawn(4, 4, seed=1)


@pytest.fixture
def store(tmp_path, backend):
    return ew.Voiceprints(tmp_path / "store", backend)


@pytest.fixture(scope="module")
def old():
    return load_model("default")


@pytest.fixture(scope="module")
def new():
    return load_model("baseline")


def labelled(people, **speakers):
    """Return a table in which each keyword is a speaker, and its value has the ids of that speaker's recordings."""
    parts = [people[row].replace(speakers=[name]) for name, rows in speakers.items() for row in rows.split()]
    return ew.Embeddings.joined(parts)


def counts(store):
    return {speaker.name: speaker.recordings for speaker in store.speakers()}


def query(path, statement, *values):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement, values).fetchall()


@pytest.mark.parametrize("at_once", [False, True])
def test_one_speaker_and_many_are_added_to_and_checked_alike(store, people, at_once):
    def enroll(rows, **options):
        table = labelled(people, ann=rows)
        store.enroll_embeddings(table, **options) if at_once else store.enroll("ann", table, **options)
        return counts(store)["ann"]

    with pytest.raises(DataError, match="different people"):
        enroll("s0-0 s0-1 s1-0 s1-1")
    assert [enroll("s0-0"), enroll("s0-1 s0-0")] == [1, 2]
    with pytest.raises(DataError, match=r"different people.*--force"):
        enroll("s1-0 s1-1 s1-2 s1-3")  # they agree with each other, and outnumber the enrolled ones
    assert not store.verify("ann", people["s1-0"]) and store.verify("ann", people["s0-3"])
    assert enroll("s1-0", force=True) == 3
    assert enroll("s0-2") == 4
    assert enroll("s2-0", replace=True) == 1


def test_a_lack_of_evidence_against_a_recording_does_not_admit_it(store, backend, people):
    known, other = people["s0-0"], people["s1-0"]
    blends = [other.replace(vectors=(1 - a) * other.vectors + a * known.vectors) for a in np.linspace(0, 0.9, 60)]
    llrs = [backend.compare(known, blend).speaker_llr for blend in blends]
    store.enroll("ann", known)
    with pytest.raises(DataError, match="different people"):
        store.enroll("ann", next(blend for blend, llr in zip(blends, llrs, strict=True) if 0 < llr < 2))
    assert store.enroll("ann", next(b for b, llr in zip(blends, llrs, strict=True) if llr > 2)).recordings == 2


def test_enrolling_many_is_all_or_nothing_unless_the_refused_are_skipped(run, store, backend, people, tmp_path):
    backend.save(tmp_path / "model")
    labelled(people, ann="s0-0 s0-1", bob="s1-0 s2-0", eve="s3-0").save(tmp_path / "all.npz")
    command = ("enroll-all", tmp_path / "all.npz", "--model", tmp_path / "model", "--store", store.path)
    status, _, error = run(*command)
    assert status == 2 and "refused bob" in error and not counts(store)
    status, out, error = run(*command, "--skip-refused")
    assert (status, out) == (0, "enrolled 2 voiceprints\n") and "bob is not enrolled" in error
    assert counts(store) == {"ann": 2, "eve": 1}


def test_names_that_read_the_same_are_one_speaker(store, people):
    store.enroll("Zo\u200be\u0308\ufeff", people["s0-0"])
    store.enroll("Zoë", labelled(people, **{"Zoe\u0308": "s0-1", "bob": "s1-0"}))
    store.enroll_embeddings(labelled(people, **{"\u200bZoë": "s0-2"}))
    assert counts(store) == {"Zoë": 3} and store.verify("Zoë\u200b", people["s0-3"])
    with pytest.raises(StoreError, match="a name is"):
        store.enroll("\u200b", people["s0-0"])
    store.forget("Z\u2060oë")
    assert not counts(store)


def test_an_older_store_keeps_every_spelling_that_it_has(store, backend, people, tmp_path, caplog):
    names = {"s0": "ann", "s1": "ann\u200b", "s2": "bob\u200b", "s3": "\u200bann"}
    store.enroll_embeddings(people.take(np.arange(0, 16, 4)))
    for number, name in names.items():
        for table in ("speakers", "recordings"):
            query(store.path, f"UPDATE {table} SET name = ? WHERE name = ?", name, number)
    assert all(store.verify(name, people[f"{number}-1"]).speaker_llr > 2 for number, name in names.items())
    assert store.enroll("bob", people["s2-1"])[:2] == ("bob\u200b", 2)

    store.export(tmp_path / "export")
    (other := ew.Voiceprints(tmp_path / "other", backend)).import_(tmp_path / "export")
    assert counts(other) == {"ann": 1, "ann\u200b": 1, "\u200bann": 1, "bob": 2}
    with pytest.raises(StoreError, match="already has"):
        other.import_(tmp_path / "export")

    store.forget("ann")
    assert "still has names that read as ann" in caplog.text
    with pytest.raises(StoreError, match=r"several names.*'ann\\u200b'"):
        store.forget("ann")
    assert len(counts(store)) == 3


def test_sqlite_is_given_a_path_and_no_uri(backend, people, tmp_path, monkeypatch):
    """The URI of a Windows network path has the server as its authority, which SQLite refuses."""
    places, connect = [], sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda place, *a, **k: places.append(place) or connect(place, *a, **k))
    (path := tmp_path / "file:a%20b?mode=ro#").touch(0o644)
    ew.Voiceprints(path, backend).enroll("ann", people["s0-0"])
    assert set(places) == {":memory:", path} and path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("subtype", ["PCM_16", "FLOAT"])
def test_exactly_the_span_and_channel_are_kept(old, tmp_path, subtype):
    ann, bob = (ew.Audio.of(AUDIO[name]).read(16_000)[:64_000] for name in ("ann1", "bob1"))
    soundfile.write(tmp_path / "call.wav", 0.7 * np.c_[bob, ann], 16_000, subtype)
    store, audio = ew.Voiceprints(tmp_path / "store", old), ew.Audio.of(tmp_path / "call.wav", 0.5, 3.5, 2)
    store.enroll("ann", audio, force=True)
    assert store.kept_audio() == {} and query(store.path, "PRAGMA user_version") == [(2,)]
    assert store.enroll("ann", audio, force=True, keep_audio=True).recordings == 1
    ((content,),) = query(store.path, "SELECT audio FROM recordings")
    assert ew.Audio.of(content).layout == (16_000, 1) and len(content) < 48_000 * (2 if subtype == "PCM_16" else 4)
    np.testing.assert_array_equal(ew.Audio.of(content).read(16_000), audio.read(16_000))


@pytest.fixture(scope="module")
def with_audio(old, tmp_path_factory):
    store = ew.Voiceprints(tmp_path_factory.mktemp("kept") / "store", old)
    store.enroll("ann", AUDIO["ann1"], keep_audio=True)
    store.enroll("ann", AUDIO["ann2"], keep_audio=True, force=True)
    store.enroll("bob", AUDIO["bob1"], keep_audio=True)
    return store.path


@pytest.fixture
def kept(with_audio, old, tmp_path):
    return ew.Voiceprints(shutil.copy(with_audio, tmp_path / "kept"), old)


def test_forgetting_and_replacing_erase_the_audio(kept, tmp_path):
    for name, erase in (("ann", kept.forget), ("bob", lambda name: kept.enroll(name, AUDIO["bob2"], replace=True))):
        blobs = [blob for (blob,) in query(kept.path, "SELECT audio FROM recordings WHERE name = ?", name)]
        traces = [blob[at : at + 16] for blob in blobs for at in range(200, len(blob) - 200, 2000)]
        before = kept.path.read_bytes()
        assert sum(trace in before for trace in traces) > 0.9 * len(traces)
        erase(name)
        left = b"".join(path.read_bytes() for path in tmp_path.iterdir())
        assert not any(trace in left for trace in traces)
    assert kept.kept_audio() == {}


def test_migrating_gives_the_voiceprints_of_a_fresh_enrolment(kept, new, tmp_path):
    audio, fresh = query(kept.path, "SELECT name, audio FROM recordings"), ew.Voiceprints(tmp_path / "fresh", new)
    fresh.enroll("ann", AUDIO["ann1"], AUDIO["ann2"], force=True)
    migration = (moved := ew.Voiceprints(kept.path, new)).migrate()
    assert str(migration) == "migrated 2 voiceprints" and list(migration.speakers) == moved.speakers()
    assert moved.verify("ann", AUDIO["ann3"]).llr == pytest.approx(fresh.verify("ann", AUDIO["ann3"]).llr, abs=1e-3)
    assert moved.verify("ann", AUDIO["ann1"]).reason == "the same recording"
    assert query(kept.path, "SELECT name, audio FROM recordings") == audio
    with pytest.raises(StoreError, match="has another extractor"):
        kept.verify("ann", AUDIO["ann3"])


def test_migrating_loses_nobody_unless_it_is_told_to(kept, new, tmp_path):
    kept.enroll("eve", AUDIO["eve1"])
    kept.enroll("bob", AUDIO["bob2"], force=True)
    before, moved = kept.path.read_bytes(), ew.Voiceprints(kept.path, new)
    with pytest.raises(StoreError, match=r"recordings of bob, eve .*--drop-missing"):
        moved.migrate()
    demanding = ew.System(replace(new.model, recipe=ew.load_recipe(new.recipe, {"decision.least_seconds": 100})))
    with pytest.raises(StoreError, match="enough speech"):
        ew.Voiceprints(kept.path, demanding).migrate(drop_missing=True)
    assert kept.path.read_bytes() == before

    query(shutil.copy(kept.path, tmp_path / "damaged"), "UPDATE recordings SET audio = x'00' WHERE name = 'bob'")
    with pytest.raises(StoreError, match="bob is damaged"):
        ew.Voiceprints(tmp_path / "damaged", new).migrate(drop_missing=True)
    released = ew.Voiceprints(shutil.copy(FOLDER / "stores/default.sqlite", tmp_path), new)
    with pytest.raises(StoreError, match="keeps no audio of ann, bob, narrow"):
        released.migrate(drop_missing=True)

    migration = moved.migrate(drop_missing=True)
    assert (migration.forgotten, migration.dropped_recordings, counts(moved)) == (("eve",), 2, {"ann": 2, "bob": 1})


def test_a_change_during_a_migration_stops_it(kept):
    def encoder(samples):
        if "bob" in counts(kept):
            kept.forget("bob")
        return spectrum_encoder(samples)

    with pytest.raises(StoreError, match="changed during the migration"):
        ew.Voiceprints(kept.path, ew.load(FOLDER / "models/callable.safetensors", encoder)).migrate()
    assert counts(kept) == {"ann": 2} and kept.identify(AUDIO["ann3"]).enrolled == 1


def test_an_export_holds_audio_only_on_request(kept, old, tmp_path, caplog):
    other = ew.Voiceprints(tmp_path / "other", old)
    kept.export(tmp_path / "export")
    assert "leaves out the audio" in caplog.text
    with np.load(tmp_path / "export") as file:
        assert not file["audio"].size
        np.savez(tmp_path / "earlier.npz", **{name: file[name] for name in file if not name.startswith("audio")})
    other.import_(tmp_path / "earlier.npz")
    assert other.kept_audio() == {}
    kept.export(tmp_path / "export", keep_audio=True)
    other.import_(tmp_path / "export", replace=True)
    assert query(other.path, "SELECT * FROM recordings") == query(kept.path, "SELECT * FROM recordings")


def test_the_commands_that_keep_audio_and_migrate(run, tmp_path):
    model = ("--model", FOLDER / "models/default.safetensors")
    (tmp_path / "all.tsv").write_text(f"path\tspeaker\n{AUDIO['ann1']}\tann\n")
    assert "no audio to keep" in run("enroll-all", FOLDER / "embeddings/default.npz", "--keep-audio", *model)[2]
    assert run("enroll-all", tmp_path / "all.tsv", "--keep-audio", *model)[0] == 0
    assert run("enroll", "bob", AUDIO["bob1"], *model)[0] == 0
    assert [line.split()[-1] for line in run("list")[1].splitlines()] == ["kept", "1", "none"]
    assert run("migrate")[0] == 2
    assert run("enroll", "bob", AUDIO["bob1"], "--keep-audio", *model)[0] == 0
    assert [speaker["kept_audio"] for speaker in json.loads(run("list", "--json")[1])] == [1, 1]
    assert [speaker["name"] for speaker in json.loads(run("migrate", "--json")[1])["speakers"]] == ["ann", "bob"]
    assert json.loads(run("verify", "ann", AUDIO["ann3"], "--json")[1])["model_fingerprint"] == ew.load().fingerprint
