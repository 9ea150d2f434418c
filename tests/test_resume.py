"""Training that is killed, runs out of room, or finds its cache damaged."""

import logging
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
import soundfile
from test_encoders import NEURAL, spectrum

import earwitness as ew
from earwitness.augmentation.voices import RATE

TINY = {"ubm.components": 8, "ubm.iterations": 2, "extractor.rank": 10, "extractor.iterations": 3}
UBM_STEPS = 14


def trained(data, settings=(), **options):
    return ew.train(data, recipe="baseline", settings=TINY | dict(settings), **options)


@contextmanager
def checkpoints_written(most=None):
    """List the checkpoints as the operating system puts them in place, and interrupt the program after `most`."""
    rename, written = os.replace, []

    def watched_rename(source, destination):
        rename(source, destination)
        if str(destination).endswith(".checkpoint"):
            written.append(destination)
            if len(written) == most:
                raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", watched_rename)
        yield written


@contextmanager
def killed_after(checkpoints):
    with pytest.raises(KeyboardInterrupt), checkpoints_written(checkpoints):
        yield


@pytest.fixture(scope="module")
def unbroken(files):
    return trained(files / "train").fingerprint


@pytest.mark.parametrize("done", [5, UBM_STEPS, UBM_STEPS + 2, UBM_STEPS + 3, UBM_STEPS + 4])
def test_training_goes_on_from_its_last_step_to_the_same_model(files, tmp_path, caplog, unbroken, done):
    """Every step of EM leaves one checkpoint, and the examples' embeddings leave the last."""
    with killed_after(done):
        trained(files / "train", resume=tmp_path)
    with checkpoints_written() as written, caplog.at_level(logging.INFO, "earwitness"):
        assert trained(files / "train", resume=tmp_path).fingerprint == unbroken
    assert len(written) == UBM_STEPS + 4 - done
    expected = [f"Resuming the UBM after step {min(done, UBM_STEPS)} of {UBM_STEPS}"]
    if UBM_STEPS < done < UBM_STEPS + 4:
        expected.append(f"Resuming the subspace after iteration {done - UBM_STEPS} of 3")
    assert [message for message in caplog.messages if message.startswith("Resuming")] == expected
    assert any(message.startswith("Subspace") for message in caplog.messages) == (done < UBM_STEPS + 4)


@pytest.mark.parametrize("settings", [{"extractor.session_rank": 4}, {"ubm.covariance": "full"}])
def test_other_kinds_of_model_resume_too(training, tmp_path, settings):
    for done in (UBM_STEPS - 1, 3):
        with killed_after(done):
            trained(training[:60], settings, cache=tmp_path)
    assert trained(training[:60], settings, cache=tmp_path).fingerprint == trained(training[:60], settings).fingerprint


def test_an_encoder_does_not_repeat_its_finished_shards(training, tmp_path):
    calls, settings = [], NEURAL | {"calibration.conditions": 0}  # shared conditions are not in shards

    def train(**options):
        calls.clear()
        return ew.train(
            training, extractor=lambda x: calls.append(1) or spectrum(x), settings=settings, **options
        ).fingerprint, len(calls)

    with killed_after(4):
        train(resume=tmp_path)
    resumed, whole = train(resume=tmp_path), train()
    assert resumed[0] == whole[0] and resumed[1] < 0.6 * whole[1]


def test_the_command_resumes_after_a_real_kill_and_leaves_only_the_model(run, files, tmp_path, monkeypatch):
    settings = TINY | {"extractor.iterations": 30}
    command = [
        "train",
        files / "train",
        "--recipe",
        "baseline",
        "--out",
        tmp_path / "model",
        *(f"--set={k}={v}" for k, v in settings.items()),
    ]
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with subprocess.Popen([sys.executable, "-m", "earwitness", *command], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Statistics"))
        process.kill()
    assert (tmp_path / "model.resume").stat().st_mode & 0o077 == 0
    status, _, err = run(*command)
    assert status == 0 and "Resuming the UBM" in err
    assert ew.load(tmp_path / "model").fingerprint == trained(files / "train", settings).fingerprint
    assert [path.name for path in tmp_path.glob("model*")] == ["model"]


def test_no_checkpoint_outlives_a_change_of_audio_labels_or_recipe(files, tmp_path, speech):
    corpus, folder = shutil.copytree(files / "train", tmp_path / "corpus"), tmp_path / "checkpoints"
    seen = {trained(corpus, resume=folder).fingerprint}

    def check(settings=()):
        fingerprint = trained(corpus, settings, resume=folder).fingerprint
        assert fingerprint not in seen
        assert fingerprint == trained(corpus, settings).fingerprint
        seen.add(fingerprint)

    soundfile.write(min(corpus.rglob("*.wav")), speech[: 4 * RATE], RATE)
    check()
    first, second = sorted(min(corpus.iterdir()).iterdir())[:2]
    next(second.iterdir()).rename(first / "z.wav")
    check()
    for change in ({"extractor.ridge": 10}, {"copies.seconds": [1]}, {"seed": 1}):
        check(change)


def test_damaged_files_in_the_cache_are_made_again(files, tmp_path, unbroken):
    trained(files / "train", cache=tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert trained(files / "train", cache=tmp_path).fingerprint == unbroken


@contextmanager
def room_for(size):
    """Writing past it fails as on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_stops_training_clearly_and_it_goes_on_once_there_is_room(files, tmp_path, unbroken):
    with (
        room_for(100_000),
        pytest.raises(ew.EarwitnessError, match=r"training cache cannot be written \(File too large\); make room"),
    ):
        trained(files / "train", cache=tmp_path)
    assert not list(tmp_path.glob(".*"))
    assert trained(files / "train", cache=tmp_path).fingerprint == unbroken


@pytest.mark.parametrize("name", ["model", "a.npz", "a.parquet", "a.ark", "a.scp", "scores.txt", "scores.csv"])
def test_a_full_disk_leaves_an_earlier_result_whole(system, testing, protocol, tmp_path, name):
    embeddings = system.embed(testing)
    result = system if name == "model" else system.score(embeddings, *protocol) if "scores" in name else embeddings
    result.save(tmp_path / name)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with room_for(1000), pytest.raises(ew.EarwitnessError, match=r"cannot be written \(File too large"):
        result.save(tmp_path / name)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
