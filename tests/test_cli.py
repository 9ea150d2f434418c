import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import earwitness as ew

SCORE = "score eval --trials trials.txt --enroll enroll.txt --model model.safetensors"


@pytest.fixture(autouse=True)
def folder(tmp_path, files, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    return tmp_path / "work"


def test_the_command_line_gives_what_python_gives(run, folder):
    status, out, err = run(
        *[
            "train",
            "train",
            "--out",
            "m",
            "--recipe",
            "baseline",
            "--set",
            "ubm.components=16",
            "--set",
            "extractor.rank=20",
        ]
    )
    assert (status, out) == (0, "")
    assert "Subspace" in err
    assert run(*["embed", "eval", "--out", "e.npz", "--model", "m"])[:2] == (0, "")
    assert run(*["score", "e.npz", "--trials", "trials.txt", "--enroll", "enroll.txt", "--model", "m", "--out", "s"])[
        :2
    ] == (0, "")
    status, out, _ = run(*["evaluate", "s", "--key", "trials.txt", "--json", "--report", "r.html"])

    system = ew.train("train", recipe="baseline", settings={"ubm.components": 16, "extractor.rank": 20})
    scores = system.score("eval", trials="trials.txt", enroll="enroll.txt")
    lines = [line.split(" ") for line in (folder / "s").read_text().splitlines()]
    assert [line[:2] for line in lines] == [
        line.split()[:2] for line in (folder / "trials.txt").read_text().splitlines()
    ]
    np.testing.assert_allclose([float(score) for *_, score in lines], scores.values, atol=1e-6)
    assert json.loads(out) == pytest.approx(ew.evaluate(scores).as_dict(), abs=1e-5)
    assert {"eer", "min_dcf", "act_dcf", "cllr", "min_cllr"} <= json.loads(out).keys()
    assert "DET curves" in (folder / "r.html").read_text(encoding="utf-8")


def test_evaluate_takes_other_conventions_priors_and_costs(run, folder):
    (folder / "s").write_text(
        "a a 1 target\na b 3 target\na c 4 target\na d 0 nontarget\na e 2 nontarget\na f 9 spoof\n"
    )
    _, out, err = run(
        *[
            "evaluate",
            "s",
            "--json",
            "--eer",
            "nearest",
            "--prior",
            "0.5",
            "--miss-cost",
            "3",
            "--false-alarm-cost",
            "2",
        ]
    )
    assert json.loads(out) == pytest.approx(json.loads(out) | {"eer": 5 / 12, "min_dcf": 0.5, "act_dcf": 1})
    assert (json.loads(out)["spoofs"], err) == (1, "")
    assert "20.00%" in run("evaluate", "s")[1]


def test_info_describes_the_model_and_is_a_recipe(run, system, folder):
    status, out, _ = run("info", "model.safetensors")
    assert status == 0
    assert "120 recordings of 40 speakers" in out
    assert "32 diagonal Gaussians" in out
    (folder / "recipe.toml").write_text(out, encoding="utf-8")
    assert ew.load_recipe(folder / "recipe.toml") == system.recipe


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("unknown", "No such command"),
        ("train train", "--out"),
        ("train nowhere --out m", "nowhere: no such file"),
        ("train train --out nowhere/m", "does not exist"),
        ("train train --out eval", "is a folder"),
        ("train train --out m --set rank", "KEY=VALUE"),
        ("train train --out m --recipe trials.txt", "trials.txt"),
        ("embed eval --out e.mat --model model.safetensors", "must end in .npz"),
        ("embed model.safetensors --out e.npz --model model.safetensors", "is not audio"),
        (f"{SCORE} --out trials.txt", "also an input"),
        (f"{SCORE} --out eval/voice2-000/session0/0.wav", "is a recording"),
        (f"{SCORE} --out s --method guess", "guess"),
        (f"{SCORE.replace('eval', 'train')} --out s", "not in train"),
        ("evaluate trials.txt", "no column of scores"),
        ("evaluate missing", "missing: no such file"),
        ("evaluate trials.txt --prior 2", "between 0 and 1"),
        ("info trials.txt", "trials.txt: is not a model"),
        ("demo --out train", "did not make"),
    ],
)
def test_an_error_is_one_line_and_status_2_and_changes_no_file(run, folder, command, cause):
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    status, out, err = run(*command.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert "unexpected" not in err
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


def test_a_terminal_gets_progress_bars(run, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert "100%" in run("--quiet", *f"{SCORE} --out s".split())[2]


def test_scoring_stored_embeddings_loads_no_heavy_library(system):
    system.embed("eval").save("e.npz")
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "earwitness",
        *f"{SCORE} --out s".replace("eval", "e.npz").split(),
    ]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.split("|")[-1].strip() for line in imports.splitlines()}
    assert "polars" in loaded
    assert not loaded & {"numba", "scipy", "matplotlib", "av", "soundfile"}
