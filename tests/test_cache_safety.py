"""The training cache is private, notices damage, and does not outlive a killed process."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from test_resume import TINY

import earwitness as ew
from earwitness.runtime.cache import open_cache
from earwitness.runtime.checkpoint import Checkpoint

HOLDER = """if True:
    import sys
    from earwitness.runtime import temporary
    (temporary.claim(sys.argv[1]) / "a.frames").write_text("features")
    print(flush=True)
    sys.stdin.read()
"""
NAME = "earwitness-temporary-test"


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def test_every_file_is_private_and_is_made_again_if_damaged_at_the_same_size(training, tmp_path):
    cache, settings = tmp_path / "cache", TINY | {"calibration.folds": 0}

    def fingerprint():
        return ew.train(training[:12], recipe="baseline", settings=settings, cache=cache).fingerprint

    expected = fingerprint()
    assert cache.stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in cache.iterdir()} == {0o600}
    for suffix in (".frames", ".activity", ".index", ".statistics"):
        intact = {path: path.read_bytes() for path in cache.glob(f"*{suffix}")}
        assert intact
        for path, content in intact.items():
            path.write_bytes(content[:5] + bytes([content[5] ^ 1]) + content[6:])
        for checkpoint in cache.glob("*.checkpoint"):
            checkpoint.unlink()
        assert fingerprint() == expected
        assert {path: path.read_bytes() for path in intact} == intact


def test_damage_is_noticed_in_a_file_that_this_run_wrote(tmp_path):
    with open_cache(tmp_path) as cache:
        with cache.writing("a", "b") as files:
            for file, content in zip(files, (b"first", b"other"), strict=True):
                file.write(content)
        assert cache.read("a") == b"first"
        (tmp_path / "b").replace(tmp_path / "a")
        assert cache.read("a") is cache.read("b") is None


def test_a_checkpoint_with_any_byte_damaged_is_whole_or_is_ignored(tmp_path):
    checkpoint = Checkpoint(path := tmp_path / "a.checkpoint")
    checkpoint.save(steps=3, means=np.arange(7000.0))
    content = path.read_bytes()
    for at in [*range(0, 420, 2), *range(len(content) - 200, len(content))]:
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        if saved := checkpoint.load():
            assert saved.keys() == {"steps", "means"} and saved["steps"] == 3
            assert np.array_equal(saved["means"], np.arange(7000.0))


@pytest.fixture
def holder(tmp_path, monkeypatch):
    """Start a process that has features in a temporary folder."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    processes = []

    def start():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        processes.append(subprocess.Popen([sys.executable, "-c", HOLDER, NAME], **pipes, start_new_session=True))
        processes[-1].stdout.readline()
        return processes[-1]

    yield start
    for process in processes:
        process.communicate()


def test_a_temporary_folder_goes_when_the_last_of_its_users_is_killed(holder, tmp_path):
    first, second = holder(), holder()
    assert (tmp_path / NAME).stat().st_mode & 0o777 == 0o700
    os.killpg(first.pid, signal.SIGKILL)
    first.wait()
    with open_cache(None):
        assert (tmp_path / NAME / "a.frames").exists()
    os.killpg(second.pid, signal.SIGKILL)
    assert eventually(lambda: not list(tmp_path.iterdir()))


def test_the_next_training_removes_what_a_power_cut_left_and_nothing_else(holder, tmp_path):
    process, others = holder(), [tmp_path / "earwitness-demo", tmp_path / f"{NAME}-link"]
    (watcher,) = psutil.Process(process.pid).children()
    watcher.kill()
    process.kill()
    process.wait()
    others[0].mkdir()
    (others[0] / "model").touch()
    others[1].symlink_to(others[0])
    assert (tmp_path / NAME / "a.frames").exists()
    with open_cache(None):
        assert sorted(tmp_path.iterdir()) == others
    assert [path.name for path in others[0].iterdir()] == ["model"]


def test_a_task_that_ends_late_cannot_make_the_folder_again(holder, tmp_path):
    with open_cache(None) as cache, cache.writing("a"):
        pass
    with pytest.raises(InterruptedError), cache.writing("b"):
        pass
    assert not list(tmp_path.iterdir())
