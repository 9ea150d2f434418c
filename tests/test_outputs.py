"""An output replaces only an earlier one of its kind, and biometric data are private."""

import os
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from released.observations import AUDIO, FOLDER, load_model

import earwitness as ew
from earwitness.data.file_kinds import KINDS
from earwitness.data.kaldi.archives import write_archive

STORED = FOLDER / "embeddings/default.npz"
TEXTS = {
    "notes.txt": "to do\nbuy 2.5 kg of flour\n",
    "trials.txt": "ann1 ann2 target\nann1 bob1 nontarget\n",
    "numbered.txt": "1 ann1 ann2\n0 ann1 bob1\n",
    "keyed.txt": "7 8 1\n7 9 0\n",
    "durations.csv": "path,duration\na.wav,2.5\n",
    "wav.scp": "ann1 ann1.flac\n",
    "utt2dur": "ann1 2.5\n",
    "page.html": '<!DOCTYPE html>\n<html lang="en">\n<head><title>Mine</title>',
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in TEXTS.items():
        Path(name).write_text(text)
    shutil.copy(FOLDER / "models/default.safetensors", "model")
    shutil.copy(FOLDER / "features.ark", "features.ark")
    shutil.copy(STORED, "e.npz")
    np.savez("other.npz", weights=np.ones(3))
    pl.DataFrame({"id": [1], "price": [2.5]}).write_parquet("other.parquet")
    mask = os.umask(0o022)
    yield tmp_path
    os.umask(mask)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def kinds_of(path):
    return [kind.name for kind in KINDS if kind.describes(path)]


# The inputs do not exist, so these errors come before any work.
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("score absent --trials absent --out model", "model: holds a model"),
        *[(f"detect absent --out {name}", name) for name in TEXTS],
        ("fuse absent --train absent --out e.npz", "holds embeddings"),
        ("embed absent --out wav.scp", "wav.scp: holds something other than embeddings"),
        ("embed absent --out other.npz", "something other"),
        ("embed absent --out other.parquet", "something other"),
        ("embed absent --out features.scp", "features.ark: holds features"),
        ("convert absent.npz --out features.ark", "holds features"),
        ("features absent --out wav.scp", "something other than features"),
        ("train absent --out e.npz", "holds embeddings"),
        ("calibrate absent --trials absent --out trials.txt", "something other than a model"),
        ("adapt absent --out notes.txt", "something other than a model"),
        ("import-plda absent --out features.ark", "holds features"),
        ("evaluate absent --report page.html", "something other than a report"),
        ("export --out e.npz", "holds embeddings"),
    ],
)
def test_a_file_of_another_kind_needs_force(run, command, cause):
    before = contents()
    status, _, error = run(*command.split())
    assert status == 2 and cause in error and "--force" in error
    assert "destroy" not in run(*command.split(), "--force")[2]
    assert contents() == before


def test_force_replaces_another_kind_but_no_input_recording_or_store(run):
    assert run("detect", "e.npz", "--model", "model", "--out", "notes.txt", "--force")[0] == 0
    assert len(ew.read_scores("notes.txt")) == len(AUDIO)
    assert run("convert", "e.npz", "--out", "wav.scp", "--force")[0] == 0
    assert ew.read_embeddings("wav.scp").ids[0] == "ann1"
    shutil.copy(AUDIO["ann1"], "recording")
    shutil.copy(FOLDER / "stores/default.sqlite", "store")
    before = contents()
    for name in ("recording", "store", "model", "e.npz"):
        assert "destroy" in run("detect", "e.npz", "--model", "model", "--out", name, "--force")[2]
    assert contents() == before


def test_python_refuses_alike_and_every_output_replaces_its_own_kind():
    system, table = load_model("default"), ew.read_embeddings(STORED)
    trials = [("ann1", "ann2", "target"), ("ann1", "bob1", "nontarget")]
    scores, store = system.score(table, trials), ew.Voiceprints("store", system)
    awkward = ew.Scores(pl.DataFrame({"model": ["a b"], "test": ['c,"d'], "score": [1e-6]}))
    store.enroll("ann", table["ann1"])
    writers = [
        ("m", "a model", system.save),
        ("x", "an export of voiceprints", store.export),
        ("r", "a report", lambda path, **force: ew.write_report(path, ew.evaluate(scores), **force)),
        ("f.scp", "features", lambda path, **force: ew.write_features(AUDIO["short"], path, ew.FrontEnd(), **force)),
        *[(name, "embeddings", table.save) for name in ("a.npz", "a.parquet", "a.ark", "b.scp")],
        *[(name, "scores", scores.save) for name in ("s", "s.csv", "s.gz")],
        *[(name, "scores", awkward.save) for name in ("t", "t.csv")],
        ("d", "scores", system.detect(table).save),
        ("v", "scores", lambda path, **force: scores.save(path, "voxsrc", **force)),
        ("w", "scores", lambda path, **force: scores.save(path, "asvspoof5", **force)),
    ]
    for name, kind, write in writers:
        Path(name).write_text("my notes")
        with pytest.raises(ew.EarwitnessError, match="force=True"):
            write(name)
        assert Path(name).read_text() == "my notes"
        write(name, force=True)
        assert kinds_of(name) == [kind], name
        if name != "r":  # a report takes long to draw
            write(name)


def test_an_archive_beside_a_list_is_replaced_only_if_the_list_points_into_it():
    table = ew.read_embeddings(STORED).take(slice(3))
    table.save("k.ark")
    with pytest.raises(ew.EarwitnessError, match=r"k\.ark: writing would destroy it"):
        table.take(slice(1)).save("k.scp")
    assert len(ew.read_embeddings("k.ark")) == 3 and not Path("k.scp").exists()
    table.save("k.scp", force=True)
    table.take(slice(2)).save("k.scp")
    assert len(ew.read_embeddings("k.ark")) == 2
    Path("k.ark").unlink()
    table.save("k.scp")

    write_archive("vad.scp", [("a", np.ones(5)), ("b", np.ones(7))])
    Path("elsewhere").mkdir()
    Path("elsewhere/wav.ark").write_bytes(b"a RIFF")
    Path("wav.scp").write_text("a elsewhere/wav.ark:2\n")
    for name in ("vad.scp", "wav.scp"):
        with pytest.raises(ew.EarwitnessError, match="something other than embeddings"):
            table.save(name)


@pytest.mark.parametrize("name", ["tables.txt", "results.csv", "report.html", "model.safetensors"])
def test_a_study_checks_its_folder_before_it_trains(run, name):
    Path("study").mkdir()
    Path("study", name).write_text("my notes")
    status, _, error = run(*"study duration --train absent --test e.npz --trials trials.txt --out study".split())
    assert status == 2 and f"{name}: holds something other" in error


def test_embeddings_and_features_are_private_even_over_a_readable_file():
    table, audio = ew.read_embeddings(STORED), {"a": AUDIO["short"]}
    Path("e.npz").chmod(0o644)
    for name in ("e.npz", "e.parquet", "e.ark", "k.scp"):
        table.save(name)
    for name in ("f.scp", "htk", "htk"):
        ew.write_features(audio, name, ew.FrontEnd())
    names = ["e.npz", "e.parquet", "e.ark", "k.scp", "k.ark", "f.scp", "f.ark", "htk/a.htk"]
    assert {name: Path(name).stat().st_mode & 0o777 for name in names} == dict.fromkeys(names, 0o600)
    Path("htk/a.htk").write_text("my notes")
    with pytest.raises(ew.EarwitnessError, match="something other than features"):
        ew.write_features(audio, "htk", ew.FrontEnd())
